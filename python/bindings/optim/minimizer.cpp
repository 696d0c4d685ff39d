#include "bindings/optim/minimizer.h"
#include "nn/transfer.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "palmette/multilevel/minimizer.h"

namespace py = pybind11;

namespace palmette {
namespace {

using Tensors = std::vector<at::Tensor>;
using Maybe = std::optional<at::Tensor>;
using Terms = std::vector<std::pair<std::string, Maybe>>;
using LevelParts = std::tuple<Tensors, Maybe, Maybe, double>;

std::unique_ptr<Minimizer> make(const Tensors& parameters, const std::string& method, const Settings& settings,
                                const std::vector<std::string>& names, const Maybe& lower, const Maybe& upper,
                                const std::vector<LevelParts>& levels, const std::vector<std::string>& roles) {
  MinimizerOptions options{method, settings, names, lower.value_or(at::Tensor()), upper.value_or(at::Tensor())};
  options.roles = roles;
  for (const auto& [own, prolongation, restriction, cost] : levels)
    options.levels.push_back({own, prolongation.value_or(at::Tensor()), restriction.value_or(at::Tensor()), cost});
  return std::make_unique<Minimizer>(parameters, options);
}

/// Each function returns an output, a target and named terms. The caller keeps them alive.
auto step(Minimizer& self, const std::vector<py::handle>& functions, py::handle jacobian, int64_t iterations,
          double factor) {
  std::vector<Closure> closures;
  closures.reserve(functions.size());
  for (const py::handle function : functions) {
    closures.emplace_back([=, with_jacobian = closures.empty() && !jacobian.is_none()] {
      const py::gil_scoped_acquire gil;
      const auto [output, target, terms] = function().cast<std::tuple<Maybe, Maybe, Terms>>();
      Evaluation found{output.value_or(at::Tensor()), target.value_or(at::Tensor())};
      for (const auto& [name, loss] : terms) found.terms.emplace_back(name, loss.value_or(at::Tensor()));
      if (!with_jacobian) return found;
      found.jacobian = [jacobian] {
        const py::gil_scoped_acquire held;
        return jacobian().cast<at::Tensor>();
      };
      return found;
    });
  }
  const py::gil_scoped_release released;
  const Minimizer::Step done = self.step(closures, iterations, factor);
  return std::tuple(done.loss, done.gradient_norm, done.stalled);
}

at::Tensor as_sparse(const SparseMap& map) {
  return at::_sparse_coo_tensor_unsafe(at::stack({map.rows, map.columns}), map.values, {map.height, map.width},
                                       map.values.options().layout(at::kSparse));
}

}  // namespace

void bind_minimizer(py::module_& module) {
  module.def("transfer_by_axes", [](const std::vector<std::vector<nn::AxisRule>>& parameters) {
    const Transfer transfer = nn::transfer_by_axes(parameters);
    return std::pair(as_sparse(transfer.prolongation), as_sparse(transfer.restriction));
  });
  py::class_<Minimizer>(module, "Minimizer")
      .def(py::init(&make))
      .def("step", step)
      .def("counters", &Minimizer::counters)
      .def("state", &Minimizer::state)
      .def("restore", &Minimizer::restore);
}

}  // namespace palmette
