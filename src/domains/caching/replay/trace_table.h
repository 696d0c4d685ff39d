#pragma once

#include "domains/caching/replay/trace.h"
#include "io/tables/table_reader.h"

namespace palmette::caching {

/// Requests to a cache in a table, which may have a single column of ids.
class TraceTable {
 public:
  /// Chooses the columns, and refuses where the choice is in doubt.
  TraceTable(io::Input& input, const TraceOptions& options, const io::Reading& how);

  /// Appends up to `most` requests; fewer only at the end.
  void read(std::vector<TraceRequest>& requests, size_t most);
  [[nodiscard]] std::string summary() const;

 private:
  [[nodiscard]] io::Cells first_cells(size_t column) const;
  [[nodiscard]] std::string title(size_t column) const;
  [[nodiscard]] std::string columns_text() const;
  [[nodiscard]] size_t given_column(const char* flag, const std::string& text) const;
  [[nodiscard]] std::optional<size_t> likely_ids() const;
  [[nodiscard]] bool is_time_id_size() const;
  void choose_columns(const TraceOptions& options);
  /// Parses a cell as a number. If it must be `whole`, an ambiguous mark, as in 1,846, is taken to group thousands.
  [[nodiscard]] double number_in(std::string_view cell, bool whole) const;
  [[nodiscard]] double predicted_in(std::string_view cell) const;
  [[nodiscard]] TraceRequest request_in(const io::Cells& cells) const;

  io::TableReader table_;
  char decimal_mark_;
  size_t id_ = 0;
  std::optional<size_t> size_, next_;
  bool sized_ = false;     // Otherwise a size only says whether it is 0.
  bool numbered_ = false;  // An id that is no number is then a mistake.
};

}  // namespace palmette::caching
