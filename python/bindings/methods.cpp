#include "bindings/methods.h"

#include <pybind11/stl.h>

#include <array>

#include "optim/engine/method.h"
#include "optim/solvers/solver.h"

namespace py = pybind11;

namespace palmette {
namespace {

using py::literals::operator""_a;

py::dict describe_method(const MethodInfo& info) {
  static constexpr std::array kFidelities = {"reconstructed", "invariant", "code"};
  py::dict defaults;
  for (const OptionInfo& option : info.options) defaults[py::str(option.name)] = option.default_value;
  return py::dict("name"_a = info.name, "family"_a = info.family, "summary"_a = info.summary, "paper"_a = info.paper,
                  "options"_a = defaults, "fidelity"_a = kFidelities.at(static_cast<size_t>(info.fidelity)),
                  "evidence"_a = info.evidence);
}

py::list describe_methods() {
  py::list all;
  for (const MethodInfo& info : methods()) all.append(describe_method(info));
  return all;
}

/// The optimizers and solvers, with all that palmette.optim needs to make a class of each.
py::list describe_training_methods() {
  py::list all;
  for (const MethodInfo& info : methods()) {
    const bool is_solver = info.family == optim::kSolverFamily;
    if (!is_solver && info.family != optim::kFamily) continue;
    const optim::OptimizerTraits traits = is_solver ? optim::OptimizerTraits() : optim::optimizer_traits(info.name);
    py::list options;
    for (const OptionInfo& option : info.options)
      options.append(py::make_tuple(option.name, option.default_value, option.help, option.choices, option.unrecorded));
    all.append(py::dict("name"_a = info.name, "class_name"_a = info.class_name, "is_solver"_a = is_solver,
                        "summary"_a = info.summary, "paper"_a = info.paper, "evidence"_a = info.evidence,
                        "options"_a = options, "needs_roles"_a = traits.needs_roles,
                        "needs_matrices"_a = traits.needs_matrices,
                        "decays_vectors"_a = traits.torch_defaults.decays_vectors));
  }
  return all;
}

}  // namespace

void bind_methods(py::module_& module) {
  module.def("methods", describe_methods);
  module.def("training_methods", describe_training_methods);
}

}  // namespace palmette
