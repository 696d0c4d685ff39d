// A token's kernels for GPUs, on the simulated device.
#include "backend/cuda/kernels.h"
#include "core/device.h"
#include "ops/nn/attention.h"
#include "ops/nn/next_attention.h"
#include "ops/packed/coded_panels.h"
#include "ops/packed/device_matrix.h"
#include "ops/packed/panel_product.h"
#include "ops/packed/row_packets.h"
#include "support/support.h"

namespace palmette::testing {
namespace {

class DeviceProducts : public ::testing::Test {
 protected:
  void SetUp() override { at::manual_seed(3); }

  [[nodiscard]] at::Tensor there(const at::Tensor& x) const { return x.to(device); }

  const at::Device device = usable_device("simulated:1");
};

/// Its rows go from empty to `most` of their entries.
at::Tensor ragged_rows(int64_t outputs, int64_t inputs, double most) {
  return at::randn({outputs, inputs}) * (at::rand({outputs, inputs}) < at::linspace(0, most, outputs).unsqueeze(1));
}

TEST_F(DeviceProducts, OfEveryTypeAreThoseOfTheUnpackedWeights) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf, at::kChar}) {
    for (const auto& [outputs, inputs, most] :
         {std::tuple{3, 4, 0.0}, {70, 256, 0.02}, {21, 2604, 1.0}, {5, 4500, 90.0}}) {
      const auto packed = ops::PanelMatrix::pack(ragged_rows(outputs, inputs, most), type);
      const ops::DeviceMatrix matrix(packed, device);
      const at::Tensor bias = at::randn({outputs});
      for (const int64_t rows : {1, 2, 5}) {
        const at::Tensor x = at::randn({rows, inputs}), weight = packed.unpack().to(at::kDouble);
        EXPECT_TRUE(close(matrix.multiply(there(x), there(bias)).cpu(), x.to(at::kDouble).mm(weight.t()) + bias, 1e-5))
            << type << ", " << rows << " rows of " << inputs;
      }
    }
  }
}

TEST_F(DeviceProducts, OfCodesAreTheCpusIntegerProducts) {
  for (int bits = 2; bits <= 6; ++bits) {
    for (const auto& [outputs, inputs] : {std::pair{500, 68}, {19, 2100}}) {
      const int64_t count = 1 << bits, groups = (inputs + 63) / 64;
      const ops::PanelMatrix packed = ops::pack_codes(
          {inputs, at::randint(count, {outputs, 64 * groups}, at::kByte),
           bits > 4 ? at::arange(count, at::kFloat) - count / 2 : at::linspace(-32, 31, count).round(),
           at::randint(-127, 128, {outputs, groups}, at::kChar), at::rand({outputs, 1}), at::randn({64 * groups})});
      const ops::DeviceMatrix matrix(packed, device);
      for (const int64_t rows : {1, 3, 35}) {
        const at::Tensor x = at::randn({rows, inputs}), expected = ops::multiply(x, packed, {});
        // An input that lies half-way between two steps may go either way, which is rare.
        const at::Tensor error = (matrix.multiply(there(x), {}).cpu() - expected).abs().amax(1) / expected.abs().max();
        EXPECT_LT(error.median().item<double>(), 1e-5) << bits << " bits, " << rows << " rows of " << inputs;
        EXPECT_LT(error.max().item<double>(), 1e-2);
      }
    }
  }
}

TEST_F(DeviceProducts, PacketsTakeAboutTheBytesThatWerePlanned) {
  for (const double density : {0.05, 0.4, 0.7}) {
    const ops::RowPackets packets = ops::pack_rows((at::rand({64, 2048}) < density).to(at::kBFloat16));
    const auto bytes = static_cast<double>(packets.values.nbytes() + packets.gaps.nbytes() + packets.starts.nbytes());
    EXPECT_NEAR(bytes / static_cast<double>(ops::packet_bytes(64, 2048, density, 2)), 1, 0.04);
  }
}

TEST_F(DeviceProducts, ZerosWithASignTakeNoRoom) {
  const at::Tensor weight = ragged_rows(64, 2048, 0.5);
  const auto bytes = [&](const at::Tensor& w) {
    return ops::DeviceMatrix(ops::PanelMatrix::pack(w, at::kFloat), device).memory().values.bytes;
  };
  EXPECT_EQ(bytes(weight), bytes(weight + 0.0));
}

TEST_F(DeviceProducts, ANextTokenAttendsAsTheLastOfItsSequenceDoes) {
  for (const auto& [sequences, capacity, width, window] :
       {std::tuple{18, 20, 8, 20}, {1, 1100, 80, 1100}, {1, 1300, 256, 1030}}) {
    const at::Tensor q = at::randn({sequences, 1, 2, width}), positions = capacity - 1 - at::arange(sequences);
    const at::Tensor keys = at::randn({sequences, 1, capacity, width}), values = at::randn_like(keys);
    ops::NextTokens next{.positions = there(positions), .scale = 0.2, .window = window};
    std::vector<at::Tensor> k, v, expected;
    for (int64_t i = 0; i < sequences; ++i) {
      const int64_t position = capacity - 1 - i;
      const auto own = [&](const at::Tensor& x, int64_t first, int64_t end) {
        return x.narrow(0, i, 1).slice(2, first, end).transpose(1, 2);
      };
      const auto before = [&](const at::Tensor& x) {
        return there(x.narrow(0, i, 1) * (at::arange(keys.size(2)) < position).unsqueeze(1));
      };
      next.caches.push_back({before(keys), before(values)});
      k.push_back(own(keys, position, position + 1));
      v.push_back(own(values, position, position + 1));
      expected.push_back(ops::attention_reference(q.narrow(0, i, 1), own(keys, 0, position + 1),
                                                  own(values, 0, position + 1), 0.2, window));
    }
    EXPECT_TRUE(
        close(ops::attend_next(there(q), there(at::cat(k)), there(at::cat(v)), next).cpu(), at::cat(expected), 1e-5));
    EXPECT_TRUE(next.caches[0].values.cpu().equal(values.narrow(0, 0, 1)));
  }
}

}  // namespace
}  // namespace palmette::testing
