#include "jobs/train_report.h"

#include <set>

#include "jobs/html.h"
#include "jobs/option_json.h"
#include "jobs/run_folder.h"
#include "palmette/jobs/train.h"

namespace palmette {
namespace jobs {
namespace {

using io::Json;
using Rows = std::vector<std::vector<std::string>>;

struct Run {
  std::string name;
  Settings settings;
  Json result;
  std::vector<Json> metrics;

  [[nodiscard]] std::vector<std::pair<double, double>> points(const std::string& x, const std::string& y) const {
    const auto plottable = [](const Json& value) { return value.is_number() && std::abs(value.get<double>()) < 1e100; };
    std::vector<std::pair<double, double>> found;
    for (const Json& row : metrics) {
      if (plottable(io::member(row, x)) && plottable(io::member(row, y))) found.emplace_back(row[x], row[y]);
    }
    return found;
  }

  [[nodiscard]] std::string last(const std::string& metric, int decimals) const {
    const auto all = points("step", metric);
    return all.empty() ? "" : fmt::format("{:.{}f}", all.back().second, decimals);
  }

  [[nodiscard]] std::string setting(const std::string& key) const {
    return settings.contains(key) ? settings.at(key) : "";
  }
};

/// Each is called by its folder's name, or by the path as given if two names are the same.
std::vector<Run> read_runs(const std::vector<fs::path>& folders) {
  std::vector<Run> runs;
  std::set<std::string> names;
  for (const fs::path& folder : folders) {
    const Json record = read_run_record(folder);
    runs.push_back({fs::canonical(folder).filename(), as_settings(io::member(record, "settings")),
                    io::member(record, "result"), read_metrics(folder)});
    names.insert(runs.back().name);
  }
  for (size_t i = 0; i < runs.size() && names.size() < runs.size(); ++i) runs[i].name = folders[i];
  return runs;
}

std::string summary(const std::vector<Run>& runs) {
  Rows rows = {{"Run", "Optimizer", "Validation loss", "Training loss", "Steps", "Tokens", "Seconds", "Stopped by"}};
  for (const Run& run : runs) {
    const Json& reason = io::member(run.result, "stop_reason");
    rows.push_back({run.name, run.setting("optimizer.name"), run.last("validation_loss", 4), run.last("loss", 4),
                    run.last("step", 0), run.last("tokens", 0), run.last("seconds", 1),
                    reason.is_string() ? reason.get<std::string>() : "unfinished"});
  }
  return html::table(rows);
}

std::string chart(const std::vector<Run>& runs, const std::string& title, const std::string& x, const std::string& y) {
  html::LineChart chart{
      .title = title, .axis = x == "step" ? "steps" : "seconds of training", .from_zero = !y.ends_with("loss")};
  for (const Run& run : runs) chart.lines.push_back({run.name, run.points(x, y)});
  return html::line_chart(chart);
}

/// Of several runs, only the keys in which they differ.
std::string settings_table(const std::vector<Run>& runs) {
  std::set<std::string> keys;
  Rows rows = {{"Key"}};
  for (const Run& run : runs) {
    rows[0].push_back(run.name);
    for (const auto& [key, value] : run.settings) keys.insert(key);
  }
  for (const std::string& key : keys) {
    std::vector<std::string> row = {key};
    for (const Run& run : runs) row.push_back(run.setting(key));
    if (runs.size() == 1 ? !row[1].empty() : std::set(row.begin() + 1, row.end()).size() > 1) rows.push_back(row);
  }
  return fmt::format("<details><summary>{}</summary><div class=\"scrolls\">{}</div></details>\n",
                     runs.size() == 1 ? "Settings" : "Settings that differ", html::table(rows));
}

}  // namespace

std::string training_html(const std::vector<fs::path>& folders) {
  const std::vector<Run> runs = read_runs(folders);
  std::vector<std::string> names;
  names.reserve(runs.size());
  for (const Run& run : runs) names.push_back(run.name);
  const std::string legend = runs.size() > 1 ? html::line_legend(names) : "";
  std::string text =
      fmt::format("<div class=\"scrolls\">{}</div><h2>Loss</h2>{}<div class=\"panels\">", summary(runs), legend);
  for (const auto& [title, metric] : {std::pair{"Validation", "validation_loss"}, {"Training", "loss"}}) {
    for (const char* x : {"step", "seconds"}) text += chart(runs, title, x, metric);
  }
  text += fmt::format("</div><h2>Steps</h2>{}<div class=\"panels\">", legend);
  for (const auto& [title, metric] : {std::pair{"Learning rate", "lr"},
                                      {"Gradient norm, before clipping", "grad_norm"},
                                      {"Tokens a second", "tokens_per_second"}}) {
    text += chart(runs, title, "step", metric);
  }
  return text + "</div>" + settings_table(runs);
}

}  // namespace jobs

fs::path write_report(const ReportOptions& options) {
  require(!options.runs.empty(), "name at least one run's folder");
  const std::string body = jobs::training_html(options.runs);
  fs::path page = options.output;
  if (page.empty()) page = (options.runs.size() == 1 ? options.runs[0] : fs::path()) / "report.html";
  require(!fs::is_directory(page), "{} is a folder. Name the page, such as {}.", page.string(),
          (page / "report.html").string());
  // Only a run's own page is renewed unasked.
  const bool own = options.output.empty() && options.runs.size() == 1;
  require(options.force || own || !fs::exists(page),
          "{} already exists. Choose another with -o, or replace it with --force.", page.string());
  if (page.has_parent_path()) fs::create_directories(page.parent_path());
  write_file_atomically(page, jobs::html::page(options.runs.size() == 1 ? "Training run" : "Training runs", body));
  return page;
}

}  // namespace palmette
