#include "domains/language/rounding/rounded_store.h"

#include <ATen/ATen.h>

#include "io/tensors/safetensors_writer.h"

namespace palmette::language {

using compress::RoundedMatrix;

fs::path RoundedStore::path_of(int64_t block) const { return folder_ / fmt::format("rounded-{}.bin", block + 1); }

void RoundedStore::write(int64_t block, const std::map<std::string, RoundedMatrix>& matrices) const {
  NamedState tensors;
  for (const auto& [name, matrix] : matrices) {
    for (const auto& [suffix, part] : RoundedMatrix::kRows) tensors[name + "." + suffix] = matrix.*part;
    tensors[name + ".input_scales"] = matrix.input_scales;
  }
  std::erase_if(tensors, [](const auto& entry) { return !entry.second.defined(); });
  io::write_safetensors(path_of(block), tensors, nullptr);
}

RoundedMatrix RoundedStore::read(const ModelMatrix& matrix) const {
  const File file(path_of(matrix.block), File::Mode::kRead);
  const io::TensorTable table = io::read_safetensors_table(file);
  const auto tensor = [&](const std::string& suffix) {
    const auto found = table.find(matrix.name + "." + suffix);
    if (found == table.end()) return at::Tensor();
    const auto mapping = file.map(found->second.offset, found->second.bytes);
    return at::from_blob(
        const_cast<char*>(mapping.get()), found->second.shape, [mapping](void*) {},
        io::scalar_type_of(found->second.dtype).value_or(at::kByte));
  };
  RoundedMatrix rounded{.input_scales = tensor("input_scales")};
  for (const auto& [suffix, part] : RoundedMatrix::kRows) rounded.*part = tensor(suffix);
  return rounded;
}

void substitute_rounded(LanguageModel& model, const ModelMatrix& matrix, const RoundedStore& store) {
  if (!store.grids.contains(matrix.name)) return;
  model.weights().substitute(matrix.stored, [matrix, &store](const at::Tensor& indices) {
    return store.read(matrix).rows(indices).weight(store.grids.at(matrix.name), matrix.inputs);
  });
}

}  // namespace palmette::language
