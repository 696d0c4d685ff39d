#include "bindings/verbs.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/events.h"
#include "distributed/comm/transport.h"
#include "verbs/verb.h"

namespace py = pybind11;

namespace palmette {
namespace {

using verbs::Type;

/// A field's value from Python. Throws pybind11::cast_error if it is of another type.
verbs::Value value_of(py::handle given, Type type) {
  switch (type) {
    case Type::kFlag:
    case Type::kSwitch:
      return given.cast<bool>();
    case Type::kInteger:
      return given.cast<int64_t>();
    case Type::kSeed:
      return given.cast<uint64_t>();
    case Type::kReal:
      return given.cast<double>();
    case Type::kIntegers:
      return given.cast<std::vector<int64_t>>();
    case Type::kTexts:
    case Type::kNames:
      return given.cast<std::vector<std::string>>();
    case Type::kPaths: {
      const auto paths = given.cast<std::vector<std::filesystem::path>>();
      return std::vector<std::string>(paths.begin(), paths.end());
    }
    case Type::kSettings:
      return given.cast<Settings>();
    case Type::kReward:
      return given.cast<verbs::Reward>();
    case Type::kJson:
      if (py::isinstance<py::list>(given) || py::isinstance<py::dict>(given))
        return py::module_::import("json").attr("dumps")(given).cast<std::string>();
      return given.cast<std::filesystem::path>().string();
    case Type::kArray:
      if (py::isinstance(given, py::module_::import("torch").attr("Tensor"))) return given.cast<at::Tensor>();
      [[fallthrough]];
    case Type::kPath:
      return given.cast<std::filesystem::path>().string();
    default:
      return given.cast<std::string>();
  }
}

py::dict described(const verbs::Verb& verb) {
  using py::literals::operator""_a;
  constexpr std::array kTypes = {"",         "flag",  "switch", "integer", "seed",     "real", "text",  "name",  "path",
                                 "integers", "texts", "names",  "paths",   "settings", "json", "array", "reward"};
  constexpr std::array kNeeds = {"optional", "leading", "required", "in_command", "each"};
  constexpr std::array kFrontEnds = {"both", "command", "python"}, kReturns = {"json", "columns", "report"};
  const auto name_in = [](const auto& names, auto value) { return names.at(static_cast<size_t>(value)); };
  py::list fields, results;
  for (const verbs::Field& f : verb.fields) {
    fields.append(py::dict("name"_a = f.name, "flag"_a = f.flag, "placeholder"_a = f.placeholder, "help"_a = f.help,
                           "type"_a = name_in(kTypes, f.type), "need"_a = name_in(kNeeds, f.need),
                           "front_end"_a = name_in(kFrontEnds, f.front_end)));
  }
  for (const verbs::ResultInfo& r : verb.results) results.append(py::make_tuple(r.name, r.type, r.always));
  return py::dict("name"_a = verb.name, "function"_a = verb.function, "summary"_a = verb.summary,
                  "details"_a = verb.details, "is_job"_a = verb.is_job, "on_ranks"_a = verb.on_ranks,
                  "streams"_a = verb.streams, "returns"_a = name_in(kReturns, verb.returns), "fields"_a = fields,
                  "results"_a = results);
}

/// Returns the JSON, and the names, values and labels of a result that is a table.
auto run_verb(const std::string& function, const py::dict& given, py::handle listener, bool streams,
              const std::optional<std::shared_ptr<distributed::Transport>>& ranks) {
  const verbs::Verb& verb = *std::ranges::find(verbs::all_verbs(), function, &verbs::Verb::function);
  verbs::Call call{.sink = python_sink(listener),
                   .front_end = verbs::FrontEnd::kPython,
                   .streams = streams,
                   .ranks = ranks.value_or(nullptr)};
  for (const verbs::Field& field : verb.fields) {
    if (!given.contains(field.name)) continue;
    const py::object value = given[field.name.c_str()];
    try {
      call.values[field.name] = value_of(value, field.type);
    } catch (const py::cast_error&) {
      throw py::type_error(fmt::format("{} cannot be {}", field.name, py::repr(value).cast<std::string>()));
    }
  }
  const py::gil_scoped_release without_gil;
  const verbs::Outcome outcome = verb.run(call);
  const verbs::Columns& table = outcome.columns;
  return std::tuple(verbs::json_text(outcome.json), table.names, table.values, table.labels);
}

}  // namespace

void bind_verbs(py::module_& module) {
  module.def("verbs", [] {
    py::list all;
    for (const verbs::Verb& verb : verbs::all_verbs()) all.append(described(verb));
    return all;
  });
  module.def("run_verb", run_verb);
}

}  // namespace palmette
