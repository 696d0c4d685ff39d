#include "train/config/train_config.h"

#include <ranges>

#include "compress/gradual/sparsifier.h"
#include "core/text.h"
#include "distributed/pipeline/mesh.h"
#include "distributed/sync/presets.h"
#include "io/toml.h"
#include "optim/engine/method.h"
#include "optim/solvers/solver.h"
#include "train/config/train_recipe.h"
#include "train/task/task.h"

namespace palmette::training {
namespace {

using Shape = RateSchedule::Shape;

constexpr std::array kBudgets = {"train.steps", "train.tokens", "train.seconds", "train.epochs"};

bool is_input_key(const std::string& key) { return key == "optimizer.prolongations" || names_files(key); }

OptionInfo count(const std::string& name, int64_t value, const std::string& help, double least = 0,
                 double most = 1e15) {
  return count_option(name, value, help, least, most);
}

OptionInfo share(const std::string& name, double value, const std::string& help) {
  return real_option(name, value, help, 0, 1);
}

Options parallel_section(Settings settings, Settings earlier, const Options& cutting) {
  const distributed::ScheduleTraits schedule = distributed::schedule_traits(cutting);
  if (schedule.elastic) earlier.erase("parallel.shard");
  const auto options = [&] { return distributed::parallel_options(settings, earlier, distributed::cutting_keys()); };
  if (schedule.sharded && options().values().contains("shard")) settings.emplace("parallel.shard", "3");
  return options();
}

std::string chosen_optimizer(const Settings& settings, const Settings& earlier, const TaskKind& kind,
                             const Options& parallel) {
  const Settings& source = settings.contains("optimizer.name") ? settings : earlier;
  const std::string name = source.contains("optimizer.name") ? lower_case(trimmed(source.at("optimizer.name")))
                                                             : usual_optimizer(settings, kind, parallel);
  return io::reading("optimizer.name", [&] { return optim::training_method(name).name; });
}

Settings defaults_for(const Settings& settings, const Settings& earlier, const TaskKind& kind,
                      const std::string& optimizer, const Options& parallel, int ranks) {
  Settings defaults = recipe(settings, kind, optimizer, parallel, ranks);
  if (std::ranges::any_of(kBudgets, [&](const char* key) { return settings.contains(key); })) {
    defaults.erase("train.steps");
    defaults.erase("train.epochs");
  }
  // A short run spends at most a tenth of its steps on the usual warm-up.
  const Options first("train", train_options(kind), settings, defaults);
  if (first.integer("steps") > 0)
    defaults["train.warmup"] = std::to_string(std::min(first.integer("warmup"), first.integer("steps") / 10));
  const bool same_optimizer = earlier.contains("optimizer.name") && earlier.at("optimizer.name") == optimizer;
  for (const auto& [key, value] : earlier) {
    if (same_optimizer || key.starts_with("task.") || key.starts_with("model.")) defaults[key] = value;
  }
  return defaults;
}

Options optimizer_section(const std::string& name, const Settings& settings, const Settings& defaults) {
  std::vector<OptionInfo> declared = method(name).options;
  if (std::ranges::count(declared, "levels", &OptionInfo::name) > 0)
    declared.push_back(text_option("prolongations", "Files of matrices, each from a level to the one above."));
  declared.push_back(choice_option("name", {name}, ""));
  io::reading(name, [&] { require_declared(settings, "optimizer", declared); });
  return {"optimizer", declared, settings, defaults};
}

Options train_section(const TaskKind& kind, const Settings& settings, const Settings& defaults) {
  io::reading("[train]", [&] { require_declared(settings, "train", train_options(kind)); });
  return {"train", train_options(kind), settings, defaults};
}

RateSchedule schedule_of(const Options& train) {
  const std::map<std::string, Shape> shapes = {{"constant", Shape::kConstant},
                                               {"cosine", Shape::kCosine},
                                               {"flat-linear", Shape::kFlatLinear},
                                               {"steps", Shape::kSteps}};
  RateSchedule schedule{.shape = shapes.at(train.text("schedule")),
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

std::vector<OptionInfo> train_options(const TaskKind& kind) {
  const bool batched = kind.traits.autograd;
  std::vector<std::string> types = {"float32"};
  if (kind.traits.blocks) types.emplace_back("bfloat16");
  if (!kind.traits.autograd) types.emplace_back("float64");
  return {count("steps", 0, "Budget in steps."),
          real_option("epochs", 0, "Budget in passes over the training samples.", 0, 1e6),
          count("tokens", 0, "Budget in predicted tokens."),
          {.name = "seconds", .default_value = 0.0, .help = "Budget in seconds of training."},
          {.name = "target_loss", .default_value = 0.0, .help = "Stop once validation reaches this."},
          real_option("target_error", 0, "The same for the error."),
          real_option("tolerance", 0, "Stop once the gradient's norm is this share of its first value.", 0, 1),
          count("batch", batched ? 16 : 0, batched ? "Samples in a step." : "Samples in a step; 0 for all.",
                batched ? 1 : 0, 1e7),
          count("micro_batch", 0, "Samples that run at once; 0 lets the task choose."),
          choice_option("dtype", types, "The type of the matrix products."),
          {.name = "recompute", .default_value = false, .help = "Recompute each block in the backward pass."},
          text_option("memory", "GB for each rank, which it keeps within by recomputing as little as it can."),
          {.name = "clip", .default_value = 1.0, .help = "The largest gradient norm; 0 for no limit."},
          {.name = "schedule",
           .default_value = std::string("flat-linear"),
           .help = "How the learning rate changes through the run.",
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

std::map<std::string, std::string> idle_train_keys(const TaskTraits& traits) {
  std::map<std::string, std::string> all;
  const auto add = [&](bool idle, std::initializer_list<const char*> keys, const char* reason) {
    for (const char* key : keys) {
      if (idle) all[key] = reason;
    }
  };
  add(!traits.blocks, {"tokens", "recompute", "memory"}, "it is for language models");
  add(!traits.epochs, {"epochs"}, "it is for the tasks chat and vlm");
  add(!traits.autograd, {"micro_batch"}, "this task runs a batch in the pieces that suit it");
  add(!traits.error, {"target_error"}, "this task has no error");
  add(traits.autograd, {"tolerance"}, "a mini-batch's gradient does not settle");
  add(!traits.batches, {"batch", "base_batch"}, "every step takes all the points");
  return all;
}

TrainConfig::TrainConfig(const TrainOptions& options) : file_(options.config), folder_(options.config.parent_path()) {
  if (!file_.empty()) settings_ = io::parse_toml(read_file(file_, io::kLargestConfig), file_.string());
  for (const auto& [given, text] : options.settings) {
    std::string key(trimmed(given));  // A table's members keep their letter case.
    const size_t member = std::min(key.size(), key.find('.', key.find('.') + 1));
    key.replace(0, member, lower_case(key.substr(0, member)));
    require(overridden_.insert(key).second, "--set gives '{}' twice", key);
    settings_[key] = io::parse_override(key, text);
  }
  if (options.seed) {
    require(overridden_.insert("train.seed").second, "--seed and --set train.seed are both given");
    settings_["train.seed"] = std::to_string(*options.seed);
  }
  const std::vector<std::string> sections = {"task", "model",  "optimizer", "smoother",
                                             "base", "sparse", "train",     "parallel"};
  for (const auto& [key, value] : settings_) {
    const std::string name = key.substr(0, key.find('.'));
    require(name != key, "--set {0}: a key needs its section, as in train.{0}", key);
    require(std::ranges::count(sections, name) > 0, "'{}' is in an unknown section.{} There are [{}].", key,
            suggestion(name, sections), fmt::join(sections, "], ["));
  }
}

std::vector<fs::path> TrainConfig::possible_inputs() const {
  std::vector<fs::path> paths = {file_};
  for (const auto& [key, value] : settings_) {
    if (!is_input_key(key)) continue;
    for (const auto line : std::views::split(value, '\n')) {
      const std::string text(line.begin(), line.end());
      for (const std::string& name : {text, text.substr(0, text.rfind(':'))}) {  // The latter for "data.npz:inputs".
        if (!name.empty()) std::ranges::move(matching_paths(base_of(key), name), std::back_inserter(paths));
      }
    }
  }
  return paths;
}

Settings TrainConfig::portable_settings() const {
  Settings all = settings_;
  for (auto& [key, value] : all) {
    if (!is_input_key(key)) continue;
    std::vector<std::string> names;
    for (const auto line : std::views::split(value, '\n')) {
      std::string& name = names.emplace_back(line.begin(), line.end());
      if (!name.empty() && !matching_paths(base_of(key), name).empty()) name = fs::absolute(base_of(key) / name);
    }
    value = fmt::to_string(fmt::join(names, "\n"));
  }
  return all;
}

bool TrainPlan::is_rule() const { return optim::is_rule(optimizer_name); }

bool TrainPlan::is_plain() const { return distributed::is_exact(parallel) && shard() == 0 && !is_cut(); }

bool TrainPlan::is_cut() const { return distributed::cuts_model(cutting) || !memory().empty(); }

std::vector<double> TrainPlan::memory() const {
  std::vector<double> limits;
  for (const std::string& item : train.list("memory"))
    limits.push_back(1e9 * std::get<double>(parse_option("train.memory", item, real_option("", 1, "", 1e-6, 1e9))));
  require(limits.size() <= 1 || cutting.text("stages") == std::to_string(limits.size()),
          "train.memory has {} numbers: give one, or one for each of parallel.stages", limits.size());
  return limits;
}

at::ScalarType TrainPlan::product_type() const {
  const std::string& dtype = train.text("dtype");
  return dtype == "float64" ? at::kDouble : (dtype == "bfloat16" ? at::kBFloat16 : at::kFloat);
}

std::vector<Options> TrainPlan::sections() const {
  std::vector<Options> all = {optimizer, sparse, train, parallel, cutting};
  if (inner) all.push_back(*inner);
  return all;
}

void TrainPlan::require_cut_fits() const {
  const distributed::SyncTraits sync = sync_traits();
  const distributed::ScheduleTraits order = schedule_traits();
  require(static_cast<bool>(kind.make_cut_stepper),
          "parallel.stages and parallel.tensor split language models, and task.kind is {}", kind.name);
  require(is_rule(), "{} evaluates the loss itself, which rules out {}. Take an optimizer such as adamw.",
          optimizer_name, keys_that_cut());
  if (!memory().empty()) train.forbid("recompute", "train.memory chooses what to recompute");
  require(!distributed::cuts_model(cutting) || !sync.by_arrival || !parallel.text("clock").empty(),
          "the ranks of a replica must take the same steps, which under {} needs parallel.clock",
          parallel.text("method"));
  require(cutting.integer("tensor") == 1 || !parallel_flag("refresh"),
          "parallel.refresh needs whole matrices, so tensor = 1");
  require(cutting.list("stages").size() == 1 || sync.rounds,
          "replicas with their own parallel.stages meet only between rounds. Take a method such as sparseloco.");
  require(cutting.text("subspace").empty() || sync.rounds,
          "parallel.subspace sends the embedding to every stage once a round. Take a method such as sparseloco.");
  require(!order.delayed || (shard() == 0 && (sync.every_step || sync.rounds)),
          "2bw keeps two versions of the weights, so it takes no shards, and a sync of every-step or rounds");
  require(!order.delayed || !parallel_flag("penalty"),
          "2bw has no first step for parallel.penalty. Set that to false.");
  require(cutting.list("stages").size() == 1 || cutting.integer("tensor") == 1 ||
              parallel.integer("first_moment_period") + parallel.integer("second_moment_period") == 0,
          "sliced replicas that differ keep a matrix's moments on different slices, and cannot average them");
  if (!order.elastic && memory().empty() && !cutting.text("cuts").empty())
    cutting.forbid("speeds", "parallel.cuts is given");
  if (!order.elastic) return;
  require(distributed::is_exact(parallel) && shard() == 0 && cutting.integer("tensor") == 1,
          "a swarm's peers change, so it takes plain ddp, without shards or parallel.tensor");
  train.forbid("memory", "a swarm's peers change their stages; take train.recompute");
  parallel.forbid("bucket_mb", "a swarm sums a stage's gradients at once");
}

void TrainPlan::require_masks_fit(std::string_view why, std::string_view remedy) const {
  require(sync_traits().every_step, "{} needs ranks that sum their gradients at every step. {}", why, remedy);
  require(!schedule_traits().delayed && !schedule_traits().elastic,
          "{} needs a pipeline that empties at each step and keeps its stages. Take parallel.schedule = \"1f1b\".",
          why);
}

void TrainPlan::require_sparse_fits() const {
  for (const auto& [key, value] : sparse.values()) {
    if (!kind.traits.sparse) sparse.forbid(key, fmt::format("the task {} cannot train sparse", kind.name));
  }
  if (compress::is_gradual(sparse))
    require_masks_fit("pruning during training", "Take ddp, with or without shards or a codec.");
  if (!is_plain()) sparse.forbid("kernels", "layers skip their zeros only in one process or under plain ddp");
  require(!is_cut() || (sparse.text("method") != "mfac-prune" && sparse.text("method") != "autosparse"),
          "{} needs the whole model at once, which rules out {}. Take magnitude.", sparse.text("method"),
          keys_that_cut());
  require(sparse.text("method") != "autosparse" || is_plain(),
          "autosparse takes one process or plain ddp, with no shards or codec. Here, take magnitude or mfac-prune.");
  require(sparse.text("method") != "autosparse" || !evaluates_averages(),
          "autosparse cannot evaluate the averages of {}. Set optimizer.averaging = 0.", optimizer_name);
}

double TrainPlan::rate() const { return stepping().values().contains("lr") ? stepping().real("lr") : 0; }

void TrainPlan::forbid_idle_keys() const {
  const auto forbid = [&](bool idle, std::initializer_list<const char*> keys, const std::string& reason) {
    for (const char* key : keys) {
      if (idle) train.forbid(key, reason);
    }
  };
  const TaskTraits& traits = kind.traits;
  require(traits.solvers || is_rule(), "the task {} takes an update rule such as adamw, and not {}", kind.name,
          optimizer_name);
  for (const auto& [key, reason] : idle_train_keys(traits)) train.forbid(key, reason);
  forbid(train.integer("batch") == 0, {"base_batch"}, "train.batch is 0");

  forbid(!optim::is_rule(inner && inner->prefix() == "base" ? optim::inner_name(optimizer) : optimizer_name), {"clip"},
         optimizer_name + " limits its own steps");
  forbid(!stepping().values().contains("lr"),
         {"schedule", "warmup", "flat", "final_rate", "milestones", "drop", "base_batch"}, "the method has no rate");
  forbid(!is_plain(), {"tolerance"}, "it needs plain ddp");
  if (!sync_traits().replaces_optimizer) return;
  require(traits.convex, "dadao is for convex losses: a classifier with model.layers = 0");
  forbid(true, {"schedule", "warmup", "flat", "final_rate", "milestones", "drop", "base_batch", "clip"},
         "dadao takes its own steps");
  for (const auto& [key, value] : optimizer.values()) optimizer.forbid(key, "dadao takes its own steps");
}

TrainPlan::TrainPlan(const Settings& settings, const Settings& earlier, int ranks)
    : kind(kind_of(settings, earlier)),
      cutting(distributed::cutting_options(settings, earlier)),
      parallel(parallel_section(settings, earlier, cutting)),
      optimizer_name(chosen_optimizer(settings, earlier, kind, parallel)),
      defaults(defaults_for(settings, earlier, kind, optimizer_name, parallel, ranks)),
      optimizer(optimizer_section(optimizer_name, settings, defaults)),
      inner(optim::inner_options(optimizer, settings, defaults)),
      sparse(compress::sparse_options(settings, earlier)),
      train(train_section(kind, settings, defaults)) {
  Settings config = settings;
  config.insert(earlier.begin(), earlier.end());
  unit = unit_of(kind, config);
  forbid_idle_keys();
  if (kind.check) kind.check(*this);
  distributed::require_optimizer_fits(parallel, optimizer_name, is_rule());
  if (is_cut()) require_cut_fits();
  require_sparse_fits();
  require((shard() == 0 && !is_cut()) || !evaluates_averages(),
          "the averages of {} cannot be evaluated under {}. Set optimizer.averaging = 0.", optimizer_name,
          is_cut() ? keys_that_cut() : "parallel.shard");
  schedule = schedule_of(train);
  own_steps = kind.takes_own_steps && kind.takes_own_steps(settings, defaults);
  require(own_steps || train.integer("steps") > 0 || train.integer("tokens") > 0 || train.real("seconds") > 0 ||
              train.real("epochs") > 0,
          "[train] has no budget. Make train.steps, train.tokens or train.seconds positive.");
  for (const char* key : {"target_loss", "target_error"})
    require(train.real(key) == 0 || train.integer("validate_every") > 0, "train.{} needs train.validate_every", key);
  if (const int64_t base = train.integer("base_batch"); base > 0) {
    rate_scale = static_cast<double>(train.integer("batch")) / static_cast<double>(base);
    if (rate_scale > 1) schedule.first_share = 1 / rate_scale;
  }
  if (!is_rule()) return;
  const std::string decay = optimizer.values().contains("adam_weight_decay") ? "adam_weight_decay" : "weight_decay";
  if (optimizer.given("decay_vectors") && optimizer.flag("decay_vectors") && optimizer.real(decay) == 0)
    optimizer.forbid("decay_vectors", "optimizer." + decay + " is 0");
  std::ignore = optim::rule_for(optimizer_name, optimizer, Role::kHidden);  // Refuses clashing options before any work.
}

}  // namespace palmette::training
