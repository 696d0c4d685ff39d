// Products of a vector with a few rows.
#pragma once

#include <cstdint>
#include <span>

namespace palmette::kernels {

/// out[i] = scale <x, rows[i]> for `count` rows of `size` floats, `stride` apart.
void dot_rows(const float* x, const float* rows, int64_t stride, int64_t count, int64_t size, float scale, float* out);

struct ScaledRow {
  const float* values;
  float scale;
};

/// out += the sum of scale * values over the rows.
void add_rows(std::span<const ScaledRow> rows, int64_t size, float* out);

}  // namespace palmette::kernels
