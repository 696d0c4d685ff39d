// Which columns of a table hold the labels or targets, and which are the features.
#pragma once

#include "io/tables/table.h"

namespace palmette::tabular {

struct ColumnRoles {
  std::optional<int64_t> label;
  std::vector<int64_t> features;
};

/// A table of samples whose header may have a label's usual name, or any that the task's keys give.
io::TableKind sample_table_kind(const Options& task);

/// Finds the roles by the keys label_column, columns and ignore_columns, and otherwise by the table. Columns that only
/// number the rows are no features. If `asks`, a label's column that is in doubt is refused; otherwise it is the last.
ColumnRoles find_roles(const io::Table& table, const Options& task, bool labelled, bool asks);

struct RegressionColumns {
  std::vector<int64_t> targets, features;
};

/// Finds the columns' roles for real targets, of which task.label_column may name several.
RegressionColumns find_regression_columns(const io::Table& table, const Options& task);

/// The roles that the columns of `first` have, in another table with such columns.
ColumnRoles same_roles(const io::Table& table, const io::Table& first, const ColumnRoles& roles);

}  // namespace palmette::tabular
