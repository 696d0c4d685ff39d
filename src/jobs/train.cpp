#include "palmette/jobs/train.h"

#include <ATen/Parallel.h>

#include "core/device.h"
#include "core/plain_tensors.h"
#include "io/arrays.h"
#include "io/option_json.h"
#include "io/sha256.h"
#include "jobs/prune_report.h"
#include "jobs/result_json.h"
#include "jobs/run_folder.h"
#include "jobs/train_resume.h"
#include "jobs/trainer.h"
#include "multilevel/transfer.h"
#include "ops/linear.h"
#include "palmette/core/version.h"
#include "tasks/task.h"

namespace palmette {
namespace jobs {
namespace {

using io::Json;

/// Refuses the options of a role that no parameter has, and warns of a schedule that never begins.
void require_plan_applies(const TrainPlan& plan, const std::vector<Parameter>& parameters, const EventSink& sink) {
  for (const std::string_view role : kRoleNames) {
    if (std::ranges::any_of(parameters, [&](const Parameter& p) { return role_name(p.role) == role; })) continue;
    for (const auto& [key, value] : plan.optimizer.values()) {
      if (key.starts_with(fmt::format("{}_", role)))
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

std::unique_ptr<tasks::Task> make_task(const TrainConfig& config, const TrainPlan& plan, const Json& resumed,
                                       const RunFolder& folder, at::Device device, const EventSink& sink) {
  const std::string& dtype = plan.train.text("dtype");
  const at::ScalarType type = dtype == "float64" ? at::kDouble : (dtype == "bfloat16" ? at::kBFloat16 : at::kFloat);
  if (type == at::kBFloat16 && device.is_cpu() && ops::fastest_product_type(device) != type)
    emit(sink, Event::Kind::kWarning,
         "this processor has no bfloat16 products, so train.dtype = \"float32\" is faster");
  return tasks::make_task({.settings = config.settings(),
                           .defaults = plan.defaults,
                           .base_of = [&](const std::string& key) { return config.base_of(key); },
                           .scratch = folder.scratch(),
                           .resumed = resumed,
                           .model_notes = folder.model_notes(),
                           .device = device,
                           .product_type = type,
                           .recompute = plan.train.flag("recompute"),
                           .batch = plan.train.integer("batch"),
                           .seed = static_cast<uint64_t>(plan.train.integer("seed")),
                           .sink = sink});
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
      hashes[key] = io::sha256(hashes[key] + file.bytes + file.member);
      transfers.push_back(std::make_shared<Transfer>(multilevel::given_transfer(file.array().to(at::kDouble))));
    });
  }
  return transfers;
}

/// Runs the loop into the folder, and notes there how it ended if it throws.
std::string run_into(RunFolder& folder, Trainer& trainer, Json record, const TrainPlan& plan, const EventSink& sink) {
  bool stopped_by_caller = false;
  const auto ended = [&](const char* reason) {
    folder.record_result({{"stop_reason", reason}, {"step", trainer.state.step}});
  };
  try {
    return trainer.run(
        [&](const Event& event) {
          if (event.kind == Event::Kind::kMetrics) folder.log(event.metrics);
          stopped_by_caller = true;
          if (sink) sink(event);
          stopped_by_caller = false;
        },
        [&](const TrainState& state, const NamedState& tensors) {
          record["state"] = state;
          folder.save(state.step, tensors, record, plan.train.integer("keep_checkpoints"));
        });
  } catch (const Diverged& error) {
    ended("non_finite");
    const std::string kept = folder.set_aside(trainer.state.step);  // Its weights are the ones that failed.
    if (plan.rate() == 0)
      throw RunError(fmt::format(
          "{}. Look for a term that is undefined for some values, such as a root or a logarithm.", error.what()));
    throw RunError(fmt::format(
        "{}. {}", error.what(),
        kept.empty() ? "There is no checkpoint from before that. Start again at a lower rate."
                     : "The checkpoint " + kept + " is kept: go on from it at a lower rate with --resume --force."));
  } catch (...) {
    if (stopped_by_caller) ended("interrupted");
    throw;
  }
}

void warn_of_overfitting(const RunFolder& folder, double last_loss, const EventSink& sink) {
  const std::vector<Json> rows = read_metrics(folder.path());
  const auto loss_of = [](const Json& row) { return io::value_or<double>(row, "validation_loss", INFINITY); };
  const auto best = std::ranges::min_element(rows, {}, loss_of);
  if (best == rows.end() || last_loss <= 1.02 * loss_of(*best)) return;
  emit(sink, Event::Kind::kWarning,
       fmt::format("the validation loss was lower at step {}: {:.4f}. More text, or a smaller budget, would give a "
                   "better model.",
                   best->at("step").dump(), loss_of(*best)));
}

void warn_of_idle_levels(const Metrics& metrics, const EventSink& sink) {
  if (!metrics.contains("admitted") || metrics.at("refused") <= 10 * metrics.at("admitted")) return;
  emit(
      sink, Event::Kind::kWarning,
      fmt::format("only {} of {} visits to coarse levels or subdomains were admitted. Lower optimizer.admission, or if "
                  "the gradients are noisy, raise train.batch.",
                  metrics.at("admitted"), metrics.at("admitted") + metrics.at("refused")));
}

}  // namespace
}  // namespace jobs

TrainResult train(const TrainOptions& options, const EventSink& sink) {
  const Stopwatch clock;
  const PlainTensors plain;
  const at::Device device = usable_device(options.device);
  const jobs::TrainConfig config(options);
  jobs::RunFolder folder(options.output, config.possible_inputs(), options.resume, options.force);
  const std::optional<io::Checkpoint> checkpoint = options.resume ? folder.latest_checkpoint(sink) : std::nullopt;
  const io::Json resumed = checkpoint ? checkpoint->record() : io::Json();
  const jobs::TrainPlan plan(config.settings(), jobs::earlier_settings(resumed));
  const std::unique_ptr<tasks::Task> task = jobs::make_task(config, plan, resumed, folder, device, sink);

  std::vector<Options> sections = task->sections();
  sections.insert(sections.end(), {plan.optimizer, plan.train});
  if (plan.smoother) sections.push_back(*plan.smoother);
  Settings hashes = task->hashes();
  const std::unique_ptr<jobs::Stepper> stepper =
      jobs::make_stepper(*task, plan, jobs::given_transfers(config, plan, hashes), sink);
  const io::Json record = {{"settings", io::values_of(sections)},
                           {"hashes", hashes},
                           {"threads", at::get_num_threads()},
                           {"palmette", version()}};
  jobs::Trainer trainer(*task, plan, *stepper);
  if (checkpoint) {
    jobs::require_resumable(resumed, record, options.force, sink);
    checkpoint->restore(trainer.tensors());
    trainer.state = resumed.at("state");
  }
  if (options.resume)
    emit(sink, Event::Kind::kNote,
         checkpoint ? fmt::format("resuming after step {}", trainer.state.step)
                    : "there is no checkpoint yet, so the run starts");
  TrainResult result{.routes = stepper->routes()};
  jobs::announce_routes(result.routes, sink);
  jobs::require_plan_applies(plan, task->parameters(), sink);
  if (plan.train.real("target_error") > 0 && !task->validate([] {}).contains("error"))
    plan.train.forbid("target_error", "there is no task.exact or task.reference to measure it by");
  int64_t checkpoint_bytes = 0;
  for (const OptimizerRoute& route : result.routes) {
    result.parameters += route.weights;
    checkpoint_bytes += 4 * route.weights + route.state_bytes;
  }
  require_space(folder.path(), checkpoint_bytes + 4 * result.parameters, "a checkpoint and the model");

  folder.begin(record, trainer.state.rows);
  task->write_notes(folder.model_notes());
  result.stop_reason = jobs::run_into(folder, trainer, record, plan, sink);
  trainer.with_final_weights([&] { task->write_model(folder.path()); });
  const jobs::TrainState& state = trainer.state;
  result.step = state.step;
  result.tokens = state.tokens;
  result.loss = state.loss;
  result.validation_loss = state.validation_loss;
  result.metrics = state.logged;
  if (state.logged.contains("error")) result.error = state.logged.at("error");
  if (state.logged.contains("accuracy")) result.accuracy = state.logged.at("accuracy");
  result.train_seconds = state.seconds;
  result.tokens_per_second = static_cast<double>(state.tokens) / state.seconds;
  result.report = options.output / "report.html";
  result.seconds = clock.seconds();
  folder.record_result(io::Json::parse(jobs::json_text(result)));
  write_report({.runs = {options.output}, .force = true});
  fs::remove_all(folder.scratch());
  if (plan.kind == "lm") jobs::warn_of_overfitting(folder, result.validation_loss, sink);
  jobs::warn_of_idle_levels(result.metrics, sink);
  return result;
}

}  // namespace palmette
