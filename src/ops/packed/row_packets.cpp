#include "ops/packed/row_packets.h"

#include <ATen/ATen.h>

#include "backend/cuda/kernels.h"
#include "ops/packed/bits.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using gpu::kWarp;
using gpu::Packet;

/// The steps of the walk to each value that a row stores, with the zeros that bridge gaps.
template <class Bits>
std::vector<uint8_t> gaps_of(const Bits* row, int inputs) {
  const int cycle = Packet::cycle(inputs);
  std::vector<uint8_t> gaps(cycle);
  size_t count = 0, needed = 0;
  for (int step = 0, input = 0, gap = 0; step < cycle; ++step) {
    input += input + kWarp < cycle ? kWarp : kWarp - cycle;
    const bool kept = input < inputs && row[input] != 0, stored = kept || gap + 1 == Packet::kLongestGap;
    gaps[count] = static_cast<uint8_t>(++gap);
    count += stored ? 1 : 0;
    gap = stored ? 0 : gap;
    needed = kept ? count : needed;
  }
  gaps.resize(needed);
  return gaps;
}

int64_t packets_for(const std::vector<uint8_t>& gaps) { return divide_up(std::ssize(gaps), Packet::kValues); }

/// Writes a row's packets from `first` on. Each lane gets a run of the walk, so that the lanes are far apart in it.
template <class Bits>
void write_row(const Bits* row, int inputs, const std::vector<uint8_t>& gaps, int64_t first, const RowPackets& out) {
  constexpr int kInPart = gpu::kAlignment / sizeof(Bits);
  const auto count = static_cast<int>(packets_for(gaps)), cycle = Packet::cycle(inputs), lanes = Packet::lanes(count);
  auto* const values = static_cast<Bits*>(out.values.data_ptr());
  const int64_t all = out.gaps.size(0);
  int input = 0;
  auto next = gaps.begin();
  for (int lane = 0; lane < lanes; ++lane) {
    for (int64_t packet = first + lane; packet < first + count; packet += lanes) {
      uint8_t* const bytes = out.gaps.data_ptr<uint8_t>() + 8 * packet;
      for (int i = 0; i < 8; ++i) bytes[i] = static_cast<uint8_t>((input >> 2 * i & 3) << 6);
      for (int i = 0; i < Packet::kValues && next != gaps.end(); ++i, ++next) {
        input += *next * kWarp - (input + *next * kWarp < cycle ? 0 : cycle);
        bytes[i / 8 * 4 + i % 4] |= (*next - 1) << i / 4 % 2 * 3;
        values[(i / kInPart * all + packet) * kInPart + i % kInPart] = input < inputs ? row[input] : 0;
      }
    }
  }
}

}  // namespace

RowPackets pack_rows(const at::Tensor& rows) {
  const int64_t outputs = rows.size(0), in_part = gpu::kAlignment / rows.element_size();
  const auto inputs = static_cast<int>(rows.size(1));
  RowPackets out{.starts = at::zeros({outputs + 1}, at::kInt)};
  int32_t* const starts = out.starts.data_ptr<int32_t>();
  with_bits_of(rows, [&]<class Bits>(Bits) {
    const auto row = [&](int64_t i) { return static_cast<const Bits*>(rows.const_data_ptr()) + i * inputs; };
    std::vector<std::vector<uint8_t>> gaps(outputs);
    parallel_runs(outputs, [&](int64_t i) { gaps[i] = gaps_of(row(i), inputs); });
    for (int64_t i = 0; i < outputs; ++i) starts[i + 1] = starts[i] + static_cast<int32_t>(packets_for(gaps[i]));
    const int64_t packets = std::max(1, starts[outputs]);
    out.values = at::zeros({Packet::kValues / in_part, packets, in_part}, rows.options());
    out.gaps = at::zeros({packets, 8}, at::kByte);
    parallel_runs(outputs, [&](int64_t i) { write_row(row(i), inputs, gaps[i], starts[i], out); });
  });
  return out;
}

int64_t packet_bytes(int64_t outputs, int64_t inputs, double density, int64_t value_bytes) {
  const double kept = std::max(density, 1e-3), stored = kept / (1 - std::pow(1 - kept, Packet::kLongestGap));
  const double packets = stored * static_cast<double>(inputs) / Packet::kValues + 0.5;
  return outputs * (std::llround(packets * static_cast<double>(Packet::kValues * value_bytes + 8)) + 4);
}

}  // namespace palmette::ops
