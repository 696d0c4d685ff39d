#include "palmette/jobs/train.h"

#include <ATen/Parallel.h>

#include "compress/gradual/sparsifier.h"
#include "core/device.h"
#include "core/plain_tensors.h"
#include "core/text.h"
#include "distributed/comm/devices.h"
#include "distributed/comm/mpi_ranks.h"
#include "distributed/sync/presets.h"
#include "io/arrays/arrays.h"
#include "io/option_json.h"
#include "io/sha256.h"
#include "nn/transfer.h"
#include "ops/dense/linear.h"
#include "ops/precision.h"
#include "outputs/output.h"
#include "outputs/provenance.h"
#include "palmette/core/version.h"
#include "train/config/train_resume.h"
#include "train/loop/trainer.h"
#include "train/run/shared_run_folder.h"
#include "train/run/train_on_ranks.h"
#include "train/run/train_result.h"
#include "train/task/task.h"
#include "tuning/tuning.h"

namespace palmette {
namespace training {
namespace {

using io::Json;

/// Refuses the options of a role that no parameter has, and warns of a schedule that never begins.
void require_plan_applies(const TrainPlan& plan, const std::vector<Parameter>& parameters, const EventSink& sink) {
  for (const std::string_view role : kRoleNames) {
    if (std::ranges::any_of(parameters, [&](const Parameter& p) { return role_name(p.role) == role; })) continue;
    if (role == "hidden" && plan.optimizer.values().contains("adam_lr"))
      plan.optimizer.forbid("lr", "there is no hidden matrix, so all goes at optimizer.adam_lr");
    for (const auto& [key, value] : plan.optimizer.values()) {
      if (key.starts_with(fmt::format("{}_", role)) || (key == "points" && value == OptionValue(std::string(role))))
        plan.optimizer.forbid(key, fmt::format("no parameter has the role '{}'; a tied embedding is the head", role));
    }
  }
  if (const int64_t steps = plan.train.integer("steps"); steps > 0 && plan.schedule.warmup >= steps)
    emit(sink, Event::Kind::kWarning, "the run ends within train.warmup, before its rate has peaked");
}

void announce_routes(const std::vector<OptimizerRoute>& routes, const EventSink& sink) {
  for (const OptimizerRoute& r : routes) {
    emit(sink, Event::Kind::kNote,
         fmt::format("{:9} -> {}{}: {} weights in {} tensor{}, {} of state", r.role, r.rule,
                     r.lr > 0 ? fmt::format(" at rate {:.3g}", r.lr) : "", r.weights, r.tensors,
                     r.tensors == 1 ? "" : "s", size_text(r.state_bytes)));
  }
}

std::unique_ptr<Task> make_task(const TrainConfig& config, const TrainPlan& plan, const Json& resumed,
                                const fs::path& folder, at::Device device, const RewardFunction& reward,
                                const EventSink& sink) {
  const at::ScalarType type = plan.product_type();
  if (type == at::kBFloat16 && ops::fastest_product_type(device) != type)
    emit(sink, Event::Kind::kWarning,
         "this processor has no bfloat16 products, so train.dtype = \"float32\" is faster");
  return training::make_task({.settings = config.settings(),
                              .defaults = plan.defaults,
                              .base_of = [&](const std::string& key) { return config.base_of(key); },
                              .scratch = scratch_of(folder),
                              .resumes = !resumed.is_null(),
                              .resumed_settings = io::as_settings(io::member(resumed, "settings")),
                              .resumed_hashes = io::as_settings(io::member(resumed, "hashes")),
                              .model_notes = model_notes_of(folder),
                              .device = device,
                              .product_type = type,
                              .recompute = plan.train.flag("recompute"),
                              .batch = plan.train.integer("batch"),
                              .seed = static_cast<uint64_t>(plan.train.integer("seed")),
                              .sink = sink,
                              .cut = plan.is_cut(),
                              .sharded = plan.shard() > 0,
                              .reward = reward,
                              .micro_batch = plan.train.integer("micro_batch")});
}

/// Adds their hash to `hashes`.
std::vector<std::shared_ptr<const Transfer>> given_transfers(const TrainConfig& config, const TrainPlan& plan,
                                                             Settings& hashes) {
  const std::string key = "optimizer.prolongations";
  std::vector<std::shared_ptr<const Transfer>> transfers;
  if (!plan.optimizer.values().contains("prolongations")) return transfers;
  for (const std::string& name : plan.optimizer.list("prolongations")) {
    io::reading(key, [&] {
      const io::ArrayFile file(config.base_of(key), name);
      hashes[key] = io::sha256(hashes[key] + file.bytes() + file.member);
      transfers.push_back(std::make_shared<Transfer>(nn::given_transfer(file.array().to(at::kDouble))));
    });
  }
  return transfers;
}

void warn_of_overfitting(const TrainResult& result, const EventSink& sink) {
  if (result.best_step == result.step || result.validation_loss <= 1.02 * result.best_validation_loss) return;
  emit(sink, Event::Kind::kWarning,
       fmt::format("the validation loss was lower at step {}: {:.4g}, against {:.4g} at the end. That model is {}.",
                   result.best_step, result.best_validation_loss, result.validation_loss, result.best_model.string()));
}

void warn_of_idle_levels(const Metrics& metrics, const EventSink& sink) {
  if (!metrics.contains("admitted") || metrics.at("refused") <= 10 * metrics.at("admitted")) return;
  emit(
      sink, Event::Kind::kWarning,
      fmt::format("only {} of {} visits to coarse levels or subdomains were admitted. Lower optimizer.admission, or if "
                  "the gradients are noisy, raise train.batch.",
                  metrics.at("admitted"), metrics.at("admitted") + metrics.at("refused")));
}

/// The settings as lines, with files by their contents, since each rank may have its own copy.
std::string identity_of(const Json& record) {
  std::string lines = fmt::format("Palmette {}\n", version());
  for (const auto& [key, value] : io::as_settings(record.at("settings"))) {
    if (!record.at("hashes").contains(key)) lines += fmt::format("{} = {}\n", key, replaced(value, "\n", ", "));
  }
  for (const auto& item : record.at("hashes").items())
    lines += fmt::format("{} with the contents {:.12}\n", item.key(), io::sha256(item.value().dump()));
  return lines;
}

/// A rank's part in a run, stage by stage. What can fail on one rank alone is done together.
class Run {
 public:
  Run(Coordinator& coordinator, const TrainOptions& options)
      : coordinator_(coordinator), options_(options), sink_(coordinator.sink()) {}

