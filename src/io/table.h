// Tables of numbers, as spreadsheets, NumPy and solvers write them.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>

#include "core/file.h"

namespace palmette::io {

inline constexpr std::array kLabelNames = {"label", "class", "target"};

struct Table {
  std::string origin;
  std::vector<std::string> names;                    ///< Empty if there is no header.
  at::Tensor numbers;                                ///< float64 [rows, columns]; NaN where a cell is empty or text.
  std::map<int64_t, std::vector<std::string>> text;  ///< The columns that hold words.
  std::vector<int64_t> lines;                        ///< Of each row, if it came from text.

  std::vector<std::string> reserved;  ///< Names that match only in their own letter case, such as t beside T.

  /// In the same letter case if there is such a column, and otherwise in any.
  [[nodiscard]] std::optional<int64_t> find(const std::string& name) const;
  /// Refuses a cell that is no finite number, or with `gaps`, one that is not empty either.
  [[nodiscard]] at::Tensor column(int64_t index, bool gaps = false) const;
  /// [rows, wanted], by name. Without a header they must be the first `wanted` of exactly `width` columns.
  [[nodiscard]] at::Tensor columns(const std::vector<std::string>& wanted, int64_t width) const;
  [[nodiscard]] at::Tensor all() const;
};

/// The separator is a tab, semicolon, bar, comma or spaces. Titles and comments may come before an optional header.
Table parse_table(std::string bytes, const std::string& origin);

/// With a header, and every digit that float64 has.
std::string csv_text(const std::vector<std::string>& names, const at::Tensor& numbers,
                     const std::vector<std::string>& last_column = {});

}  // namespace palmette::io
