#include "bindings/ops/layers.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "core/require.h"
#include "ops/dense/linear.h"
#include "ops/packed/panel_product.h"
#include "ops/parallel.h"
#include "palmette/ops/sparse.h"

namespace py = pybind11;

namespace palmette {
namespace {

using Optional = std::optional<at::Tensor>;
using ops::PanelMatrix;

PanelMatrix pack(const at::Tensor& weight, const std::string& type) {
  require(weight.dim() == 2 && weight.numel() > 0 && weight.is_cpu() && weight.is_floating_point() &&
              weight.scalar_type() != at::kDouble && weight.isfinite().all().item<bool>(),
          "only a finite float32, float16 or bfloat16 matrix on the CPU can be packed");
  return PanelMatrix::pack(weight.detach(), ops::weight_type(type).value_or(weight.scalar_type()));
}

at::Tensor multiply(const PanelMatrix& weight, const at::Tensor& x, const Optional& bias) {
  const PanelMatrix::Parts& parts = weight.parts();
  require(x.is_cpu(),
          "a packed layer runs only on the CPU, not on {}. On a GPU, use palmette.generate, or unpack the model.",
          x.device().str());
  require(ops::is_cpu_float(x) && x.dim() == 2 && x.size(1) == parts.inputs, "a packed layer needs {} inputs, not {}",
          parts.inputs, x.size(-1));
  require(!bias || (ops::is_cpu_float(*bias) && bias->numel() == parts.outputs),
          "the bias does not fit the packed layer");
  if (x.size(0) == 0) return at::empty({0, parts.outputs}, x.options());
  return ops::multiply(x, weight, bias ? bias->contiguous() : at::Tensor());
}

using PanelState = std::tuple<int64_t, int64_t, int64_t, std::vector<Optional>>;

PanelState state_of(const PanelMatrix& weight) {
  const auto copy = [](const at::Tensor& x) { return x.defined() ? Optional(x.clone()) : std::nullopt; };
  const PanelMatrix::Parts& p = weight.parts();
  return {p.outputs,
          p.inputs,
          p.group,
          {copy(p.values), copy(p.masks), copy(p.offsets), copy(p.negative_zeros), copy(p.scales), copy(p.steps),
           copy(p.levels), copy(p.input_scales), copy(p.leading)}};
}

PanelMatrix from_state(const PanelState& state) {
  const auto& [outputs, inputs, group, tensors] = state;
  const auto part = [&](size_t i) { return i < tensors.size() ? tensors[i].value_or(at::Tensor()) : at::Tensor(); };
  return PanelMatrix(
      {outputs, inputs, part(0), part(1), part(2), part(3), part(4), group, part(5), part(6), part(7), part(8)});
}

void bind_panels(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<PanelMatrix>(module, "PanelMatrix")
      .def(py::init(&pack))
      .def(py::pickle(&state_of, &from_state))
      .def("multiply", multiply, without_gil)
      .def(
          "unpack", [](const PanelMatrix& self) { return self.unpack(); }, without_gil)
      .def("for_decoding", &PanelMatrix::for_decoding, without_gil)
      .def("is_rounded", [](const PanelMatrix& self) { return self.parts().scales.defined(); })
      .def("bytes", [](const PanelMatrix& self) { return self.size().bytes; });
}

}  // namespace

void bind_layers(py::module_& module) {
  using Bias = const std::optional<at::Tensor>&;
  using Pair = std::array<int64_t, 2>;
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<SparsePattern>(module, "SparsePattern")
      .def(py::init<const at::Tensor&, int64_t>())
      .def("dense", &SparsePattern::dense);
  module.def(
      "sparse_linear",
      [](const at::Tensor& x, const SparsePattern& pattern, const at::Tensor& values, Bias bias) {
        return sparse_linear(x, pattern, values, bias.value_or(at::Tensor()));
      },
      without_gil);
  module.def(
      "sparse_conv2d",
      [](const at::Tensor& x, const SparsePattern& pattern, const at::Tensor& values, Bias bias, Pair stride,
         Pair padding, Pair dilation) {
        return sparse_conv2d(x, pattern, values, bias.value_or(at::Tensor()), {stride, padding, dilation});
      },
      without_gil);
  module.def("dense_linear", [](const at::Tensor& x, const at::Tensor& weight, Bias bias) {
    return ops::linear(x, weight, bias.value_or(at::Tensor()));
  });
  bind_panels(module);
}

}  // namespace palmette
