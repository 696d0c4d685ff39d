// The values that a rounded weight may take, and a matrix of them.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string>
#include <vector>

namespace palmette::compress {

/// A weight is scale step level + offset offset_step. The two steps are small integers, which a `group` of inputs
/// shares. The scale and the offset are floats, which a `span` of inputs shares.
struct Grid {
  /// Whose type it is.
  enum class Home : uint8_t { kPacked, kGguf, kCompressedTensors };

  std::string name;
  Home home;
  std::vector<float> levels;  ///< Integers, rising. Their number is a power of 2, or differs from one by 1.
  int64_t group;
  int64_t span;  ///< 0 for a whole row.
  int lowest_step = 1, highest_step = 1;
  bool offsets = false;
  at::ScalarType scale_type = at::kHalf;
  bool rotated = false;  ///< It rounds the weights of scaled and rotated inputs.
  double sparsity = 0;   ///< If above 0, at least this share of the weights are zeros, which a mask stands for.
  /// If there is a `rest`, the rows from `leading` on take only its levels, and are stored with its bits.
  const Grid* rest = nullptr;
  int64_t leading = 0;

  [[nodiscard]] int bits() const;
  [[nodiscard]] bool has_steps() const { return highest_step > 1; }
  [[nodiscard]] bool is_masked() const { return sparsity > 0; }
  [[nodiscard]] bool fits(int64_t inputs) const { return span == 0 || inputs % span == 0; }
  /// So many inputs, padded to whole groups.
  [[nodiscard]] int64_t padded(int64_t inputs) const { return (inputs + group - 1) / group * group; }
  /// Whether each weight can be exactly zero.
  [[nodiscard]] bool holds_zeros() const;
  [[nodiscard]] at::Tensor level_tensor(at::Device device) const;
  /// The floats as the grid stores them.
  [[nodiscard]] at::Tensor stored(const at::Tensor& floats) const;
};

std::span<const Grid> all_grids();
/// The grids of a home that fit so many inputs, without those that have masks.
std::vector<Grid> fitting_grids(Grid::Home home, int64_t inputs);
/// Refuses an unknown name. Letter case does not count.
const Grid& grid_named(const std::string& name);

/// A matrix on a grid. Its inputs are the padded ones.
struct RoundedMatrix {
  at::Tensor codes;                ///< uint8 [outputs, inputs]: places among the levels.
  at::Tensor steps, offset_steps;  ///< int8 [outputs, groups]
  at::Tensor scales, offsets;      ///< float32 [outputs, spans]
  at::Tensor input_scales;         ///< float32 [inputs], under a rotation.

  /// Those that have a row for each output. The offsets are undefined on a grid without them.
  static constexpr std::array<std::pair<const char*, at::Tensor RoundedMatrix::*>, 5> kRows = {
      {{"codes", &RoundedMatrix::codes},
       {"steps", &RoundedMatrix::steps},
       {"offset_steps", &RoundedMatrix::offset_steps},
       {"scales", &RoundedMatrix::scales},
       {"offsets", &RoundedMatrix::offsets}}};

  /// Each group's scale times its step, and the same for its offset or else zeros. Both are [outputs, groups].
  [[nodiscard]] at::Tensor group_scales() const;
  [[nodiscard]] at::Tensor group_offsets() const;
  /// The values on the grid, before any rotation is undone.
  [[nodiscard]] at::Tensor values(const Grid& grid) const;
  /// The weight that it stands for, [outputs, inputs].
  [[nodiscard]] at::Tensor weight(const Grid& grid, int64_t inputs) const;

  [[nodiscard]] RoundedMatrix rows(const at::Tensor& indices) const;
  [[nodiscard]] RoundedMatrix cpu() const;
  static RoundedMatrix stacked(std::span<const RoundedMatrix> parts);
};

}  // namespace palmette::compress
