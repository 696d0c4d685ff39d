// Which grid each matrix takes.
#pragma once

#include "compress/blocks/knapsack.h"
#include "domains/language/rounding/compress_plan.h"

namespace palmette::language {

/// The matrices of a model with their choices of grid. The same layer of all a block's experts chooses as one, since
/// each has few tokens to be measured by.
class Allocation {
 public:
  /// For each matrix's name, the divergence that each of its grids would add.
  using Losses = std::map<std::string, std::vector<double>>;
  /// For each matrix's name, the place of its grid among its choices.
  using Choices = std::map<std::string, size_t>;

  /// Refuses a budget that the smallest grids exceed.
  Allocation(const CompressPlan& plan, const ModelFormat& format, const LanguageModel& model);

  /// Those that have any grid.
  [[nodiscard]] const std::vector<ModelMatrix>& matrices() const { return matrices_; }
  /// None for any other matrix.
  [[nodiscard]] std::span<const compress::Grid> grids_of(const ModelMatrix& matrix) const;

  /// The best within the plan's bytes, or without such a budget the smallest whose losses sum to at most `most_loss`.
  [[nodiscard]] Choices choose(const Losses& losses, double most_loss) const;
  [[nodiscard]] int64_t file_bytes(const Choices& choices) const;
  [[nodiscard]] static double loss_of(const Losses& losses, const Choices& choices);

 private:
  const ModelFormat& format_;
  std::optional<int64_t> most_bytes_;
  int64_t other_bytes_;
  std::vector<ModelMatrix> matrices_;
  std::map<std::string, std::vector<compress::Grid>> grids_;
};

}  // namespace palmette::language
