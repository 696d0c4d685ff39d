// palmette._core: what the package wraps, and the internals that the tests and benchmarks compare with PyTorch.
#include <ATen/ATen.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "io/tokenizer.h"
#include "models/decoder.h"
#include "palmette/core/version.h"
#include "palmette/jobs/evaluate.h"
#include "palmette/jobs/prune.h"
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

/// Turns a job's warnings into Python's, and lets Ctrl-C stop it.
void tell_python(const Event& event) {
  const py::gil_scoped_acquire gil;
  const bool warning = event.kind == Event::Kind::kWarning;
  if (PyErr_CheckSignals() != 0 || (warning && PyErr_WarnFormat(PyExc_UserWarning, 2, "%s", event.text.c_str()) != 0)) {
    throw py::error_already_set();
  }
}

void bind_jobs(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<PruneOptions>(module, "PruneOptions")
      .def(py::init())
      .def_readwrite("model", &PruneOptions::model)
      .def_readwrite("output", &PruneOptions::output)
      .def_readwrite("sparsity", &PruneOptions::sparsity)
      .def_readwrite("pattern", &PruneOptions::pattern)
      .def_readwrite("method", &PruneOptions::method)
      .def_readwrite("recover", &PruneOptions::recover)
      .def_readwrite("allocation", &PruneOptions::allocation)
      .def_readwrite("include", &PruneOptions::include)
      .def_readwrite("skip", &PruneOptions::skip)
      .def_readwrite("settings", &PruneOptions::settings)
      .def_readwrite("calibration", &PruneOptions::calibration)
      .def_readwrite("text_field", &PruneOptions::text_field)
      .def_readwrite("samples", &PruneOptions::samples)
      .def_readwrite("held_out", &PruneOptions::held_out)
      .def_readwrite("window", &PruneOptions::window)
      .def_readwrite("eval", &PruneOptions::eval)
      .def_readwrite("eval_windows", &PruneOptions::eval_windows)
      .def_readwrite("memory", &PruneOptions::memory)
      .def_readwrite("seed", &PruneOptions::seed)
      .def_readwrite("device", &PruneOptions::device)
      .def_readwrite("force", &PruneOptions::force);
  py::class_<EvaluateOptions>(module, "EvaluateOptions")
      .def(py::init())
      .def_readwrite("model", &EvaluateOptions::model)
      .def_readwrite("text", &EvaluateOptions::text)
      .def_readwrite("text_field", &EvaluateOptions::text_field)
      .def_readwrite("window", &EvaluateOptions::window)
      .def_readwrite("windows", &EvaluateOptions::windows)
      .def_readwrite("device", &EvaluateOptions::device);
  module.def(
      "prune_model", [](const PruneOptions& options) { return prune_model(options, tell_python).record; }, without_gil);
  module.def(
      "evaluate",
      [](const EvaluateOptions& options) {
        const EvaluateResult result = evaluate(options, tell_python);
        return std::tuple(result.perplexity, result.windows, result.window, result.text_sha256, result.seconds);
      },
      without_gil);
}

/// A message may quote part of a character from a bad file; PyErr_Format replaces such bytes rather than fail.
void translate_input_error(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(std::move(thrown));
  } catch (const InputError& error) {
    PyErr_Format(PyExc_ValueError, "%s", error.what());
  }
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
  py::register_local_exception_translator(palmette::translate_input_error);
  module.def("version", palmette::version);
  module.def("methods", palmette::describe_methods);
  module.def("prune_layer", palmette::prune_layer_parts, without_gil);
  palmette::bind_jobs(module);
  module.def("tokenize", palmette::tokenize, without_gil);
  module.def("decode_logits", palmette::decode_logits, without_gil);
  module.def("swap_rows", palmette::swap_rows, without_gil);
}
