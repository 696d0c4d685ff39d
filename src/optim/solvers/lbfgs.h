#pragma once

#include "optim/solvers/line_search.h"

namespace palmette::optim {

/// The latest pairs of a step s and its change of gradient y. Its tensors are all of its state.
struct CurvaturePairs {
  CurvaturePairs(const at::Tensor& x, int64_t memory);

  /// -H g, for the inverse Hessian H that the pairs imply.
  [[nodiscard]] at::Tensor direction(const at::Tensor& gradient) const;
  /// Keeps the pair if it curves upwards.
  void add(const at::Tensor& s, const at::Tensor& y) const;
  /// Searches along `direction`, or down the gradient with an empty memory if that finds nothing. Moves x and keeps the
  /// new pair. False if there is no lower point.
  bool descend(const Problem& f, const at::Tensor& x, const Slope& here, const at::Tensor& direction) const;

  [[nodiscard]] std::map<std::string, at::Tensor> state() const {
    return {{"pairs", pairs}, {"products", products}, {"count", count}};
  }

  at::Tensor pairs;     ///< [memory, 2, size], in a ring.
  at::Tensor products;  ///< [memory, memory, 2] on the CPU: s_i . y_j and y_i . y_j, where j is the later.
  at::Tensor count;     ///< The number of pairs added so far.
};

}  // namespace palmette::optim
