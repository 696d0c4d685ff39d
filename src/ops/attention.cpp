#include "ops/attention.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "kernels/attention.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// The tensors of one call, seen as a list of query heads.
struct Heads {
  at::Tensor q, k, v, out;
  double scale;
  int64_t window;

  [[nodiscard]] int64_t count() const { return q.size(0) * q.size(2); }

  [[nodiscard]] float* start(const at::Tensor& x, int64_t index) const {
    const int64_t heads = q.size(2);
    return x.data_ptr<float>() + index / heads * x.stride(0) + index % heads / (heads / x.size(2)) * x.stride(2);
  }

  kernels::AttentionHead operator[](int64_t index) const {
    return {.q = start(q, index),
            .q_stride = q.stride(1),
            .k = start(k, index),
            .k_stride = k.stride(1),
            .v = start(v, index),
            .v_stride = v.stride(1),
            .out = start(out, index),
            .out_stride = out.stride(1),
            .queries = q.size(1),
            .keys = k.size(1),
            .width = q.size(3),
            .window = window,
            .scale = static_cast<float>(scale)};
  }
};

at::Tensor attend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, double scale, int64_t window) {
  const Heads heads{q, k, v, at::empty(q.sizes(), q.options()), scale, window};
  // In runs, so that the query heads that share a key head find it in one core's cache.
  parallel_runs(heads.count(), [&](int64_t i) { kernels::attend(heads[i]); });
  return heads.out;
}

struct AttentionFunction : torch::autograd::Function<AttentionFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                            double scale, int64_t window) {
    context->save_for_backward({q, k, v});
    context->saved_data["scale"] = scale;
    context->saved_data["window"] = window;
    return attend(q, k, v, scale, window);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const Heads heads{saved[0],
                      saved[1],
                      saved[2],
                      gradients[0].contiguous(),
                      context->saved_data["scale"].toDouble(),
                      context->saved_data["window"].toInt()};
    // Query heads that share a key head each get their own gradient for it, so that no two threads write to one.
    const auto for_each_query_head = [&](const at::Tensor& x) {
      return at::empty({x.size(0), x.size(1), heads.q.size(2), x.size(3)}, x.options());
    };
    const at::Tensor q = for_each_query_head(heads.q), k = for_each_query_head(heads.k),
                     v = for_each_query_head(heads.v);
    parallel_tasks(heads.count(), [&](int64_t i) {
      kernels::attend_backward(
          heads[i], {.q = heads.start(q, i), .k = heads.start(k, i), .v = heads.start(v, i), .stride = q.stride(1)});
    });
    const auto summed = [key_heads = heads.k.size(2)](const at::Tensor& x) {
      return x.size(2) == key_heads ? x : x.unflatten(2, {key_heads, -1}).sum(3);
    };
    return {q, summed(k), summed(v), {}, {}};
  }
};

}  // namespace

at::Tensor attention_reference(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, double scale,
                               int64_t window) {
  const int64_t queries = q.size(1);
  const int64_t keys = k.size(1);
  std::optional<at::Tensor> visible;
  if (queries != keys || window < keys) {
    visible = at::ones({queries, keys}, q.options().dtype(at::kBool))
                  .tril(keys - queries)
                  .triu(keys - queries - std::min(window, keys) + 1);
  }
  const auto heads_first = [](const at::Tensor& x) { return x.transpose(1, 2); };
  const bool grouped = q.size(2) != k.size(2);
  if (!q.is_cpu()) {
    return heads_first(at::scaled_dot_product_attention(heads_first(q), heads_first(k), heads_first(v), visible, 0,
                                                        /*is_causal=*/!visible, scale, grouped));
  }
  // The fused CPU form has no second derivative. The plain one takes its mask as a term of the scores.
  if (visible) visible = visible->to(q.scalar_type()).log();
  return heads_first(std::get<0>(at::_scaled_dot_product_attention_math(
      heads_first(q), heads_first(k), heads_first(v), visible, 0, /*is_causal=*/!visible, {}, scale, grouped)));
}

at::Tensor attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, double scale, int64_t window) {
  const auto fits = [](const at::Tensor& x) { return is_cpu_float(x) && x.stride(3) == 1; };
  if (!fits(q) || !fits(k) || !fits(v)) return attention_reference(q, k, v, scale, window);
  return c10::GradMode::is_enabled() ? AttentionFunction::apply(q, k, v, scale, window)
                                     : attend(q, k, v, scale, window);
}

}  // namespace palmette::ops
