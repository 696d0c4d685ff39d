#include "ops/linear.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "kernels/gemm.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct LinearFunction : torch::autograd::Function<LinearFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias, at::ScalarType type) {
    const at::Tensor input = x.to(type), matrix = weight.to(type);
    context->save_for_backward({input, matrix});
    context->saved_data["biased"] = bias.has_value();
    return TypedFactor(matrix.t(), type).left_times(input, bias.value_or(at::Tensor()));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::ScalarType type = saved[0].scalar_type();
    const at::Tensor gradient = gradients[0].to(type);
    variable_list result(4);
    if (context->needs_input_grad(0)) result[0] = TypedFactor(saved[1], type).left_times(gradient);
    if (context->needs_input_grad(1)) result[1] = TypedFactor(saved[0], type).left_times(gradient.t());
    if (context->saved_data["biased"].toBool() && context->needs_input_grad(2)) result[2] = gradients[0].sum(0);
    return result;
  }
};

}  // namespace

at::ScalarType fastest_product_type(at::Device device) {
  return device.is_cpu() && at::hasMKLDNN() && kernels::has_bfloat16_products() ? at::kBFloat16 : at::kFloat;
}

TypedFactor::TypedFactor(const at::Tensor& matrix, at::ScalarType type)
    : type_(type),
      multiplied_(matrix.is_cpu() && type == at::kBFloat16 ? fastest_product_type(at::kCPU) : type),
      packed_(rounded(matrix)) {}

at::Tensor TypedFactor::left_times(const at::Tensor& a, const at::Tensor& bias) const {
  if (multiplied_ != at::kBFloat16) return matmul(rounded(a), packed_, bias);
  const at::Tensor product = at::mm(rounded(a), packed_.storage()).to(at::kFloat);
  return bias.defined() ? product.add_(bias) : product;
}

void TypedFactor::add_left_times(const at::Tensor& out, const at::Tensor& a) const {
  if (multiplied_ == at::kBFloat16) {
    out.add_(at::mm(rounded(a), packed_.storage()));
  } else {
    matmul_into(out, rounded(a), packed_, {.accumulate = true});
  }
}

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias, at::ScalarType type) {
  if (!is_cpu_float(x))
    return at::linear(x.to(type), weight.to(type), bias.defined() ? bias.to(type) : bias).to(x.scalar_type());
  return LinearFunction::apply(x, weight, bias.defined() ? std::optional(bias) : std::nullopt, type);
}

}  // namespace palmette::ops
