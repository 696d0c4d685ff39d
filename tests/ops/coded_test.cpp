#include "ops/packed/coded_panels.h"
#include "ops/packed/panel_product.h"
#include "ops/packed/rounding.h"
#include "support/support.h"

namespace palmette::testing {
namespace {

using Codes = OnEveryTarget;
INSTANTIATE_TEST_SUITE_P(Targets, Codes, Codes::targets(), Codes::name);

ops::CodedWeights random_codes(int bits, int64_t outputs, int64_t inputs) {
  const int64_t count = 1 << bits, groups = (inputs + 63) / 64;
  return {inputs,
          at::randint(count, {outputs, 64 * groups}, at::kByte),
          bits > 4 ? at::arange(count, at::kFloat) - count / 2 : at::linspace(-32, 31, count).round(),
          at::randint(-127, 128, {outputs, groups}, at::kChar),
          at::rand({outputs, 1}).to(at::kBFloat16).to(at::kFloat),
          at::randn({64 * groups})};
}

/// Sylvester's matrix, by its entries: the sign is the parity of the bits that row and column share.
at::Tensor rotated(const at::Tensor& rows) {
  const at::Tensor shared = at::arange(64).unsqueeze(1) & at::arange(64), signs = at::ones({64, 64}, at::kDouble);
  for (int bit = 0; bit < 6; ++bit) signs.mul_(1 - 2 * (shared.bitwise_right_shift(bit) & 1));
  return rows.to(at::kDouble).reshape({-1, 64}).mm(signs / 8).view(rows.sizes());
}

at::Tensor values_of(const ops::CodedWeights& w) {
  return w.levels.take(w.codes.to(at::kLong)) * w.steps.repeat_interleave(64, 1) * w.scales.to(at::kDouble);
}

TEST_P(Codes, UnpackAndMultiplyAsTheirFormulaSaysAtRaggedSizes) {
  for (int bits = 2; bits <= 6; ++bits) {
    for (const auto& [outputs, inputs] : {std::pair{1, 1}, {16, 64}, {75, 200}}) {
      const ops::CodedWeights w = random_codes(bits, outputs, inputs);
      const ops::PanelMatrix packed = ops::pack_codes(w);
      EXPECT_EQ(packed.size().bytes, ops::coded_bytes(bits, outputs, inputs));
      const at::Tensor weight = (rotated(values_of(w)) * w.input_scales).slice(1, 0, inputs),
                       bias = at::randn({outputs});
      EXPECT_TRUE(at::allclose(packed.unpack(outputs / 3).to(at::kDouble), weight.slice(0, outputs / 3), 1e-4, 1e-2));
      for (const int64_t rows : {1, 3, 4, 9, 141}) {
        const at::Tensor x = at::randn({rows, inputs});
        const at::Tensor turned =
            rotated(at::constant_pad_nd(x, {0, -inputs & 63}) * w.input_scales).view({rows, -1, 64});
        const at::Tensor steps = turned.abs().amax(2, true) / 127;
        const at::Tensor expected = ((turned / steps).round() * steps).flatten(1).mm(values_of(w).t()) + bias;
        // An input that lies half-way between two steps may go either way, which is rare.
        const at::Tensor error = (ops::multiply(x, packed, bias) - expected).abs().amax(1) / expected.abs().max();
        EXPECT_LT(error.median().item<double>(), 1e-5) << bits << " bits, " << rows << " rows of " << inputs;
        EXPECT_LT(error.max().item<double>(), 1e-2);
      }
    }
  }
}

TEST_P(Codes, MasksStandForTheZerosAndCanBeSpread) {
  for (int bits = 2; bits <= 6; ++bits) {
    for (const auto& [outputs, inputs, zeros] :
         {std::tuple{1, 1, 0.0}, {16, 64, 1.0}, {75, 200, 0.1}, {75, 200, 0.7}}) {
      ops::CodedWeights w = random_codes(bits, outputs, inputs);
      const int64_t half = 1 << (bits - 1);
      if (bits <= 4) w.levels = at::arange(-half, half + 1, at::kFloat) * (zeros > 0.5 ? 3 : 1);
      w.codes.random_(w.levels.numel()).masked_fill_(at::rand(w.codes.sizes()) < zeros, half);
      w.input_scales = at::Tensor();
      w.room = (w.codes != half).sum().item<int64_t>() + 1;
      const ops::PanelMatrix packed = ops::pack_codes(w), spread = ops::spread_codes(packed.parts());
      EXPECT_EQ(packed.size().bytes, ops::coded_bytes(bits, outputs, inputs, w.room));
      EXPECT_EQ(packed.size().stored, w.room - 1);
      const at::Tensor weight = values_of(w).slice(1, 0, inputs).to(at::kFloat);
      EXPECT_TRUE(packed.unpack(outputs / 3).equal(weight.slice(0, outputs / 3)) && spread.unpack().equal(weight));
      for (const int64_t rows : {1, 9}) {
        const at::Tensor x = at::randint(-127, 128, {rows, inputs}, at::kFloat);
        x.slice(1, 0, inputs, 64).fill_(127);  // So that rounding leaves it as it is.
        const at::Tensor found = ops::multiply(x, packed, {}), expected = x.mm(weight.t());
        EXPECT_TRUE(at::allclose(found, expected, 0, 1e-5 * expected.abs().max().item<double>())) << bits;
        EXPECT_TRUE(found.equal(ops::multiply(x, spread, {})));
      }
    }
  }
}

TEST_P(Codes, TwoTiersActAsTwoMatrices) {
  const ops::CodedWeights first = random_codes(6, 128, 100);
  for (int bits = 2; bits <= 5; ++bits) {
    ops::CodedWeights rest = random_codes(bits, 75, 100);
    rest.input_scales = first.input_scales;
    ops::CodedWeights both = rest;
    both.leading = first.codes;
    both.steps = at::cat({first.steps, rest.steps});
    both.scales = at::cat({first.scales, rest.scales});
    const ops::PanelMatrix a = ops::pack_codes(first), b = ops::pack_codes(rest), packed = ops::pack_codes(both);
    EXPECT_EQ(packed.size().bytes, ops::coded_bytes(bits, 203, 100, 0, 128));
    EXPECT_TRUE(packed.unpack(100).equal(at::cat({a.unpack(100), b.unpack()})));
    for (const at::Tensor& x : {at::randn({1, 100}), at::randn({9, 100})})
      EXPECT_TRUE(ops::multiply(x, packed, {}).equal(at::cat({ops::multiply(x, a, {}), ops::multiply(x, b, {})}, 1)));
    ops::PanelMatrix::Parts parts = packed.parts();
    parts.leading = parts.leading.slice(0, 4);
    EXPECT_THAT([&] { return ops::PanelMatrix(parts); }, refused_with("its values should be"));
    parts.leading = parts.leading.slice(0, 1);
    EXPECT_THAT([&] { return ops::PanelMatrix(parts); }, refused_with("its leading codes"));
  }
}

TEST_P(Codes, TheLargestProductsDoNotOverflowAndNanSpreads) {
  ops::CodedWeights w = random_codes(6, 16, 64);
  w.codes.fill_(63);
  w.input_scales.fill_(1);
  const ops::PanelMatrix packed = ops::pack_codes(w);
  const at::Tensor x = at::eye(1, 64).repeat({5, 1});  // It is rotated to a constant.
  EXPECT_TRUE(at::allclose(ops::multiply(x, packed, {}), x.mm(packed.unpack().t()), 1e-5));
  EXPECT_TRUE(ops::multiply(x.slice(0, 0, 1) * NAN, packed, {}).isnan().all().item<bool>());
}

TEST_P(Codes, RoundingAGroupMatchesItsTwin) {
  for (const at::Tensor& levels :
       {at::arange(-8, 8, at::kFloat), at::arange(0, 64, at::kFloat), at::tensor({-32.F, -11.F, 5.F, 24.F})}) {
    for (const int64_t trials : {1, 6}) {
      const at::Tensor weights = at::randn({16, 203});
      const ops::GroupRounding group{levels,
                                     0.2 * at::randn({16, 16}),
                                     at::rand({16}),
                                     weights,
                                     (at::rand_like(weights) > 0.2).to(at::kFloat),
                                     at::randn({trials, 203}) / levels.abs().max(),
                                     0.1 * at::randn({trials, 203})};
      const ops::RoundedGroup found = ops::round_group(group), expected = ops::round_group_reference(group);
      EXPECT_GE(((found.levels == expected.levels).all(0) & (found.trial == expected.trial)).sum().item<int64_t>(),
                201);
    }
  }
}

TEST(CodedMatrix, RefusesPartsThatDisagree) {
  using Parts = ops::PanelMatrix::Parts;
  Parts good = ops::pack_codes(random_codes(3, 20, 100)).parts();
  const auto with = [&](at::Tensor Parts::* part, const at::Tensor& value) {
    Parts parts = good;
    parts.*part = value;
    return [parts] { return ops::PanelMatrix(parts); };
  };
  EXPECT_THAT(with(&Parts::steps, good.steps.slice(0, 1)), refused_with("its steps should be"));
  EXPECT_THAT(with(&Parts::values, good.values.flatten()), refused_with("2 to 6 bits"));
  EXPECT_THAT(with(&Parts::levels, good.levels * 2), refused_with("from -32 to 31"));
  EXPECT_THAT(with(&Parts::input_scales, good.input_scales / 0), refused_with("NaN or infinity"));
  EXPECT_THAT(with(&Parts::scales, good.scales / 0), refused_with("its scales hold NaN"));
  ops::CodedWeights masked = random_codes(5, 20, 100);
  masked.room = masked.codes.numel();
  good = ops::pack_codes(masked).parts();
  EXPECT_THAT(with(&Parts::masks, ~good.masks), refused_with("its masks put strip 1"));
  EXPECT_THAT(with(&Parts::masks, {}), refused_with("it has no masks"));
  EXPECT_THAT(with(&Parts::values, good.values.slice(0, 1)), refused_with("its values should be"));
}

}  // namespace
}  // namespace palmette::testing
