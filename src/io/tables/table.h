// A whole table of numbers in memory, as spreadsheets, NumPy and solvers write them.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <set>

#include "io/input.h"
#include "io/reading.h"
#include "io/tables/table_sample.h"

namespace palmette::io {

struct Table {
  std::string origin;
  std::vector<std::string> names;  ///< Empty if there is no header.
  at::Tensor numbers;              ///< float64 [rows, columns]; NaN where a cell is no number.
  /// The cells that a number does not spell, such as words and the code 007, for each column that has any.
  std::map<int64_t, std::vector<std::string>> text;
  std::vector<int64_t> lines;         ///< Of each row, if it came from text.
  std::vector<std::string> reserved;  ///< Names that match only in their own letter case, such as t beside T.
  std::vector<int64_t> places;        ///< Each column's number in the file, if some were left out.
  Reading reading;
  mutable std::set<int64_t> used;      ///< The columns that have been asked for.
  std::vector<std::string> row_names;  ///< The index that was left out, if there was one.

  [[nodiscard]] int64_t rows() const { return numbers.size(0); }
  [[nodiscard]] int64_t width() const { return numbers.size(1); }
  /// A row and a column, for messages.
  [[nodiscard]] std::string place(int64_t row) const;
  [[nodiscard]] std::string title(int64_t column) const;
  /// The cell's entry in `text`, or empty.
  [[nodiscard]] std::string_view spelling(int64_t row, int64_t column) const;

  /// The cell as a text.
  [[nodiscard]] std::string cell(int64_t row, int64_t column) const;

  /// Whether its columns count by their order: it has no header, or only the 0, 1, 2 of pandas or the V1, V2, V3 of R.
  [[nodiscard]] bool is_unnamed() const;
  /// Finds a column by its name, as find_column matches it.
  [[nodiscard]] std::optional<int64_t> find(const std::string& name) const;
  /// The columns that the user means by a name, or by a number from 1. `key` names the setting in a refusal.
  [[nodiscard]] std::vector<int64_t> chosen(const std::string& name, const std::string& key) const;

  /// Returns a column's numbers. Refuses a cell that is no finite number, or with `gaps`, one that is not missing
  /// either. `remedy` ends the message.
  [[nodiscard]] at::Tensor column(int64_t index, bool gaps = false, std::string_view remedy = "") const;
  /// Returns the named columns as [rows, wanted]. Without a header they must be the first `wanted` of exactly `count`
  /// columns.
  [[nodiscard]] at::Tensor columns(const std::vector<std::string>& wanted, int64_t count) const;
  [[nodiscard]] at::Tensor all() const;

  /// Return the table with only these rows, or only these columns.
  [[nodiscard]] Table with_rows(const at::Tensor& kept) const;
  [[nodiscard]] Table with_columns(const std::vector<int64_t>& kept) const;
  /// Names the columns that have not been asked for in a note.
  void note_unused() const;
};

/// Reads a table, and says what it has read in a note. Empty columns without a name are left out, and so is the index
/// that pandas writes.
Table read_table(Input& input, const TableKind& kind, const Reading& reading);

/// A table of numbers whose header may have these names.
TableKind table_with(const std::vector<std::string>& names);

}  // namespace palmette::io
