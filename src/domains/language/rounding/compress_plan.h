#pragma once

#include "compress/blocks/round_block.h"
#include "domains/language/rounding/model_format.h"
#include "palmette/jobs/compress.h"

namespace palmette::language {

/// The options of `compress`, checked and with every default resolved.
struct CompressPlan : compress::RoundingRecipe {
  /// Checks what can be checked without the model.
  explicit CompressPlan(const CompressOptions& options);

  /// Chooses the window, and refuses a block that the free memory cannot hold.
  void fit_to(const DecoderConfig& config, const CompressOptions& options, at::Device device);
  [[nodiscard]] std::unique_ptr<ModelFormat> format_for(io::ModelSource& source, const LanguageModel& model) const;
  /// The grids among which a matrix may choose.
  [[nodiscard]] std::vector<compress::Grid> grids_for(const ModelFormat& format, const LanguageModel& model,
                                                      const ModelMatrix& matrix) const;
  /// The most that the weights' file may take, if that is the budget.
  [[nodiscard]] std::optional<int64_t> most_bytes(int64_t parameters) const;
  /// Everything here that affects the result.
  [[nodiscard]] io::Json describe(const CompressOptions& options) const;

  [[nodiscard]] bool writes_a_file() const { return home == compress::Grid::Home::kGguf; }

  std::optional<int64_t> size;
  std::optional<double> bits, max_kl;
  const compress::Grid* type;
  compress::Grid::Home home;
  int64_t samples, held_out, memory_bytes;
  int64_t window = 0;  ///< Of the `samples`.
  int64_t scored_window = 0;
};

}  // namespace palmette::language
