#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace palmette {

using OptionValue = std::variant<bool, int64_t, double, std::string>;

struct OptionInfo {
  std::string name;
  OptionValue default_value;  ///< Also gives the option's type.
  std::string help;
  double min = 0;
  double max = std::numeric_limits<double>::infinity();
  std::vector<std::string> choices;  ///< For a text, if only these will do.
};

/// A method's one declaration, which the command, Python and the docs all read.
struct MethodInfo {
  std::string name;
  std::string family;
  std::string summary;
  std::string paper;
  std::vector<OptionInfo> options;
};

/// Values for methods' options as a user types them: {{"sparsefw.steps", "500"}}.
using Settings = std::map<std::string, std::string>;

/// Every method, by family and then by name.
std::vector<MethodInfo> methods();

/// Throws InputError, with the nearest known name, if there is no such method.
const MethodInfo& method(const std::string& name);

}  // namespace palmette
