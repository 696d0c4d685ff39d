#include "domains/language/compress/model_matrices.h"

#include <ATen/ATen.h>

#include "compress/rounding/packed_grids.h"
#include "domains/language/compress/decoder_block.h"

namespace palmette::language {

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
      all.push_back({{model.stored_name(name), c.transposed},
                     name,
                     kind_of(spec),
                     block,
                     spec.outputs,
                     spec.inputs,
                     spec.input,
                     spec.expert >= 0});
    }
  }
  return all;
}

at::Tensor rows_of(const LanguageModel& model, const ModelMatrix& matrix, const at::Tensor& indices) {
  const at::Tensor whole = model.weights().view(matrix.stored.name);
  return (matrix.stored.transposed ? whole.t() : whole).index_select(0, indices).to(at::kFloat);
}

void substitute_plain_rounding(LanguageModel& plain, const LanguageModel& dense, const Grids& grids) {
  for (const ModelMatrix& matrix : matrices_of(dense)) {
    if (!grids.contains(matrix.name)) continue;
    plain.weights().substitute(
        matrix.stored, [matrix, &dense, &grid = grids.at(matrix.name)](const at::Tensor& indices) {
          const compress::LayerInputs unknown({}, at::ones({matrix.inputs}, at::kFloat));
          const compress::RoundingChain nearest("nearest");
          at::Tensor rows = rows_of(dense, matrix, indices), kept;
          if (grid.is_masked()) kept = nearest.kept_of(at::Tensor(rows), rows, {}, grid);
          return compress::round_rows(nearest, rows, indices, unknown, grid, kept).weight(grid, matrix.inputs);
        });
  }
}

}  // namespace palmette::language
