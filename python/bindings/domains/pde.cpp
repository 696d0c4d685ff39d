// Binds a PDE's stored solution, for palmette.Solution.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/domain_bindings.h"
#include "domains/pde/search/stored_fields.h"

namespace py = pybind11;

namespace palmette {
namespace {

void bind_solution(py::module_& module) {
  py::class_<pde::StoredFields>(module, "StoredFields")
      .def(py::init(
          [](const std::string& run) { return std::make_unique<pde::StoredFields>(training::StoredModel(run)); }))
      .def("derivatives", &pde::StoredFields::derivatives, py::call_guard<py::gil_scoped_release>())
      .def("extrapolates", &pde::StoredFields::extrapolates)
      .def_property_readonly("coordinates", [](const pde::StoredFields& own) { return own.space().scope.coordinates; })
      .def_property_readonly("fields", [](const pde::StoredFields& own) { return own.space().fields; });
}

const bool kPdeBound = register_bindings(bind_solution);

}  // namespace
}  // namespace palmette
