#include "ops/nn/layers.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "backend/cpu/exponential.h"
#include "backend/cpu/rows.h"
#include "ops/nn/device_layers.h"
#include "ops/nn/gates.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

bool needs_gradient(const at::Tensor& x) { return x.defined() && x.requires_grad() && c10::GradMode::is_enabled(); }

bool is_plain(const at::Tensor& x) { return x.defined() && is_cpu_float(x) && x.is_contiguous() && x.numel() > 0; }

float* floats(const at::Tensor& x, int64_t offset) { return x.defined() ? x.data_ptr<float>() + offset : nullptr; }

at::Tensor gate_into(const at::Tensor& out, const at::Tensor& x, const at::Tensor& up, Activation activation) {
  parallel_spans(x.numel(), [&](int64_t begin, int64_t size) {
    kernels::gate(gate_of(activation), floats(x, begin), floats(up, begin), floats(out, begin), size);
  });
  return out;
}

struct GateFunction : torch::autograd::Function<GateFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const std::optional<at::Tensor>& up,
                            Activation activation) {
    context->save_for_backward({x, up.value_or(at::Tensor())});
    context->saved_data["activation"] = static_cast<int64_t>(activation);
    return gate_into(at::empty_like(x), x, up.value_or(at::Tensor()), activation);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &x = saved[0], &up = saved[1];
    const kernels::Gate gate = gate_of(static_cast<Activation>(context->saved_data["activation"].toInt()));
    const at::Tensor gradient = gradients[0].contiguous();
    variable_list result = {at::empty_like(x), up.defined() ? at::empty_like(x) : up, {}};
    parallel_spans(x.numel(), [&](int64_t begin, int64_t size) {
      kernels::gate_backward(gate, floats(x, begin), floats(up, begin), floats(gradient, begin),
                             floats(result[0], begin), floats(result[1], begin), size);
    });
    return result;
  }
};

/// Runs of rows along the last dimension. They do not depend on the threads, so neither do sums over them.
struct RowRuns {
  explicit RowRuns(const at::Tensor& x) : width(x.size(-1)), rows(x.numel() / width), length(divide_up(16384, width)) {}

  [[nodiscard]] int64_t count() const { return divide_up(rows, length); }

  /// Calls body(the run's index, its first row, its shape).
  template <class Body>
  void for_each(const Body& body) const {
    parallel_for(count(), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        body(i, i * length, kernels::Rows{std::min(length, rows - i * length), width});
    });
  }

  int64_t width, rows, length;
};

at::Tensor normalised(const at::Tensor& x, const at::Tensor& weight, double epsilon) {
  at::Tensor out = at::empty_like(x);
  RowRuns(x).for_each([&](int64_t, int64_t first, kernels::Rows rows) {
    kernels::rms_norm(rows, floats(x, first * rows.width), floats(weight, 0), static_cast<float>(epsilon),
                      floats(out, first * rows.width));
  });
  return out;
}

struct NormFunction : torch::autograd::Function<NormFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight, double epsilon) {
    context->save_for_backward({x, weight});
    context->saved_data["epsilon"] = epsilon;
    return normalised(x, weight, epsilon);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto epsilon = static_cast<float>(context->saved_data["epsilon"].toDouble());
    const RowRuns runs(saved[0]);
    const at::Tensor gradient = gradients[0].contiguous();
    const at::Tensor x_gradient = at::empty_like(saved[0]), sums = at::zeros({runs.count(), runs.width}, at::kFloat);
    runs.for_each([&](int64_t run, int64_t first, kernels::Rows rows) {
      const int64_t offset = first * rows.width;
      kernels::rms_norm_backward(rows, floats(saved[0], offset), floats(saved[1], 0), epsilon, floats(gradient, offset),
                                 floats(x_gradient, offset), floats(sums, run * rows.width));
    });
    return {x_gradient, sums.sum(0), {}};
  }
};

at::Tensor rotated(const at::Tensor& x, const at::Tensor& cosine, const at::Tensor& sine) {
  at::Tensor out = at::empty(x.sizes(), at::kFloat);
  const int64_t positions = x.size(1), heads = x.size(2), width = x.size(3);
  const float *from = floats(x, 0), *cosines = floats(cosine, 0), *sines = floats(sine, 0);
  float* to = floats(out, 0);
  RowRuns(x.flatten(2)).for_each([&](int64_t, int64_t first, kernels::Rows tokens) {
    for (int64_t token = first; token < first + tokens.count; ++token) {
      const int64_t angles = token % positions * width, offset = token * tokens.width;
      kernels::rotate_halves({heads, width}, from + offset, cosines + angles, sines + angles, to + offset);
    }
  });
  return out;
}

struct RotateFunction : torch::autograd::Function<RotateFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& cosine,
                            const at::Tensor& sine) {
    context->save_for_backward({cosine, sine});
    return rotated(x, cosine, sine);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    return {rotated(gradients[0].contiguous(), saved[0], saved[1].roll(saved[1].size(-1) / 2, -1)), {}, {}};
  }
};

}  // namespace

at::Tensor activate_reference(const at::Tensor& x, Activation activation, const at::Tensor& up) {
  if (up.defined()) return activate_reference(x, activation) * up;
  if (activation == Activation::kRelu) return at::relu(x);
  if (activation == Activation::kReluSquared) return at::relu(x).square();
  if (activation == Activation::kSilu) return at::silu(x);
  return at::gelu(x, activation == Activation::kGeluTanh ? "tanh" : "none");
}

