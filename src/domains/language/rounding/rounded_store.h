// The matrices that `compress` rounds, and where it keeps them until it writes its output.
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

  [[nodiscard]] bool is_head() const { return kind == "output"; }
};

/// The tables, and then each block's matrices in the order of linear_specs.
std::vector<ModelMatrix> matrices_of(const LanguageModel& model);

/// The outputs at some indices, in float32. Both are on the CPU.
at::Tensor rows_of(const LanguageModel& model, const ModelMatrix& matrix, const at::Tensor& indices);

/// By the matrices' names. One that has none is left as it is.
using Grids = std::map<std::string, compress::Grid>;

/// A file for each block, and one for the tables.
class RoundedStore {
 public:
  explicit RoundedStore(fs::path folder) : folder_(std::move(folder)) {}

  /// Takes matrices by their names.
  void write(int64_t block, const std::map<std::string, compress::RoundedMatrix>& matrices) const;
  /// The tensors are read-only views of the file.
  [[nodiscard]] compress::RoundedMatrix read(const ModelMatrix& matrix) const;

  Grids grids;

 private:
  [[nodiscard]] fs::path path_of(int64_t block) const;

  fs::path folder_;
};

/// Makes a model read a matrix from the store, which must outlive it.
void substitute_rounded(LanguageModel& model, const ModelMatrix& matrix, const RoundedStore& store);

/// Makes `plain` the dense model with each weight at the nearest level of its grid. The other two must outlive it.
void substitute_plain_rounding(LanguageModel& plain, const LanguageModel& dense, const Grids& grids);

}  // namespace palmette::language
