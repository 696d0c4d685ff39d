#include "domains/language/compress/prune_report.h"

#include <fmt/ranges.h>

#include "compress/blocks/prune_state.h"
#include "core/text.h"
#include "report/html.h"

namespace palmette::language {
namespace {

using io::Json;
using Layers = std::vector<compress::LayerRecord>;

double percent_zeros(const compress::LayerRecord& layer) {
  return 100 * static_cast<double>(layer.zeros) / static_cast<double>(layer.weights);
}

std::vector<std::string> kinds_of(const Layers& layers) {
  std::vector<std::string> kinds;
  for (const compress::LayerRecord& layer : layers) {
    if (std::ranges::count(kinds, layer.kind) == 0) kinds.push_back(layer.kind);
  }
  return kinds;
}

report::Chart by_block(const Layers& layers, bool wide) {
  report::Chart chart{.axis = "block", .unit = "%", .wide = wide};
  for (int64_t block = 0; block <= layers.back().block; ++block) chart.categories.push_back(std::to_string(block));
  return chart;
}

/// For each block, the value of its layer of that kind, or the mean over its experts.
report::ChartSeries series_of(const Layers& layers, const std::string& kind, const std::string& name,
                              double (*value)(const compress::LayerRecord&)) {
  report::ChartSeries series{.name = name, .values = std::vector<std::optional<double>>(layers.back().block + 1)};
  std::vector<double> counts(series.values.size());
  for (const compress::LayerRecord& layer : layers) {
    if (layer.kind != kind || std::isnan(value(layer))) continue;
    series.values[layer.block] =
        std::lerp(series.values[layer.block].value_or(0), value(layer), 1 / ++counts[layer.block]);
  }
  return series;
}

std::string pruning_summary(const Json& record) {
  const auto number = [&](const char* key) { return record[key].is_number() ? record[key].get<double>() : INFINITY; };
  return fmt::format(
      R"(<p><strong>{}</strong></p><p>{}</p><div class="cards"><div><b>{:.1f}%</b>of the pruned layers removed</div><div><b>{:.2f}</b>dense perplexity</div>)"
      R"(<div><b>{:.2f}</b>pruned perplexity</div><div><b>{:.0f} s</b>in all</div></div><p>Perplexity on {}.</p>)",
      report::escape(io::text_of(record, "verdict")), report::escape(method_text(record)), 100 * number("sparsity"),
      number("dense_perplexity"), number("perplexity"), number("seconds"), report::escape(scored_text(record)));
}

std::string size_and_speed(const Json& record) {
  if (!record.contains("bytes")) return "";
  const auto compared = [&](const std::string& key, const char* title, const char* unit, double scale) {
    const auto scaled = [&](const std::string& name) {
      return record[name].is_null() ? std::nullopt : std::optional(record[name].get<double>() * scale);
    };
    return report::column_chart({.title = title,
                                 .axis = "model",
                                 .categories = {"dense", "pruned"},
                                 .series = {{.name = title, .values = {scaled("dense_" + key), scaled(key)}}},
                                 .unit = unit});
  };
  std::vector<std::vector<std::string>> rows = {{"", "Dense", "Pruned"}};
  std::ranges::move(size_and_speed_rows(record), std::back_inserter(rows));
  const auto threads = record["threads"].get<int>();
  return fmt::format(
      R"(<h2>Size and speed</h2><p>Weights on disk, and greedy decoding of one sequence on {} CPU thread{}.</p><div class="panels">{}{}</div>{})",
      threads, threads == 1 ? "" : "s", compared("bytes", "size", " MB", 1e-6),
      compared("tokens_per_second", "tokens a second", "", 1), report::table(rows));
}

std::string errors(const Layers& layers, const std::string& method) {
  std::string panels;
  for (const std::string& kind : kinds_of(layers)) {
    report::Chart chart = by_block(layers, false);
    chart.title = kind;
    chart.series = {
        series_of(layers, kind, method, [](const compress::LayerRecord& layer) { return 100 * layer.error; }),
        series_of(layers, kind, "Wanda mask",
                  [](const compress::LayerRecord& layer) { return 100 * layer.wanda_error; })};
    chart.series[1].muted = true;
    panels += report::column_chart(chart);
  }
  return "<h2>Error per layer</h2><p>Squared error of each layer's output on held-out windows, as a share of the dense "
         "output, before any recovery. Lower is better.</p><div class=\"panels\">" +
         panels + "</div>";
}

std::string recovery(const Layers& layers, const std::vector<compress::RecoveryRecord>& blocks) {
  if (blocks.empty()) return "";
  report::Chart chart = by_block(layers, true);
  const std::vector<std::optional<double>> none(chart.categories.size());
  chart.series = {{.name = "after the fit", .values = none}, {.name = "before", .values = none, .muted = true}};
  for (const compress::RecoveryRecord& block : blocks) {
    chart.series[0].values[block.block] = 100 * block.loss_after;
    chart.series[1].values[block.block] = 100 * block.loss_before;
  }
  return "<h2>Block recovery</h2><p>Error against the dense model after each block, on held-out windows. It includes "
         "what the earlier blocks hand on, and is taken before attention's spread is restored.</p>" +
         report::column_chart(chart);
}

std::string sparsities(const Layers& layers) {
  report::Chart chart = by_block(layers, true);
  for (const std::string& kind : kinds_of(layers)) chart.series.push_back(series_of(layers, kind, kind, percent_zeros));
  return "<h2>Sparsity per layer</h2><p>Embeddings, the output layer, norms and biases stay dense.</p>" +
         report::column_chart(chart);
}

std::string times(const Json& stages) {
  report::Chart chart{.axis = "stage", .series = {{.name = "time"}}, .unit = " s", .wide = true};
  for (const char* stage :
       {"files", "calibration", "statistics", "solve", "recovery", "forward", "report", "scoring"}) {
    if (!stages.contains(stage)) continue;
    chart.categories.emplace_back(stage);
    chart.series[0].values.emplace_back(stages[stage].get<double>());
  }
  return "<h2>Time per stage</h2>" + report::column_chart(chart);
}

std::string details(const Json& record, const Layers& layers) {
  const auto shown = [](double error) {
    return std::isnan(error) ? "not reached" : fmt::format("{:.3g}%", 100 * error);
  };
  std::vector<std::vector<std::string>> rows = {{"Layer", "Zeros", "Error", "Wanda's error", "Solved in", "Notes"}};
  for (const compress::LayerRecord& layer : layers) {
    rows.push_back({layer.name, fmt::format("{:.2f}%", percent_zeros(layer)), shown(layer.error),
                    shown(layer.wanda_error), fmt::format("{:.2f} s", layer.seconds),
                    fmt::to_string(fmt::join(layer.notes, "; "))});
  }
  std::vector<std::vector<std::string>> settings = {{"Setting", "Value"}};
  for (const char* part : {"model", "settings", "calibration", "evaluation"}) {
    const Json flat = record[part].flatten();
    for (const auto& item : flat.items()) {
      if (item.value().is_null()) continue;
      settings.push_back(
          {part + item.key(), item.value().is_string() ? item.value().get<std::string>() : item.value().dump()});
    }
  }
  const auto noted =
      std::ranges::count_if(layers, [](const compress::LayerRecord& layer) { return !layer.notes.empty(); });
  return fmt::format(
      "<details><summary>Layers{}</summary>{}</details><details><summary>Settings and data</summary>{}</details>",
      noted > 0 ? fmt::format(" ({} with notes)", noted) : "", report::table(rows), report::table(settings));
}

}  // namespace

std::vector<std::vector<std::string>> size_and_speed_rows(const Json& record) {
  if (!record.contains("bytes")) return {};
  const auto rate = [&](const char* key) {
    return record[key].is_null() ? "too large to time" : fmt::format("{:.1f}", record[key].get<double>());
  };
  return {{"size", size_text(record["dense_bytes"]), size_text(record["bytes"])},
          {"tokens a second", rate("dense_tokens_per_second"), rate("tokens_per_second")}};
}

std::string scored_text(const Json& record) {
  const std::string evaluated = io::text_of(record["evaluation"], "file");
  const std::string source =
      evaluated.empty() ? io::value_or<std::string>(record["calibration"], "file", "text that the dense model wrote")
                        : evaluated;
  return fmt::format("{} {}windows of {} tokens from {}", record["evaluation"]["windows"].get<int64_t>(),
                     evaluated.empty() ? "held-out " : "", record["settings"]["window"].get<int64_t>(), source);
}

std::string method_text(const Json& record) {
  const Json& settings = record["settings"];
  const std::string pattern = settings["pattern"];
  const std::string weights = io::text_of(record, "weights");
  const std::string packed = weights.empty() ? ", packed" : ", packed in " + weights;
  return fmt::format("{}{}, {}{}{}{}", settings["method"].get<std::string>(),
                     settings["recover"] ? " with block recovery" : "",
                     pattern == "row" || pattern == "matrix" ? "per " : "", pattern,
                     settings["allocation"] == "owl" ? ", OWL allocation" : "", record["packed"] ? packed : "");
}

std::string prune_report(const Json& record) {
  const auto layers = record["layers"].get<Layers>();
  return report::page("Pruning " + record["model"]["name"].get<std::string>(),
                      pruning_summary(record) + size_and_speed(record) + errors(layers, record["settings"]["method"]) +
                          recovery(layers, record["recovery"]) + sparsities(layers) + times(record["stage_seconds"]) +
                          details(record, layers));
}

}  // namespace palmette::language
