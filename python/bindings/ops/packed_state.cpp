// Binds packed files of any module's tensors, for palmette.save_packed and palmette.load_packed.
#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/domain_bindings.h"
#include "core/require.h"
#include "io/tensors/packed_file.h"
#include "io/tensors/safetensors_writer.h"

namespace py = pybind11;

namespace palmette {
namespace {

/// `matrices` says of each tensor to pack whether it is stored [inputs, outputs]. Those that are `ready` go as they
/// are.
void save_packed(const fs::path& path, const NamedState& tensors, const std::map<std::string, bool>& matrices,
                 const std::string& type, const std::map<std::string, ops::PanelMatrix>& ready) {
  const fs::path plain = path.string() + ".plain.safetensors", packed = path.string() + ".tmp";
  const auto tidy = c10::make_scope_exit([&] {
    std::error_code absent;
    for (const fs::path& file : {plain, packed}) fs::remove(file, absent);
  });
  std::vector<io::MatrixName> names;
  for (const auto& [name, transposed] : matrices) {
    require(ready.contains(name) || tensors.at(name).isfinite().all().item<bool>(), "{} holds NaN or infinity", name);
    names.push_back({name, transposed});
  }
  io::write_safetensors(plain, tensors, nullptr);
  std::vector<File> shards;
  shards.emplace_back(plain, File::Mode::kRead);
  const auto pack = [&, own = ops::weight_type(type)](const io::MatrixName& matrix, const at::Tensor& weight) {
    return ready.contains(matrix.name) ? ready.at(matrix.name)
                                       : ops::PanelMatrix::pack(weight, own.value_or(weight.scalar_type()));
  };
  io::PackedFileWriter(shards, names, {}).write(packed, pack, nullptr);
  move_into_place(packed, path);
}

/// Returns the file's plain tensors, and its packed matrices with whether each is stored [inputs, outputs].
std::pair<NamedState, std::map<std::string, std::pair<ops::PanelMatrix, bool>>> read_packed(const fs::path& path) {
  const File file(path, File::Mode::kRead);
  const io::PackedFile packed(file.map(0, file.size()), file.size(), path.string());
  NamedState plain;
  for (const io::PackedFile::Original& original : packed.originals()) {
    for (const auto& [name, entry] : original.tensors) {
      if (!packed.table().contains(name)) continue;
      const std::optional<at::ScalarType> type = io::scalar_type_of(entry.dtype);
      if (!type) refuse("{}: '{}' has the unexpected type {}", path.string(), name, entry.dtype);
      file.read(packed.table().at(name).offset, (plain[name] = at::empty(entry.shape, *type)).data_ptr(), entry.bytes);
    }
  }
  std::map<std::string, std::pair<ops::PanelMatrix, bool>> matrices;
  for (const auto& [name, matrix] : packed.matrices())
    matrices.emplace(name, std::pair(matrix.panels, matrix.transposed));
  return {plain, matrices};
}

void bind_packed_state(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("save_packed", save_packed, without_gil);
  module.def("read_packed", read_packed, without_gil);
}

const bool kPackedStateBound = register_bindings(bind_packed_state);

}  // namespace
}  // namespace palmette
