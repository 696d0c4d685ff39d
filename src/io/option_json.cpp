#include "io/option_json.h"

namespace palmette::io {

Json values_of(const std::vector<Options>& sections) {
  Json values = Json::object();
  for (const Options& options : sections) {
    for (const auto& [key, value] : options.values())
      values[options.prefix() + "." + key] = std::visit([](const auto& x) { return Json(x); }, value);
  }
  return values;
}

Settings as_settings(const Json& values) {
  Settings settings;
  for (const auto& item : values.items())
    settings[item.key()] = item.value().is_string() ? item.value().get<std::string>() : item.value().dump();
  return settings;
}

}  // namespace palmette::io
