// Where `compress` keeps the rounded matrices until it writes its output.
#pragma once

#include "domains/language/compress/model_matrices.h"

namespace palmette::language {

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

}  // namespace palmette::language
