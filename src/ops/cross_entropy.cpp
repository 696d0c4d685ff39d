#include "ops/cross_entropy.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "kernels/exponential.h"
#include "ops/linear.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Each row's loss. The logits become their own gradient.
at::Tensor row_losses(const at::Tensor& logits, const at::Tensor& targets) {
  if (!is_cpu_float(logits)) {
    const at::Tensor counted = (targets != kNoTarget).unsqueeze(1), places = targets.clamp_min(0).unsqueeze(1);
    const at::Tensor logs = logits.log_softmax(1);
    logits.copy_(logs).exp_().scatter_(1, places, -1, "add").mul_(counted);
    return at::where(counted, -logs.gather(1, places), 0).squeeze(1);
  }
  at::Tensor losses = at::zeros({logits.size(0)}, at::kFloat);
  const int64_t width = logits.size(1);
  const int64_t* target = targets.const_data_ptr<int64_t>();
  float *values = logits.data_ptr<float>(), *loss = losses.data_ptr<float>();
  at::parallel_for(0, logits.size(0), divide_up(8192, width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      TORCH_CHECK(target[row] >= kNoTarget && target[row] < width, "cross_entropy: no class ", target[row]);
      if (target[row] == kNoTarget) {
        std::fill_n(values + row * width, width, 0.0F);
      } else {
        loss[row] = kernels::softmax_loss(values + row * width, width, target[row]);
      }
    }
  });
  return losses;
}

/// Returns the loss, and then the gradients if they are wanted.
variable_list in_chunks(const at::Tensor& x, const at::Tensor& head, const at::Tensor& targets, at::ScalarType type,
                        bool gradients) {
  // Each chunk reads the head three times, so it has enough rows to keep that from mattering.
  const int64_t floats = x.is_cpu() ? int64_t{1} << 21 : int64_t{1} << 27;
  const int64_t chunks = divide_up(x.size(0), std::max<int64_t>(256, floats / head.size(0)));
  const int64_t rows = divide_up(x.size(0), chunks);
  const TypedFactor to_logits(head.t(), type);
  const std::optional<TypedFactor> to_inputs = gradients ? std::optional(TypedFactor(head, type)) : std::nullopt;
  const at::Tensor head_gradient = gradients ? at::zeros_like(head) : at::Tensor();
  variable_list losses, x_gradients;
  for (int64_t row = 0; row < x.size(0); row += rows) {
    const at::Tensor part = x.slice(0, row, row + rows);
    const at::Tensor logits = to_logits.left_times(part);
    losses.push_back(row_losses(logits, targets.slice(0, row, row + rows)));
    if (!to_inputs) continue;
    x_gradients.push_back(to_inputs->left_times(logits));
    TypedFactor(part, type).add_left_times(head_gradient, logits.t());
  }
  return {at::cat(losses).sum(), gradients ? at::cat(x_gradients) : at::Tensor(), head_gradient};
}

struct CrossEntropyFunction : torch::autograd::Function<CrossEntropyFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& head,
                            const at::Tensor& targets, at::ScalarType type) {
    const variable_list results = in_chunks(x, head, targets, type, true);
    context->save_for_backward({results[1], results[2]});
    return results[0];
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    return {saved[0] * gradients[0], saved[1] * gradients[0], {}, {}};
  }
};

}  // namespace

at::Tensor cross_entropy(const at::Tensor& x, const at::Tensor& head, const at::Tensor& targets, at::ScalarType type) {
  TORCH_CHECK(x.dim() == 2 && x.size(0) > 0 && targets.numel() == x.size(0), "cross_entropy: bad shapes");
  if (!c10::GradMode::is_enabled()) return in_chunks(x, head, targets.contiguous(), type, false)[0];
  return CrossEntropyFunction::apply(x, head, targets.contiguous(), type);
}

at::Tensor cross_entropy_reference(const at::Tensor& x, const at::Tensor& head, const at::Tensor& targets) {
  return at::cross_entropy_loss(at::linear(x, head), targets, {}, at::Reduction::Sum, kNoTarget);
}

}  // namespace palmette::ops