  TrainResult train() {
    const Stopwatch clock;
    distributed::meet_first(coordinator_.group, [&] {
      std::ignore = usable_device(options_.device);
      config_ = std::make_unique<TrainConfig>(options_);
      return config_->settings();
    });
    take_device();
    folder_ = std::make_unique<SharedRunFolder>(coordinator_, options_.output, config_->possible_inputs(),
                                                options_.resume, options_.force);
    coordinator_.group.require_same(options_.resume ? "--resume" : "no --resume", "their flags");
    if (options_.resume) resumed_ = folder_->find_checkpoint();
    is_older_ = add_later_keys(resumed_);
    choose_kernels();
    prepare();
    Trainer trainer(*task_, *plan_, *stepper_, coordinator_);
    if (has_best_step())
      trainer.keep_best = [&] { coordinator_.group.surviving([&] { write_model(best_model_of(folder_->path())); }); };
    if (options_.resume) resume(trainer);
    TrainResult result{.routes = stepper_->routes()};
    for (const OptimizerRoute& route : result.routes) result.parameters += route.weights;
    coordinator_.together([&] { begin(result, trainer.state.rows); });
    result.stop_reason = loop(trainer);
    coordinator_.group.surviving([&] {
      stepper_->with_final_weights([&] {
        judge(trainer.state, result);
        describe(trainer.state, result);
        result.seconds = clock.seconds();
        write_model(folder_->path());
      });
    });
    coordinator_.group.surviving([&] { finish(result); });
    return result;
  }

 private:
  /// The ranks of a machine take its GPUs in turn.
  void take_device() {
    distributed::ProcessGroup& group = coordinator_.group;
    device_ = current_.emplace(options_.device, group.size() > 1 ? distributed::local_rank(group) : -1).device;
    group.require_same(c10::DeviceTypeName(device_.type(), /*lower_case=*/true), "their kinds of device");
    distributed::connect_devices(group, device_, sink_);
  }

