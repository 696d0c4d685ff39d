// A model's matrices, each as a whole and apart from its block.
#pragma once

#include "compress/rounding/grid.h"
#include "domains/language/model/language_model.h"

namespace palmette::language {

struct ModelMatrix {
  static constexpr int64_t kTable = -1;  ///< The block of the embedding and the output layer.

  io::MatrixName stored;
  std::string name;  ///< Of its tensor in transformers.
  std::string kind;  ///< Its name within its block, or "embedding" or "output". A tied one is "output".
  int64_t block;
  int64_t outputs, inputs;
  BlockInput reads = kAttentionIn;  ///< In a block.
  bool routed = false;              ///< It is an expert's.

  [[nodiscard]] bool is_head() const { return kind == "output"; }
};

/// The tables, and then each block's matrices in the order of linear_specs.
std::vector<ModelMatrix> matrices_of(const LanguageModel& model);

/// The outputs at some indices, in float32. Both are on the CPU.
at::Tensor rows_of(const LanguageModel& model, const ModelMatrix& matrix, const at::Tensor& indices);

/// By the matrices' names. One that has none is left as it is.
using Grids = std::map<std::string, compress::Grid>;

/// Makes `plain` the dense model with each weight at the nearest level of its grid, where a mask takes the smallest.
/// The other two must outlive it.
void substitute_plain_rounding(LanguageModel& plain, const LanguageModel& dense, const Grids& grids);

}  // namespace palmette::language
