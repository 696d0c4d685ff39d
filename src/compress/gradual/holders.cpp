#include "compress/gradual/holders.h"

#include <ATen/ATen.h>

#include "ops/sparse/masks.h"

namespace palmette::compress {

int64_t Holders::sum(int64_t own) const { return sum(at::scalar_tensor(own, at::kLong)).item<int64_t>(); }

// A radix selection. The bits of floats that are not negative sort as they do, so each byte of the least that is kept
// follows from a histogram of those that share the bytes before it.
at::Tensor Holders::largest(const at::Tensor& magnitudes, int64_t keep) const {
  if (!all_gather) return ops::largest_magnitudes(magnitudes, magnitudes.numel(), keep);
  constexpr int64_t kLanes = 256;  // Copies of each bin, so that a GPU's threads do not all add to one number.
  const at::Tensor bits = magnitudes.view(at::kInt), lanes = at::arange(bits.numel(), bits.options()) % kLanes;
  const at::Tensor is_tied = at::ones_like(bits, at::kBool), is_larger = at::zeros_like(is_tied);
  const at::Tensor left = bits.new_full({1}, keep, at::kLong);
  for (int shift = 24; shift >= 0; shift -= 8) {
    const at::Tensor bytes = bits.bitwise_right_shift(shift).bitwise_and(0xFF);
    const at::Tensor bins = bits.new_zeros({256 * kLanes}).index_add_(0, bytes * kLanes + lanes, is_tied.to(at::kInt));
    const at::Tensor counts = sum(bins.view({256, kLanes}).sum(1)), above = counts.sum() - counts.cumsum(0);
    const at::Tensor byte = (above >= left).sum();
    left.sub_(above.index_select(0, byte));
    is_larger.logical_or_(is_tied & (bytes > byte));
    is_tied.logical_and_(bytes == byte);
  }
  return is_larger | (is_tied & (is_tied.cumsum(0) <= left - all_gather(is_tied.sum()).narrow(0, 0, rank).sum()));
}

}  // namespace palmette::compress
