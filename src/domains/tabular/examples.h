// A classifier's samples, from tables and arrays.
#pragma once

#include "domains/tabular/column_roles.h"
#include "io/arrays/arrays.h"
#include "train/task/task.h"

namespace palmette::tabular {

struct Examples {
  at::Tensor inputs;  ///< [samples, features], in the type that they were stored in.
  std::vector<std::string> labels;
  std::vector<std::string> columns;  ///< The features' names, if a table has them.
  std::vector<int64_t> places;       ///< Otherwise their columns' numbers in a table.
  std::vector<int64_t> image;        ///< Channels, height and width.
  int64_t table_width = 0;           ///< All the columns of a table without a header.
};

/// Reads samples from an array of [samples, features], of [samples, height, width], or with the channels second or
/// last.
Examples examples_in(at::Tensor array, const std::string& origin);

/// The keys of [task] that say which rows and columns are samples.
std::vector<OptionInfo> example_options();

/// Reads the samples for training, and then any for validation by the same columns.
class ExampleReader {
 public:
  ExampleReader(const Options& task, const TaskSetup& setup) : task_(task), setup_(setup) {}

  /// Reads the examples from their files. `labels` is null if the inputs' own file has them. Rows without a label are
  /// left out, and counted in a warning.
  Examples read(const io::ArrayFile& inputs, const io::ArrayFile* labels);

 private:
  Examples from_table(io::Table table, const io::ArrayFile* labels);
  Examples from_array(const io::ArrayFile& inputs, const io::ArrayFile* labels) const;
  /// Erases the labels that are missing or whose row is not `complete`, and returns the rows that are left.
  at::Tensor keep_usable(std::vector<std::string>& labels, const io::Table& table, const at::Tensor& complete) const;
  void shape_as_image(Examples& examples) const;

  const Options& task_;
  const TaskSetup& setup_;
  std::optional<std::pair<io::Table, ColumnRoles>> first_;  // The first table, without its rows.
};

}  // namespace palmette::tabular
