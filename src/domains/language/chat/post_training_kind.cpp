#include "domains/language/chat/post_training.h"

#include "core/text.h"
#include "domains/language/chat/answers_report.h"
#include "domains/language/chat/chat_model.h"
#include "domains/language/text/language_kind.h"
#include "train/config/train_config.h"
#include "train/config/train_recipe.h"

namespace palmette::language {
namespace {

std::string stage_in(const Settings& config) {
  return config.contains("task.stage") ? lower_case(trimmed(config.at("task.stage"))) : "";
}

/// AdamW's usual rates in post-training, as LLaVA and TRL have them. They are not tuned here.
Settings stage_rate(const Settings& config, const std::string& optimizer) {
  if (optimizer != "adamw" || !training::fine_tunes(config)) return {};
  const std::string stage = stage_in(config);
  const bool adapts = config.contains("model.lora_rank") && config.at("model.lora_rank") != "0";
  if (stage == "align") return {{"optimizer.lr", "1e-3"}};
  if (stage == "dpo" || stage == "grpo") return {{"optimizer.lr", adapts ? "1e-5" : "1e-6"}};
  return {{"optimizer.lr", adapts ? "2e-4" : "2e-5"}};
}

std::string unit_of_stage(const Settings& config) {
  if (stage_in(config) == "dpo") return "pairs";
  return stage_in(config) == "grpo" ? "prompts" : "tokens";
}

void require_post_training_fits(const training::TrainPlan& plan) {
  plan.train.forbid("memory", "it needs samples of one length; take train.recompute");
  require(!plan.schedule_traits().elastic && plan.cutting.text("subspace").empty() &&
              plan.cutting.list("stages").size() == 1,
          "a swarm, parallel.subspace and a list of parallel.stages are for the task lm");
}

bool add_later_vlm_keys(io::Json& settings) {
  if (!training::add_overlap_key(settings)) return false;
  settings.update({{"task.start_token", false}, {"task.ignore_fields", "*"}});
  if (io::value_or(settings, "model.lora_rank", 0) > 0) settings["sparse.method"] = "none";
  return true;
}

}  // namespace

training::DomainTaskKind post_training_kind(std::string name, std::string summary) {
  using enum MetricInfo::Style;
  training::DomainTaskKind kind = language_kind(std::move(name), std::move(summary));
  kind.make = make_post_training;
  kind.task_options = post_training_options();
  kind.model_options = chat_model_options();
  kind.traits.solvers = false;
  kind.traits.rewards = kind.traits.epochs = true;
  kind.metrics = {{"accuracy", "Accuracy", "accuracy", kPercent, true},
                  {"shuffled_accuracy", "Accuracy with shuffled images", "with shuffled images", kPercent},
                  {"preferred", "Pairs ranked rightly", "pairs ranked rightly", kPercent},
                  {"reward", "Reward in training"},
                  {"validation_reward", "Reward in validation", "reward"},
                  {"margin", "Margin in training"},
                  {"skipped", "", "samples skipped", kCount}};
  kind.defaults = [](const Settings& config, const std::string& optimizer) {
    Settings defaults = stage_rate(config, optimizer);
    defaults.merge(language_recipe(config, optimizer));
    return defaults;
  };
  kind.unit = unit_of_stage;
  kind.report = answers_html;
  kind.check = require_post_training_fits;
  kind.free_keys = {"task.cache", "task.cache_gb", "task.bubbles", "task.balance"};
  kind.add_later_keys = add_later_vlm_keys;
  return kind;
}

}  // namespace palmette::language
