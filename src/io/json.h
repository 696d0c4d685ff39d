// Reading and writing JSON, with errors that name the file and the key.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "core/file.h"
#include "core/require.h"

namespace palmette::io {

using Json = nlohmann::json;

/// JSON whose objects keep the order of their keys, which a chat template shows to the model.
using OrderedJson = nlohmann::ordered_json;

inline constexpr int kDeepestJson = 64;

/// Parses JSON, and refuses text that is malformed or nests deeper than kDeepestJson. `origin` names the source in
/// errors.
Json parse_json(std::string_view text, const std::string& origin);

/// Parses JSON as parse_json does, but reads as null the NaN and Infinity that Python writes, most often for a missing
/// value.
Json parse_python_json(std::string_view text, const std::string& origin);

/// Parses a record as parse_python_json does, but refuses an object that has a field twice.
Json parse_record(std::string_view text, const std::string& origin);

/// Parses a record in the order in which it is written. It also refuses an object of over 4096 fields.
OrderedJson parse_ordered(std::string_view text, const std::string& origin);

/// A JSON object from a file of at most 256 MiB, in any encoding that decode_text reads.
Json read_json(const fs::path& path);

/// Indented text. Bytes that are not UTF-8, as in some file names, are replaced.
std::string to_text(const Json& value);

/// object[key], which is null if there is no such key or no object.
const Json& member(const Json& object, const std::string& key);

/// A short form of the value, for messages.
std::string excerpt(const Json& value);

/// object[key] as a T, or `fallback` if it is missing or null. A value of another type is refused by its key.
template <class T>
T value_or(const Json& object, const std::string& key, T fallback) {
  const Json& value = member(object, key);
  if (value.is_null()) return fallback;
  if constexpr (std::is_same_v<T, bool>) {
    if (!value.is_boolean()) refuse("'{}' is {}, not true or false", key, excerpt(value));
  } else if constexpr (std::is_integral_v<T>) {
    if (!value.is_number_integer()) refuse("'{}' is {}, not a whole number", key, excerpt(value));
  } else if constexpr (std::is_floating_point_v<T>) {
    if (!value.is_number()) refuse("'{}' is {}, not a number", key, excerpt(value));
  } else {
    if (!value.is_string()) refuse("'{}' is {}, not a string", key, excerpt(value));
  }
  return value.get<T>();
}

inline std::string text_of(const Json& object, const std::string& key) {
  return value_or<std::string>(object, key, "");
}

/// Runs a reader of parsed JSON, and puts `origin` before its complaints.
template <class Reader>
auto reading(const std::string& origin, const Reader& reader) {
  try {
    return reader();
  } catch (const InputError& error) {
    refuse("{}: {}", origin, error.what());
  } catch (const Json::exception& error) {
    refuse("{} is malformed: {}", origin, error.what());
  }
}

}  // namespace palmette::io
