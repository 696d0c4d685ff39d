#include "ops/recompute.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/custom_function.h>

namespace palmette::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Held : torch::CustomClassHolder {
  explicit Held(std::function<at::Tensor(const at::Tensor&)> held) : function(std::move(held)) {}

  std::function<at::Tensor(const at::Tensor&)> function;
};

struct RecomputeFunction : torch::autograd::Function<RecomputeFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const c10::intrusive_ptr<Held>& held) {
    context->save_for_backward({x});
    context->saved_data["function"] = c10::IValue::make_capsule(held);
    const c10::AutoGradMode record(true);  // Without it other kernels would run, and round differently.
    return held->function(x.detach()).detach();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const c10::AutoGradMode record(true);
    const at::Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    dynamic_cast<const Held&>(*context->saved_data["function"].toCapsule()).function(x).backward(gradients[0]);
    return {x.grad(), {}};
  }
};

}  // namespace

at::Tensor recomputed(const std::function<at::Tensor(const at::Tensor&)>& function, const at::Tensor& x) {
  return RecomputeFunction::apply(x, c10::make_intrusive<Held>(function));
}

}  // namespace palmette::ops
