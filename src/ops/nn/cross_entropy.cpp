#include "ops/nn/cross_entropy.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "backend/cpu/exponential.h"
#include "ops/dense/linear.h"
#include "ops/device_kernels.h"
#include "ops/nn/layers.h"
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
  parallel_for(logits.size(0), divide_up(8192, width), [&](int64_t begin, int64_t end) {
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

/// The same for a share of the classes.
at::Tensor shared_row_losses(const at::Tensor& logits, const at::Tensor& targets, const ClassShare& share) {
  const at::Tensor own = (targets - share.first).unsqueeze(1), places = own.clamp(0, logits.size(1) - 1);
  const at::Tensor here = own == places, counted = (targets != kNoTarget).unsqueeze(1);
  const at::Tensor chosen = at::where(here, logits.gather(1, places), 0), peak = logits.amax(1, true);
  const at::Tensor sums = logits.sub_(peak).exp_().sum(1, true);
  const at::Tensor all = share.gather(at::stack({peak + sums.log(), chosen}));
  const at::Tensor total = all.select(1, 0).logsumexp(0);
  logits.mul_((peak - total).exp_().mul_(counted)).scatter_add_(1, places, -here.to(logits.scalar_type()));
  return at::where(counted, total - all.select(1, 1).sum(0), 0).squeeze(1);
}

/// The same against a mixture of the target and the softmax of `teacher_logits`, which is overwritten.
at::Tensor taught_row_losses(const at::Tensor& logits, const at::Tensor& targets, const at::Tensor& teacher_logits,
                             double share) {
  std::ignore = row_losses(teacher_logits, targets);  // It leaves the teacher's probabilities less the one-hot target.
  const at::Tensor shift = at::linalg_vecdot(teacher_logits, logits), losses = row_losses(logits, targets);
  logits.sub_(teacher_logits, share);
  return losses.sub_(shift, share);
}

struct Wanted {
  bool x = false, head = false;  ///< Their gradients,
  at::Tensor weights;            ///< of the sum of the losses times these, if they are given.
};

/// Returns the rows' losses, and then the gradients.
variable_list in_chunks(const at::Tensor& x, const at::Tensor& head, const at::Tensor& targets, at::ScalarType type,
                        const ClassShare& share, const Teacher& teacher, double cap, const Wanted& gradients) {
  // Each chunk reads the head three times, so it has enough rows to keep that from mattering.
  const int64_t floats = x.is_cpu() ? int64_t{1} << 21 : int64_t{1} << 27;
  const int64_t chunks = divide_up(x.size(0), std::max<int64_t>(256, floats / std::max(head.size(0), share.most)));
  const int64_t rows = divide_up(x.size(0), chunks);
  const TypedFactor to_logits(head.t(), type);
  const std::optional<TypedFactor> to_inputs = gradients.x ? std::optional(TypedFactor(head, type)) : std::nullopt;
  const auto teacher_head = teacher.x.defined() ? std::optional(TypedFactor(teacher.head.t(), type)) : std::nullopt;
  const at::Tensor head_gradient = gradients.head ? at::zeros_like(head) : at::Tensor();
  variable_list losses, x_gradients;
  for (int64_t row = 0; row < x.size(0); row += rows) {
    const at::Tensor part = x.slice(0, row, row + rows);
    const at::Tensor logits = soft_capped(to_logits.left_times(part), cap);
    const at::Tensor slopes = cap > 0 ? 1 - (logits / cap).square() : at::Tensor();
    const at::Tensor wanted = targets.slice(0, row, row + rows);
    if (teacher_head) {
      losses.push_back(taught_row_losses(
          logits, wanted, soft_capped(teacher_head->left_times(teacher.x.slice(0, row, row + rows)), cap),
          teacher.share));
    } else {
      losses.push_back(share.gather ? shared_row_losses(logits, wanted, share) : row_losses(logits, wanted));
    }
    if (slopes.defined()) logits.mul_(slopes);
    if (gradients.weights.defined()) logits.mul_(gradients.weights.slice(0, row, row + rows).unsqueeze(1));
    if (to_inputs) x_gradients.push_back(to_inputs->left_times(logits));
    if (gradients.head) TypedFactor(part, type).add_left_times(head_gradient, logits.t());
  }
  return {at::cat(losses), gradients.x ? at::cat(x_gradients) : at::Tensor(), head_gradient};
}

/// in_chunks for a whole head and no teacher, by the device's kernel. The logits stay in the products' type, and the
/// head gets rows of zeros up to a multiple of 64, without which cuBLAS is several times slower.
variable_list in_chunks_on_device(const at::Tensor& x, const at::Tensor& head, const at::Tensor& targets,
                                  at::ScalarType type, const Wanted& gradients) {
  const int64_t classes = head.size(0), stride = divide_up(classes, 64) * 64;
  const int64_t rows = divide_up(x.size(0), divide_up(x.size(0) * stride, int64_t{1} << 29));
  const at::Tensor padded = head.new_empty({stride, head.size(1)}, type), losses = x.new_empty({x.size(0)}, at::kFloat);
  padded.slice(0, 0, classes).copy_(head);
  padded.slice(0, classes).zero_();
  const at::Tensor x_gradient = gradients.x ? at::empty_like(x) : at::Tensor();
  at::Tensor head_gradient;
  for (int64_t row = 0; row < x.size(0); row += rows) {
    const auto part = [&](const at::Tensor& all) { return all.slice(0, row, row + rows); };
    const at::Tensor inputs = part(x).to(type), logits = inputs.mm(padded.t());
    launch(x.device(), &gpu::Kernels::softmax_loss,
           gpu::SoftmaxLoss{buffer_of(logits), buffer_of(part(targets)), buffer_of(part(losses)), logits.size(0),
                            classes, stride});
    if (gradients.weights.defined()) logits.mul_(part(gradients.weights).unsqueeze(1));
    if (gradients.x) part(x_gradient).copy_(logits.mm(padded));
    if (!gradients.head) continue;
    const at::Tensor term = logits.t().mm(inputs).slice(0, 0, classes);
    head_gradient = head_gradient.defined() ? head_gradient.add_(term) : term.to(head.scalar_type());
  }
  return {losses, x_gradient, head_gradient};
}

/// Chooses between the two.
variable_list losses_and_gradients(const at::Tensor& x, const at::Tensor& head, const at::Tensor& targets,
                                   at::ScalarType type, const ClassShare& share, const Teacher& teacher, double cap,
                                   const Wanted& gradients = {}) {
  const bool plain = !share.gather && !teacher.x.defined() && cap == 0 && type != at::kDouble;
  return plain && has_kernel(DeviceKernel::kSoftmaxLoss, x.device())
             ? in_chunks_on_device(x, head, targets, type, gradients)
             : in_chunks(x, head, targets, type, share, teacher, cap, gradients);
}

struct CrossEntropyFunction : torch::autograd::Function<CrossEntropyFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& head,
                            const at::Tensor& targets, at::ScalarType type, const ClassShare* share,
                            const Teacher* teacher, double cap) {
    const variable_list results =
        losses_and_gradients(x, head, targets, type, *share, *teacher, cap, {x.requires_grad(), head.requires_grad()});
    context->save_for_backward({results[1], results[2]});
    return results[0].sum();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    variable_list result(7);
    for (const size_t i : {0, 1}) {
      if (context->needs_input_grad(i)) result[i] = saved[i] * gradients[0];
    }
    return result;
  }
};

