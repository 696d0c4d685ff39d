// Building transfers between levels, and applying them.
#pragma once

#include "core/problem.h"

namespace palmette::nn {

at::Tensor apply(const SparseMap& map, const at::Tensor& x);
at::Tensor apply_transposed(const SparseMap& map, const at::Tensor& x);

/// The bounds around `coarse` within which P (y - coarse) keeps x inside `fine`.
Bounds coarse_bounds(const SparseMap& prolongation, const Bounds& fine, const at::Tensor& x, const at::Tensor& coarse);

/// sqrt(largest row sum * largest column sum), which is at least the spectral norm.
double norm_bound(const SparseMap& map);

/// Makes a transfer from a user's matrices, dense or sparse. Without a restriction, P^T is scaled to average.
Transfer given_transfer(const at::Tensor& prolongation, const at::Tensor& restriction = {});

Transfer identity(int64_t size);
/// Linear interpolation between evenly spaced nodes with the same two ends.
Transfer interpolation(int64_t fine, int64_t coarse);
/// Entry i copies entry i / 2, as the two neurons that one splits into do.
Transfer copying(int64_t fine);
/// Entry i gets its share of entry i / 2, as the weights that read those neurons do.
Transfer sharing(int64_t fine);
/// The coarse entries are `count` of the fine ones, from `first`.
Transfer injection(int64_t fine, int64_t first, int64_t count);
/// The Kronecker product of two transfers, for a matrix stored by rows: `a` acts along its first axis.
Transfer kronecker(const Transfer& a, const Transfer& b);
Transfer block_diagonal(const std::vector<Transfer>& blocks);

/// One axis of a parameter, or of a run of like blocks: "same", "interpolate", "copy" or "share", and its fine length.
/// All but the first halve it, rounding up.
using AxisRule = std::pair<std::string, int64_t>;
/// The transfer of a vector made of such parameters, one after another.
Transfer transfer_by_axes(const std::vector<std::vector<AxisRule>>& parameters);

/// The level that trains only the later half of the layers that the level above does.
std::optional<Subspace> later_layers(const Layout& layout, int64_t level);

}  // namespace palmette::nn
