#include "domains/language/plan/plan_report.h"

#include <fmt/ranges.h>

#include <ranges>

#include "core/text.h"
#include "domains/language/plan/estimate.h"
#include "report/html.h"

namespace palmette::language {
namespace {

using distributed::Action;
using Rows = std::vector<std::vector<std::string>>;

std::string size_of(double bytes) { return size_text(std::llround(bytes)); }

std::string count_of(double count) {
  for (const auto& [unit, name] : {std::pair(1e12, "trillion"), std::pair(1e9, "billion"), std::pair(1e6, "million")}) {
    if (count >= unit) return fmt::format("{:.4g} {}", count / unit, name);
  }
  return fmt::format("{:.0f}", count);
}

std::string time_of(double seconds) {
  constexpr std::array<std::pair<double, const char*>, 4> kUnits = {
      {{86400, "days"}, {3600, "hours"}, {60, "min"}, {0.5, ""}}};
  for (const auto& [unit, name] : kUnits) {
    if (seconds >= 2 * unit)
      return unit < 1 ? fmt::format("{:.3g} s", seconds) : fmt::format("{:.1f} {}", seconds / unit, name);
  }
  return fmt::format("{:.3g} ms", 1e3 * seconds);
}

std::string short_list(const std::vector<int>& numbers) {
  if (numbers.size() <= 8) return numbers.empty() ? "none" : fmt::to_string(fmt::join(numbers, ", "));
  return fmt::format("{}, {}, {} ... {}", numbers[0], numbers[1], numbers[2], numbers.back());
}

std::vector<std::string> row_of(const LayoutPlan& p) {
  return {std::to_string(p.stages),
          std::to_string(p.tensor),
          std::to_string(p.replicas),
          std::to_string(p.shard),
          p.schedule + (p.chunks > 1 ? fmt::format(" x{}", p.chunks) : ""),
          fmt::format("{} of {}", p.micro_batches, p.micro_batch),
          std::to_string(p.recomputed_layers),
          size_of(p.state_bytes_per_rank),
          size_of(p.peak_bytes_per_rank),
          size_of(p.tensor_bytes + p.pipeline_bytes + p.replica_bytes),
          fmt::format("{:.0f}%", 100 * p.bubble),
          p.excess_bytes > 0 ? size_of(p.excess_bytes) + " over" : time_of(p.step_seconds)};
}

std::string schedule_section(const Estimate& best) {
  constexpr int kMostPasses = 6000;
  distributed::ScheduleShape shape = Estimator::shortened(best.layout.schedule);
  if (shape.order.empty() && shape.ranks * shape.chunks * shape.micro_batches > kMostPasses)
    shape.micro_batches = std::min(shape.micro_batches, shape.traits().whole_rounds || shape.traits().delayed
                                                            ? shape.ranks
                                                            : std::max(8, kMostPasses / shape.ranks / shape.chunks));
  if (shape.traits().delayed) shape.batches = 3;
  report::Timetable chart{.kinds = {"forward", "backward", "input gradient", "weight gradient", "update"}};
  const distributed::Timeline timeline = distributed::simulate(distributed::make_schedule(shape), best.costs);
  for (const std::vector<distributed::TimedAction>& rank : timeline.ranks) {
    std::vector<report::Timetable::Bar>& row = chart.rows.emplace_back();
    for (const auto& [action, start, end] : rank) {
      if (action.computes())
        row.push_back({start, end, static_cast<size_t>(action.kind), std::to_string(action.micro)});
      if (action.kind == Action::Kind::kUpdate) row.push_back({start, end, 4, ""});
    }
    if (!shape.traits().delayed) row.push_back({timeline.makespan, timeline.makespan + best.after, 4, ""});
  }
  const int all = best.layout.schedule.micro_batches;
  return fmt::format(
      "<h2>Schedule</h2><p>{} at each place of the pipeline{}. The numbers are micro-batches.</p>{}",
      shape.batches > 1 ? "Three steps" : "One step",
      shape.micro_batches < all ? fmt::format(", drawn with {} of its {} micro-batches", shape.micro_batches, all) : "",
      report::timetable(chart));
}

std::string memory_section(const Estimate& best) {
  const std::array<std::pair<const char*, double Memory::*>, 6> parts = {{{"weights", &Memory::weights},
                                                                          {"gradients", &Memory::gradients},
                                                                          {"optimizer", &Memory::optimizer},
                                                                          {"activations", &Memory::activations},
                                                                          {"buffers", &Memory::buffers},
                                                                          {"the program", &Memory::process}}};
  const bool large = std::ranges::max(best.memory, {}, &Memory::total).total() > 2e9;
  report::Chart chart{.axis = "place in the pipeline", .unit = large ? " GB" : " MB", .wide = true, .stacked = true};
  for (size_t place = 0; place < best.memory.size(); ++place) chart.categories.push_back(std::to_string(place));
  for (const auto& [name, part] : parts) {
    if (best.memory[0].*part == 0 && part == &Memory::process) continue;
    report::ChartSeries& series = chart.series.emplace_back(report::ChartSeries{name, {}, part == &Memory::process});
    for (const Memory& memory : best.memory) series.values.emplace_back(memory.*part / (large ? 1e9 : 1e6));
  }
  const auto [least, most] = std::ranges::minmax(best.limits);
  return fmt::format("<h2>Memory</h2><p>Of one rank at its fullest. A device has {}{}.</p>{}", size_of(least),
                     most > least ? " to " + size_of(most) : "", report::column_chart(chart));
}

std::string cards_of(const LayoutPlan& best) {
  std::string cards;
  const auto add = [&](const std::string& value, const char* label) {
    cards += fmt::format("<div><b>{}</b>{}</div>", value, label);
  };
  add(fmt::format("{} × {} × {}", best.stages, best.tensor, best.replicas), "stages, tensor, replicas");
  add(time_of(best.step_seconds), "a step");
  if (best.days > 0) add(time_of(86400 * best.days), "the whole run");
  add(size_of(best.peak_bytes_per_rank), "on the fullest rank");
  if (best.excess_bytes > 0) add(size_of(best.excess_bytes), "too much: nothing fits");
  return fmt::format("<div class=\"cards\">{}</div>", cards);
}

std::string front_section(const PlanResult& result) {
  report::Line line{"cuts"};
  for (const InferencePlan& cut : result.front)
    line.points.emplace_back(1e3 * cut.latency_seconds, cut.tokens_per_second);
  if (line.points.empty()) return "<p>No cuts fit these devices.</p>";
  return fmt::format(
      "<div class=\"panels\">{}</div>",
      report::line_chart(
          {"Tokens a second", "latency of a window, in ms", {line}, /*from_zero=*/true, /*whole=*/true}));
}

}  // namespace

Rows plan_rows(const PlanResult& result, size_t most) {
  Rows rows = {{"stages", "tensor", "replicas", "shard", "schedule", "micro-batches", "recomputed", "state", "peak",
                "sent", "bubble", "step"}};
  if (result.plans.empty()) rows = {{"stages", "ranks", "cuts", "latency", "tokens a second"}};
  for (const LayoutPlan& plan : result.plans | std::views::take(most)) rows.push_back(row_of(plan));
  const size_t count = std::min(most, result.front.size());
  for (size_t i = 0; i < count; ++i) {  // From one end of the front to the other.
    const InferencePlan& cut = result.front[count > 1 ? i * (result.front.size() - 1) / (count - 1) : 0];
    rows.push_back({std::to_string(cut.ranks.size()), short_list(cut.ranks), short_list(cut.cuts),
                    time_of(cut.latency_seconds), fmt::format("{:.0f}", cut.tokens_per_second)});
  }
  return rows;
}

std::string plan_summary(const PlanResult& result) {
  const std::string work = result.plans.empty() ? "windows" : fmt::format("batches of {} windows", result.batch);
  const bool runs = !result.plans.empty() && result.plans[0].excess_bytes == 0 && result.plans[0].days > 0;
  return fmt::format("{} weights on {} rank{}, in {} of {} tokens.{}", count_of(result.parameters), result.ranks,
                     result.ranks == 1 ? "" : "s", work, result.window,
                     runs ? fmt::format(" The run takes {}, of which {} are computing.",
                                        time_of(86400 * result.plans[0].days), time_of(86400 * result.compute_days))
                          : "");
}

std::string plan_page(const PlanResult& result, const Estimate* best) {
  constexpr size_t kMostRows = 60;
  const std::string figures = best != nullptr
                                  ? cards_of(result.plans[0]) + schedule_section(*best) + memory_section(*best)
                                  : front_section(result);
  return report::page(
      best != nullptr ? "Plan for training" : "Plan for inference",
      fmt::format("<p>{}</p>{}<h2>{}</h2><div class=\"scrolls\">{}</div>", plan_summary(result), figures,
                  best != nullptr ? "Layouts, the best first" : "Cuts", report::table(plan_rows(result, kMostRows))));
}

}  // namespace palmette::language