at::Tensor activate(const at::Tensor& x, Activation activation, const at::Tensor& up) {
  const bool fused = is_gate(activation);
  if (fused && on_device::can_gate(x, up))
    return on_device::gate(x, up, gate_of(activation).linear, gate_of(activation).cubic);
  if (!fused || !is_plain(x) || (up.defined() && !is_plain(up))) return activate_reference(x, activation, up);
  if (!needs_gradient(x) && !needs_gradient(up)) return gate_into(x, x, up, activation);
  return GateFunction::apply(x, up.defined() ? std::optional(up) : std::nullopt, activation);
}

void activate_row(std::span<float> x, Activation activation, const float* up) {
  if (is_gate(activation)) return kernels::gate(gate_of(activation), x.data(), up, x.data(), std::ssize(x));
  const auto tensor = [&](const float* data) {
    return data != nullptr ? at::from_blob(const_cast<float*>(data), {std::ssize(x)}, at::kFloat) : at::Tensor();
  };
  tensor(x.data()).copy_(activate_reference(tensor(x.data()), activation, tensor(up)));
}

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon) {
  const int64_t width = x.size(-1);
  if (!is_plain(x) || !is_plain(weight) || weight.numel() != width) return at::rms_norm(x, {width}, weight, epsilon);
  return needs_gradient(x) || needs_gradient(weight) ? NormFunction::apply(x, weight, epsilon)
                                                     : normalised(x, weight, epsilon);
}

at::Tensor Norm::operator()(const at::Tensor& x) const {
  return add_and_normalise(x, {}, *this, x.scalar_type()).normalised;
}

at::Tensor add_residual(const at::Tensor& x, const at::Tensor& delta) {
  if (!delta.defined()) return x;
  if (delta.scalar_type() != x.scalar_type()) return x + delta.view_as(x);
  return delta.add_(x.reshape(delta.sizes())).view_as(x);
}

Normalised add_and_normalise_reference(const at::Tensor& x, const at::Tensor& delta, const Norm& norm,
                                       at::ScalarType type) {
  const at::Tensor sum = add_residual(x, delta), wide = sum.to(at::promote_types(sum.scalar_type(), at::kFloat));
  const int64_t width = x.size(-1);
  return {sum, (norm.rms ? at::rms_norm(wide, {width}, norm.weight, norm.epsilon)
                         : at::layer_norm(wide, {width}, norm.weight, norm.bias, norm.epsilon))
                   .to(type)};
}

Normalised add_and_normalise(const at::Tensor& x, const at::Tensor& delta, const Norm& norm, at::ScalarType type) {
  if (norm.from_one) return add_and_normalise(x, delta, norm.plain(), type);
  if (on_device::can_normalise(x, delta, norm)) return on_device::add_and_normalise(x, delta, norm, type);
  if (!norm.rms || !is_cpu_float(x)) return add_and_normalise_reference(x, delta, norm, type);
  const at::Tensor sum = add_residual(x, delta);
  return {sum, rms_norm(sum, norm.weight, norm.epsilon).to(type)};
}

at::Tensor soft_capped(const at::Tensor& x, double cap) { return cap > 0 ? at::tanh(x / cap) * cap : x; }

// Multiply-shift hashing: an entry is the product, modulo 2^32, of odd numbers for its row and for its column.
at::Tensor dropout(const at::Tensor& x, double rate, const at::Tensor& salt) {
  if (rate == 0) return x;
  const auto bits_of = [](const at::Tensor& value) {
    return value.detach().to(at::kFloat).view(at::kInt).to(at::kLong);
  };
  const auto odd_hashes = [&](int64_t count, const at::Tensor& seed) {
    constexpr int64_t kMixer = 0x45D9F3B, kLow = 0xFFFFFFFF;
    at::Tensor h = (at::arange(count, seed.options()) * 0x9E3779B9 + seed) & kLow;
    for (int round = 0; round < 2; ++round) h = (h ^ h.bitwise_right_shift(16)) * kMixer & kLow;
    return ((h ^ h.bitwise_right_shift(16)) | 1).to(at::kInt);
  };
  const at::Tensor seeds =
      bits_of(x.detach().sum(1, false, at::kFloat)) + (salt.defined() ? bits_of(salt) : at::zeros({}, at::kLong));
  const at::Tensor draws = at::outer(odd_hashes(x.size(0), seeds), odd_hashes(x.size(1), ~seeds[0]));
  return x * draws.ge(std::llround(rate * 0x1p32) + INT32_MIN).to(x.scalar_type()).div_(1 - rate);
}

at::Tensor rotate_reference(const at::Tensor& x, const at::Tensor& cosine, const at::Tensor& sine) {
  const std::vector<at::Tensor> halves = x.chunk(2, -1);
  return at::addcmul(x * cosine, at::cat({halves[1], halves[0]}, -1), sine).to(x.scalar_type());
}

at::Tensor rotate(const at::Tensor& x, const at::Tensor& cosine, const at::Tensor& sine) {
  if (on_device::can_rotate(x)) return on_device::rotate(x, cosine, sine);
  if (!is_plain(x)) return rotate_reference(x, cosine, sine);
  return needs_gradient(x) ? RotateFunction::apply(x, cosine, sine) : rotated(x, cosine, sine);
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
