#pragma once

#include <functional>
#include <span>

#include "io/tables/row_scanner.h"

namespace palmette::io {

/// What a reader expects of a table, which helps to tell its header from its titles and its data.
struct TableKind {
  Content content = Content::kNumbers;
  /// Whether a cell is the name of a column that the reader knows. `alone` says that the table has no other column.
  std::function<bool(std::string_view cell, bool alone)> is_name = [](std::string_view, bool) { return false; };
  bool whole_lines = false;  ///< Each line is one cell, and there is no header.
};

enum class ColumnType : uint8_t { kEmpty, kNumbers, kWords };

/// The first rows of a table as one separator cuts them, and the columns that most of them have.
struct TableSample {
  struct Row {
    size_t line, next_line;
    std::vector<std::string> cells;
    bool marked = false;  ///< It starts as a comment does.
    bool quoted = false;

    [[nodiscard]] size_t extent() const;
    [[nodiscard]] size_t filled() const;
    [[nodiscard]] bool has_number() const;
  };

  /// The rows up to `header_line` are known to be no data.
  TableSample(std::string_view text, size_t first_line, char cut, const TableKind& kind, size_t header_line);

  /// How many of the row's cells in columns of numbers pass the test.
  [[nodiscard]] size_t count_among_numbers(const Row& row, const std::function<bool(std::string_view)>& test) const;
  /// The cells of a column, in the rows of the body below `line`.
  [[nodiscard]] Cells column_below(size_t column, size_t line) const;
  [[nodiscard]] bool has_numbers() const { return std::ranges::count(types, ColumnType::kNumbers) > 0; }

  char separator;
  Content content;
  std::vector<Row> rows;     ///< Those that are not blank.
  std::vector<size_t> body;  ///< The rows that are likely to be data.
  size_t width = 1;          ///< The cells that most of the body has.
  size_t least_width = 1;    ///< The width without the columns at the end that are empty.
  std::vector<ColumnType> types;
  bool is_even = false;     ///< Most rows of the body have that width.
  double number_share = 0;  ///< Of the body's cells that are not missing.
  bool is_clean = true;     ///< Few rows have a word that holds another separator.

 private:
  void scan(std::string_view text, size_t line);
  void find_body(const TableKind& kind, size_t header_line);
  void measure();
};

/// The most titles above a header.
inline constexpr size_t kMostTitles = 20;

/// Whether the text holds a character that could separate cells, other than a space.
inline bool has_separator(std::string_view text) { return text.find_first_of("\t;|,") != std::string_view::npos; }

}  // namespace palmette::io
