// palmette._core: the extension module that the package wraps. What only tests and benchmarks need is in tests/hooks.
#include <ATen/ATen.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/compress/network.h"
#include "bindings/compress/sparsifier.h"
#include "bindings/distributed/distributed.h"
#include "bindings/distributed/pipeline.h"
#include "bindings/domain_bindings.h"
#include "bindings/errors.h"
#include "bindings/methods.h"
#include "bindings/ops/layers.h"
#include "bindings/optim/minimizer.h"
#include "bindings/optim/optimizer.h"
#include "bindings/tuning.h"
#include "bindings/verbs.h"
#include "palmette/core/version.h"
#include "palmette/prune/layer.h"
#include "palmette/prune/round.h"

namespace py = pybind11;

namespace palmette {
namespace {

auto prune_layer_parts(const at::Tensor& weight, const at::Tensor& gram, const std::string& method,
                       std::optional<double> sparsity, const std::string& pattern, const Settings& settings,
                       const std::optional<at::Tensor>& mask) {
  const PrunedLayer layer =
      prune_layer(weight, gram, {.method = method, .sparsity = sparsity, .pattern = pattern, .settings = settings},
                  mask.value_or(at::Tensor()));
  return std::tuple(layer.weight, layer.mask, layer.notes);
}

at::Tensor round_layer_by(const at::Tensor& weight, const at::Tensor& gram, const std::string& type,
                          const std::string& method, std::optional<double> sparsity, const std::string& pattern,
                          const Settings& settings) {
  return round_layer(weight, gram, type,
                     {.method = method, .sparsity = sparsity, .pattern = pattern, .settings = settings});
}

}  // namespace
}  // namespace palmette

PYBIND11_MODULE(_core, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::register_local_exception_translator(palmette::translate_input_error);
  module.def("version", palmette::version);
  module.def("prune_layer", palmette::prune_layer_parts, without_gil);
  module.def("round_layer", palmette::round_layer_by, without_gil);

  palmette::bind_distributed(module);
  palmette::bind_pipeline(module);
  palmette::bind_verbs(module);
  palmette::bind_layers(module);
  palmette::bind_methods(module);
  palmette::bind_minimizer(module);
  palmette::bind_network(module);
  palmette::bind_optimizer(module);

  palmette::bind_sparsifier(module);
  palmette::bind_tuning(module);
  for (const palmette::Binder bind : palmette::domain_bindings()) bind(module);
}
