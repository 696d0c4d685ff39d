#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "backend/cpu/attention.h"

namespace palmette::ops {

using kernels::kBothWays;

/// Causal attention, unless `window` is kBothWays. q is [batch, queries, heads, width]; k and v are [batch, keys, key
/// heads, width], and the queries are the last positions of the keys. A query sees `window` keys, its own included. The
/// result is shaped like q. On the CPU it is differentiable once, and its twin twice. A `cap` bounds the scores as
/// soft_capped does, and takes the twin.
at::Tensor attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, double scale, int64_t window,
                     double cap = 0);
at::Tensor attention_reference(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, double scale,
                               int64_t window, double cap = 0);

/// One of several sequences that are packed into a row, or its last few positions.
struct Segment {
  int64_t queries;
  int64_t first_key, keys;
  int64_t first_shared = 0, shared = 0;  ///< Keys that come before its own, such as those of a common prompt.
};

/// The segments of one batch. A device gets their bounds once, however many layers attend.
class Segments {
 public:
  /// The segments' bounds, as FlashAttention takes them.
  struct Bounds {
    at::Tensor queries, keys;  ///< int32: where each segment's begin, and where the last one's end.
    at::Tensor places;         ///< Of those keys among the given ones. It is undefined if they are the first.
    int64_t most_queries = 0, most_keys = 0, all_keys = 0;
  };

  Segments(std::vector<Segment> segments = {}) : all(std::move(segments)) {}

  [[nodiscard]] const Bounds& bounds(c10::Device device) const;

  std::vector<Segment> all;

 private:
  mutable Bounds bounds_;
};

/// Attention for a batch of one, whose queries are those of the segments in order. No segment sees another's own keys.
at::Tensor packed_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const Segments& segments,
                            double scale, int64_t window, double cap = 0);
at::Tensor packed_attention_reference(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                      const Segments& segments, double scale, int64_t window, double cap = 0);

/// Attention with all its scores written out. `mask` is a term of them, and may be undefined.
at::Tensor capped_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& mask,
                            double scale, double cap);

/// A guard for work whose lengths keep changing. Attention then leaves out cuDNN, which compiles anew for each shape.
/// The setting is that of the whole process.
class ChangingLengths {
 public:
  ChangingLengths() { at::globalContext().setSDPUseCuDNN(false); }
  ChangingLengths(const ChangingLengths&) = delete;
  ChangingLengths& operator=(const ChangingLengths&) = delete;
  ~ChangingLengths() { at::globalContext().setSDPUseCuDNN(before_); }

 private:
  bool before_ = at::globalContext().userEnabledCuDNNSDP();
};

}  // namespace palmette::ops
