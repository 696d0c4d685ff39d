#include "ops/nn/token_block.h"

#include <numeric>

#include "backend/cpu/attention.h"
#include "backend/cpu/rows.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using Row = std::span<float>;

/// Memory that a thread keeps between calls. Each `kUse` has its own.
template <int kUse>
Row scratch(int64_t size) {
  thread_local std::vector<float> room;
  room.resize(std::max<size_t>(room.size(), size));
  return {room.data(), static_cast<size_t>(size)};
}

void normalise(const std::optional<Norm>& norm, Row x) {
  if (!norm) return;
  const int64_t width = norm->weight.defined() ? norm->weight.numel() : std::ssize(x);
  const Row ones = scratch<0>(norm->weight.defined() ? 0 : width);
  std::ranges::fill(ones, 1.0F);
  const float* weight = ones.empty() ? norm->weight.const_data_ptr<float>() : ones.data();
  for (int64_t first = 0; first < std::ssize(x); first += width) {
    const Row run = x.subspan(first, width);
    if (!norm->rms) {
      const auto mean = static_cast<float>(std::reduce(run.begin(), run.end(), 0.0) / static_cast<double>(width));
      for (float& value : run) value -= mean;
    }
    kernels::rms_norm({1, width}, run.data(), weight, static_cast<float>(norm->epsilon), run.data());
    if (norm->bias.defined())
      std::transform(run.begin(), run.end(), norm->bias.const_data_ptr<float>(), run.begin(), std::plus());
  }
}

/// The outputs of a half's first layers.
Row enter(const TokenHalf& half, const at::Tensor& x) {
  const Row input = scratch<1>(x.numel());
  std::copy_n(x.const_data_ptr<float>(), input.size(), input.begin());
  normalise(half.norm, input);
  int64_t outputs = 0;
  for (const RowLayer& layer : half.first) outputs += layer.weight->parts().outputs;
  const Row out = scratch<2>(outputs);
  multiply_row(input.data(), half.first, out.data());
  return out;
}

void leave(const TokenHalf& half, Row inner, const at::Tensor& x) {
  const Row delta = scratch<1>(x.numel());
  multiply_row(inner.data(), {&half.last, 1}, delta.data());
  normalise(half.out_norm, delta);
  float* sum = x.data_ptr<float>();
  for (const float value : delta) *sum++ += half.scale * value;
}

}  // namespace

void TokenAttention::add_to(const at::Tensor& x, const Place& place) const {
  const int64_t key_heads = place.keys.size(1), width = place.keys.size(3);
  TORCH_CHECK(place.position < place.keys.size(2), "the cache is full");
  const Row all = enter(half, x), queries = all.first(heads * width),
            keys = all.subspan(heads * width, key_heads * width);
  normalise(query_norm, queries);
  normalise(key_norm, keys);
  const Row turned = scratch<3>(place.cosine.defined() ? place.cosine.numel() : 0);
  for (int64_t head = 0; head < heads + key_heads && !turned.empty(); ++head) {
    kernels::rotate_halves({1, std::ssize(turned)}, &all[head * width], place.cosine.const_data_ptr<float>(),
                           place.sine.const_data_ptr<float>(), turned.data());
    std::ranges::copy(turned, &all[head * width]);
  }
  const auto stored = [](const at::Tensor& cache, int64_t head, int64_t position) {
    return cache.data_ptr<float>() + head * cache.stride(1) + position * cache.stride(2);
  };
  for (int64_t head = 0; head < key_heads; ++head) {
    std::copy_n(&keys[head * width], width, stored(place.keys, head, place.position));
    std::copy_n(&all[(heads + key_heads + head) * width], width, stored(place.values, head, place.position));
  }
  const Row mixed = scratch<3>(heads * width);
  parallel_runs(heads, [&](int64_t head) {
    const int64_t shared = head / (heads / key_heads);
    kernels::attend({.q = &queries[head * width],
                     .k = stored(place.keys, shared, 0),
                     .k_stride = place.keys.stride(2),
                     .v = stored(place.values, shared, 0),
                     .v_stride = place.values.stride(2),
                     .out = &mixed[head * width],
                     .queries = 1,
                     .keys = place.position + 1,
                     .width = width,
                     .window = window,
                     .scale = scale});
  });
  leave(half, mixed, x);
}

void TokenMlp::add_to(const at::Tensor& x) const {
  const Row all = enter(half, x), inner = all.first(half.last.weight->parts().inputs);
  activate_row(inner, activation, all.size() > inner.size() ? &all[inner.size()] : nullptr);
  leave(half, inner, x);
}

}  // namespace palmette::ops
