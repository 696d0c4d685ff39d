#include "train/report/train_report.h"

#include <regex>
#include <set>

#include "core/text.h"
#include "io/option_json.h"
#include "outputs/output.h"
#include "outputs/provenance.h"
#include "palmette/jobs/train.h"
#include "report/html.h"
#include "train/report/metrics.h"
#include "train/run/run_folder.h"
#include "train/task/task_kinds.h"

namespace palmette {
namespace training {
namespace {

using io::Json;
using Rows = std::vector<std::vector<std::string>>;

struct ShownRun {
  std::string name;
  Settings settings;
  Json result;
  std::vector<Json> metrics;
  fs::path folder;

  [[nodiscard]] std::vector<std::pair<double, double>> points(const std::string& x, const std::string& y) const {
    const auto plottable = [](const Json& value) { return value.is_number() && std::abs(value.get<double>()) < 1e100; };
    std::vector<std::pair<double, double>> found;
    for (const Json& row : metrics) {
      if (plottable(io::member(row, x)) && plottable(io::member(row, y))) found.emplace_back(row[x], row[y]);
    }
    return found;
  }

  [[nodiscard]] std::string last(const std::string& metric, const char* format) const {
    if (const Json& final = io::member(io::member(result, "metrics"), metric); final.is_number())
      return fmt::format(fmt::runtime(format), final.get<double>());
    const auto all = points("step", metric);
    return all.empty() ? "" : fmt::format(fmt::runtime(format), all.back().second);
  }

  [[nodiscard]] const DomainTaskKind& kind() const { return stored_kind(settings); }

