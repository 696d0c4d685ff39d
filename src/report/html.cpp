#include "report/html.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/file.h"

namespace palmette::report {
namespace {

constexpr std::string_view kOpening = R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>)";

constexpr std::string_view kStyle = R"(
:root { color-scheme: light dark; --ink: #1c2320; --soft: #5d6863; --line: #dfe4e1; --paper: #fff }
@media (prefers-color-scheme: dark) { :root { --ink: #e6ebe8; --soft: #9aa6a0; --line: #323a36; --paper: #151917 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1000px;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem } h2 { font-size: 1.15rem; margin: 2.2rem 0 .3rem } p { color: var(--soft); margin: .3rem 0 .8rem }
.cards, .panels, .screens { display: grid; gap: 1rem }
.cards { grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)); margin: 1.2rem 0 .6rem }
.panels { grid-template-columns: repeat(auto-fill, minmax(min(100%, 420px), 1fr)) }
.screens { grid-template-columns: repeat(auto-fill, minmax(220px, 1fr)) }
.cards div { border: 1px solid var(--line); border-radius: 8px; padding: .7rem 1rem; color: var(--soft) }
.cards b { display: block; font-size: 1.6rem; color: var(--ink) }
figure { margin: 0 } figcaption { font-size: 13px } figcaption b, figcaption span { margin-right: 1em; display: inline-block }
figcaption i { display: inline-block; width: .75em; height: .75em; margin-right: .35em; border-radius: 2px }
.legend span { margin-right: 1em; display: inline-block } .scrolls { overflow-x: auto; overflow-wrap: normal }
figure > svg { width: 100% } svg text { fill: var(--soft); font-size: 12px } svg line { stroke: var(--line) }
table { border-collapse: collapse; font-size: 13px; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25rem .8rem .25rem 0; border-bottom: 1px solid var(--line) }
summary { cursor: pointer; font-weight: 600; margin: 1rem 0 .4rem }
)";

/// The Okabe-Ito colours, which stay apart under colour blindness.
constexpr std::array<std::string_view, 7> kColours = {"#009e73", "#0072b2", "#e69f00", "#cc79a7",
                                                      "#56b4e9", "#d55e00", "#c9bd2b"};

std::string_view colour(const Chart& chart, size_t series) {
  return chart.series[series].muted ? "#a5aeaa" : kColours[series % kColours.size()];
}

/// 1, 2 or 5 times a power of ten, such that at most five steps reach `largest`.
double tick_step(double largest) {
  const double power = std::pow(10, std::floor(std::log10(largest / 5)));
  for (const double multiple : {1, 2, 5}) {
    if (5 * multiple * power >= largest) return multiple * power;
  }
  return 10 * power;
}

std::string key_of(std::string_view colour, const std::string& name) {
  return fmt::format(R"(<span><i style="background:{}"></i>{}</span>)", colour, escape(name));
}

std::string legend(const Chart& chart) {
  std::string text = chart.title.empty() ? "" : fmt::format("<b>{}</b>", escape(chart.title));
  for (size_t i = 0; i < chart.series.size() && chart.series.size() > 1; ++i)
    text += key_of(colour(chart, i), chart.series[i].name);
  return text;
}

/// When the colours run out, dashes tell the lines apart.
std::string stroke(size_t line) {
  constexpr std::array<std::string_view, 3> kDashes = {"none", "6 3", "2 2"};
  return fmt::format(R"(fill="none" stroke="{}" stroke-width="1.6" stroke-dasharray="{}")",
                     kColours[line % kColours.size()], kDashes[line / kColours.size() % kDashes.size()]);
}

/// Whole ticks that cover [least, most].
struct Scale {
  Scale(double least, double most, double least_step = 0)
      : step(std::max(least_step, tick_step(std::max({most - least, 1e-3 * std::abs(most), 1e-30})))),
        low(std::floor(least / step) * step),
        ticks(std::clamp(static_cast<int>(std::ceil((most - low) / step)), 1, 7)) {}

  [[nodiscard]] double share(double value) const { return (value - low) / (step * ticks); }
  [[nodiscard]] double at(int tick) const { return (std::round(low / step) + tick) * step + 0.0; }

