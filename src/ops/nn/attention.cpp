#include "ops/nn/attention.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "backend/cpu/attention.h"
#include "ops/device.h"
#include "ops/device_kernels.h"
#include "ops/nn/layers.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Where the sequences of a call lie.
struct Spans : torch::CustomClassHolder {
  struct Span {
    int64_t row, first_query, queries, first_key, keys, shared = 0, gap = 0;
  };

  std::vector<Span> all;
};

/// The tensors of one call, seen as a list of query heads.
struct Heads {
  at::Tensor q, k, v, out;
  const Spans& spans;
  double scale;
  int64_t window;

  [[nodiscard]] int64_t count() const { return std::ssize(spans.all) * q.size(2); }
  [[nodiscard]] const Spans::Span& span(int64_t index) const { return spans.all[index / q.size(2)]; }

  [[nodiscard]] float* start(const at::Tensor& x, int64_t index, int64_t position) const {
    const int64_t heads = q.size(2);
    return x.data_ptr<float>() + span(index).row * x.stride(0) + position * x.stride(1) +
           index % heads / (heads / x.size(2)) * x.stride(2);
  }

  kernels::AttentionHead operator[](int64_t index) const {
    const Spans::Span& own = span(index);
    return {.q = start(q, index, own.first_query),
            .q_stride = q.stride(1),
            .k = start(k, index, own.first_key),
            .k_stride = k.stride(1),
            .v = start(v, index, own.first_key),
            .v_stride = v.stride(1),
            .out = start(out, index, own.first_query),
            .out_stride = out.stride(1),
            .queries = own.queries,
            .keys = own.keys,
            .width = q.size(3),
            .window = window,
            .scale = static_cast<float>(scale),
            .shared = own.shared,
            .gap = own.gap};
  }
};

at::Tensor attend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const Spans& spans, double scale,
                  int64_t window) {
  const Heads heads{q, k, v, at::empty(q.sizes(), q.options()), spans, scale, window};
  // In runs, so that the query heads that share a key head find it in one core's cache.
  parallel_runs(heads.count(), [&](int64_t i) { kernels::attend(heads[i]); });
  return heads.out;
}

/// Each key must belong to one span.
struct AttentionFunction : torch::autograd::Function<AttentionFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                            const c10::intrusive_ptr<Spans>& spans, double scale, int64_t window) {
    context->save_for_backward({q, k, v});
    context->saved_data["spans"] = c10::IValue::make_capsule(spans);
    context->saved_data["scale"] = scale;
    context->saved_data["window"] = window;
    return attend(q, k, v, *spans, scale, window);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto spans = context->saved_data["spans"].toCapsule();
    const Heads heads{saved[0],
                      saved[1],
                      saved[2],
                      gradients[0].contiguous(),
                      dynamic_cast<const Spans&>(*spans),
                      context->saved_data["scale"].toDouble(),
                      context->saved_data["window"].toInt()};
    // Query heads that share a key head each get their own gradient for it, so that no two threads write to one.
    const auto for_each_query_head = [&](const at::Tensor& x) {
      return at::empty({x.size(0), x.size(1), heads.q.size(2), x.size(3)}, x.options());
    };
    const at::Tensor q = for_each_query_head(heads.q), k = for_each_query_head(heads.k),
                     v = for_each_query_head(heads.v);
    parallel_tasks(heads.count(), [&](int64_t i) {
      const Spans::Span& span = heads.span(i);
      kernels::attend_backward(heads[i], {.q = heads.start(q, i, span.first_query),
                                          .k = heads.start(k, i, span.first_key),
                                          .v = heads.start(v, i, span.first_key),
                                          .stride = q.stride(1)});
    });
    const auto summed = [key_heads = heads.k.size(2)](const at::Tensor& x) {
      return x.size(2) == key_heads ? x : x.unflatten(2, {key_heads, -1}).sum(3);
    };
    return {q, summed(k), summed(v), {}, {}, {}};
  }
};

bool fit_kernel(std::initializer_list<at::Tensor> tensors) {
  return std::ranges::all_of(tensors, [](const at::Tensor& x) { return is_cpu_float(x) && x.stride(3) == 1; });
}

