#include "compress/rounding/ggml_blocks.h"

#include <ATen/ATen.h>

#include <map>
#include "ops/packed/rounding.h"

namespace palmette::compress {
namespace {

using ops::packed_bits;

/// A matrix with a row for each block. All are bytes.
struct BlockFields {
  BlockFields(const Grid& grid, const RoundedMatrix& m) : codes(m.codes.reshape({-1, grid.span})) {
    const auto halves = [](const at::Tensor& x) { return x.to(at::kHalf).reshape({-1, 1}).view(at::kByte); };
    const auto by_block = [&](const at::Tensor& x) { return x.reshape({codes.size(0), -1}).view(at::kByte); };
    scale = halves(m.scales);
    steps = by_block(m.steps);
    if (!grid.offsets) return;
    offset = halves(grid.has_steps() ? -m.offsets : m.offsets);
    offset_steps = by_block(m.offset_steps);
  }

  /// Eight steps and eight offset steps of six bits each. The last four of each keep their upper bits with the first.
  [[nodiscard]] at::Tensor both_steps() const {
    const auto shared = [](const at::Tensor& x) {
      return x.slice(1, 0, 4) + x.slice(1, 4).bitwise_right_shift(4) * 64;
    };
    return at::cat({shared(steps), shared(offset_steps),
                    packed_bits(at::cat({steps.slice(1, 4), offset_steps.slice(1, 4)}, 1), 0, 4, 4)},
                   1);
  }

  at::Tensor codes, scale, offset, steps, offset_steps;
};

struct BlockLayout {
  GgmlType type;
  std::vector<at::Tensor> (*fields)(const BlockFields&);
};

const BlockLayout& layout_of(const Grid& grid) {
  using B = const BlockFields&;
  using Fields = std::vector<at::Tensor>;
  static const std::map<std::string, BlockLayout> kLayouts = {
      {"Q4_0", {{2, 2, 18}, [](B b) { return Fields{b.scale, packed_bits(b.codes, 0, 4, 16)}; }}},
      {"Q4_1", {{3, 3, 20}, [](B b) { return Fields{b.scale, b.offset, packed_bits(b.codes, 0, 4, 16)}; }}},
      {"Q5_0",
       {{6, 8, 22},
        [](B b) { return Fields{b.scale, packed_bits(b.codes, 4, 1, 1), packed_bits(b.codes, 0, 4, 16)}; }}},
      {"Q5_1",
       {{7, 9, 24},
        [](B b) { return Fields{b.scale, b.offset, packed_bits(b.codes, 4, 1, 1), packed_bits(b.codes, 0, 4, 16)}; }}},
      {"Q8_0", {{8, 7, 34}, [](B b) { return Fields{b.scale, b.codes - 127}; }}},
      {"Q2_K",
       {{10, 10, 84},
        [](B b) { return Fields{b.steps + b.offset_steps * 16, packed_bits(b.codes, 0, 2, 32), b.scale, b.offset}; }}},
      {"Q3_K",
       {{11, 11, 110},
        [](B b) {
          return Fields{packed_bits(b.codes, 2, 1, 32), packed_bits(b.codes, 0, 2, 32),
                        packed_bits(b.steps + 32, 0, 4, 8), packed_bits(b.steps + 32, 4, 2, 4), b.scale};
        }}},
      {"Q4_K",
       {{12, 14, 144}, [](B b) { return Fields{b.scale, b.offset, b.both_steps(), packed_bits(b.codes, 0, 4, 32)}; }}},
      {"Q5_K",
       {{13, 16, 176},
        [](B b) {
          return Fields{b.scale, b.offset, b.both_steps(), packed_bits(b.codes, 4, 1, 32),
                        packed_bits(b.codes, 0, 4, 32)};
        }}},
      {"Q6_K",
       {{14, 18, 210},
        [](B b) { return Fields{packed_bits(b.codes, 0, 4, 64), packed_bits(b.codes, 4, 2, 32), b.steps, b.scale}; }}},
      {"IQ4_NL", {{20, 25, 18}, [](B b) { return Fields{b.scale, packed_bits(b.codes, 0, 4, 16)}; }}},
      {"IQ4_XS", {{23, 30, 136}, [](B b) {
                    return Fields{b.scale, packed_bits(b.steps + 32, 4, 2, 1), packed_bits(b.steps + 32, 0, 4, 1),
                                  packed_bits(b.codes, 0, 4, 16)};
                  }}}};
  return kLayouts.at(grid.name);
}

}  // namespace

const GgmlType& ggml_type_of(const Grid& grid) { return layout_of(grid).type; }

at::Tensor ggml_blocks(const Grid& grid, const RoundedMatrix& matrix) {
  return at::cat(layout_of(grid).fields(BlockFields(grid, matrix)), 1);
}

}  // namespace palmette::compress