  /// Whether [model] names a stored model. The zeros of a new one, such as an identity matrix, are no pruning.
  [[nodiscard]] bool loads_a_model() const {
    return std::ranges::any_of(config_->settings(), [](const auto& setting) {
      return setting.first.starts_with("model.") && names_files(setting.first) && !setting.second.empty();
    });
  }

  [[nodiscard]] bool has_masks() const {
    const Options& o = plan_->sparse;
    if (o.text("method") != "fixed") return compress::is_gradual(o);
    if (!(resumed_.is_null() ? loads_a_model() && task_->starts_pruned() : io::value_or(resumed_, "sparse", false))) {
      for (const char* key : {"method", "kernels"}) o.forbid(key, "model.from is no pruned model");
      return false;
    }
    plan_->require_masks_fit("model.from is pruned, and keeping its zeros",
                             "To let them fill in, set sparse.method = \"none\".");
    emit(sink_, Event::Kind::kNote, "model.from is pruned, so its zeros are kept");
    return true;
  }

  /// Whether an earlier step can be the best. That needs held-out data, and under gradual pruning it would be denser.
  [[nodiscard]] bool has_best_step() const {
    return plan_->kind.traits.held_out && !plan_->own_steps && !compress::is_gradual(plan_->sparse);
  }

  /// All ranks take the leader's cost model, which the checkpoints record.
  void choose_kernels() {
    coordinator_.together([&] {
      tuning_ = resumed_.is_null() ? tuning::stored_tuning(sink_)
                                   : tuning::continued_tuning(io::member(resumed_, "tuning"), sink_);
    });
    const std::vector<std::string> sums = coordinator_.group.all_gather(io::member(tuning_, "sha256").dump());
    if (std::ranges::count(sums, sums[0]) < std::ssize(sums))
      tuning_ = Json::parse(coordinator_.group.broadcast(tuning_.dump()));
    tuned_.emplace(tuning::chooser_of(tuning_));
  }

  void make_plan(const Settings& settings) {
    const int ranks = coordinator_.group.size();
    plan_ = std::make_unique<TrainPlan>(settings, earlier_settings(resumed_, ranks), ranks);
  }

  /// Only the task knows its samples, so the plan is made again once it does.
  void count_epochs_in_steps() {
    const Options& train = plan_->train;
    if (train.real("epochs") == 0 || train.given("steps")) return;
    const double steps = train.real("epochs") * static_cast<double>(task_->samples_in_epoch()) /
                         static_cast<double>(train.integer("batch"));
    Settings settings = config_->settings();
    settings.insert({{"train.steps", std::to_string(std::llround(std::ceil(steps)))},
                     {"train.epochs", fmt::to_string(train.real("epochs"))}});
    make_plan(settings);
  }

  void prepare() {
    std::vector<std::shared_ptr<const Transfer>> transfers;
    coordinator_.together([&] {
      make_plan(config_->settings());
      coordinator_.group.set_timeout(plan_->parallel.real("timeout"));  // A resumed run may bring its own.
      task_ = make_task(*config_, *plan_, resumed_, folder_->path(), device_, options_.reward, sink_);
      count_epochs_in_steps();
      outputs::require_apart(options_.output, task_->named_files());
      std::vector<Options> sections = task_->sections();
      std::ranges::move(plan_->sections(), std::back_inserter(sections));
      Settings hashes = task_->hashes();
      transfers = given_transfers(*config_, *plan_, hashes);
      record_ = {{"settings", io::values_of(sections)},
                 {"hashes", hashes},
                 {"threads", at::get_num_threads()},
                 {"device", c10::DeviceTypeName(device_.type(), /*lower_case=*/true)},
                 {"ranks", coordinator_.group.size()},
                 {"palmette", version()},
                 {"sparse", has_masks()},
                 {"tuning", tuning_}};
    });
    coordinator_.group.require_same(identity_of(record_), "their configs");
    const StepperSetup setup{*task_, *plan_,  coordinator_.group, transfers,
                             sink_,  device_, resumed_,           record_.at("sparse")};
    if (plan_->is_cut()) {
      stepper_ = plan_->kind.make_cut_stepper(setup);
      record_["choices"] = stepper_->choices();
      return;
    }
    distributed::align(coordinator_.group, plan_->parallel, task_->parameters());
    coordinator_.together([&] {
      require(!plan_->sync_traits().replaces_optimizer || layout_of(task_->parameters()).back().layer == 0,
              "dadao is for convex losses. Set model.layers = 0.");
      stepper_ = make_stepper(setup);
    });
  }

