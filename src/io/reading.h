#pragma once

#include <optional>
#include <string_view>

#include "core/registry.h"
#include "palmette/core/events.h"
#include "palmette/core/reading.h"

namespace palmette::io {

/// What the user has said about a job's files, and the way back to that user.
struct Reading {
  ReadOptions options;
  EventSink sink;        ///< Gets a note of what was read.
  bool by_keys = false;  ///< The options are keys of [task], and not flags.

  /// The keys of [task] that hold the options. `numbers` adds the decimal mark.
  static std::vector<OptionInfo> keys(bool numbers);
  static Reading of_task(const Options& task, EventSink sink = {});

  /// An option as the user writes it: --text-field, or task.text_field.
  [[nodiscard]] std::string setting(std::string_view name) const;
  /// An option with a value, as the user writes it.
  [[nodiscard]] std::string setting(std::string_view name, std::string_view value) const;

  /// The separator, decimal mark and header line that the user gave. Each is empty unless its option is given, and
  /// refuses a value that means nothing.
  [[nodiscard]] std::optional<char> separator() const;
  [[nodiscard]] std::optional<char> decimal_mark() const;
  /// 0 stands for a table without a header.
  [[nodiscard]] std::optional<size_t> header_line() const;

  /// Refuses the options that only a table has, since for this reason they would have no effect.
  void forbid_table_options(std::string_view reason) const;
  void note(const std::string& origin, std::string_view remark) const;
};

}  // namespace palmette::io
