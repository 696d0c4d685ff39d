#include "palmette/jobs/train.h"

#include <ATen/Parallel.h>

#include "core/device.h"
#include "core/plain_tensors.h"
#include "jobs/prune_report.h"
#include "jobs/result_json.h"
#include "jobs/run_folder.h"
#include "jobs/trainer.h"
#include "ops/linear.h"
#include "palmette/core/version.h"
#include "tasks/language.h"

namespace palmette {
namespace jobs {
namespace {

using io::Json;

bool is_one_of(const std::string& key, std::initializer_list<const char*> names) {
  return std::ranges::any_of(names, [&](const char* name) { return key == std::string("train.") + name; });
}

/// Files count by their contents, so they may move. A key that the checkpoint's version did not have is no difference.
void require_resumable(const Json& saved, const Json& now, bool force, const EventSink& sink) {
  const Json &before = saved.at("settings"), &after = now.at("settings");
  std::vector<std::string> keys = {"optimizer.name"};  // First, since the others follow from it.
  for (const auto& item : after.items()) keys.push_back(item.key());
  if (saved.at("hashes").at("model.from") != now.at("hashes").at("model.from")) keys.clear();
  for (const std::string& key : keys) {
    if (!before.contains(key) || before[key] == after[key] || now["hashes"].contains(key)) continue;
    if (is_one_of(key, {"log_every", "validate_every", "checkpoint_every", "keep_checkpoints", "recompute"})) continue;
    const std::string change =
        fmt::format("'{}' was {} and is now {}", key, io::excerpt(before[key]), io::excerpt(after[key]));
    const bool free = is_one_of(key, {"steps", "tokens", "seconds", "target_loss", "micro_batch"});
    const bool forcible = key.starts_with("train.") || (key.starts_with("optimizer.") && key != "optimizer.name");
    require(free || (forcible && force), "cannot resume: {}. Set it back{}.", change,
            forcible ? ", or add --force to go on with the new value" : "");
    emit(sink, Event::Kind::kWarning, change + ", so the run will differ from an unbroken one");
  }
  for (const char* key : {"model.from", "task.text", "task.validation", "task.tokenizer"}) {
    require(saved.at("hashes").at(key) == now.at("hashes").at(key),
            "cannot resume: '{}' is {}, whose contents differ from those of {} when the run began", key,
            io::excerpt(io::member(after, key)), io::excerpt(io::member(before, key)));
  }
  if (io::member(saved, "threads") != now["threads"]) {
    emit(sink, Event::Kind::kNote,
         fmt::format("the run had {} threads and now has {}, so its last bits may differ from an unbroken one's",
                     io::excerpt(io::member(saved, "threads")), now["threads"].dump()));
  }
}

/// A resumed run's own values for the keys that name no files. So it goes on as it began, whatever the defaults are
/// now.
Settings earlier_settings(const std::optional<io::Checkpoint>& checkpoint) {
  if (!checkpoint) return {};
  Settings settings = as_settings(checkpoint->record().at("settings"));
  for (const auto& item : checkpoint->record().at("hashes").items()) settings.erase(item.key());
  return settings;
}

std::vector<OptimizerRoute> announce_routes(const optim::Optimizer& optimizer, double rate_scale,
                                            const EventSink& sink) {
  std::vector<OptimizerRoute> routes;
  for (const optim::Optimizer::Route& r : optimizer.routes()) {
    routes.push_back({role_name(r.role), r.rule, r.rate * rate_scale, r.tensors, r.weights, r.state_bytes});
    emit(sink, Event::Kind::kNote,
         fmt::format("{:9} -> {} at rate {:.3g}: {} weights in {} tensor{}, {} of state", role_name(r.role), r.rule,
                     r.rate * rate_scale, r.weights, r.tensors, r.tensors == 1 ? "" : "s", size_text(r.state_bytes)));
  }
  return routes;
}

std::unique_ptr<tasks::Task> make_task(const TrainConfig& config, const TrainPlan& plan, const Settings& earlier,
                                       const RunFolder& folder, at::Device device, const EventSink& sink) {
  const at::ScalarType type = plan.train.text("dtype") == "bfloat16" ? at::kBFloat16 : at::kFloat;
  if (type == at::kBFloat16 && device.is_cpu() && ops::fastest_product_type(device) != type)
    emit(sink, Event::Kind::kWarning,
         "this processor has no bfloat16 products, so train.dtype = \"float32\" is faster");
  return tasks::language_task({.settings = config.settings(),
                               .defaults = earlier,
                               .base_of = [&](const std::string& key) { return config.base_of(key); },
                               .scratch = folder.scratch(),
                               .device = device,
                               .product_type = type,
                               .recompute = plan.train.flag("recompute"),
                               .seed = static_cast<uint64_t>(plan.train.integer("seed")),
                               .sink = sink});
}

/// Runs the loop into the folder, and notes there how it ended if it throws.
std::string run_into(RunFolder& folder, Trainer& trainer, Json record, int64_t keep, const EventSink& sink) {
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
          folder.save(state.step, tensors, record, keep);
        });
  } catch (const Diverged&) {
    ended("non_finite");
    throw;
  } catch (...) {
    if (stopped_by_caller) ended("interrupted");
    throw;
  }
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
  const Settings earlier = jobs::earlier_settings(checkpoint);
  const jobs::TrainPlan plan(config.settings(), earlier);
  const std::unique_ptr<tasks::Task> task = jobs::make_task(config, plan, earlier, folder, device, sink);

  std::vector<Options> sections = task->sections();
  sections.insert(sections.end(), {plan.optimizer, plan.train});
  const io::Json record = {{"settings", jobs::values_of(sections)},
                           {"hashes", task->hashes()},
                           {"threads", at::get_num_threads()},
                           {"palmette", version()}};
  const int64_t micro_batch = plan.train.integer("micro_batch");
  jobs::Trainer trainer(*task, plan, micro_batch > 0 ? micro_batch : task->usual_micro_batch());
  if (checkpoint) {
    jobs::require_resumable(checkpoint->record(), record, options.force, sink);
    checkpoint->restore(trainer.tensors());
    trainer.state = checkpoint->record().at("state");
  }
  if (options.resume)
    emit(sink, Event::Kind::kNote,
         checkpoint ? fmt::format("resuming after step {}", trainer.state.step)
                    : "there is no checkpoint yet, so the run starts");
  TrainResult result{.routes = jobs::announce_routes(trainer.optimizer(), plan.rate_scale, sink)};
  int64_t checkpoint_bytes = 0;
  for (const OptimizerRoute& route : result.routes) {
    result.parameters += route.weights;
    checkpoint_bytes += 4 * route.weights + route.state_bytes;
  }
  require_space(folder.path(), checkpoint_bytes + 4 * result.parameters, "a checkpoint and the model");

  folder.begin(record, trainer.state.rows);
  result.stop_reason = jobs::run_into(folder, trainer, record, plan.train.integer("keep_checkpoints"), sink);
  trainer.with_final_weights([&] { task->write_model(folder.path()); });
  const jobs::TrainState& state = trainer.state;
  result.step = state.step;
  result.tokens = state.tokens;
  result.loss = state.loss;
  result.validation_loss = state.validation_loss;
  result.train_seconds = state.seconds;
  result.tokens_per_second = static_cast<double>(state.tokens) / state.seconds;
  result.report = options.output / "report.html";
  result.seconds = clock.seconds();
  folder.record_result(io::Json::parse(jobs::json_text(result)));
  write_report({.runs = {options.output}, .force = true});
  fs::remove_all(folder.scratch());
  return result;
}

}  // namespace palmette
