// AutoSparse, which learns a pruning threshold for each matrix. The model sees v = sign(w) max(0, |w| - sigmoid(s)),
// with one s for each matrix. Where v is zero, w still gets the share alpha of v's gradient, and alpha falls to nothing
// over the run.
#pragma once

#include <vector>

#include "core/registry.h"
#include "palmette/core/parameter.h"

namespace palmette::compress {

using Tensors = std::vector<at::Tensor>;

class Thresholds {
 public:
  /// Sets up a threshold for each matrix. From now on `weights` hold v, except between open and close.
  Thresholds(Options options, Tensors weights);

  /// Puts w in the weights, turns the gradients into those of w, and moves s. `surplus` is the weights that are left
  /// over those that should be.
  void open(const Tensors& gradients, double spent, const at::Tensor& surplus);
  void close();

  [[nodiscard]] NamedState state(const std::vector<std::string>& names) const;

 private:
  Options o_;
  Tensors weights_, latent_;
  at::Tensor logits_, slope_sq_;
};

}  // namespace palmette::compress
