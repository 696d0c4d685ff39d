// The payloads of backend/cpu/payloads.h in tensor operations, for tensors that stay on a device. They are those
// kernels' twins, and give the same bytes.
#pragma once

#include <ATen/core/Tensor.h>

namespace palmette::ops {

/// Packs a float32 vector into two bits a value, as pack_ternary does. `limit` and `scale` are float32 scalars on its
/// device.
at::Tensor ternary_bytes(const at::Tensor& x, const at::Tensor& limit, const at::Tensor& scale, uint32_t seed);
/// The -1, 0 or 1 for which each of so many codes stands, as int8.
at::Tensor ternary_signs(const at::Tensor& bytes, int64_t size);

/// Pack int64 numbers into `bits` bits each and unpack them, as pack_bits and unpack_bits do.
at::Tensor numbers_as_bytes(const at::Tensor& numbers, int bits);
at::Tensor bytes_as_numbers(const at::Tensor& bytes, int64_t count, int bits);

/// The rising columns of each row's `keep` largest magnitudes, as [rows, keep].
at::Tensor largest_columns(const at::Tensor& rows, int64_t keep);

}  // namespace palmette::ops