  double step, low;
  int ticks;
};

/// The room left of a chart for the longest of its axis labels, at 12 px.
double label_margin(const std::vector<std::string>& labels) {
  return std::max(52.0, 10 + 7.7 * static_cast<double>(std::ranges::max(labels, {}, &std::string::size).size()));
}

/// A line and a label for each tick of a vertical axis, from its base to its top.
std::string vertical_axis(const std::vector<std::string>& labels, double left, double right, double base, double top) {
  std::string svg;
  for (size_t tick = 0; tick < labels.size(); ++tick) {
    svg += fmt::format(
        R"(<line x1="{0}" x2="{1}" y1="{2:.1f}" y2="{2:.1f}"/><text x="{0}" y="{2:.1f}" dx="-6" dy="4" text-anchor="end">{3}</text>)",
        left, right, base + (top - base) * static_cast<double>(tick) / static_cast<double>(labels.size() - 1),
        escape(labels[tick]));
  }
  return svg;
}

std::pair<Scale, Scale> scales_of(const LineChart& chart) {
  double left = HUGE_VAL, right = -HUGE_VAL, least = chart.from_zero ? 0 : HUGE_VAL, most = -HUGE_VAL;
  for (const Line& line : chart.lines) {
    if (line.points.empty()) continue;
    left = std::min(left, chart.whole ? line.points[0].first : 0);
    right = std::max(right, line.points.back().first);
    const bool all = chart.from_zero || chart.whole || chart.logarithmic || line.points.size() < 20;
    for (const auto& [x, y] : line.points) {
      least = std::min(least, y);
      if (all || x >= line.points.back().first / 10) most = std::max(most, y);
    }
  }
  if (!std::isfinite(most)) return {{0, 1}, {0, 1}};
  return {{left, right, chart.doubling ? 1.0 : 0}, {least, most, chart.logarithmic ? 1.0 : 0}};
}

LineChart with_exponents(LineChart chart) {
  for (Line& line : chart.lines) {
    std::erase_if(line.points, [&](const auto& point) { return chart.logarithmic && point.second <= 0; });
    for (auto& [x, y] : line.points) {
      if (chart.doubling) x = std::log2(x);
      if (chart.logarithmic) y = std::log10(y);
    }
  }
  return chart;
}

std::string power_of_two(double exponent) {
  constexpr std::array kPrefixes = {"", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"};
  const int prefix = exponent < 14 ? 0 : std::min(static_cast<int>(exponent) / 10, 6);
  return fmt::format("{:g}{}", std::exp2(exponent - 10 * prefix), kPrefixes[prefix]);
}

/// At most a few hundred points, each the mean of a run.
std::vector<std::pair<double, double>> thinned(const std::vector<std::pair<double, double>>& points) {
  const size_t run = points.size() / 300 + 1;
  std::vector<std::pair<double, double>> means((points.size() + run - 1) / run);
  for (size_t i = 0; i < points.size(); ++i) {
    const auto count = static_cast<double>(std::min(run, points.size() - i / run * run));
    means[i / run].first += points[i].first / count;
    means[i / run].second += points[i].second / count;
  }
  return means;
}

}  // namespace

std::string escape(std::string_view text) {
  std::string result;
  for (const char c : text) {
    const bool special = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    result += special ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return result;
}

std::string column_chart(const Chart& chart) {
  constexpr double kTop = 12;
  constexpr double kBase = 180;
  const double width = chart.wide ? 1000 : 490;
  double largest = 1e-9;
  for (size_t i = 0; i < chart.categories.size(); ++i) {
    double top = 0;
    for (const ChartSeries& series : chart.series)
      largest = std::max(largest, top = (chart.stacked ? top : 0) + series.values[i].value_or(0));
  }
  const double step = tick_step(largest);
  const double ticks = std::isfinite(largest) ? std::clamp(std::ceil(largest / step), 1.0, 6.0) : 1;
  const auto y_of = [&](double value) { return kBase - (kBase - kTop) * value / (ticks * step); };

  std::vector<std::string> labels;
  for (int tick = 0; tick <= static_cast<int>(ticks); ++tick)
    labels.push_back(fmt::format("{:g}{}", tick * step, chart.unit));
  const double margin = label_margin(labels);
  std::string svg = vertical_axis(labels, margin, width, kBase, kTop);
  const double slot = (width - margin) / static_cast<double>(chart.categories.size());
  const double abreast = chart.stacked ? 1 : static_cast<double>(chart.series.size());
  const double bar = std::min(chart.stacked ? 140.0 : 56.0, 0.8 * slot / abreast);
  const auto label_every = static_cast<size_t>(std::ceil(24 / slot));
  for (size_t i = 0; i < chart.categories.size(); ++i) {
    const double centre = margin + slot * (static_cast<double>(i) + 0.5);
    const std::string category = escape(chart.categories[i]);
    if (i % label_every == 0)
      svg += fmt::format(R"(<text x="{:.1f}" y="197" text-anchor="middle">{}</text>)", centre, category);
    double below = 0;
    for (size_t s = 0; s < chart.series.size(); ++s) {
      const std::optional<double> value = chart.series[s].values[i];
      if (!value) continue;
      svg += fmt::format(
          R"(<rect x="{:.1f}" y="{:.1f}" width="{:.2f}" height="{:.1f}" fill="{}"><title>{}, {} {}: {:.4g}{}</title></rect>)",
          centre + bar * ((chart.stacked ? 0 : static_cast<double>(s)) - abreast / 2), y_of(below + *value), 0.92 * bar,
          kBase - y_of(*value), colour(chart, s), escape(chart.series[s].name), escape(chart.axis), category, *value,
          escape(chart.unit));
      if (chart.stacked) below += *value;
    }
  }
  svg +=
      fmt::format(R"(<text x="{}" y="214" text-anchor="middle">{}</text>)", (margin + width) / 2, escape(chart.axis));
  return fmt::format("<figure><figcaption>{}</figcaption><svg viewBox=\"0 0 {} 220\" role=\"img\">{}</svg></figure>\n",
                     legend(chart), width, svg);
}

std::string line_chart(const LineChart& given) {
  const LineChart chart = with_exponents(given);
  const auto value_of = [&](double y) { return chart.logarithmic ? std::pow(10, y) : y; };
  constexpr double kRight = 464, kTop = 12, kHeight = 230;
  const auto [across, up] = scales_of(chart);
  std::vector<std::string> labels;
  for (int tick = 0; tick <= up.ticks; ++tick) labels.push_back(fmt::format("{:.6g}", value_of(up.at(tick))));
  const double margin = label_margin(labels), width = kRight - margin;
  std::string svg = vertical_axis(labels, margin, kRight, kTop + kHeight, kTop);
  for (int tick = 0; tick <= across.ticks; ++tick) {
    svg +=
        fmt::format(R"(<text x="{:.1f}" y="260" text-anchor="middle">{}</text>)", margin + width * tick / across.ticks,
                    chart.doubling ? power_of_two(across.at(tick)) : fmt::format("{:.6g}", across.at(tick)));
  }
  svg += fmt::format(R"(<text x="{}" y="277" text-anchor="middle">{}</text><svg x="{}" y="{}" width="{}" height="{}">)",
                     margin + width / 2, escape(chart.axis), margin - 4, kTop - 4, width + 8, kHeight + 8);
  for (size_t i = 0; i < chart.lines.size(); ++i) {
    const Line& line = chart.lines[i];
    std::string path;
    for (const auto& [x, y] : thinned(line.points)) {
      const double left = 4 + width * across.share(x), top = 4 + kHeight * (1 - std::min(up.share(y), 100.0));
      path += fmt::format("{:.1f},{:.1f} ", left, top);
      if (line.points.size() >= 20) continue;
      svg += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5" fill="{}"><title>{}: {:.4g}</title></circle>)",
                         left, top, kColours[i % kColours.size()], escape(line.name), value_of(y));
    }
    svg += fmt::format(R"(<polyline points="{}" {}><title>{}</title></polyline>)", path, stroke(i), escape(line.name));
  }
  return fmt::format(
      "<figure><figcaption><b>{}</b></figcaption><svg viewBox=\"0 0 490 283\" role=\"img\">{}</svg></svg></figure>\n",
      escape(chart.title), svg);
}

std::string line_legend(const std::vector<std::string>& names) {
  std::string text;
  for (size_t i = 0; i < names.size(); ++i)
    text += fmt::format(R"(<span><svg width="26" height="8"><path d="M0 4H22" {}/></svg>{}</span>)", stroke(i),
                        escape(names[i]));
  return fmt::format("<p class=\"legend\">{}</p>\n", text);
}

std::string timetable(const Timetable& chart) {
  constexpr double kLeft = 30, kWidth = 940;
  const double height = std::clamp(480.0 / static_cast<double>(chart.rows.size()), 3.0, 34.0);
  const double base = height * static_cast<double>(chart.rows.size());
  double last = 1e-12;
  std::vector<bool> used(chart.kinds.size());
  for (const auto& row : chart.rows) last = std::max(last, row.empty() ? 0 : row.back().end);
  std::string svg, keys;
  for (size_t i = 0; i < chart.rows.size(); ++i) {
    const double top = height * static_cast<double>(i);
    if (i % static_cast<size_t>(std::ceil(14 / height)) == 0)
      svg += fmt::format(R"(<text x="24" y="{:.1f}" text-anchor="end">{}</text>)", std::max(10.0, top + height / 2 + 3),
                         i);
    for (const auto& [start, end, kind, label] : chart.rows[i]) {
      const double left = kLeft + kWidth * start / last, width = kWidth * (end - start) / last;
      used[kind] = true;
      svg += fmt::format(R"(<rect x="{:.1f}" y="{:.1f}" width="{:.2f}" height="{:.1f}" fill="{}"/>)", left, top,
                         width - std::min(1.0, width / 8), 0.88 * height, kColours[kind % kColours.size()]);
      if (height >= 14 && width >= 8.0 * static_cast<double>(label.size()) + 2 && !label.empty())
        svg += fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="middle" style="fill:#fff">{}</text>)",
                           left + width / 2, top + height / 2 + 2, escape(label));
    }
  }
  const double step = tick_step(last);
  for (int tick = 0; tick * step <= last; ++tick)
    svg += fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="middle">{:g} s</text>)",
                       kLeft + kWidth * tick * step / last, base + 14, tick * step);
  for (size_t kind = 0; kind < used.size(); ++kind) {
    if (used[kind]) keys += key_of(kColours[kind % kColours.size()], chart.kinds[kind]);
  }
  return fmt::format(
      "<figure><figcaption>{}</figcaption><svg viewBox=\"0 0 1000 {:.0f}\" role=\"img\">{}</svg></figure>\n", keys,
      base + 20, svg);
}

