// `palmette train`.
#include <ranges>

#include "core/text.h"
#include "train/report/metrics.h"
#include "train/run/train_on_ranks.h"
#include "train/run/train_result.h"
#include "train/task/task_kinds.h"
#include "verbs/verb_table.h"

namespace palmette::training {
namespace {

std::string training_summary(const TrainOptions& options, const TrainResult& result) {
  const bool counts = result.tokens > 0;
  const auto shown = [&](double loss) { return counts ? fmt::format("{:.4f}", loss) : fmt::format("{:.4g}", loss); };
  const auto has = [&](const char* name) { return result.metrics.contains(name); };
  const std::string& unit = result.unit;
  verbs::Rows rows;
  const DomainTaskKind& kind = domain_task_kinds().at(result.task);
  const auto names = result.metrics | std::views::keys;
  for (const MetricInfo& metric : shown_metrics(kind.metrics, {names.begin(), names.end()})) {
    if (metric.label.empty()) continue;
    const auto bar = result.metrics.find("error_bars." + metric.label);
    rows.push_back({metric.label, metric_text(metric, result.metrics.at(metric.name)) +
                                      (bar != result.metrics.end() ? fmt::format(" +- {:.2g}", bar->second) : "")});
  }
  if (kind.traits.held_out) rows.push_back({"validation loss", shown(result.validation_loss)});
  if (result.best_step != result.step) {
    rows.push_back({"at its lowest", fmt::format("{} at step {}, kept in {}", shown(result.best_validation_loss),
                                                 result.best_step, result.best_model.string())});
  }
  rows.push_back({kind.loss_name, shown(result.loss)});
  rows.push_back({"steps", counts ? fmt::format("{}, of {} {} in all", result.step, result.tokens, unit)
                                  : std::to_string(result.step)});
  if (has("ranks")) {
    rows.push_back({"ranks", fmt::format("{:.0f}, which sent {} in all", result.metrics.at("ranks"),
                                         size_text(result.bytes_sent))});
  }
  if (has("admitted")) {
    rows.push_back(
        {"work", fmt::format("{:.0f} gradients of the finest level; {} visits admitted, {} refused",
                             result.metrics.at("work"), result.metrics.at("admitted"), result.metrics.at("refused"))});
  }
  std::string reason = "train." + result.stop_reason;
  if (result.stop_reason == "stalled") reason = "stalling: the method found no lower point";
  if (result.stop_reason == "solved") reason = "task.accuracy";
  rows.insert(
      rows.end(),
      {{"stopped by", reason},
       {"time", fmt::format("{:.1f} s of training{}", result.train_seconds,
                            counts ? fmt::format(", at {:.0f} {} a second", result.tokens_per_second, unit) : "")},
       {"model", options.output.string()},
       {"report", result.report.string()}});
  return (result.verdict.empty() ? "" : result.verdict + "\n\n") + verbs::aligned(rows);
}

bool register_train() {
  using O = TrainOptions;
  using enum verbs::Need;
  return verbs::VerbTable<O>({.name = "train",
                              .function = "train",
                              .summary = "Train a model as a TOML file describes",
                              .details = "With `config` as None, `settings` is the whole config. KeyboardInterrupt "
                                         "saves a checkpoint, for `resume=True`.",
                              .on_ranks = true,
                              .after_stop = "run the same command with --resume to go on"})
      .field(&O::config, {"config", "CONFIG", "", "The run's TOML file", kRequired})
      .field(&O::output, {"output", "-o,--output", "DIR", "The run's folder, which also gets the model", kRequired})
      .field(&O::settings,
             {"settings", "--set", "KEY=VALUE", "Override a key, such as train.steps=500; may be repeated"})
      .field(&O::seed, {"seed", "--seed", "N", "The same as --set train.seed=N"})
      .field(&O::resume, {"resume", "--resume", "", "Go on from the folder's latest checkpoint, if it has one"})
      .force("Replace an earlier run; with --resume, accept changed [train] and [optimizer] keys")
      .field(&O::reward, {.name = "reward",
                          .help = "reward(answer, record) scores an answer to the sample that has this JSON record",
                          .front_end = verbs::FrontEnd::kPython})
      .device()
      .field(&O::deterministic, {.name = "deterministic",
                                 .flag = "--deterministic",
                                 .help = "On a GPU, give the same bits every time, as the CPU does; it is slower",
                                 .group = "Running"})
      .runs(train_result_fields().infos(), [](const O& options, const verbs::Call& call) {
        const TrainResult result = train_on(call.ranks, options, call.sink);
        return verbs::Outcome{.json = train_result_fields().json(result),
                              .summary = training_summary(options, result),
                              .failed = result.solved == false};
      });
}

const bool kTrainVerb = register_train();

}  // namespace
}  // namespace palmette::training
