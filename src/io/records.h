// What the readers of texts, prompts and questions share.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "core/file.h"
#include "io/json.h"

namespace palmette::io {

inline constexpr int64_t kLargestText = int64_t{256} << 20;

/// Visits a file that may be gzipped in pieces of `size` bytes, until the visitor returns false. The last is shorter.
void for_each_piece(const fs::path& path, int size, const std::function<bool(std::string_view)>& visit);

/// At most `limit` bytes and a little more, from a file that may be gzipped.
std::string read_bytes(const fs::path& path, int64_t limit);

/// All of them; more than kLargestText are refused.
std::string read_all_bytes(const fs::path& path);

/// Visits the values of JSON Lines, or of one JSON array. The visitor's complaints get the line or record before them.
/// If `partial`, the last line may be cut off, and is dropped.
void for_each_record(std::string_view text, const std::string& name, bool partial,
                     const std::function<void(const Json&)>& visit, size_t first_line_number = 1);

/// Whether the text opens as one JSON value, and not as JSON Lines.
bool is_one_value(std::string_view text);

/// Whether the first line is a JSON object.
bool starts_with_record(std::string_view text);

/// The member with this name, exactly or else in any letter case; null if there is none.
const Json* find_field(const Json& record, const std::string& name);

/// The member names, for a message.
std::string field_names(const Json& record);

}  // namespace palmette::io
