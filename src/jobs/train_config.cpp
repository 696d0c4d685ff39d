#include "jobs/train_config.h"

#include <ranges>

#include "core/text.h"
#include "io/toml.h"
#include "jobs/train_recipe.h"
#include "optim/method.h"

namespace palmette::jobs {
namespace {

using Shape = optim::Schedule::Shape;

constexpr std::array kBudgets = {"train.steps", "train.tokens", "train.seconds"};

OptionInfo count(const std::string& name, int64_t value, const std::string& help, double least = 0,
                 double most = 1e15) {
  return {.name = name, .default_value = value, .help = help, .min = least, .max = most};
}

OptionInfo share(const std::string& name, double value, const std::string& help) {
  return {.name = name, .default_value = value, .help = help, .max = 1};
}

std::vector<OptionInfo> train_options() {
  return {count("steps", 0, "Budget in steps."),
          count("tokens", 0, "Budget in predicted tokens."),
          {.name = "seconds", .default_value = 0.0, .help = "Budget in seconds of training."},
          {.name = "target_loss", .default_value = 0.0, .help = "Stop once validation reaches this."},
          count("batch", 16, "Samples in a step.", 1, 1e7),
          count("micro_batch", 0, "Samples that run at once; 0 lets the task choose."),
          {.name = "dtype",
           .default_value = std::string("float32"),
           .help = "Of the products.",
           .choices = {"float32", "bfloat16"}},
          {.name = "recompute", .default_value = false, .help = "Recompute each block in the backward pass."},
          {.name = "clip", .default_value = 1.0, .help = "The largest gradient norm; 0 for no limit."},
          {.name = "schedule",
           .default_value = std::string("flat-linear"),
           .choices = {"constant", "cosine", "flat-linear", "steps"}},
          count("warmup", 20, "Steps of a linear rise."),
          share("flat", 0.5, "The share of the run before the line."),
          share("final_rate", 0, "The share of the peak rate at the end."),
          {.name = "milestones", .default_value = std::string(), .help = "Shares of the run at which the rate drops."},
          share("drop", 0.1, "The factor at each."),
          count("base_batch", 0, "The batch that the rates were chosen for."),
          count("log_every", 10, "Steps between lines of metrics.", 1),
          count("validate_every", 500, "Steps between validations; 0 for only the last."),
          count("checkpoint_every", 500, "Steps between checkpoints; 0 for only the last."),
          count("keep_checkpoints", 2, "How many of the latest stay.", 2),
          count("seed", 0, "Of the first weights and the order of the samples.", 0, 9e18)};
}

std::string chosen_optimizer(const Settings& settings, const Settings& earlier) {
  const Settings& source = settings.contains("optimizer.name") ? settings : earlier;
  const std::string name =
      source.contains("optimizer.name") ? lower_case(trimmed(source.at("optimizer.name"))) : usual_optimizer(settings);
  return io::reading("optimizer.name", [&] { return optim::optimizer_info(name).name; });
}

Options section(const std::string& name, std::vector<OptionInfo> declared, const Settings& settings,
                const Settings& earlier, const std::string& optimizer) {
  if (name == "optimizer") declared.push_back({.name = "name", .default_value = optimizer, .choices = {optimizer}});
  io::reading(name == "optimizer" ? optimizer : "[train]", [&] { require_declared(settings, name, declared); });
  Settings defaults = recipe(settings, optimizer);
  if (std::ranges::any_of(kBudgets, [&](const char* key) { return settings.contains(key); }))
    defaults.erase("train.steps");
  if (name == "train") {  // A short run spends at most a tenth of its steps on the usual warm-up.
    const Options first(name, declared, settings, defaults);
    if (first.integer("steps") > 0)
      defaults["train.warmup"] = std::to_string(std::min(first.integer("warmup"), first.integer("steps") / 10));
  }
  const bool same_optimizer = earlier.contains("optimizer.name") && earlier.at("optimizer.name") == optimizer;
  for (const auto& [key, value] : same_optimizer ? earlier : Settings()) defaults[key] = value;
  return {name, declared, settings, defaults};
}

optim::Schedule schedule_of(const Options& train) {
  const std::map<std::string, Shape> shapes = {{"constant", Shape::kConstant},
                                               {"cosine", Shape::kCosine},
                                               {"flat-linear", Shape::kFlatLinear},
                                               {"steps", Shape::kSteps}};
  optim::Schedule schedule{.shape = shapes.at(train.text("schedule")),
                           .warmup = train.integer("warmup"),
                           .last_share = train.real("final_rate"),
                           .flat = train.real("flat"),
                           .drop = train.real("drop")};
  const std::string reason = "train.schedule is " + train.text("schedule");
  if (schedule.shape != Shape::kFlatLinear) train.forbid("flat", reason);
  if (schedule.shape != Shape::kFlatLinear && schedule.shape != Shape::kCosine) train.forbid("final_rate", reason);
  if (schedule.shape != Shape::kSteps) {
    for (const char* key : {"milestones", "drop"}) train.forbid(key, reason);
    return schedule;
  }
  for (const std::string& item : train.list("milestones"))
    schedule.milestones.push_back(
        std::get<double>(parse_option("train.milestones, as shares of the run", item, share("", 0, ""))));
  require(!schedule.milestones.empty(), "train.schedule is steps, which needs train.milestones, such as [0.5, 0.75]");
  return schedule;
}

}  // namespace

TrainConfig::TrainConfig(const TrainOptions& options) : file_(options.config), folder_(options.config.parent_path()) {
  if (!file_.empty()) settings_ = io::parse_toml(read_file(file_, io::kLargestConfig), file_.string());
  for (const auto& [given, text] : options.settings) {
    const std::string key = lower_case(trimmed(given));
    require(overridden_.insert(key).second, "--set gives '{}' twice", key);
    settings_[key] = io::parse_override(key, text);
  }
  if (options.seed) {
    require(overridden_.insert("train.seed").second, "--seed and --set train.seed are both given");
    settings_["train.seed"] = std::to_string(*options.seed);
  }
  const std::vector<std::string> sections = {"task", "model", "optimizer", "train"};
  for (const auto& [key, value] : settings_) {
    const std::string name = key.substr(0, key.find('.'));
    require(name != key, "--set {0}: a key needs its section, as in train.{0}", key);
    require(name != "parallel", "'{}': this version of Palmette trains in one process", key);
    require(std::ranges::count(sections, name) > 0, "'{}' is in an unknown section. Did you mean [{}]?", key,
            nearest(name, sections));
  }
}

std::vector<fs::path> TrainConfig::possible_inputs() const {
  std::vector<fs::path> paths = {file_};
  for (const auto& [key, value] : settings_) {
    if (!key.starts_with("task.") && key != "model.from") continue;
    for (const auto line : std::views::split(value, '\n')) {
      if (!line.empty())
        std::ranges::move(matching_paths(base_of(key), {line.begin(), line.end()}), std::back_inserter(paths));
    }
  }
  return paths;
}

TrainPlan::TrainPlan(const Settings& settings, const Settings& earlier)
    : optimizer_name(chosen_optimizer(settings, earlier)),
      optimizer(section("optimizer", optim::optimizer_info(optimizer_name).options, settings, earlier, optimizer_name)),
      train(section("train", train_options(), settings, earlier, optimizer_name)),
      schedule(schedule_of(train)) {
  require(train.integer("steps") > 0 || train.integer("tokens") > 0 || train.real("seconds") > 0,
          "[train] has no budget. Make train.steps, train.tokens or train.seconds positive.");
  require(train.real("target_loss") == 0 || train.integer("validate_every") > 0,
          "train.target_loss needs train.validate_every");
  if (const int64_t base = train.integer("base_batch"); base > 0) {
    rate_scale = static_cast<double>(train.integer("batch")) / static_cast<double>(base);
    if (rate_scale > 1) schedule.first_share = 1 / rate_scale;
  }
  const std::string decay = optimizer.values().contains("adam_weight_decay") ? "adam_weight_decay" : "weight_decay";
  if (optimizer.given("decay_vectors") && optimizer.flag("decay_vectors") && optimizer.real(decay) == 0)
    optimizer.forbid("decay_vectors", "optimizer." + decay + " is 0");
  std::ignore = optim::rule_for(optimizer_name, optimizer, Role::kHidden);  // Refuses clashing options before any work.
}

}  // namespace palmette::jobs
