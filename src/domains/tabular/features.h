// The features of a table's rows, as the tasks classify and regress both read them.
#pragma once

#include "io/json.h"
#include "io/tables/table.h"

namespace palmette::tabular {

/// Where a trained model finds its features in a table.
struct FeatureColumns {
  std::vector<std::string> columns;  ///< Their names, if the table for training had a header.
  int64_t features = 0;
  std::vector<int64_t> places;  ///< Otherwise their columns' numbers, from 1,
  int64_t table_width = 0;      ///< and all the columns of that table.

  /// [rows, features], by their names. A table without any has just the features, or else the columns that the one for
  /// training had.
  [[nodiscard]] at::Tensor in(const io::Table& table) const;
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(FeatureColumns, columns, features, places, table_width)

/// Describes these columns of a table for training.
FeatureColumns feature_columns(const io::Table& table, const std::vector<int64_t>& features);

/// The columns as [rows, features]. A cell that is no number is refused, unless it is missing and `gaps` allows that.
at::Tensor feature_matrix(const io::Table& table, const std::vector<int64_t>& features, bool gaps);

/// Marks the rows that may be trained on: those that the rows of task.validation_inputs do not repeat.
at::Tensor is_not_held_out(const at::Tensor& rows, const at::Tensor& held_out, const EventSink& sink);

}  // namespace palmette::tabular
