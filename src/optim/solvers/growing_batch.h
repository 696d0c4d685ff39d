// The size of a batch that grows when its gradient gets noisy.
#pragma once

#include "optim/solvers/solver.h"

namespace palmette::optim {

/// Returns the options `own`, followed by those that GrowingBatch reads.
std::vector<OptionInfo> with_growing_batch(std::vector<OptionInfo> own);

class GrowingBatch {
 public:
  /// `size` is part of the solver's state.
  GrowingBatch(const std::string& method, const SolverSetup& setup, double& size);

  [[nodiscard]] int64_t size() const { return std::llround(size_); }
  [[nodiscard]] int64_t shares() const { return shares_; }
  /// The present size over the first.
  [[nodiscard]] double growth() const { return size_ / first_; }
  /// Grows to where a variance of the present batch's gradient would be that of (threshold |gradient|)^2.
  void bound(double variance, double threshold, const at::Tensor& gradient);

 private:
  double& size_;
  double first_, most_;
  int64_t shares_;
};

}  // namespace palmette::optim
