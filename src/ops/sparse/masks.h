// Operations that make or use a boolean mask, where true means kept.
#pragma once

#include <ATen/core/Tensor.h>

namespace palmette::ops {

/// Marks the `keep` largest magnitudes in each run of `group` entries, in row-major order. On ties the first wins.
at::Tensor largest_magnitudes(const at::Tensor& x, int64_t group, int64_t keep);
at::Tensor largest_magnitudes_reference(const at::Tensor& x, int64_t group, int64_t keep);

/// (mask ? kept : dropped) x + y_scale y + z, of contiguous tensors; z may be undefined.
struct MaskedBlend {
  at::Tensor mask;
  double kept;
  double dropped;
  at::Tensor x;
  double y_scale;
  at::Tensor y;
  at::Tensor z;
};

/// Writes the blend to `out`, which may be x or z.
void blend_into(const at::Tensor& out, const MaskedBlend& blend);
at::Tensor blend_reference(const MaskedBlend& blend);

/// SparseGPT's sweep over a contiguous block of columns, in place: see kernels::compensate_row.
struct Compensation {
  at::Tensor upper;
  at::Tensor scale;
  int64_t group;
  int64_t keep;
};

void compensate(const Compensation& sweep, const at::Tensor& weight, const at::Tensor& mask);
void compensate_reference(const Compensation& sweep, const at::Tensor& weight, const at::Tensor& mask);

/// Whether so many percent of it are zeros, but not all, as in a layer that has yet to learn.
bool is_pruned(const at::Tensor& weight, int percent);
inline constexpr int kBeyondChance = 1, kBeyondRounding = 10;  ///< Weights that were int8 have a few percent.

/// x where the mask is true and exactly 0 elsewhere, in `out` if that is given; it may be x.
at::Tensor keep_masked(const at::Tensor& x, const at::Tensor& mask, const at::Tensor& out = {});

}  // namespace palmette::ops
