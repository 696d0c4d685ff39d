#include "ops/nn/next_attention.h"

#include <ATen/ATen.h>

#include "ops/device_kernels.h"
#include "ops/nn/attention.h"
#include "ops/nn/layers.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using gpu::NextAttention;

at::Tensor turned_by(const at::Tensor& x, const at::Tensor& position, const NextTokens& next) {
  if (!next.frequencies.defined()) return x;
  const at::Tensor angles = position * next.frequencies, cosine = angles.cos().repeat({2}), sine = angles.sin();
  const at::Tensor first = rotate_reference(x.slice(3, 0, cosine.numel()), cosine * next.rotary_scale,
                                            at::cat({-sine, sine}) * next.rotary_scale);
  return at::cat({first, x.slice(3, cosine.numel())}, 3);
}

at::Tensor with_heads_together(const at::Tensor& x) { return x[0].is_contiguous() ? x : x.contiguous(); }

NextAttention::Heads heads_of(const at::Tensor& x) {
  return {buffer_of(x.as_strided({(x.size(0) - 1) * x.stride(0) + x.size(2) * x.size(3)}, {1})), x.stride(0)};
}

/// One launch, for the rows from `first` on. Returns the row after its last.
int64_t attend_from(int64_t first, std::span<const NextTokens::Cache> caches, const std::array<at::Tensor, 3>& qkv,
                    const NextTokens& next, const at::Tensor& out) {
  // Joining splits takes another launch, which pays only for long ones and while the longest would end last.
  constexpr int64_t kShortestSplit = 512, kEnoughBlocks = 256;
  NextAttention task{.frequencies = buffer_of(next.frequencies),
                     .heads = static_cast<int>(out.size(2)),
                     .key_heads = static_cast<int>(qkv[1].size(2)),
                     .width = static_cast<int>(out.size(3)),
                     .window = next.window,
                     .scale = static_cast<float>(next.scale),
                     .cap = static_cast<float>(next.cap),
                     .rotary_scale = static_cast<float>(next.rotary_scale)};
  int64_t longest = 0, all = 0;
  for (size_t i = 0; const auto& [keys, values] : caches) {
    task.rows += static_cast<int>(keys.size(0));
    task.caches[i++] = {buffer_of(keys), buffer_of(values), static_cast<int>(keys.size(2)), task.rows};
    longest = std::max(longest, std::min(keys.size(2), next.window));
    all += keys.size(0) * std::min(keys.size(2), next.window);
  }
  task.splits = static_cast<int>(
      std::max<int64_t>(1, std::min(longest / kShortestSplit, kEnoughBlocks * longest / all / task.heads)));
  const auto own = [&](const at::Tensor& x) { return x.narrow(0, first, task.rows); };
  const at::Tensor partials =
      task.splits > 1 ? out.new_empty({task.rows, task.heads, task.splits, task.width + 2}, at::kFloat) : at::Tensor();
  task.q = heads_of(own(qkv[0]));
  task.k = heads_of(own(qkv[1]));
  task.v = heads_of(own(qkv[2]));
  task.positions = buffer_of(own(next.positions));
  task.out = buffer_of(own(out));
  task.partials = buffer_of(partials);
  launch(out.device(), &gpu::Kernels::attend_next, task);
  return first + task.rows;
}

}  // namespace

at::Tensor attend_next_reference(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                 const NextTokens& next) {
  std::vector<at::Tensor> parts;
  parts.reserve(next.caches.size());
  for (int64_t first = 0; const auto& [keys, values] : next.caches) {
    const auto own = [&, rows = keys.size(0)](const at::Tensor& x) { return x.narrow(0, first, rows); };
    const at::ScalarType type = keys.scalar_type();
    const at::Tensor position = next.positions.narrow(0, first, 1),
                     age = position - at::arange(keys.size(2), position.options());
    const at::Tensor mask = ((age >= 0) & (age < next.window)).to(type).log().view({1, 1, 1, -1});
    keys.index_copy_(2, position, turned_by(own(k), position, next).to(type).transpose(1, 2));
    values.index_copy_(2, position, own(v).to(type).transpose(1, 2));
    const at::Tensor query = turned_by(own(q), position, next).to(type);
    // The query heads that share a key head go as so many positions of one head.
    parts.push_back(
        next.cap > 0 ? capped_attention(query, keys.transpose(1, 2), values.transpose(1, 2), mask, next.scale, next.cap)
                     : at::scaled_dot_product_attention(query.reshape({keys.size(0), keys.size(1), -1, q.size(3)}),
                                                        keys, values, mask, 0, false, next.scale)
                           .reshape(query.sizes()));
    first += keys.size(0);
  }
  return at::cat(parts).to(q.scalar_type());
}

at::Tensor attend_next(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const NextTokens& next) {
  if (q.size(3) % 8 != 0 || q.size(3) > NextAttention::kWidest || !has_kernel(DeviceKernel::kNextAttention, q.device()))
    return attend_next_reference(q, k, v, next);
  const std::array qkv = {with_heads_together(q), with_heads_together(k), with_heads_together(v)};
  at::Tensor out = q.new_empty(q.sizes());
  int64_t first = 0;
  for (std::span rest = next.caches; !rest.empty();) {
    const size_t count = std::min<size_t>(rest.size(), NextAttention::kMostCaches);
    first = attend_from(first, rest.first(count), qkv, next, out);
    rest = rest.subspan(count);
  }
  return out;
}

}  // namespace palmette::ops
