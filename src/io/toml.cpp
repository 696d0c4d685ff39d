#include "io/toml.h"

#include <fmt/ranges.h>

#include <ranges>

#define TOML_MAX_NESTED_VALUES 16
#include <toml++/toml.h>

#include "core/require.h"
#include "core/text.h"
#include "io/encoding.h"

namespace palmette::io {
namespace {

std::string scalar_text(const toml::node& node, const std::string& key) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* integer = node.as_integer()) return std::to_string(integer->get());
  if (const auto* real = node.as_floating_point()) return fmt::to_string(real->get());
  if (const auto* flag = node.as_boolean()) return flag->get() ? "true" : "false";
  refuse("'{}' must be a number, a string, true, false, or a list of those", key);
}

std::string value_text(const toml::node& node, const std::string& key) {
  if (!node.is_array()) return scalar_text(node, key);
  std::vector<std::string> items;
  for (const toml::node& item : *node.as_array()) items.push_back(scalar_text(item, key));
  return fmt::to_string(fmt::join(items, "\n"));
}

/// The library recurses on each part of a dotted key, without a limit.
toml::table parsed(std::string_view text) {
  constexpr int64_t kMostDots = 1000;
  for (const auto line : std::views::split(text, '\n')) {
    const std::string_view whole(line.begin(), line.end());
    require(std::ranges::count(whole, '.') <= kMostDots, "a line has more than {} dots. Break a long list over lines.",
            kMostDots);
  }
  return toml::parse(text);
}

}  // namespace

Settings parse_toml(std::string bytes, const std::string& origin) {
  const std::string text = decode_text(std::move(bytes), origin);
  Settings settings;
  try {
    for (const toml::table file = parsed(text); const auto& [section, members] : file) {
      require(members.is_table(), "line {}: '{}' must stand under a section, such as [train]",
              section.source().begin.line, section.str());
      for (const auto& [name, value] : *members.as_table()) {
        const std::string key = lower_case(fmt::format("{}.{}", section.str(), name.str()));
        require(settings.emplace(key, value_text(value, key)).second, "'{}' is given twice", key);
      }
    }
  } catch (const toml::parse_error& error) {
    refuse("{}, line {}: {}", origin, error.source().begin.line, error.description());
  } catch (const InputError& error) {
    refuse("{}: {}", origin, error.what());
  }
  return settings;
}

std::string parse_override(const std::string& key, const std::string& text) {
  if (text.empty() || std::string_view("[\"'").find(text[0]) == std::string_view::npos) return text;
  try {
    const toml::table table = parsed("value = " + text);
    return table.size() == 1 ? value_text(*table.get("value"), key) : text;
  } catch (const toml::parse_error&) {
    return text;  // A file's name may start so too.
  }
}

}  // namespace palmette::io
