#pragma once

#include "core/problem.h"
#include "ops/replayed.h"

namespace palmette::training {

using Tensors = std::vector<at::Tensor>;

/// What a batch gave besides its gradient.
struct BatchGradient {
  double loss;  ///< Summed.
  int64_t terms;
};

/// Adds the gradient of the summed loss to the weights' grad(), in a fixed order. In lanes, no hook on a weight is
/// called.
BatchLoss add_gradient(const RecordedLoss& objective, const std::vector<at::Tensor>& weights, const Samples& samples,
                       bool in_lanes = true);

/// Adds the gradient by replaying a graph, if the loss gives its inputs. No hook is called. After the `last` pass of a
/// step, a grad() may be the graph's own memory, which the next step overwrites.
BatchLoss add_replayed_gradient(ops::Replayed& graph, const RecordedLoss& objective, const Tensors& weights,
                                const Samples& samples, bool last);

/// Leaves in each weight's grad() the mean gradient over the batch's terms.
/// It runs in passes of at most `micro_batch` samples, on average.
BatchGradient batch_gradient(const RecordedLoss& objective, const std::vector<at::Tensor>& weights,
                             const Samples& batch, int64_t micro_batch);

}  // namespace palmette::training
