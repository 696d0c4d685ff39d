// The forms in which `compress` writes a model. Each knows its size to the byte before any weight is rounded.
#pragma once

#include "domains/language/rounding/rounded_store.h"

namespace palmette::language {

class ModelFormat {
 public:
  virtual ~ModelFormat() = default;

  /// The grids that a matrix can take, from the smallest up. If there is none, it stays as it is.
  [[nodiscard]] virtual std::vector<compress::Grid> grids_for(const ModelMatrix& matrix) const = 0;
  [[nodiscard]] virtual int64_t bytes_of(const ModelMatrix& matrix, const compress::Grid& grid) const = 0;
  /// Whether its readers join the matrices that read one input, which must then share a grid.
  [[nodiscard]] virtual bool joins_matrices() const { return false; }
  /// The size of the weights' file without the matrices that have grids.
  [[nodiscard]] virtual int64_t other_bytes() const = 0;
  /// Fills an empty folder, and returns the weights' file.
  [[nodiscard]] virtual fs::path write(const fs::path& folder, const RoundedStore& store,
                                       const EventSink& sink) const = 0;
};

/// Whether a file's header says that Palmette wrote it.
bool is_own_gguf(const fs::path& file);

// Each refuses a model that its readers would not run as Palmette does. The arguments must outlive the result.
std::unique_ptr<ModelFormat> packed_format(io::ModelSource& source, const LanguageModel& model);
std::unique_ptr<ModelFormat> gguf_format(io::ModelSource& source, const LanguageModel& model);
std::unique_ptr<ModelFormat> compressed_tensors_format(io::ModelSource& source, const LanguageModel& model);

}  // namespace palmette::language
