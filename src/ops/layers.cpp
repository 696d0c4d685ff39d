#include "ops/layers.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/custom_function.h>

#include <numbers>

#include "kernels/elementwise.h"
#include "kernels/exponential.h"
#include "kernels/gemm.h"
#include "ops/matmul.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

bool needs_gradient(const at::Tensor& x) { return x.requires_grad() && c10::GradMode::is_enabled(); }

struct LinearFunction : torch::autograd::Function<LinearFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias) {
    context->save_for_backward({x, weight});
    context->saved_data["biased"] = bias.has_value();
    return matmul(x, PackedMatrix(weight.t()), bias.value_or(at::Tensor()));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& gradient = gradients[0];
    variable_list result(3);
    if (context->needs_input_grad(0)) result[0] = ops::matmul(gradient, saved[1]);
    if (context->needs_input_grad(1)) result[1] = ops::matmul(gradient.t(), saved[0]);
    if (context->saved_data["biased"].toBool() && context->needs_input_grad(2)) result[2] = gradient.sum(0);
    return result;
  }
};

kernels::SigmoidGate gate_of(Activation activation) {
  if (activation == Activation::kSilu) return {.linear = 1, .cubic = 0};
  // (1 + tanh u) / 2 = sigmoid(2 u), and GELU has u = sqrt(2 / pi) (x + 0.044715 x^3).
  constexpr float kSlope = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  return {.linear = kSlope, .cubic = 0.044715F * kSlope};
}

at::Tensor gate_into(const at::Tensor& out, const at::Tensor& x, Activation activation) {
  parallel_spans(x.numel(), [&](int64_t begin, int64_t size) {
    kernels::gate(gate_of(activation), x.const_data_ptr<float>() + begin, out.data_ptr<float>() + begin, size);
  });
  return out;
}

struct GateFunction : torch::autograd::Function<GateFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, Activation activation) {
    context->save_for_backward({x});
    context->saved_data["activation"] = static_cast<int64_t>(activation);
    return gate_into(at::empty_like(x), x, activation);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::Tensor x = context->get_saved_variables()[0];
    const kernels::SigmoidGate gate = gate_of(static_cast<Activation>(context->saved_data["activation"].toInt()));
    const at::Tensor gradient = gradients[0].contiguous();
    const at::Tensor out = at::empty_like(x);
    parallel_spans(x.numel(), [&](int64_t begin, int64_t size) {
      kernels::gate_backward(gate, x.const_data_ptr<float>() + begin, gradient.const_data_ptr<float>() + begin,
                             out.data_ptr<float>() + begin, size);
    });
    return {out, {}};
  }
};

bool is_plain(const at::Tensor& x) {
  return x.defined() && is_cpu_float(x) && x.is_contiguous() && x.numel() > 0 && !needs_gradient(x);
}

/// Calls map(index, row of x, row of the result) along the last dimension.
template <class Map>
at::Tensor map_rows(const at::Tensor& x, const Map& map) {
  at::Tensor out = at::empty(x.sizes(), at::kFloat);
  const int64_t width = x.size(-1);
  const float* from = x.const_data_ptr<float>();
  auto* to = out.data_ptr<float>();
  at::parallel_for(0, x.numel() / width, divide_up(16384, width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) map(row, from + row * width, to + row * width);
  });
  return out;
}

}  // namespace

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias, at::ScalarType type) {
  if (!x.is_cpu() || type != at::kFloat) {
    return at::linear(x.to(type), weight.to(type), bias.defined() ? bias.to(type) : bias).to(x.scalar_type());
  }
  return LinearFunction::apply(x, weight, bias.defined() ? std::optional(bias) : std::nullopt);
}

at::ScalarType fastest_product_type(at::Device device) {
  return device.is_cpu() && at::hasMKLDNN() && kernels::has_bfloat16_products() ? at::kBFloat16 : at::kFloat;
}

at::Tensor activate_reference(const at::Tensor& x, Activation activation) {
  if (activation == Activation::kRelu) return at::relu(x);
  if (activation == Activation::kSilu) return at::silu(x);
  return at::gelu(x, activation == Activation::kGeluTanh ? "tanh" : "none");
}

at::Tensor activate(const at::Tensor& x, Activation activation) {
  const bool gated = activation == Activation::kSilu || activation == Activation::kGeluTanh;
  if (!gated || !is_cpu_float(x) || !x.is_contiguous()) return activate_reference(x, activation);
  return needs_gradient(x) ? GateFunction::apply(x, activation) : gate_into(x, x, activation);
}

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon) {
  const int64_t width = x.size(-1);
  if (!is_plain(x) || !is_plain(weight) || weight.numel() != width) return at::rms_norm(x, {width}, weight, epsilon);
  return map_rows(x, [&, gains = weight.const_data_ptr<float>()](int64_t, const float* row, float* out) {
    kernels::rms_norm(row, gains, static_cast<float>(epsilon), out, width);
  });
}

at::Tensor rotate_reference(const at::Tensor& x, const at::Tensor& cosine, const at::Tensor& sine) {
  const std::vector<at::Tensor> halves = x.chunk(2, -1);
  return at::addcmul(x * cosine, at::cat({halves[1], halves[0]}, -1), sine);
}

at::Tensor rotate(const at::Tensor& x, const at::Tensor& cosine, const at::Tensor& sine) {
  if (!is_plain(x)) return rotate_reference(x, cosine, sine);
  const int64_t positions = x.size(1), heads = x.size(2), width = x.size(3);
  const float* cosines = cosine.const_data_ptr<float>();
  const float* sines = sine.const_data_ptr<float>();
  return map_rows(x, [&](int64_t index, const float* row, float* out) {
    const int64_t first = index / heads % positions * width;
    kernels::rotate_halves(row, cosines + first, sines + first, out, width);
  });
}

at::Tensor log_sum_exp(const at::Tensor& x) {
  if (!is_cpu_float(x) || !x.is_contiguous()) return at::logsumexp(x, 1);
  at::Tensor out = at::empty({x.size(0)}, x.options());
  auto* values = x.data_ptr<float>();
  auto* results = out.data_ptr<float>();
  const int64_t width = x.size(1);
  parallel_tasks(x.size(0), [&](int64_t row) {
    const kernels::ExpSum total = kernels::exponentiate(values + row * width, width);
    results[row] = total.max + std::log(total.sum);
  });
  return out;
}

}  // namespace palmette::ops
