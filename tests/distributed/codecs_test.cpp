// The codecs on one rank, against ATen. tests/python has them on several.
#include <numbers>

#include "backend/cpu/payloads.h"
#include "core/device.h"
#include "distributed/sync/presets.h"
#include "support/support.h"

namespace palmette::testing {
namespace {

using distributed::Compressor;

Compressor wire_for(const at::Tensor& x, const Settings& options) {
  Settings settings;
  for (const auto& [key, value] : options) settings["parallel." + key] = value;
  return {distributed::parallel_options(settings), {{"x", x}}};
}

at::Tensor sent(Compressor& compressor, const at::Tensor& x) {
  distributed::ProcessGroup alone(distributed::solo(), 1);
  const at::Tensor payload = compressor.encode(alone, {x});
  at::Tensor summed = x.clone();
  compressor.sum(alone, {summed});
  compressor.commit();
  EXPECT_EQ(payload.numel(), compressor.bytes());
  EXPECT_TRUE(at::allclose(compressor.decode(payload)[0], summed, 1e-4, 1e-4));
  return summed;
}

TEST(Codecs, WhatIsSentAndWhatIsKeptAddUpAtAwkwardShapes) {
  at::manual_seed(1);
  for (const auto& [name, kind] : distributed::codecs()) {
    for (const std::vector<int64_t>& shape : {std::vector<int64_t>{}, {1}, {7}, {67, 131}, {20, 3, 3, 3}, {1, 200}}) {
      if (name == "none") continue;
      SCOPED_TRACE(fmt::format("{} {}", name, c10::multiply_integers(shape)));
      Compressor compressor = wire_for(at::empty(shape), {{"codec", name}, {"feedback", "1"}});
      at::Tensor given = at::zeros(shape), received = at::zeros(shape);
      for (int step = 0; step < 4; ++step) {
        const at::Tensor x = at::randn(shape) * (step == 0 ? 0 : 1);
        given += x;
        received += sent(compressor, x);
      }
      if (compressor.state().contains("x.residual")) received += compressor.state().at("x.residual");
      EXPECT_TRUE(at::allclose(given, received, 1e-4, 1e-4));
    }
  }
}

TEST(Codecs, PayloadsAreReallyPacked) {
  const at::Tensor tile = at::empty({64, 64});
  EXPECT_EQ(wire_for(tile, {{"codec", "ternary"}}).bytes(), 1024 + 8);
  EXPECT_EQ(wire_for(tile, {{"codec", "dct"}}).bytes(), 112);
  EXPECT_EQ(wire_for(tile, {{"codec", "top-k"}, {"bits", "2"}}).bytes(), 112 + 16);
  EXPECT_EQ(wire_for(tile, {{"codec", "low-rank"}, {"rank", "2"}}).bytes(), 2 * 128 * 4);
  EXPECT_EQ(wire_for(tile, {{"codec", "bfloat16"}}).bytes(), 8192);
}

class CodecKernels : public OnEveryTarget {};
INSTANTIATE_TEST_SUITE_P(Targets, CodecKernels, CodecKernels::targets(), CodecKernels::name);

TEST_P(CodecKernels, TernaryAveragesToTheClampedValue) {
  at::manual_seed(2);
  const at::Tensor x = at::randn({203}).pow(3);
  const auto limit = 2.5 * x.std(false).item<double>();
  Compressor compressor = wire_for(x, {{"codec", "ternary"}});
  constexpr int kDraws = 600;
  at::Tensor mean = at::zeros_like(x);
  for (int i = 0; i < kDraws; ++i) mean += sent(compressor, x) / kDraws;
  // Five deviations of the mean of draws that are `limit` or zero.
  EXPECT_LT((mean - x.clamp(-limit, limit)).abs().max().item<double>(), 5 * limit / 2 / std::sqrt(kDraws));
  EXPECT_EQ(std::get<0>(at::_unique(sent(compressor, x))).numel(), 3);
  EXPECT_TRUE(sent(compressor, x * 0).eq(0).all().item<bool>());
  Compressor single = wire_for(at::ones({1}), {{"codec", "ternary"}});
  EXPECT_EQ(sent(single, at::full({1}, -3.0)).item<double>(), -3);
}

TEST_P(CodecKernels, TopKKeepsEachTilesLargest) {
  at::manual_seed(3);
  const at::Tensor x = at::randn({12, 18});
  const auto tiles = [](const at::Tensor& whole) { return whole.view({2, 6, 3, 6}).transpose(1, 2).reshape({6, 36}); };
  const at::Tensor largest = std::get<1>(tiles(x).abs().topk(5));
  Compressor compressor = wire_for(x, {{"codec", "top-k"}, {"tile", "6"}, {"keep", "5"}, {"bits", "32"}});
  EXPECT_TRUE(tiles(sent(compressor, x)).equal(at::zeros({6, 36}).scatter(1, largest, tiles(x).gather(1, largest))));
}

TEST(Codecs, TwoBitsSendTheAverageOfEachBin) {
  at::manual_seed(4);
  const at::Tensor x = at::randn({32, 32});
  Compressor compressor = wire_for(x, {{"codec", "top-k"}, {"keep", "1024"}, {"bits", "2"}});
  const at::Tensor edges = x.mean() + at::tensor({-1.5F, 0.F, 1.5F}) * x.std(false), found = sent(compressor, x);
  for (int bin = 0; bin < 4; ++bin) {
    const at::Tensor inside = at::bucketize(x, edges) == bin;
    EXPECT_TRUE(at::allclose(found.masked_select(inside), x.masked_select(inside).mean()));
  }
}

TEST(Codecs, OneCosineIsOneCoefficient) {
  const auto wave = [](int frequency, int side) {
    return ((at::arange(side) + 0.5) * (std::numbers::pi * frequency / side)).cos();
  };
  const at::Tensor x = at::outer(wave(3, 16), wave(5, 10));
  Compressor compressor = wire_for(x, {{"codec", "dct"}, {"keep", "1"}, {"bits", "32"}});
  EXPECT_TRUE(at::allclose(sent(compressor, x), x, 1e-4, 1e-5));
}

TEST(Codecs, LowRankFindsTheLeadingSubspaceAlsoAfterZeros) {
  at::manual_seed(5);
  const at::Tensor x = at::randn({30, 2}).mm(at::randn({2, 20}));
  x.narrow(0, 0, 2).zero_();
  Compressor compressor = wire_for(x, {{"codec", "low-rank"}, {"rank", "2"}});
  EXPECT_TRUE(sent(compressor, x * 0).eq(0).all().item<bool>());
  EXPECT_TRUE(at::allclose(sent(compressor, x), x, 1e-3, 1e-4));
}

TEST(Codecs, NaNIsPassedOnAndNeverEntersTheState) {
  distributed::ProcessGroup alone(distributed::solo(), 1);
  for (const char* name : {"bfloat16", "ternary", "low-rank", "top-k", "dct"}) {
    const at::Tensor x = at::randn({40, 40});
    Compressor compressor = wire_for(x, {{"codec", name}, {"feedback", "1"}});
    x[3][3].fill_(NAN);
    compressor.sum(alone, {x});
    compressor.commit();
    EXPECT_TRUE(x.isnan().any().item<bool>()) << name;
    for (const auto& [key, tensor] : compressor.state()) EXPECT_TRUE(tensor.isfinite().all().item<bool>()) << key;
  }
}

TEST(Codecs, NumbersOfAnyWidthComeBack) {
  for (int bits = 0; bits < 32; ++bits) {
    const at::Tensor numbers = at::randint(int64_t{1} << bits, {37}).to(at::kInt), back = at::empty_like(numbers);
    std::vector<uint8_t> packed((37 * bits + 7) / 8);
    kernels::pack_bits(numbers.const_data_ptr<int32_t>(), 37, bits, packed.data());
    kernels::unpack_bits(packed.data(), 37, bits, back.data_ptr<int32_t>());
    EXPECT_TRUE(back.equal(numbers)) << bits;
  }
}

TEST(Codecs, GiveTheCpusPayloadsOnADeviceAndLeaveItsStateAloneAfterAnOverflow) {
  const at::Device device = usable_device("simulated:1");
  at::manual_seed(3);
  const at::Tensor x = at::randn({37, 70});
  for (const Settings& options : std::vector<Settings>{{{"codec", "bfloat16"}},
                                                       {{"codec", "ternary"}},
                                                       {{"codec", "top-k"}, {"tile", "16"}, {"keep", "5"}},
                                                       {{"codec", "top-k"}, {"bits", "3"}},
                                                       {{"codec", "top-k"}, {"bits", "32"}, {"tile", "1"}},
                                                       {{"codec", "dct"}, {"bits", "32"}},
                                                       {{"codec", "low-rank"}}}) {
    SCOPED_TRACE(options.at("codec"));
    distributed::ProcessGroup alone(distributed::solo(), 1);
    Compressor here = wire_for(x, options), there = wire_for(x.to(device), options);
    const at::Tensor payload = there.encode(alone, {x.to(device)});
    EXPECT_TRUE(close(here.decode(payload.cpu())[0], here.decode(here.encode(alone, {x}))[0], 1e-5));
    for (int step = 0; step < 2; ++step) EXPECT_TRUE(close(sent(there, x.to(device)).cpu(), sent(here, x), 1e-4));
    const at::Tensor overflowed = (x * INFINITY).to(device);
    there.sum(alone, {overflowed});
    there.commit();
    EXPECT_TRUE(overflowed.isnan().all().item<bool>());
    for (const auto& [name, tensor] : here.state()) {
      if (tensor.is_floating_point())
        EXPECT_TRUE(at::allclose(there.state().at(name).cpu(), tensor, 1e-3, 1e-3)) << name;
    }
  }
}

}  // namespace
}  // namespace palmette::testing
