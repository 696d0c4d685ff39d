// Typed options: short ways to declare them, and their checked values.
#pragma once

#include <set>
#include <string_view>

#include "palmette/core/methods.h"

namespace palmette {

inline OptionInfo flag_option(const std::string& name, bool value, const std::string& help) {
  return {.name = name, .default_value = value, .help = help, .max = 1};
}

inline OptionInfo count_option(const std::string& name, int64_t value, const std::string& help, double least = 1,
                               double most = 1e9) {
  return {.name = name, .default_value = value, .help = help, .min = least, .max = most};
}

inline OptionInfo real_option(const std::string& name, double value, const std::string& help, double least = 0,
                              double most = std::numeric_limits<double>::infinity()) {
  return {.name = name, .default_value = value, .help = help, .min = least, .max = most};
}

inline OptionInfo text_option(const std::string& name, const std::string& help, const std::string& value = "") {
  return {.name = name, .default_value = value, .help = help};
}

/// A text that names an input: a file, a wildcard, a model, or a list of them.
inline OptionInfo file_option(const std::string& name, const std::string& help, const std::string& value = "") {
  return {.name = name, .default_value = value, .help = help, .names_files = true};
}

inline OptionInfo memory_option(const std::string& what) {
  return real_option("memory", 4, "The most gigabytes for " + what + ".");
}

/// Declares a text that must be one of `choices`. The first is the default.
inline OptionInfo choice_option(const std::string& name, const std::vector<std::string>& choices,
                                const std::string& help) {
  return {.name = name, .default_value = choices.at(0), .help = help, .choices = choices};
}

/// Declares what a saved run or state that does not record the option goes on with.
inline OptionInfo if_unrecorded(OptionValue value, OptionInfo option) {
  option.unrecorded = std::move(value);
  return option;
}

/// Declared options, with defaults filled in and every value checked.
class Options {
 public:
  /// Takes the settings whose keys start with the method's name.
  explicit Options(const std::string& method_name, const Settings& settings = {});

  /// Takes the settings called "prefix.name". Those of `defaults` come before the declared defaults.
  Options(std::string prefix, const std::vector<OptionInfo>& declared, const Settings& settings,
          const Settings& defaults = {});

  [[nodiscard]] bool flag(const std::string& name) const { return std::get<bool>(values_.at(name)); }
  [[nodiscard]] int64_t integer(const std::string& name) const { return std::get<int64_t>(values_.at(name)); }
  [[nodiscard]] double real(const std::string& name) const { return std::get<double>(values_.at(name)); }
  [[nodiscard]] const std::string& text(const std::string& name) const {
    return std::get<std::string>(values_.at(name));
  }
  /// Returns the items of a list, which is a text with an item on each line.
  [[nodiscard]] std::vector<std::string> list(const std::string& name) const;
  [[nodiscard]] const std::map<std::string, OptionValue>& values() const { return values_; }

  [[nodiscard]] const std::string& prefix() const { return prefix_; }
  [[nodiscard]] bool given(const std::string& name) const { return given_.contains(name); }
  /// Refuses the option if it was given, since for this reason it would have no effect.
  void forbid(const std::string& name, std::string_view reason) const;
  /// Refuses so many bytes, before they are allocated, unless the option "memory" allows them.
  void require_memory(double bytes, std::string_view what, std::string_view remedy) const;

 private:
  std::string prefix_;
  std::map<std::string, OptionValue> values_;
  std::set<std::string> given_;
};

}  // namespace palmette