struct HeldShare : torch::CustomClassHolder {
  explicit HeldShare(ClassShare held) : share(std::move(held)) {}

  ClassShare share;
};

struct TokenLossFunction : torch::autograd::Function<TokenLossFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& head,
                            const at::Tensor& targets, at::ScalarType type, const ClassShare* share, double cap) {
    context->saved_data["cap"] = cap;
    context->save_for_backward({x, head, targets});
    context->saved_data["type"] = type;
    context->saved_data["share"] = c10::IValue::make_capsule(c10::make_intrusive<HeldShare>(*share));
    return losses_and_gradients(x, head, targets, type, *share, {}, cap)[0];
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const variable_list results =
        losses_and_gradients(saved[0], saved[1], saved[2], context->saved_data["type"].toScalarType(),
                             dynamic_cast<const HeldShare&>(*context->saved_data["share"].toCapsule()).share, {},
                             context->saved_data["cap"].toDouble(),
                             {context->needs_input_grad(0), context->needs_input_grad(1), gradients[0]});
    return {results[1], results[2], {}, {}, {}, {}};
  }
};

}  // namespace

at::Tensor token_losses(const at::Tensor& x, const at::Tensor& head, const at::Tensor& targets, at::ScalarType type,
                        const ClassShare& share, double cap) {
  TORCH_CHECK(x.dim() == 2 && x.size(0) > 0 && targets.numel() == x.size(0), "token_losses: bad shapes");
  return TokenLossFunction::apply(x, head, targets.contiguous(), type, &share, cap);
}

at::Tensor cross_entropy(const at::Tensor& x, const at::Tensor& head, const at::Tensor& targets, at::ScalarType type,
                         const ClassShare& share, const Teacher& teacher, double cap) {
  TORCH_CHECK(x.dim() == 2 && x.size(0) > 0 && targets.numel() == x.size(0), "cross_entropy: bad shapes");
  if (!c10::GradMode::is_enabled())
    return losses_and_gradients(x, head, targets.contiguous(), type, share, teacher, cap)[0].sum();
  return CrossEntropyFunction::apply(x, head, targets.contiguous(), type, &share, &teacher, cap);
}

at::Tensor cross_entropy_reference(const at::Tensor& x, const at::Tensor& head, const at::Tensor& targets) {
  return at::cross_entropy_loss(at::linear(x, head), targets, {}, at::Reduction::Sum, kNoTarget);
}

}  // namespace palmette::ops
