// The ranks over which a model's matrices are spread, as pruning by magnitude sees them.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace palmette::compress {

/// The ranks that hold one copy of a model between them. Each has a part of every matrix, which may be empty. They call
/// each function together. By default one rank has everything.
struct Holders {
  /// The sum of a tensor over the ranks.
  [[nodiscard]] at::Tensor sum(const at::Tensor& own) const { return all_gather ? all_gather(own).sum(0) : own; }
  [[nodiscard]] int64_t sum(int64_t own) const;
  /// Marks those of this rank's float32 magnitudes that are among the `keep` largest of all, without a wait for their
  /// device. On ties the first wins.
  [[nodiscard]] at::Tensor largest(const at::Tensor& magnitudes, int64_t keep) const;

  int rank = 0;
  std::function<at::Tensor(const at::Tensor&)> all_gather;  ///< Stacks every rank's tensor.
};

}  // namespace palmette::compress