  [[nodiscard]] std::string setting(const std::string& key) const {
    return settings.contains(key) ? settings.at(key) : "";
  }
};

/// Each is called by its folder's name, or by the path as given if two names are the same.
std::vector<ShownRun> read_runs(const std::vector<fs::path>& folders) {
  std::vector<ShownRun> runs;
  std::set<std::string> names;
  for (const fs::path& folder : folders) {
    const Json record = read_run_record(folder);
    runs.push_back({fs::canonical(folder).filename(), io::as_settings(io::member(record, "settings")),
                    io::member(record, "result"), read_metrics(folder), folder});
    names.insert(runs.back().name);
  }
  for (size_t i = 0; i < runs.size() && names.size() < runs.size(); ++i) runs[i].name = folders[i];
  return runs;
}

bool any_has(const std::vector<ShownRun>& runs, const std::string& metric) {
  return std::ranges::any_of(runs, [&](const ShownRun& run) { return !run.points("step", metric).empty(); });
}

/// What follows the prefix, in any run's metrics.
std::set<std::string> metrics_under(const std::vector<ShownRun>& runs, const std::string& prefix) {
  std::set<std::string> names;
  for (const ShownRun& run : runs) {
    for (const Json& row : run.metrics) {
      for (const auto& item : row.items()) {
        if (item.key().starts_with(prefix)) names.insert(item.key().substr(prefix.size()));
      }
    }
  }
  return names;
}

/// The metrics that the runs' kinds of task declare, and that any of the runs has logged.
std::vector<MetricInfo> task_metrics(const std::vector<ShownRun>& runs) {
  std::vector<MetricInfo> declared;
  for (const ShownRun& run : runs) std::ranges::copy(run.kind().metrics, std::back_inserter(declared));
  // A task that another program has registered declares nothing here, so what its validation logged goes by name.
  const std::regex general(R"(step|seconds|samples|validation_loss|bytes_sent|ranks|rank\d+\..*)");
  for (const ShownRun& run : runs) {
    for (const Json& row : run.metrics) {
      if (!run.kind().name.empty() || !row.contains("validation_loss")) continue;
      for (const auto& item : row.items()) {
        if (item.key().size() < 200 && !std::regex_match(item.key(), general) &&
            std::ranges::count(declared, item.key(), &MetricInfo::name) == 0)
          declared.push_back({item.key(), item.key()});
      }
    }
  }
  return shown_metrics(declared, metrics_under(runs, ""));
}

/// What the runs' losses are means over, each with its title: such as "tokens" and "Tokens".
std::map<std::string, std::string> units_of(const std::vector<ShownRun>& runs) {
  std::map<std::string, std::string> units;
  for (const ShownRun& run : runs) {
    const std::string unit = unit_of(run.kind(), run.settings);
    units[unit] = static_cast<char>(std::toupper(unit.at(0))) + unit.substr(1);
  }
  return units;
}

std::string summary(const std::vector<ShownRun>& runs) {
  const char* loss = runs[0].kind().traits.autograd ? "{:.4f}" : "{:.4g}";
  std::vector<std::tuple<std::string, std::string, const char*>> columns;
  for (const MetricInfo& metric : task_metrics(runs)) {
    if (metric.headline) columns.emplace_back(metric.title, metric.name, table_format(metric.style));
  }
  columns.insert(
      columns.end(),
      {{"Validation loss", "validation_loss", loss}, {"Training loss", "loss", loss}, {"Steps", "step", "{:.0f}"}});
  for (const auto& [unit, title] : units_of(runs)) columns.emplace_back(title, unit, "{:.0f}");
  columns.insert(
      columns.end(),
      {{"Seconds", "seconds", "{:.1f}"}, {"Ranks", "ranks", "{:.0f}"}, {"Bytes sent", "bytes_sent", "{:.3g}"}});
  std::erase_if(columns, [&](const auto& column) { return !any_has(runs, std::get<1>(column)); });
  Rows rows = {{"Run", "Optimizer"}};
  for (const auto& column : columns) rows[0].push_back(std::get<0>(column));
  rows[0].emplace_back("Stopped by");
  for (const ShownRun& run : runs) {
    const Json& reason = io::member(run.result, "stop_reason");
    rows.push_back({run.name, run.setting("optimizer.name")});
    for (const auto& [title, metric, format] : columns) rows.back().push_back(run.last(metric, format));
    rows.back().push_back(reason.is_string() ? reason.get<std::string>() : "unfinished");
  }
  return report::table(rows);
}

/// How a chart's vertical axis runs.
enum class Scale : uint8_t { kLogarithmic, kFromZero, kWhole, kLate };

/// A loss that autograd records is a noisy mean, whose late values matter. A flat one falls by orders of magnitude,
/// unless it is an energy, which may be negative.
Scale scale_of_loss(const TaskKind& kind) {
  return kind.traits.autograd || !kind.traits.held_out ? Scale::kLate : Scale::kLogarithmic;
}

Scale scale_of(const MetricInfo& metric, const TaskKind& kind) {
  if (metric.style == MetricInfo::Style::kSmall) return Scale::kLogarithmic;
  if (metric.style == MetricInfo::Style::kNumber) return Scale::kWhole;
  return kind.traits.autograd ? Scale::kFromZero : Scale::kLate;
}

/// A line for each run, of the metric y against x. It is empty if no run has the metric.
std::string chart(const std::vector<ShownRun>& runs, const std::string& title, const std::string& x,
                  const std::string& y, Scale scale) {
  if (!any_has(runs, y)) return "";
  report::LineChart chart{
      .title = title,
      .axis = x == "step" ? "steps" : (x == "work" ? "gradients of the finest level" : "seconds of training"),
      .from_zero = scale == Scale::kFromZero,
      .whole = scale == Scale::kWhole,
      .logarithmic = scale == Scale::kLogarithmic};
  for (const ShownRun& run : runs) chart.lines.push_back({run.name, run.points(x, y)});
  const auto is_drawn = [&](const auto& line) {
    return !chart.logarithmic || std::ranges::any_of(line.points, [](const auto& point) { return point.second > 0; });
  };
  return std::ranges::any_of(chart.lines, is_drawn) ? report::line_chart(chart) : "";
}

/// For training and on fresh points, if there is one run.
std::string terms(const std::vector<ShownRun>& runs, const std::string& legend) {
  std::string figures;
  for (const std::string& name : metrics_under(runs, "loss.")) {
    const report::LineChart both{.title = name,
                                 .axis = "steps",
                                 .lines = {{"training", runs[0].points("step", "loss." + name)},
                                           {"validation", runs[0].points("step", "validation_loss." + name)}},
                                 .logarithmic = true};
    figures +=
        runs.size() == 1 ? report::line_chart(both) : chart(runs, name, "step", "loss." + name, Scale::kLogarithmic);
  }
  return report::panels("Mean square of each term",
                        runs.size() == 1 ? report::line_legend({"training", "validation"}) : legend, figures);
}

std::string levels(const std::vector<ShownRun>& runs) {
  Rows rows = {{"Run", "Level", "Gradients", "Work, in finest gradients", "Visits admitted", "Visits refused"}};
  for (const ShownRun& run : runs) {
    const auto add = [&](const std::string& name, const std::string& prefix, const char* work) {
      rows.push_back({run.name, name});
      for (const char* count : {"gradients", work, "admitted", "refused"})
        rows.back().push_back(prefix.empty() && count[0] != 'g' ? "" : run.last(prefix + count, "{:.0f}"));
    };
    const bool split = !run.last("subdomains.work", "{}").empty();
    if (split || !run.last("level1.work", "{}").empty()) add("finest", "", "gradients");
    for (int i = 1; !run.last(fmt::format("level{}.work", i), "{}").empty(); ++i)
      add(std::to_string(i), fmt::format("level{}.", i), "work");
    if (split) add("subdomains", "subdomains.", "work");
  }
  return rows.size() == 1 ? "" : fmt::format("<h2>Levels</h2><div class=\"scrolls\">{}</div>", report::table(rows));
}

/// Where each rank's time went, and what it sent.
std::string ranks(const ShownRun& run, bool alone) {
  report::Chart time{.title = "Time", .axis = "rank", .series = {{"computing"}, {"waiting"}}, .unit = " s"};
  report::Chart traffic{.title = "Sent", .axis = "rank", .series = {{"sent"}}, .unit = " MB"};
  Rows rows = {{"Rank", "Computing", "Waiting", "Sent", "Weights, gradients and state", "Peak memory"}};
  std::set<int64_t> numbers;
  for (const std::string& name : metrics_under({run}, "rank")) {
    if (name.ends_with(".compute")) numbers.insert(std::strtoll(name.c_str(), nullptr, 10));
  }
  for (const int64_t number : numbers) {
    const auto last = [&](const char* what) {
      const auto all = run.points("step", fmt::format("rank{}.{}", number, what));
      return all.empty() ? 0 : all.back().second;
    };
    const auto size = [&](const char* what) { return last(what) > 0 ? size_text(std::llround(last(what))) : ""; };
    rows.push_back({std::to_string(number), fmt::format("{:.2f} s", last("compute")),
                    fmt::format("{:.2f} s", last("waiting")), size("bytes_sent"), size("state_bytes"),
                    size("peak_bytes")});
    for (report::Chart* chart : {&time, &traffic}) chart->categories.push_back(std::to_string(number));
    time.series[0].values.emplace_back(last("compute"));
    time.series[1].values.emplace_back(last("waiting"));
    traffic.series[0].values.emplace_back(last("bytes_sent") / 1e6);
  }
  if (numbers.empty()) return "";
  return report::panels(alone ? "Ranks" : "Ranks of " + run.name, "",
                        report::column_chart(time) + report::column_chart(traffic)) +
         fmt::format("<div class=\"scrolls\">{}</div>", report::table(rows));
}

std::string task_part(const ShownRun& run, bool alone) {
  return run.kind().report ? run.kind().report(run.folder, run.settings, alone ? "" : " of " + run.name) : "";
}

/// Of several runs, only the keys in which they differ.
std::string settings_table(const std::vector<ShownRun>& runs) {
  std::set<std::string> keys;
  Rows rows = {{"Key"}};
  for (const ShownRun& run : runs) {
    rows[0].push_back(run.name);
    for (const auto& [key, value] : run.settings) keys.insert(key);
  }
  for (const std::string& key : keys) {
    std::vector<std::string> row = {key};
    for (const ShownRun& run : runs) row.push_back(run.setting(key));
    if (runs.size() == 1 ? !row[1].empty() : std::set(row.begin() + 1, row.end()).size() > 1) rows.push_back(row);
  }
  return fmt::format("<details><summary>{}</summary><div class=\"scrolls\">{}</div></details>\n",
                     runs.size() == 1 ? "Settings" : "Settings that differ", report::table(rows));
}

}  // namespace

std::string training_html(const std::vector<fs::path>& folders) {
  const std::vector<ShownRun> runs = read_runs(folders);
  std::vector<std::string> names;
  names.reserve(runs.size());
  for (const ShownRun& run : runs) names.push_back(run.name);
  const std::string legend = runs.size() > 1 ? report::line_legend(names) : "";
  const TaskKind& kind = runs[0].kind();
  std::string scores, losses;
  for (const MetricInfo& metric : task_metrics(runs)) {
    if (metric.style == MetricInfo::Style::kCount || metric.title.empty()) continue;
    const bool timed = metric.headline && metric.style != MetricInfo::Style::kPrecise;
    const Scale scale = scale_of(metric, kind);
    scores += chart(runs, metric.title, timed && any_has(runs, "admitted") ? "work" : "step", metric.name, scale);
    if (timed) scores += chart(runs, metric.title, "seconds", metric.name, scale);
  }
  for (const auto& [title, metric] : {std::pair{"Validation", "validation_loss"}, {"Training", "loss"}}) {
    for (const char* x : {"step", "seconds"}) losses += chart(runs, title, x, metric, scale_of_loss(kind));
  }
  const Scale of_steps = kind.traits.autograd ? Scale::kFromZero : Scale::kLogarithmic;
  std::string steps = chart(runs, "Learning rate", "step", "lr", Scale::kFromZero);
  steps += chart(runs, "Damping", "step", "damping", of_steps);
  steps += chart(runs, "Gradient norm, before clipping", "step", "grad_norm", of_steps);
  for (const auto& [unit, title] : units_of(runs))
    steps += chart(runs, title + " a second", "step", unit + "_per_second", of_steps);
  std::string text;
  for (const ShownRun& run : runs) {
    const Json& verdict = io::member(run.result, "verdict");
    if (!verdict.is_string() || verdict.get<std::string>().empty()) continue;
    text += fmt::format("<p><strong>{}</strong></p>",
                        report::escape((runs.size() > 1 ? run.name + ". " : "") + verdict.get<std::string>()));
  }
  text += fmt::format("<div class=\"scrolls\">{}</div>", summary(runs));
  for (const ShownRun& run : runs) text += task_part(run, runs.size() == 1);
  std::string shares;
  for (const ShownRun& run : runs) shares += ranks(run, runs.size() == 1);
  return text + report::panels("Progress", legend, scores) + levels(runs) + report::panels("Loss", legend, losses) +
         terms(runs, legend) + shares + report::panels("Steps", legend, steps) + settings_table(runs);
}

}  // namespace training

fs::path write_report(const ReportOptions& options) {
  require(!options.runs.empty(), "name at least one run's folder");
  const std::string body = training::training_html(options.runs);
  fs::path page = options.output;
  if (page.empty()) page = (options.runs.size() == 1 ? options.runs[0] : fs::path()) / "report.html";
  const bool own = options.output.empty() && options.runs.size() == 1;  // Only a run's own page is renewed unasked.
  if (own && report::is_page(page)) outputs::stamp_file(page, "report");
  outputs::OutputFile(page, "report", options.runs, options.force || own, report::is_page)
      .write(report::page(options.runs.size() == 1 ? "Training run" : "Training runs", body));
  return page;
}

}  // namespace palmette
