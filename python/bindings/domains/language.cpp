// Binds a packed model, for palmette.load_packed.
#include <ATen/ATen.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/domain_bindings.h"
#include "bindings/events.h"
#include "core/require.h"
#include "core/text.h"
#include "domains/language/compress/packing.h"

namespace py = pybind11;

namespace palmette {
namespace {

struct PackedModel {
  PackedModel(const std::string& name, py::handle listener)
      : source(name, python_sink(listener)), model(source, at::kCPU, python_sink(listener)) {
    require(model.weights().packed() != nullptr, "{} is not a packed model. Load it as usual, then call to_sparse.",
            name);
    source.companions();  // Fetches them.
    for (const language::TensorSpec& spec : language::tensor_specs(model.config(), model.tied())) {
      if (spec.stacked) stacks.emplace(spec.stacked->tensor, spec.name);
    }
  }

  /// By its name in transformers, if it is packed.
  [[nodiscard]] std::optional<ops::PanelMatrix> matrix(const std::string& name) const {
    const auto& matrices = model.weights().packed()->matrices();
    const auto found = matrices.find(model.stored_name(name));
    return found == matrices.end() ? std::nullopt : std::optional(found->second.panels);
  }

  /// A tensor as transformers has it in memory, where the experts are stacked.
  [[nodiscard]] at::Tensor tensor(const std::string& name) const {
    const std::optional<language::Mixture>& mixture = model.config().mixture;
    if (!mixture) return model.load(name);
    std::vector<at::Tensor> pieces;
    for (auto [piece, end] = stacks.equal_range(name); piece != end; ++piece)
      pieces.push_back(model.load(piece->second));
    if (!pieces.empty()) return at::cat(pieces).unflatten(0, {mixture->experts, -1});
    return model.load(replaced(name, ".mlp.gate.", "." + mixture->router + "."));
  }

  io::ModelSource source;
  language::LanguageModel model;
  std::multimap<std::string, std::string> stacks;  ///< The matrices of each, in order.
};

void bind_packed_model(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<PackedModel>(module, "PackedModel")
      .def(py::init<const std::string&, py::handle>(), without_gil)
      .def("folder", [](const PackedModel& self) { return self.source.folder().string(); })
      .def("tied", [](const PackedModel& self) { return self.model.tied(); })
      .def("tensor", &PackedModel::tensor, without_gil)
      .def("matrix", &PackedModel::matrix, without_gil);
}

const bool kLanguageBound = register_bindings(bind_packed_model);

}  // namespace
}  // namespace palmette