at::Tensor attend_spans(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                        const c10::intrusive_ptr<Spans>& spans, double scale, int64_t window) {
  return c10::GradMode::is_enabled() ? AttentionFunction::apply(q, k, v, spans, scale, window)
                                     : attend(q, k, v, *spans, scale, window);
}

void append_keys(std::vector<int64_t>& places, const Segment& segment) {
  for (int64_t i = 0; i < segment.shared; ++i) places.push_back(segment.first_shared + i);
  for (int64_t i = 0; i < segment.keys; ++i) places.push_back(segment.first_key + i);
}

/// All the segments in one launch. Its causal mask takes the queries for the last positions of their keys.
at::Tensor flash_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                           const Segments::Bounds& bounds, double scale, int64_t window) {
  const auto seen = [&](const at::Tensor& x) {
    return bounds.places.defined() ? x.squeeze(0).index_select(0, bounds.places)
                                   : x.squeeze(0).slice(0, 0, bounds.all_keys);
  };
  const bool causal = window != kBothWays, slides = causal && window < bounds.most_keys;
  const auto reach = [&](int64_t keys) { return slides ? std::optional(keys) : std::nullopt; };
  return std::get<0>(at::_flash_attention_forward(q.squeeze(0), seen(k), seen(v), bounds.queries, bounds.keys,
                                                  bounds.most_queries, bounds.most_keys, /*dropout_p=*/0, causal,
                                                  /*return_debug_mask=*/false, scale, reach(window - 1), reach(0)))
      .unsqueeze(0);
}

}  // namespace

at::Tensor capped_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& mask,
                            double scale, double cap) {
  // The query heads that share a key head go as so many positions of one head.
  const at::Tensor queries = q.transpose(1, 2).reshape({q.size(0), k.size(2), -1, q.size(3)});
  at::Tensor scores = soft_capped(queries.matmul(k.permute({0, 2, 3, 1})) * scale, cap).unflatten(2, {-1, q.size(1)});
  if (mask.defined()) scores = scores + mask;
  const at::Tensor weights = scores.softmax(-1).flatten(2, 3).to(v.scalar_type());
  return weights.matmul(v.transpose(1, 2)).view({q.size(0), q.size(2), q.size(1), -1}).transpose(1, 2);
}

at::Tensor attention_reference(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, double scale,
                               int64_t window, double cap) {
  const int64_t queries = q.size(1);
  const int64_t keys = k.size(1);
  std::optional<at::Tensor> visible;
  if (window != kBothWays && (((queries != keys || cap > 0) && queries > 1) || window < keys)) {
    visible = at::ones({queries, keys}, q.options().dtype(at::kBool))
                  .tril(keys - queries)
                  .triu(keys - queries - std::min(window, keys) + 1);
  }
  if (cap > 0) return capped_attention(q, k, v, visible ? visible->to(at::kFloat).log() : at::Tensor(), scale, cap);
  const auto heads_first = [](const at::Tensor& x) { return x.transpose(1, 2); };
  const bool grouped = q.size(2) != k.size(2), causal = window != kBothWays && !visible && queries > 1;
  if (!q.is_cpu()) {
    // Only FlashAttention takes shared key heads. Elsewhere they would make ATen form all the scores.
    const bool shares = grouped && !visible && q.element_size() == 2;
    const auto as_keys = [&](const at::Tensor& x) {
      return heads_first(grouped && !shares ? x.repeat_interleave(q.size(2) / x.size(2), 2) : x);
    };
    return heads_first(
        at::scaled_dot_product_attention(heads_first(q), as_keys(k), as_keys(v), visible, 0, causal, scale, shares));
  }
  // The fused CPU form has no second derivative. The plain one takes its mask as a term of the scores.
  if (visible) visible = visible->to(q.scalar_type()).log();
  return heads_first(std::get<0>(at::_scaled_dot_product_attention_math(heads_first(q), heads_first(k), heads_first(v),
                                                                        visible, 0, causal, {}, scale, grouped)));
}

