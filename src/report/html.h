// Pieces of self-contained pages: no scripts, and nothing fetched. Every argument is text unless it is called `html`.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace palmette::report {

std::string escape(std::string_view text);

struct ChartSeries {
  std::string name;
  std::vector<std::optional<double>> values;  ///< One for each category.
  bool muted = false;                         ///< A baseline, drawn in grey.
};

struct Chart {
  std::string title;
  std::string axis;  ///< What the categories are.
  std::vector<std::string> categories;
  std::vector<ChartSeries> series;
  std::string unit;  ///< Follows each value.
  bool wide = false;
  bool stacked = false;
};

/// Grouped or stacked columns from zero, as a figure with a legend.
std::string column_chart(const Chart& chart);

struct Line {
  std::string name;
  std::vector<std::pair<double, double>> points;  ///< By rising x.
};

struct LineChart {
  std::string title;
  std::string axis;
  std::vector<Line> lines;
  bool from_zero = false;    ///< If not, the first tenth of the x axis may run off the top,
  bool whole = false;        ///< unless this is set. The x axis then starts where the lines do.
  bool logarithmic = false;  ///< Values that are not positive are left out.
  bool doubling = false;     ///< The x axis goes by powers of 2.
};

/// A figure without a legend: line_legend serves all the charts that have the same lines.
std::string line_chart(const LineChart& chart);
std::string line_legend(const std::vector<std::string>& names);

/// Bars along a time axis, in rows, as for a pipeline's schedule.
struct Timetable {
  struct Bar {
    double start, end;  ///< In seconds.
    size_t kind;
    std::string label;  ///< Shown if it fits.
  };

  std::vector<std::string> kinds;
  std::vector<std::vector<Bar>> rows;
};

/// A numbered row of bars for each, as a figure with a legend.
std::string timetable(const Timetable& chart);

/// Figures side by side under a heading, or nothing if there are none.
std::string panels(const std::string& heading, const std::string& legend_html, const std::string& figures_html);

/// Returns an HTML table, whose first row is the header.
std::string table(const std::vector<std::vector<std::string>>& rows);

std::string page(std::string_view title, std::string_view body_html);

/// Whether the file begins as every page does.
bool is_page(const std::filesystem::path& file);

}  // namespace palmette::report
