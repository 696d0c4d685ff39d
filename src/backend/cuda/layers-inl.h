// A transformer's operations between its products. Each reads a tensor from the device's memory once: a row that it
// goes over again is then in the cache.
#pragma once

#include "backend/cuda/loops-inl.h"

namespace palmette::gpu {
namespace {

/// A block for each row.
PALMETTE_KERNEL void norm_kernel(Norm n) {
  const int64_t row = block_across(), quads = n.width / kQuad, first = row * quads;
  const auto width = static_cast<float>(n.width);
  const Buffer sum = given(n.delta) ? n.sum : n.x;
  float total = 0;
  for (int64_t q = thread_index(); q < quads && (given(n.delta) || n.centred); q += thread_count()) {
    Quad x = load_quad(n.x, first + q);
    const Quad delta = load_quad(n.delta, first + q);
    for (int i = 0; i < kQuad; ++i) total += x[i] += delta[i];
    store_quad(n.sum, first + q, x);
  }
  const float mean = n.centred ? over_block(total, Plus()) / width : 0;
  float squares = 0;
  for (int64_t q = thread_index(); q < quads; q += thread_count()) {
    const Quad x = load_quad(sum, first + q);
    for (int i = 0; i < kQuad; ++i) squares += (x[i] - mean) * (x[i] - mean);
  }
  const float inverse = 1 / sqrtf(over_block(squares, Plus()) / width + n.epsilon);
  for (int64_t q = thread_index(); q < quads; q += thread_count()) {
    Quad x = load_quad(sum, first + q);
    const Quad weight = load_quad(n.weight, q, 1), bias = load_quad(n.bias, q);
    for (int i = 0; i < kQuad; ++i) x[i] = (x[i] - mean) * inverse * weight[i] + bias[i];
    store_quad(n.out, first + q, x);
  }
  if (thread_index() < 2) store(n.statistics, 2 * row + thread_index(), thread_index() == 0 ? mean : inverse);
}

void norm(const Queue& queue, const Norm& n) {
  launch(norm_kernel, queue, {n.rows, 1, threads_for(n.width / kQuad, 256), kReductionBytes}, n);
}

/// With y the normalised row and h = weight times its gradient: x gets (h - mean(h) - y mean(h y)) / deviation. A
/// block takes every so many rows, and each thread sums its own columns of the weight's gradient in shared memory.
PALMETTE_KERNEL void norm_backward_kernel(NormBackward n) {
  const int64_t quads = n.width / kQuad;
  const auto width = static_cast<float>(n.width);
  Quad *const weight_sums = shared_memory<Quad>(kReductionBytes), *const bias_sums = weight_sums + quads;
  for (int64_t q = thread_index(); q < quads; q += thread_count()) weight_sums[q] = bias_sums[q] = Quad{};
  for (int64_t row = block_across(); row < n.rows; row += n.parts) {
    const int64_t first = row * quads;
    const float mean = load(n.statistics, 2 * row), inverse = load(n.statistics, 2 * row + 1);
    float total = 0, along = 0;
    for (int64_t q = thread_index(); q < quads; q += thread_count()) {
      const Quad x = load_quad(n.sum, first + q), g = load_quad(n.out_gradient, first + q),
                 w = load_quad(n.weight, q, 1);
      Quad weight_sum = weight_sums[q], bias_sum = bias_sums[q];
      for (int i = 0; i < kQuad; ++i) {
        const float y = (x[i] - mean) * inverse;
        total += g[i] * w[i];
        along += g[i] * w[i] * y;
        weight_sum[i] += g[i] * y;
        bias_sum[i] += g[i];
      }
      weight_sums[q] = weight_sum;
      bias_sums[q] = bias_sum;
    }
    total = n.centred ? over_block(total, Plus()) / width : 0;
    along = over_block(along, Plus()) / width;
    for (int64_t q = thread_index(); q < quads; q += thread_count()) {
      const Quad x = load_quad(n.sum, first + q), g = load_quad(n.out_gradient, first + q),
                 w = load_quad(n.weight, q, 1);
      Quad result = load_quad(n.sum_gradient, first + q);
      for (int i = 0; i < kQuad; ++i) result[i] += (g[i] * w[i] - total - (x[i] - mean) * inverse * along) * inverse;
      store_quad(n.x_gradient, first + q, result);
      store_quad(n.delta_gradient, first + q, result);
    }
  }
  for (int64_t q = thread_index(); q < quads; q += thread_count()) {
    store_quad(n.partials, 2 * block_across() * quads + q, weight_sums[q]);
    store_quad(n.partials, (2 * block_across() + 1) * quads + q, bias_sums[q]);
  }
}

void norm_backward(const Queue& queue, const NormBackward& n) {
  const int64_t shared = kReductionBytes + 2 * n.width * int64_t{sizeof(float)};
  launch(norm_backward_kernel, queue, {n.parts, 1, threads_for(n.width / kQuad, 256), shared}, n);
}

/// A thread for each quad of a head's first half, and its partner in the second.
PALMETTE_KERNEL void rotate_kernel(Rotation r) {
  const int64_t half = r.width / kQuad / 2, head = global_index() / half, q = global_index() % half;
  if (head >= r.tokens * r.heads) return;
  const int64_t place = 2 * half * head + q, angle = 2 * half * (head / r.heads % r.positions) + q;
  const Quad low = load_quad(r.x, place), high = load_quad(r.x, place + half);
  const Quad low_cosine = load_quad(r.cosine, angle), high_cosine = load_quad(r.cosine, angle + half);
  const Quad low_sine = load_quad(r.sine, r.transposed ? angle + half : angle);
  const Quad high_sine = load_quad(r.sine, r.transposed ? angle : angle + half);
  Quad first{}, second{};
  for (int i = 0; i < kQuad; ++i) {
    first[i] = low[i] * low_cosine[i] + high[i] * low_sine[i];
    second[i] = high[i] * high_cosine[i] + low[i] * high_sine[i];
  }
  store_quad(r.out, place, first);
  store_quad(r.out, place + half, second);
}

void rotate(const Queue& queue, const Rotation& r) {
  launch(rotate_kernel, queue, {divide_up(r.tokens * r.heads * r.width / kQuad / 2, 256)}, r);
}

/// Gate's f at some x, and its slope there.
struct Activated {
  PALMETTE_DEVICE Activated(float x, float linear, float cubic) : value(x < 0 ? 0 : x * x), slope(x < 0 ? 0 : 2 * x) {
    if (linear == 0) return;
    const float sigmoid = reciprocal(1 + exponential(-x * fmaf(cubic * x, x, linear)));
    value = x * sigmoid;
    slope = fmaf(value * (1 - sigmoid), fmaf(3 * cubic * x, x, linear), sigmoid);
  }

