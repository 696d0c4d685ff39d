#include "jobs/train_recipe.h"

namespace palmette::jobs {
namespace {

bool fine_tunes(const Settings& config) { return config.contains("model.from") && !config.at("model.from").empty(); }

/// Tuned on the default model and Tiny Shakespeare.
const std::map<std::string, Settings>& from_scratch() {
  static const std::map<std::string, Settings> kOptions = {
      {"muon",
       {{"lr", "0.02"}, {"momentum", "0.9"}, {"adam_lr", "0.004"}, {"adam_beta1", "0.8"}, {"embedding_scale", "30"}}},
  };
  return kOptions;
}

/// Cautious, not tuned.
const std::map<std::string, Settings>& from_pretrained() {
  const Settings adam = {{"lr", "5e-5"}}, muon = {{"lr", "5e-4"}, {"adam_lr", "5e-5"}};
  static const std::map<std::string, Settings> kOptions = {{"adamw", adam},
                                                           {"rmsprop", adam},
                                                           {"shampoo", adam},
                                                           {"soap", adam},
                                                           {"adam-sn", adam},
                                                           {"adam-snsm", adam},
                                                           {"adagrad", {{"lr", "2e-4"}}},
                                                           {"muon", muon},
                                                           {"normuon", muon},
                                                           {"scion", {{"lr", "5e-6"}, {"constrained", "false"}}}};
  return kOptions;
}

}  // namespace

std::string usual_optimizer(const Settings& config) { return fine_tunes(config) ? "adamw" : "muon"; }

Settings recipe(const Settings& config, const std::string& optimizer) {
  Settings defaults = {{"train.steps", "1000"}};
  if (fine_tunes(config)) defaults["train.warmup"] = "10";
  if (optimizer == "dog" || optimizer == "ldog")
    defaults = {{"train.steps", "1000"}, {"train.schedule", "constant"}, {"train.clip", "0"}};
  const std::map<std::string, Settings>& table = fine_tunes(config) ? from_pretrained() : from_scratch();
  if (!table.contains(optimizer)) return defaults;
  for (const auto& [key, value] : table.at(optimizer)) defaults["optimizer." + key] = value;
  return defaults;
}

}  // namespace palmette::jobs
