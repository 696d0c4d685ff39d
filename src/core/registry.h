#pragma once

#include <map>
#include <string>
#include <vector>

#include "palmette/core/methods.h"

namespace palmette {

/// Called from the initialiser of a constant in the method's own source file. Returns true.
bool register_method(MethodInfo info);

/// A method's options, with defaults filled in and every value checked.
class Options {
 public:
  /// Takes the settings whose keys start with the method's name.
  explicit Options(const std::string& method_name, const Settings& settings = {});

  [[nodiscard]] bool flag(const std::string& name) const { return std::get<bool>(values_.at(name)); }
  [[nodiscard]] int64_t integer(const std::string& name) const { return std::get<int64_t>(values_.at(name)); }
  [[nodiscard]] double real(const std::string& name) const { return std::get<double>(values_.at(name)); }
  [[nodiscard]] const std::map<std::string, OptionValue>& values() const { return values_; }

 private:
  std::map<std::string, OptionValue> values_;
};

/// Refuses a setting that would have no effect, because it is not an option of one of the active methods.
void require_settings_apply(const Settings& settings, const std::vector<std::string>& active_methods);

}  // namespace palmette