  void resume(Trainer& trainer) {
    if (resumed_.is_null()) return emit(sink_, Event::Kind::kNote, "there is no checkpoint yet, so the run starts");
    try {
      coordinator_.together([&] { require_resumable(resumed_, record_, options_.force, sink_); });
      stepper_->restore([&](const distributed::RankState& state) { folder_->restore(state); });
      if (!task_->buffers().empty()) folder_->restore(buffers_of(*task_));
    } catch (const InputError&) {
      const std::string& warning = plan_->kind.older_run_warning;
      if (is_older_ && !warning.empty()) emit(sink_, Event::Kind::kWarning, warning);
      throw;
    }
    trainer.state = resumed_.at("state");
    emit(sink_, Event::Kind::kNote, fmt::format("resuming after step {}", trainer.state.step));
  }

  void begin(const TrainResult& result, int64_t rows) {
    if (const int ranks = coordinator_.group.size(); ranks > 1) {
      emit(sink_, Event::Kind::kNote,
           fmt::format("{} ranks of {} thread{}, by {}", ranks, at::get_num_threads(),
                       at::get_num_threads() == 1 ? "" : "s", plan_->parallel.text("method")));
      if (const int64_t batch = plan_->train.integer("batch"); batch > 0 && batch < ranks && !plan_->has_subdomains())
        emit(sink_, Event::Kind::kWarning,
             fmt::format("train.batch is for all ranks together, so {} of them have no samples", ranks - batch));
    }
    if (!plan_->sync_traits().replaces_optimizer && !plan_->own_steps) announce_routes(result.routes, sink_);
    require_plan_applies(*plan_, task_->parameters(), sink_);
    if (plan_->train.real("target_error") > 0 && !task_->validate([] {}).contains("error"))
      plan_->train.forbid("target_error", "there is no task.exact or task.reference to measure it by");
    int64_t bytes = 12 * result.parameters;
    for (const OptimizerRoute& route : result.routes) bytes += route.state_bytes;
    if (coordinator_.group.leads()) require_space(folder_->path(), bytes, "a checkpoint, the best model and the last");
    folder_->begin(record_, rows);
    folder_->on_leader([&](const RunFolder& folder) { task_->write_notes(model_notes_of(folder.path())); });
  }

  /// Notes in the folder how it ended, if it throws.
  std::string loop(Trainer& trainer) {
    const auto ended = [&](const char* reason) {
      folder_->on_leader(
          [&](RunFolder& folder) { folder.record_result({{"stop_reason", reason}, {"step", trainer.state.step}}); });
    };
    try {
      return trainer.run(
          [&](const Event& event) {
            if (event.kind == Event::Kind::kMetrics) coordinator_.guarded([&] { folder_->log(event.metrics); });
            sink_(event);
          },
          [&](const TrainState& state, const distributed::RankState& tensors) {
            folder_->save(state.step, tensors, state, plan_->train.integer("keep_checkpoints"));
          });
    } catch (const Diverged& error) {
      ended("non_finite");
      std::string kept;  // The checkpoint of this step has the weights that failed.
      folder_->on_leader([&](const RunFolder& folder) { kept = folder.set_aside(trainer.state.step); });
      throw Diverged(fmt::format("{}. {}", error.what(), after_divergence(kept)));
    } catch (const distributed::RankFailure& error) {
      throw RunError(fmt::format("after step {}: {}. Go on from the last checkpoint with --resume.", trainer.state.step,
                                 error.what()));
    } catch (...) {
      if (coordinator_.asked_to_stop()) ended("interrupted");
      throw;
    }
  }

  [[nodiscard]] std::string after_divergence(const std::string& kept) const {
    if (plan_->rate() == 0) return "Look for a term that is undefined for some values, such as a root or a logarithm.";
    if (!coordinator_.group.leads()) return "The first rank says what is kept.";
    return kept.empty() ? "There is no checkpoint from before that. Start again at a lower rate."
                        : "The checkpoint " + kept + " is kept: go on from it at a lower rate with --resume --force.";
  }

