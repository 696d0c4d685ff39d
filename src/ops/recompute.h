#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace palmette::ops {

/// function(x), which needs a gradient, keeping only x: the backward pass calls the function again. The gradients of
/// the parameters that it reads go to their grad(), so it serves backward() but not torch::autograd::grad.
at::Tensor recomputed(const std::function<at::Tensor(const at::Tensor&)>& function, const at::Tensor& x);

}  // namespace palmette::ops
