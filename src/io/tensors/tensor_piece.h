// Some files stack several matrices in one tensor. Each of them can be read, written and packed as a tensor of its own.
#pragma once

#include <optional>

#include "io/tensors/safetensors.h"

namespace palmette::io {

/// One of `count` equal runs of the rows of a tensor [stacked, rows, columns].
struct TensorPiece {
  std::string tensor;
  int64_t index, count;

  /// The piece that a name stands for, if it does.
  static std::optional<TensorPiece> named(const std::string& name);
  /// Returns "TENSOR[INDEX/COUNT]".
  [[nodiscard]] std::string name() const;
  /// Finds it within its tensor's entry. Refuses one whose shape does not divide so.
  [[nodiscard]] TensorEntry within(const TensorEntry& whole) const;
};

}  // namespace palmette::io