std::string table(const std::vector<std::vector<std::string>>& rows) {
  std::string text = "<table>";
  for (size_t i = 0; i < rows.size(); ++i) {
    text += "<tr>";
    for (const std::string& cell : rows[i]) text += fmt::format("<{0}>{1}</{0}>", i == 0 ? "th" : "td", escape(cell));
    text += "</tr>\n";
  }
  return text + "</table>";
}

std::string page(std::string_view title, std::string_view body_html) {
  return fmt::format("{0}{1}</title><style>{2}</style></head>\n<body><h1>{1}</h1>\n{3}</body></html>\n", kOpening,
                     escape(title), kStyle, body_html);
}

std::string panels(const std::string& heading, const std::string& legend_html, const std::string& figures_html) {
  return figures_html.empty()
             ? ""
             : fmt::format("<h2>{}</h2>{}<div class=\"panels\">{}</div>", escape(heading), legend_html, figures_html);
}

bool is_page(const fs::path& file) {
  if (!fs::is_regular_file(file)) return false;
  const File opened(file, File::Mode::kRead);
  const std::shared_ptr<const char> bytes = opened.map(0, opened.size());
  const std::string_view head(bytes.get(), std::min<int64_t>(opened.size(), 1 << 16));
  return head.starts_with(kOpening) && head.find("<style>\n:root { color-scheme: light dark; --ink:") != head.npos;
}

}  // namespace palmette::report
