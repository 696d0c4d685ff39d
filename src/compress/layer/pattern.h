#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

namespace palmette::compress {

/// Where the zeros are counted: in each row, over the matrix, in each group of M inputs, or in whole inputs.
enum class Scope : uint8_t { kRow, kMatrix, kGroups, kChannels };

/// A sparsity pattern: how many weights go, and within which groups.
struct Pattern {
  Scope scope = Scope::kRow;
  double sparsity = 0.5;
  int64_t n = 0;  ///< For groups: keep n of every m.
  int64_t m = 0;

  /// Reads "row", "matrix", "channels" or "N:M". An empty text means the `usual` scope.
  static Pattern parse(const std::string& text, std::optional<double> sparsity, Scope usual);

  [[nodiscard]] std::string name() const;

  /// The number of consecutive entries of `matrix` that share a budget.
  [[nodiscard]] int64_t group(const at::Tensor& matrix) const;

  /// How many of `count` entries stay: all but floor(sparsity count).
  [[nodiscard]] int64_t kept(int64_t count) const;

  /// How many of `count` channels stay. Wide layers keep a multiple of 32, which other runtimes need for speed or to
  /// quantise.
  [[nodiscard]] int64_t kept_channels(int64_t count) const;

  /// The mask of this pattern that keeps the largest sum of squares.
  [[nodiscard]] at::Tensor select(const at::Tensor& scores) const;

  void require_fits(const std::string& layer, int64_t inputs) const;
};

}  // namespace palmette::compress
