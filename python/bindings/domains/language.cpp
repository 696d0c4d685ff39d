// Binds a packed model, for palmette.load_packed.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/domain_bindings.h"
#include "bindings/events.h"
#include "core/require.h"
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
  }

  /// By its name in transformers, if it is packed.
  [[nodiscard]] std::optional<ops::PanelMatrix> matrix(const std::string& name) const {
    const auto& matrices = model.weights().packed()->matrices();
    const auto found = matrices.find(model.stored_name(name));
    return found == matrices.end() ? std::nullopt : std::optional(found->second.panels.for_decoding());
  }

  io::ModelSource source;
  language::LanguageModel model;
};

void bind_packed_model(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<PackedModel>(module, "PackedModel")
      .def(py::init<const std::string&, py::handle>(), without_gil)
      .def("folder", [](const PackedModel& self) { return self.source.folder().string(); })
      .def(
          "tensor", [](const PackedModel& self, const std::string& name) { return self.model.load(name); }, without_gil)
      .def("matrix", &PackedModel::matrix, without_gil);
}

const bool kLanguageBound = register_bindings(bind_packed_model);

}  // namespace
}  // namespace palmette
