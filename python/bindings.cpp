// palmette._core: what the package wraps, and the internals that the tests and benchmarks compare with PyTorch.
#include <ATen/ATen.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "io/tokenizer.h"
#include "models/decoder.h"
#include "palmette/core/version.h"
#include "palmette/prune/layer.h"
#include "prune/sparseswaps.h"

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

py::list describe_methods() {
  using py::literals::operator""_a;
  py::list list;
  for (const MethodInfo& info : methods()) {
    py::dict options;
    for (const OptionInfo& option : info.options) options[py::str(option.name)] = option.default_value;
    list.append(py::dict("name"_a = info.name, "family"_a = info.family, "summary"_a = info.summary,
                         "paper"_a = info.paper, "options"_a = options));
  }
  return list;
}

std::vector<io::TokenIds> tokenize(const std::string& model, const std::vector<std::string>& texts) {
  io::ModelSource source(model, nullptr);
  const io::Tokenizer tokenizer = io::Tokenizer::load(source);
  std::vector<io::TokenIds> ids;
  ids.reserve(texts.size());
  for (const std::string& text : texts) ids.push_back(tokenizer.encode(text));
  return ids;
}

/// The logits after each `chunk` tokens of ids [batch, length].
at::Tensor decode_logits(const std::string& name, const at::Tensor& ids, int64_t chunk, int64_t resident_bytes,
                         const std::string& device) {
  io::ModelSource source(name, nullptr);
  const models::LanguageModel model(source, at::Device(device));
  models::Decoder decoder(model, resident_bytes);
  decoder.reset(ids.size(0), ids.size(1));
  std::vector<at::Tensor> logits;
  for (const at::Tensor& part : ids.split(chunk, 1)) logits.push_back(decoder.step(part));
  return at::stack(logits, 1);
}

/// Refines `mask` in place; returns the number of swaps.
int64_t swap_rows(const at::Tensor& weight, const at::Tensor& gram, const at::Tensor& mask, bool exhaustive) {
  return prune::refine_by_swaps({.weight = weight.contiguous(), .gram = gram.contiguous()}, Options("sparseswaps"),
                                mask, exhaustive ? ops::apply_best_swaps_reference : ops::apply_best_swaps);
}

}  // namespace
}  // namespace palmette

PYBIND11_MODULE(_core, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("version", palmette::version);
  module.def("methods", palmette::describe_methods);
  module.def("prune_layer", palmette::prune_layer_parts, without_gil);
  module.def("tokenize", palmette::tokenize, without_gil);
  module.def("decode_logits", palmette::decode_logits, without_gil);
  module.def("swap_rows", palmette::swap_rows, without_gil);
}
