#include "core/registry.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/require.h"
#include "core/text.h"

namespace palmette {
namespace {

std::map<std::string, MethodInfo>& registry() {
  static std::map<std::string, MethodInfo> instance;
  return instance;
}

template <class Number>
Number parse_number(const std::string& key, std::string_view text, const OptionInfo& option) {
  Number value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  const auto real = static_cast<double>(value);
  require(error == std::errc() && end == text.end() && std::isfinite(real), "{}: '{}' is not {}", key, text,
          std::is_integral_v<Number> ? "a whole number" : "a number");
  require(real >= option.min && real <= option.max, "{}: {} is outside [{}, {}]", key, text, option.min, option.max);
  return value;
}

OptionValue parse(const std::string& key, std::string_view text, const OptionInfo& option) {
  if (std::holds_alternative<int64_t>(option.default_value)) return parse_number<int64_t>(key, text, option);
  if (std::holds_alternative<double>(option.default_value)) return parse_number<double>(key, text, option);
  const std::string word = lower_case(text);
  require(word == "true" || word == "false", "{}: '{}' is neither true nor false", key, text);
  return word == "true";
}

}  // namespace

bool register_method(MethodInfo info) {
  const std::string name = info.name;
  if (!registry().emplace(name, std::move(info)).second) throw std::logic_error("two methods are called " + name);
  return true;
}

std::vector<MethodInfo> methods() {
  std::vector<MethodInfo> all;
  for (const auto& [name, info] : registry()) all.push_back(info);
  std::ranges::stable_sort(all, {}, &MethodInfo::family);
  return all;
}

const MethodInfo& method(const std::string& name) {
  if (const auto found = registry().find(name); found != registry().end()) return found->second;
  std::vector<std::string> names;
  for (const auto& [known, info] : registry()) names.push_back(known);
  refuse("unknown method '{}'. Did you mean '{}'? `palmette methods` lists them all.", name, nearest(name, names));
}

Options::Options(const std::string& method_name, const Settings& settings) {
  for (const OptionInfo& option : method(method_name).options) {
    const auto given = settings.find(method_name + "." + option.name);
    values_[option.name] =
        given == settings.end() ? option.default_value : parse(given->first, trimmed(given->second), option);
  }
}

void require_settings_apply(const Settings& settings, const std::vector<std::string>& active_methods) {
  std::vector<std::string> keys;
  for (const auto& [name, info] : registry()) {
    for (const OptionInfo& option : info.options) keys.push_back(name + "." + option.name);
  }
  for (const auto& [key, value] : settings) {
    require(std::ranges::count(keys, key) > 0, "unknown option '{}'. Did you mean '{}'?", key, nearest(key, keys));
    require(std::ranges::count(active_methods, key.substr(0, key.find('.'))) > 0,
            "'{}' would have no effect: this run uses {}", key, fmt::join(active_methods, ", "));
  }
}

}  // namespace palmette
