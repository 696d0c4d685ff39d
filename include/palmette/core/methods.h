#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace palmette {

using OptionValue = std::variant<bool, int64_t, double, std::string>;

/// The declaration of one option: its name, default, help and range.
struct OptionInfo {
  std::string name;
  OptionValue default_value;  ///< Also gives the option's type.
  std::string help;
  double min = 0;
  double max = std::numeric_limits<double>::infinity();
  std::vector<std::string> choices;  ///< For a text, if only these will do.
  bool names_files = false;          ///< The text names inputs, one on each line, which no output may then replace.
  /// What a saved run or state that does not record the option goes on with, if that is not the default.
  std::optional<OptionValue> unrecorded;
};

/// How closely a method is known to follow its source.
enum class Fidelity : uint8_t {
  kReconstructed,  ///< It was rebuilt from the paper's description, with parts that the paper leaves open.
  kInvariant,      ///< A test holds it to a property that the method must have, or to an independent calculation.
  kCode            ///< A test holds it to the results of the authors' code, or of a standard implementation.
};

/// A method's one declaration, which the command, Python and the docs all read.
struct MethodInfo {
  std::string name;
  std::string family;
  std::string summary;
  std::string paper;
  std::vector<OptionInfo> options;
  Fidelity fidelity = Fidelity::kReconstructed;
  std::string evidence;    ///< What it was checked against, and where it departs from its source.
  std::string class_name;  ///< In palmette.optim, if that is not the name in capitalised words, as "AdamW" is not.
};

/// Values for methods' options as a user types them: {{"sparsefw.steps", "500"}}.
using Settings = std::map<std::string, std::string>;

/// Every method, by family and then by name.
std::vector<MethodInfo> methods();

/// Returns a method's declaration. Throws InputError, with the nearest known name, if there is no such method.
const MethodInfo& method(const std::string& name);

}  // namespace palmette
