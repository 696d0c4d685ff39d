#include "domains/language/rounding/compress_report.h"

#include <fmt/ranges.h>

#include "core/text.h"
#include "io/text/encoding.h"
#include "report/html.h"
#include "verbs/verb.h"

namespace palmette::language {
namespace {

using io::Json;
using verbs::Rows;

double figure(const Json& object, const char* key) { return io::value_or<double>(object, key, INFINITY); }

Rows quality_rows(const Json& record) {
  Rows rows = {{"text", "KL", "same top token", "perplexity", "dense perplexity", "KL of plain rounding"}};
  for (const Json& text : record["texts"]) {
    rows.push_back({text["kind"], fmt::format("{:.3g}", figure(text, "kl")),
                    fmt::format("{:.1f}%", 100 * figure(text, "same_top_token")),
                    fmt::format("{:.2f}", figure(text, "perplexity")),
                    fmt::format("{:.2f}", figure(text, "dense_perplexity")),
                    fmt::format("{:.3g}", figure(text, "plain_kl"))});
  }
  return rows;
}

Rows size_rows(const Json& record) {
  const auto bits = [&](const char* key) {
    return fmt::format("{:.2f}", 8 * figure(record, key) / figure(record["model"], "parameters"));
  };
  const auto rate = [&](const char* key) {
    return record[key].is_null() ? "not timed" : fmt::format("{:.1f}", figure(record, key));
  };
  Rows rows = {{"", "dense", "compressed"},
               {"size", size_text(record["dense_bytes"]), size_text(record["bytes"])},
               {"bits a weight", bits("dense_bytes"), bits("bytes")}};
  if (!record["tokens_per_second"].is_null())
    rows.push_back({"tokens a second", rate("dense_tokens_per_second"), rate("tokens_per_second")});
  return rows;
}

/// Sums over some layers.
struct Spending {
  void add(const Json& layer) {
    weights += figure(layer, "weights");
    bytes += figure(layer, "bytes");
    kl += figure(layer, "estimated_kl");
    types[layer["type"]] += figure(layer, "weights");
  }

  [[nodiscard]] std::string shares() const {
    std::vector<std::string> parts;
    parts.reserve(types.size());
    for (const auto& [type, own] : types)
      parts.push_back(types.size() == 1 ? type : fmt::format("{:.2g}% {}", std::min(99.0, 100 * own / weights), type));
    return fmt::to_string(fmt::join(parts, ", "));
  }

