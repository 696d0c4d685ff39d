// How the codecs top-k and dct cut a tensor into tiles.
#pragma once

#include <ATen/ATen.h>

#include <bit>

#include "distributed/codecs/codec.h"
#include "ops/parallel.h"

namespace palmette::distributed {

/// The largest divisor within the limit; if that is under half of it, an even cut with some padding.
int64_t tile_side(int64_t length, int64_t most);

/// A tensor's tiles, and the number of entries that each keeps.
struct Tiling {
  Tiling(const CodecSlot& slot, int64_t most, int64_t wanted)
      : rows(slot.rows()),
        columns(slot.columns()),
        height(tile_side(rows, most)),
        width(tile_side(columns, most)),
        down(ops::divide_up(rows, height)),
        across(ops::divide_up(columns, width)),
        keep(std::min(wanted, height * width)) {}

  [[nodiscard]] int64_t count() const { return down * across; }
  [[nodiscard]] int64_t kept() const { return count() * keep; }
  [[nodiscard]] int index_bits() const {
    return static_cast<int>(std::bit_width(static_cast<uint64_t>(height * width - 1)));
  }

  /// Returns x as a float32 matrix, padded with zeros to whole tiles.
  [[nodiscard]] at::Tensor filled_up(const at::Tensor& x) const {
    const at::Tensor whole = x.to(at::kFloat).view({rows, columns});
    return is_even() ? whole : at::constant_pad_nd(whole, {0, across * width - columns, 0, down * height - rows});
  }

  [[nodiscard]] bool is_even() const { return down * height == rows && across * width == columns; }

  /// The flat position of a tile's entry in the padded matrix.
  [[nodiscard]] int64_t place(int64_t tile, int32_t index) const {
    const auto row = index / static_cast<int32_t>(width);
    return (tile / across * height + row) * across * width + tile % across * width + index - row * width;
  }

  /// tiles_of reshapes a padded matrix to [tiles, entries], and matrix_of reshapes it back.
  [[nodiscard]] at::Tensor tiles_of(const at::Tensor& whole) const {
    return whole.view({down, height, across, width}).transpose(1, 2).reshape({count(), -1});
  }
  [[nodiscard]] at::Tensor matrix_of(const at::Tensor& tiles) const {
    return tiles.view({down, across, height, width}).transpose(1, 2).reshape({down * height, -1});
  }

  int64_t rows, columns, height, width, down, across, keep;
};

/// The cosine transform of each tile of a matrix of whole tiles, along both of its axes.
at::Tensor transformed(const Tiling& t, const at::Tensor& whole, bool inverse);

}  // namespace palmette::distributed