  void judge(TrainState& state, TrainResult& result) {
    std::optional<Verdict> verdict;
    std::optional<Progress> progress;  // Most tasks have no verdict, and so nothing to show.
    coordinator_.together([&] {
      verdict =
          task_->judge([&] { (progress ? *progress : progress.emplace(sink_, "estimating the error", 1)).advance(0); });
    });
    if (!verdict) return;
    std::tie(result.solved, result.error_estimate, result.verdict) =
        std::tuple(verdict->solved, verdict->error_estimate, verdict->text);
    for (const auto& [name, value] : verdict->metrics) state.logged[name] = value;
    if (!plan_->own_steps) return;
    std::tie(state.loss, state.validation_loss) =
        std::pair(state.logged.at("loss"), state.logged.at("validation_loss"));
    result.routes = stepper_->routes();
    result.parameters = result.routes[0].weights;
  }

  void describe(const TrainState& state, TrainResult& result) const {
    result.step = state.step;
    result.tokens = state.tokens;
    result.unit = plan_->unit;
    result.task = plan_->kind.name;
    result.loss = state.loss;
    result.validation_loss = state.validation_loss;
    result.metrics = state.logged;
    if (state.logged.contains("error")) result.error = state.logged.at("error");
    if (state.logged.contains("accuracy")) result.accuracy = state.logged.at("accuracy");
    if (state.ranks.contains("bytes_sent")) result.bytes_sent = std::llround(state.ranks.at("bytes_sent"));
    result.train_seconds = state.seconds;
    result.tokens_per_second = static_cast<double>(state.tokens) / state.seconds;
    result.report = options_.output / "report.html";
    const bool earlier = has_best_step() && state.best_step > 0 && state.best_step < state.step;
    result.best_step = earlier ? state.best_step : state.step;
    result.best_validation_loss = earlier ? state.best_loss : state.validation_loss;
    result.best_model = earlier ? best_model_of(options_.output) : options_.output;
  }

  void write_model(const fs::path& folder) {
    coordinator_.group.together([&] {  // A new leader first takes the run's folder over.
      folder_->on_leader([&](RunFolder&) {
        fs::create_directories(folder);
        if (folder != folder_->path()) File(folder_->path() / outputs::kBestMark, File::Mode::kUpdate);
      });
    });
    stepper_->write_parts(folder);
    coordinator_.group.together([&] {
      folder_->on_leader([&](RunFolder&) {
        task_->write_model(folder, folder == folder_->path());
        outputs::stamp_file(folder / "model.safetensors", "model");
      });
    });
  }

  void finish(const TrainResult& result) {
    coordinator_.group.together([&] {
      folder_->on_leader([&](RunFolder& folder) {
        if (result.best_step == result.step && fs::exists(folder.path() / outputs::kBestMark))
          remove_run_files(folder.path(), best_model_of({}));
        folder.record_result(train_result_fields().json(result));
      });
    });
    std::error_code raced;
    fs::remove_all(scratch_of(folder_->path()), raced);
    folder_->publish();
    coordinator_.group.together([&] {
      if (!coordinator_.group.leads()) return;
      write_report({.runs = {options_.output}});
      warn_of_overfitting(result, sink_);
      warn_of_idle_levels(result.metrics, sink_);
    });
  }

  Coordinator& coordinator_;
  const TrainOptions& options_;
  EventSink sink_;
  std::optional<CurrentDevice> current_;
  at::Device device_ = at::kCPU;
  std::unique_ptr<TrainConfig> config_;
  std::unique_ptr<SharedRunFolder> folder_;
  Json resumed_, record_, tuning_;
  bool is_older_ = false;
  std::optional<ops::ChooserScope> tuned_;
  std::unique_ptr<TrainPlan> plan_;
  std::unique_ptr<Task> task_;
  std::unique_ptr<Stepper> stepper_;
};

}  // namespace

TrainResult train_on(const std::shared_ptr<distributed::Transport>& ranks, const TrainOptions& options,
                     const EventSink& sink) {
  const PlainTensors plain;
  const ops::Determinism determinism(options.deterministic);
  Coordinator coordinator(ranks, sink);
  try {
    return Run(coordinator, options).train();
  } catch (const distributed::Agreed&) {
    coordinator.rethrow_own_stop();
    throw;
  } catch (...) {
    ranks->abandon();
    throw;
  }
}

}  // namespace training

TrainResult train(const TrainOptions& options, const EventSink& sink) {
  return training::train_on(distributed::launched_ranks(), options, sink);
}

}  // namespace palmette
