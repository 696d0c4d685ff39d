#include "io/json.h"

#include <array>
#include <set>

#include "io/text/encoding.h"

namespace palmette::io {
namespace {

constexpr std::array<std::string_view, 3> kNonFinite = {"NaN", "Infinity", "-Infinity"};

/// The text with null for each word of kNonFinite outside strings.
std::string without_non_finite(std::string_view text) {
  std::string strict;
  for (bool quoted = false; !text.empty();) {
    const auto* word =
        quoted ? kNonFinite.end() : std::ranges::find_if(kNonFinite, [&](auto w) { return text.starts_with(w); });
    const size_t length = word != kNonFinite.end() ? word->size() : (text[0] == '\\' ? 2 : 1);
    quoted = quoted != (text[0] == '"');
    strict += word != kNonFinite.end() ? "null" : text.substr(0, length);
    text.remove_prefix(std::min(length, text.size()));
  }
  return strict;
}

/// The checks are a pass of their own that keeps nothing. With a callback, keeping a list of n objects would take n^2.
template <class Parsed>
Parsed parse_checked(std::string_view text, const std::string& origin, bool unique_keys) {
  constexpr size_t kMostOrderedKeys = 4096;  // Each is looked for among all the others.
  using Step = Json::parse_event_t;
  std::vector<std::set<std::string>> keys;  // Of the object at each depth.
  const auto check = [&](int depth, Step step, const Json& key) {
    if (step == Step::object_start || step == Step::array_start) {
      require(depth < kDeepestJson, "{} nests deeper than {} levels", origin, kDeepestJson);
      keys.resize(depth);
      keys.emplace_back();
    }
    if (unique_keys && step == Step::key && !keys[depth - 1].insert(key.get<std::string>()).second)
      refuse("{} has the field {} twice in one object, so one of them would be lost", origin, excerpt(key));
    if (std::is_same_v<Parsed, OrderedJson> && step == Step::key)
      require(keys[depth - 1].size() <= kMostOrderedKeys, "{} has an object of over {} fields", origin,
              kMostOrderedKeys);
    return false;
  };
  try {
    std::ignore = Json::parse(text, check);
    return Parsed::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view reason = error.what();
    refuse("{} is not valid JSON: {:.200}", origin, reason.substr(reason.find("] ") + 2));
  }
}

template <class Parsed>
Parsed parse_lenient(std::string_view text, const std::string& origin, bool unique_keys) {
  const bool strict = text.find("NaN") == std::string_view::npos && text.find("Infinity") == std::string_view::npos;
  return strict ? parse_checked<Parsed>(text, origin, unique_keys)
                : parse_checked<Parsed>(without_non_finite(text), origin, unique_keys);
}

}  // namespace

Json parse_json(std::string_view text, const std::string& origin) { return parse_checked<Json>(text, origin, false); }

Json parse_python_json(std::string_view text, const std::string& origin) {
  return parse_lenient<Json>(text, origin, false);
}

Json parse_record(std::string_view text, const std::string& origin) { return parse_lenient<Json>(text, origin, true); }

OrderedJson parse_ordered(std::string_view text, const std::string& origin) {
  return parse_lenient<OrderedJson>(text, origin, true);
}

Json read_json(const fs::path& path) {
  constexpr int64_t kLargest = int64_t{256} << 20;
  Json value = parse_json(decode_text(read_file(path, kLargest), path.string()), path.string());
  require(value.is_object(), "{} must hold a JSON object", path.string());
  return value;
}

std::string to_text(const Json& value) { return value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n"; }

const Json& member(const Json& object, const std::string& key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

std::string excerpt(const Json& value) {
  return value.dump(-1, ' ', true, Json::error_handler_t::replace).substr(0, 80);
}

}  // namespace palmette::io
