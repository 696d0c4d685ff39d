// The parts of the module palmette_hooks, one for each subject.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

namespace palmette::hooks {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_collectives(py::module_& module);

void bind_kernels(py::module_& module);

void bind_optim(py::module_& module);

}  // namespace palmette::hooks