  float value, slope;
};

/// A thread for each quad.
PALMETTE_KERNEL void gate_kernel(Gate g) {
  const int64_t q = global_index();
  if (q >= g.size / kQuad) return;
  const Quad x = load_quad(g.x, q), up = load_quad(g.up, q, 1), gradient = load_quad(g.out_gradient, q);
  Quad out{}, up_gradient{};
  for (int i = 0; i < kQuad; ++i) {
    const Activated f(x[i], g.linear, g.cubic);
    out[i] = given(g.out_gradient) ? gradient[i] * up[i] * f.slope : f.value * up[i];
    up_gradient[i] = gradient[i] * f.value;
  }
  store_quad(g.out, q, out);
  store_quad(g.up_gradient, q, up_gradient);
}

void gate(const Queue& queue, const Gate& g) { launch(gate_kernel, queue, {divide_up(g.size / kQuad, 256)}, g); }

/// A block for each row. Each thread keeps the largest logit that it has seen, and a sum relative to that.
PALMETTE_KERNEL void softmax_loss_kernel(SoftmaxLoss s) {
  constexpr float kLowest = -3e38F;
  const int64_t row = block_across(), quads = s.stride / kQuad, first = row * quads;
  const int64_t target = element<int64_t>(s.targets, row);
  const float chosen = target >= 0 && target < s.classes ? load(s.logits, row * s.stride + target) : NAN;
  float peak = kLowest, sum = 0;
  for (int64_t q = thread_index(); q < quads && target >= 0; q += thread_count()) {
    Quad x = load_quad(s.logits, first + q);
    const float before = peak;
    for (int i = 0; i < kQuad; ++i) peak = fmaxf(peak, x[i] = q * kQuad + i < s.classes ? x[i] : -INFINITY);
    sum *= exponential(before - peak);
    for (int i = 0; i < kQuad; ++i) sum += exponential(x[i] - peak);
  }
  const float highest = over_block(peak, Most());
  const float normaliser = highest + logf(over_block(sum * exponential(peak - highest), Plus()));
  for (int64_t q = thread_index(); q < quads; q += thread_count()) {
    Quad x = load_quad(s.logits, first + q);
    for (int i = 0; i < kQuad; ++i) {
      const int64_t column = q * kQuad + i;
      x[i] = target >= 0 && column < s.classes ? exponential(x[i] - normaliser) - (column == target ? 1.0F : 0.0F) : 0;
    }
    store_quad(s.logits, first + q, x);
  }
  if (thread_index() == 0) store(s.losses, row, target >= 0 ? normaliser - chosen : 0);
}

void softmax_loss(const Queue& queue, const SoftmaxLoss& s) {
  launch(softmax_loss_kernel, queue, {s.rows, 1, threads_for(s.stride / kQuad, 512), kReductionBytes}, s);
}

}  // namespace
}  // namespace palmette::gpu