at::Tensor attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, double scale, int64_t window,
                     double cap) {
  if (cap > 0 || !fit_kernel({q, k, v})) return attention_reference(q, k, v, scale, window, cap);
  const auto spans = c10::make_intrusive<Spans>();
  for (int64_t row = 0; row < q.size(0); ++row) spans->all.push_back({row, 0, q.size(1), 0, k.size(1)});
  return attend_spans(q, k, v, spans, scale, window);
}

const Segments::Bounds& Segments::bounds(c10::Device device) const {
  if (bounds_.queries.defined() && bounds_.queries.device() == device) return bounds_;
  std::vector<int32_t> queries = {0}, keys = {0};
  std::vector<int64_t> places;
  bounds_ = {};
  for (const Segment& s : all) {
    append_keys(places, s);
    queries.push_back(queries.back() + static_cast<int32_t>(s.queries));
    keys.push_back(static_cast<int32_t>(places.size()));
    bounds_.most_queries = std::max(bounds_.most_queries, s.queries);
    bounds_.most_keys = std::max(bounds_.most_keys, s.shared + s.keys);
  }
  bounds_.all_keys = std::ssize(places);
  bounds_.queries = upload(at::tensor(queries), device);
  bounds_.keys = upload(at::tensor(keys), device);
  if (const at::Tensor seen = at::tensor(places); !seen.equal(at::arange(seen.numel())))
    bounds_.places = upload(seen, device);
  return bounds_;
}

at::Tensor packed_attention_reference(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                      const Segments& segments, double scale, int64_t window, double cap) {
  std::vector<at::Tensor> parts;
  for (int64_t first = 0; const Segment& s : segments.all) {
    const auto seen = [&](const at::Tensor& x) {
      const at::Tensor own = x.narrow(1, s.first_key, s.keys);
      return s.shared > 0 ? at::cat({x.narrow(1, s.first_shared, s.shared), own}, 1) : own;
    };
    parts.push_back(attention_reference(q.narrow(1, std::exchange(first, first + s.queries), s.queries), seen(k),
                                        seen(v), scale, window, cap));
  }
  return at::cat(parts, 1);
}

at::Tensor packed_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const Segments& segments,
                            double scale, int64_t window, double cap) {
  if (cap > 0) return packed_attention_reference(q, k, v, segments, scale, window, cap);
  if (!q.is_cpu() && q.element_size() == 2 && q.size(3) % 8 == 0 && q.size(3) <= 256 &&
      has_kernel(DeviceKernel::kPackedAttention, q.device()))
    return flash_attention(q, k, v, segments.bounds(q.device()), scale, window);
  if (!fit_kernel({q, k, v})) return packed_attention_reference(q, k, v, segments, scale, window);
  const bool records = c10::GradMode::is_enabled();
  int64_t first_query = 0, end = 0;
  // Decoding reads shared keys where they are. Longer segments get a copy, and autograd sums the copies' gradients.
  const bool in_place =
      std::ranges::all_of(segments.all,
                          [&](const Segment& s) {
                            return records ? s.shared == 0 && s.first_key == std::exchange(end, end + s.keys)
                                           : s.shared == 0 || s.queries == 1;
                          }) &&
      (!records || end == k.size(1));
  const auto spans = c10::make_intrusive<Spans>();
  std::vector<int64_t> places;
  for (const Segment& s : segments.all) {
    const int64_t first = !in_place ? std::ssize(places) : (s.shared > 0 ? s.first_shared : s.first_key);
    spans->all.push_back({0, std::exchange(first_query, first_query + s.queries), s.queries, first, s.shared + s.keys,
                          s.shared, in_place ? s.first_key - first - s.shared : 0});
    if (!in_place) append_keys(places, s);
  }
  if (in_place) return attend_spans(q, k, v, spans, scale, window);
  const at::Tensor seen = at::tensor(places);
  const auto copied = [&](const at::Tensor& x) { return x.squeeze(0).index_select(0, seen).unsqueeze(0); };
  return attend_spans(q, copied(k), copied(v), spans, scale, window);
}

}  // namespace palmette::ops
