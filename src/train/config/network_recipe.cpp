#include "train/config/network_recipe.h"

#include "optim/engine/method.h"
#include "optim/solvers/solver.h"

namespace palmette::training {
namespace {

/// The options of a method that takes steps on a network, on its own or as a smoother.
Settings network_rates(const std::string& name) {
  if (name == "muon" || name == "normuon") return {{"lr", "0.01"}, {"adam_lr", "0.003"}, {"weight_decay", "0"}};
  if (name == "soap") return {{"lr", "0.002"}, {"beta1", "0.95"}, {"beta2", "0.95"}, {"weight_decay", "0"}};
  if (name == "adamw" || name == "shampoo" || name.starts_with("adam-") || name.ends_with("-adam") ||
      name == "opt-amsgrad")
    return {{"lr", "0.005"}, {"weight_decay", "0"}};
  if (name == "adagrad" || is_adagrad(name)) return {{"lr", "0.05"}};
  if (name == "mfac") return {{"window", "128"}};
  if (name == "rmsprop") return {{"lr", "0.001"}};
  if (name == "sgd") return {{"lr", "1e-4"}, {"momentum", "0.9"}};
  return {};
}

}  // namespace

bool is_adagrad(const std::string& method) { return method.ends_with("adagb2") || method == "mofftr"; }

Stepping stepping_method(const Settings& config, const std::string& optimizer) {
  for (const OptionInfo& option : method(optimizer).options) {
    if (std::ranges::count(optim::kInnerKeys, option.name) == 0) continue;
    const std::string name = optim::inner_name(Options("optimizer", {option}, config));
    if (!name.empty()) return {option.name, name};
  }
  return {"optimizer", optimizer};
}

FlatRecipe::FlatRecipe(const Settings& config, const std::string& optimizer)
    : method(optimizer), stepping(stepping_method(config, optimizer)) {}

void FlatRecipe::add(const std::string& section, const Settings& values) {
  for (const auto& [key, value] : values) all_.emplace(fmt::format("{}.{}", section, key), value);
}

void FlatRecipe::pace(int64_t steps, int64_t log_every) {
  add("train", {{"steps", std::to_string(steps)},
                {"log_every", std::to_string(log_every)},
                {"validate_every", std::to_string(5 * log_every)},
                {"checkpoint_every", std::to_string(20 * log_every)}});
}

bool FlatRecipe::is_second_order() const { return stepping.name == "levenberg-marquardt" || stepping.name == "egn"; }

bool FlatRecipe::has_cycles() const { return method != "adagb2" && is_adagrad(method); }

bool FlatRecipe::takes_batches() const {
  const std::string& name = stepping.name;
  return optim::is_rule(name) || is_adagrad(name) || name == "oasis" || name == "ai-sarah" || name == "aprox" ||
         name == "implicit-ftrl";
}

void FlatRecipe::add_for_network() {
  if (method == "gcond" && stepping.name == "adamw") add("base", {{"beta1", "0"}});  // It has a momentum already.
  if (method == "proxy-prox") add("optimizer", {{"reach", "0.1"}});
  add(stepping.section, network_rates(stepping.name));
  if (stepping.name == "newton") {
    pace(100, 1);
    add("model", {{"width", "8"}, {"layers", "2"}});
    add("train", {{"dtype", "float64"}});
  }
  if (optim::is_rule(stepping.name) && !stepping.name.ends_with("dog"))
    add("train", {{"schedule", "flat-linear"}, {"warmup", "20"}});
  if (!has_cycles()) return;
  add("optimizer", {{"pre", "1"}, {"post", "0"}, {"coarsest", "20"}, {"coarsening", "4"}});
  if (method != "dd-adagb2") add("optimizer", {{"levels", "2"}});
  // A network's first step in a visit overshoots along its stiffest direction, so the exit test can ask only for a
  // small share of what that promises.
  add("optimizer", method == "mofftr" ? Settings{{"reach", "50"}} : Settings{{"exit", "0.05"}, {"admission", "0.1"}});
}

Settings FlatRecipe::finished() {
  add("train", {{"dtype", "float64"}, {"schedule", "constant"}, {"warmup", "0"}, {"clip", "0"}});
  return all_;
}

}  // namespace palmette::training