  double weights = 0, bytes = 0, kl = 0;
  std::map<std::string, double> types;
};

std::vector<std::string> layer_kinds(const Json& record) {
  std::vector<std::string> kinds;
  for (const Json& layer : record["layers"]) {
    if (std::ranges::count(kinds, layer["kind"].get<std::string>()) == 0) kinds.push_back(layer["kind"]);
  }
  return kinds;
}

Rows spending_rows(const Json& record) {
  std::map<std::string, Spending> by_kind;
  Spending all;
  for (const Json& layer : record["layers"]) {
    by_kind[layer["kind"]].add(layer);
    all.add(layer);
  }
  Rows rows = {{"layers", "size", "bits a weight", "share of the KL", "types"}};
  for (const std::string& kind : layer_kinds(record)) {
    const Spending& own = by_kind[kind];
    rows.push_back({kind, size_text(std::llround(own.bytes)), fmt::format("{:.2f}", 8 * own.bytes / own.weights),
                    fmt::format("{:.0f}%", all.kl > 0 ? 100 * own.kl / all.kl : 0), own.shares()});
  }
  rows.push_back({"all else", size_text(std::llround(figure(record, "bytes") - all.bytes)), "", "", ""});
  return rows;
}

std::string bits_by_block(const Json& record) {
  std::string panels;
  for (const std::string& kind : layer_kinds(record)) {
    std::map<int64_t, Spending> blocks;
    for (const Json& layer : record["layers"]) {
      if (layer["kind"] == kind && layer["block"] >= 0) blocks[layer["block"]].add(layer);
    }
    report::Chart chart{.title = kind, .axis = "block", .series = {{.name = "bits a weight"}}};
    for (const auto& [block, own] : blocks) {
      chart.categories.push_back(std::to_string(block));
      chart.series[0].values.emplace_back(8 * own.bytes / own.weights);
    }
    if (!blocks.empty()) panels += report::column_chart(chart);
  }
  return report::panels("Bits a weight in each block", "", panels);
}

std::string judged_on(const Json& record) {
  const std::string file = io::text_of(record["evaluation"], "file"),
                    fitted = io::text_of(record["calibration"], "file");
  return fmt::format(
      "{} tokens {}", record["tokens"].get<int64_t>(),
      !file.empty() ? "of " + file : (fitted.empty() ? "that the dense model wrote" : "held out from " + fitted));
}

std::string quality_section(const Json& record) {
  report::Chart chart{.title = "KL divergence from the dense model",
                      .axis = "text",
                      .series = {{.name = "compressed"}, {.name = "plain rounding", .muted = true}},
                      .wide = true};
  for (const Json& text : record["texts"]) {
    chart.categories.push_back(text["kind"]);
    chart.series[0].values.emplace_back(figure(text, "kl"));
    chart.series[1].values.emplace_back(figure(text, "plain_kl"));
  }
  return "<h2>Quality</h2><p>None of these texts was fitted. The dense model itself wrote any prose, code or chat. "
         "Plain rounding takes the nearest values of the same types, and so has the same size.</p>" +
         report::column_chart(chart) + report::table(quality_rows(record));
}

std::string answers_section(const Json& record) {
  std::string html =
      "<h2>Answers</h2><p>The likeliest continuations. After one differing token they go their own ways.</p>";
  for (const Json& answer : record["answers"]) {
    const auto side = [&](const char* key) {
      return fmt::format(R"(<div><b>{}</b><p style="white-space:pre-wrap">{}</p></div>)", key,
                         report::escape(io::text_of(answer, key)));
    };
    html += fmt::format(R"(<h3>{}</h3><div class="panels">{}{}</div>)", report::escape(io::text_of(answer, "prompt")),
                        side("dense"), side("compressed"));
  }
  return html;
}

std::string settings_section(const Json& record) {
  Rows layers = {{"Layer", "Type", "Size", "Estimated KL"}}, settings = {{"Setting", "Value"}};
  for (const Json& layer : record["layers"])
    layers.push_back({layer["name"], layer["type"], size_text(layer["bytes"]),
                      fmt::format("{:.2g}", figure(layer, "estimated_kl"))});
  for (const char* part : {"model", "settings", "calibration", "evaluation", "stage_seconds"}) {
    const Json flat = record[part].flatten();
    for (const auto& item : flat.items()) {
      if (!item.value().is_null())
        settings.push_back(
            {part + item.key(), item.value().is_string() ? item.value().get<std::string>() : item.value().dump()});
    }
  }
  return fmt::format(
      "<details><summary>Layers</summary>{}</details><details><summary>Settings and data</summary>{}</details>",
      report::table(layers), report::table(settings));
}

/// The start of a text on one line, without control characters.
std::string one_line(const std::string& text) {
  constexpr size_t kLongest = 100;
  std::string line = text;
  std::ranges::replace_if(line, [](unsigned char c) { return c < ' ' || c == 0x7F; }, ' ');
  line = trimmed(line);
  return line.size() <= kLongest ? line : line.substr(0, io::valid_utf8_prefix(line.substr(0, kLongest))) + "...";
}

}  // namespace

fs::path report_path(const fs::path& output) {
  return lower_case(output.extension().string()) == ".gguf" ? fs::path(output.string() + ".html")
                                                            : output / "report.html";
}

std::string compress_report(const Json& record) {
  const std::string opening = fmt::format(
      R"(<p><strong>{}</strong></p><div class="cards"><div><b>{}</b>of {}</div><div><b>{:.2f}</b>bits a weight</div>)"
      R"(<div><b>{:.3g}</b>KL divergence</div><div><b>{:.0f} s</b>in all</div></div><p>The divergence is on {}.</p>)",
      report::escape(io::text_of(record, "verdict")), size_text(record["bytes"]), size_text(record["dense_bytes"]),
      figure(record, "bits_per_weight"), figure(record, "kl"), figure(record, "seconds"),
      report::escape(judged_on(record)));
  return report::page("Compressing " + record["model"]["name"].get<std::string>(),
                      opening + quality_section(record) + answers_section(record) + "<h2>Size and speed</h2>" +
                          report::table(size_rows(record)) +
                          "<h2>Where the bits went</h2><p>The shares of the divergence are estimates, by which a "
                          "budget chooses the types.</p>" +
                          report::table(spending_rows(record)) + bits_by_block(record) + settings_section(record));
}

std::string compress_summary(const Json& record, const fs::path& output) {
  const Json& answer = record["answers"].back();
  const Rows shown = {{"prompt", one_line(answer["prompt"])},
                      {"dense", one_line(answer["dense"])},
                      {"compressed", one_line(answer["compressed"])}};
  const double sparsity = io::value_or(record["settings"], "sparsity", 0.0);
  const Rows run = {{"scored on", judged_on(record)},
                    {"method", io::text_of(record["settings"], "method") +
                                   (sparsity > 0 ? fmt::format(", with {:.0f}% zeros", 100 * sparsity) : "")},
                    {"time", fmt::format("{:.1f} s", figure(record, "seconds"))},
                    {"model", output.string()},
                    {"report", report_path(output).string()}};
  std::string text = io::text_of(record, "verdict") + "\n";
  for (const Rows& rows : {size_rows(record), quality_rows(record), spending_rows(record), shown, run})
    text += "\n" + verbs::aligned(rows);
  return text;
}

}  // namespace palmette::language
