// Updates that would take several passes over memory as tensor operations.
#pragma once

#include <cstdint>

namespace palmette::kernels {

/// out = (mask ? kept : dropped) x + y_scale y + z, where z may be null. `out` may be x or z.
void masked_blend(const bool* mask, float kept, float dropped, const float* x, float y_scale, const float* y,
                  const float* z, float* out, int64_t size);

/// out = weight x / sqrt(mean x^2 + epsilon).
void rms_norm(const float* x, const float* weight, float epsilon, float* out, int64_t size);

/// out = x cosine + (x with its halves exchanged) sine.
void rotate_halves(const float* x, const float* cosine, const float* sine, float* out, int64_t size);

struct AdamWStep {
  float beta1;
  float beta2;
  float step_size;          ///< lr / (1 - beta1^t)
  float second_correction;  ///< 1 / sqrt(1 - beta2^t)
  float epsilon;
  float shrink;  ///< 1 - lr weight_decay
};

/// One AdamW step. Where `mask` is given and false, the gradient counts as zero.
void adamw(const AdamWStep& step, const float* gradient, const bool* mask, float* first, float* second, float* weight,
           int64_t size);

/// SparseGPT's sweep over one row of a block of `size` columns, with U the block's [size, size] upper factor: at each
/// dropped column j, w[j:] -= (w[j] / U[j, j]) U[j, j:]. With group > 0, the mask of each group is chosen on reaching
/// it, as the `keep` largest |w[j]| scale[j]; otherwise `mask` is an input.
void compensate_row(const float* upper, const float* scale, int64_t size, int64_t group, int64_t keep, float* w,
                    bool* mask);

}  // namespace palmette::kernels
