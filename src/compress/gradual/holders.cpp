#include "compress/gradual/holders.h"

#include <ATen/ATen.h>

#include "compress/gradual/inverse_fisher.h"

namespace palmette::compress {

int64_t Holders::sum(int64_t own) const { return sum(at::scalar_tensor(own, at::kLong)).item<int64_t>(); }

// A radix selection. The bits of floats that are not negative sort as they do, so each byte of the least that is kept
// follows from a histogram of those that share the bytes before it.
at::Tensor Holders::largest(const at::Tensor& magnitudes, int64_t keep) const {
  if (!all_gather) return largest_entries(magnitudes, keep);
  const at::Tensor bits = magnitudes.to(at::kFloat).view(at::kInt);
  at::Tensor open = bits;
  int64_t least = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    const at::Tensor bytes = open.bitwise_right_shift(shift).bitwise_and(0xFF);
    const at::Tensor counts = sum(bytes.cpu().bincount({}, 256));
    int64_t byte = 255;
    for (; counts.const_data_ptr<int64_t>()[byte] < keep; --byte) keep -= counts.const_data_ptr<int64_t>()[byte];
    least |= byte << shift;
    open = open.masked_select(bytes == byte);
  }
  const at::Tensor ties = all_gather(at::scalar_tensor(open.numel(), at::kLong)), is_tied = bits == least;
  return (bits > least) | (is_tied & (is_tied.cumsum(0) <= keep - ties.narrow(0, 0, rank).sum().item<int64_t>()));
}

}  // namespace palmette::compress
