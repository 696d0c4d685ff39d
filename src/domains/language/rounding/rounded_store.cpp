#include "domains/language/rounding/rounded_store.h"

#include <ATen/ATen.h>

#include "compress/rounding/rounder.h"
#include "domains/language/compress/decoder_block.h"
#include "io/tensors/safetensors_writer.h"

namespace palmette::language {

using compress::RoundedMatrix;

std::vector<ModelMatrix> matrices_of(const LanguageModel& model) {
  const DecoderConfig& c = model.config();
  std::vector<ModelMatrix> all;
  const auto add_table = [&](const std::string& name, const char* kind) {
    all.push_back({{model.stored_name(name)}, name, kind, ModelMatrix::kTable, c.vocabulary, c.embedding_width});
  };
  add_table(tokens_name(c), model.tied() ? "output" : "embedding");
  if (!model.tied()) add_table(head_name(c), "output");
  for (int64_t block = 0; block < c.layers; ++block) {
    for (const LinearSpec& spec : linear_specs(c, block)) {
      const std::string name = module_name(c, block, spec.name) + ".weight";
      all.push_back(
          {{model.stored_name(name), c.transposed}, name, kind_of(spec), block, spec.outputs, spec.inputs, spec.input});
    }
  }
  return all;
}

at::Tensor rows_of(const LanguageModel& model, const ModelMatrix& matrix, const at::Tensor& indices) {
  const at::Tensor whole = model.weights().view(matrix.stored.name);
  return (matrix.stored.transposed ? whole.t() : whole).index_select(0, indices).to(at::kFloat);
}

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

void substitute_plain_rounding(LanguageModel& plain, const LanguageModel& dense, const Grids& grids) {
  for (const ModelMatrix& matrix : matrices_of(dense)) {
    if (!grids.contains(matrix.name)) continue;
    plain.weights().substitute(matrix.stored,
                               [matrix, &dense, &grid = grids.at(matrix.name)](const at::Tensor& indices) {
                                 const compress::LayerInputs unknown({}, at::ones({matrix.inputs}, at::kFloat));
                                 return compress::RoundingChain("nearest")
                                     .round(rows_of(dense, matrix, indices), unknown, grid)
                                     .weight(grid, matrix.inputs);
                               });
  }
}

}  // namespace palmette::language
