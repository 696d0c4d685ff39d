#include "compress/rounding/grid.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <bit>
#include <numeric>

#include "core/require.h"
#include "core/text.h"
#include "ops/device.h"
#include "ops/packed/rounding.h"

namespace palmette::compress {
namespace {

std::vector<float> integers(int first, int last) {
  std::vector<float> all(last - first + 1);
  std::iota(all.begin(), all.end(), static_cast<float>(first));
  return all;
}

std::vector<Grid> make_grids() {
  using enum Grid::Home;
  const auto rotated = [](const char* name, std::vector<float> levels) -> Grid {
    return {name, kPacked, std::move(levels), 64, 0, -127, 127, false, at::kBFloat16, true};
  };
  const auto masked = [](const char* name, std::vector<float> levels) -> Grid {
    return {name, kPacked, std::move(levels), 64, 0, -127, 127, false, at::kBFloat16, false, 0.5};
  };
  const std::vector<float> iq4 = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  // The tables of P2 to P4 are Lloyd's for groups of 64 normal values, each with its best scale. They are lopsided, so
  // that the scale's sign is a further choice. A mask's zero takes no code.
  return {masked("M2", {-32, -15, 0, 13, 27}),
          rotated("P2", {-32, -11, 5, 24}),
          masked("M3", {-32, -22, -15, -8, 0, 8, 14, 20, 28}),
          rotated("P3", {-32, -19, -11, -4, 2, 8, 16, 26}),
          masked("M4", integers(-8, 8)),
          rotated("P4", {-32, -24, -19, -15, -11, -8, -5, -2, 1, 4, 7, 10, 14, 18, 23, 29}),
          masked("M5", integers(-16, 15)),
          rotated("P5", integers(-16, 15)),
          masked("M6", integers(-32, 31)),
          rotated("P6", integers(-32, 31)),
          {"P8", kPacked, integers(-127, 127), 32, 32, 1, 1, false, at::kBFloat16},
          {"Q2_K", kGguf, integers(0, 3), 16, 256, 0, 15, true},
          {"Q3_K", kGguf, integers(-4, 3), 16, 256, -32, 31},
          {"IQ4_XS", kGguf, iq4, 32, 256, -32, 31},
          {"IQ4_NL", kGguf, iq4, 32, 32},
          {"Q4_0", kGguf, integers(-8, 7), 32, 32},
          {"Q4_K", kGguf, integers(0, 15), 32, 256, 0, 63, true},
          {"Q4_1", kGguf, integers(0, 15), 32, 32, 1, 1, true},
          {"Q5_0", kGguf, integers(-16, 15), 32, 32},
          {"Q5_K", kGguf, integers(0, 31), 32, 256, 0, 63, true},
          {"Q5_1", kGguf, integers(0, 31), 32, 32, 1, 1, true},
          {"Q6_K", kGguf, integers(-32, 31), 16, 256, -128, 127},
          {"Q8_0", kGguf, integers(-127, 127), 32, 32},
          {"INT4", kCompressedTensors, integers(-8, 7), 128, 128, 1, 1, false, at::kFloat},
          {"INT8", kCompressedTensors, integers(-128, 127), 128, 128, 1, 1, false, at::kFloat}};
}

at::Tensor by_group(const at::Tensor& floats, const at::Tensor& steps) {
  return (steps.unflatten(1, {floats.size(1), -1}) * floats.unsqueeze(2)).flatten(1);
}

}  // namespace

int Grid::bits() const { return std::bit_width(levels.size() - 2); }

bool Grid::holds_zeros() const { return !rotated && !offsets && std::ranges::count(levels, 0) > 0; }

at::Tensor Grid::level_tensor(at::Device device) const { return ops::upload(at::tensor(levels), device); }

at::Tensor Grid::stored(const at::Tensor& floats) const { return floats.to(scale_type).nan_to_num().to(at::kFloat); }

std::span<const Grid> all_grids() {
  static const std::vector<Grid> kAll = make_grids();
  return kAll;
}

std::vector<Grid> fitting_grids(Grid::Home home, int64_t inputs) {
  std::vector<Grid> some;
  std::ranges::copy_if(all_grids(), std::back_inserter(some),
                       [&](const Grid& grid) { return grid.home == home && grid.fits(inputs) && !grid.is_masked(); });
  return some;
}

const Grid& grid_named(const std::string& name) {
  require(name.find('+') == std::string::npos, "'{}' has two tiers, which only a budget can choose", name);
  std::vector<std::string> names;
  for (const Grid& grid : all_grids()) {
    if (lower_case(names.emplace_back(grid.name)) == lower_case(name)) return grid;
  }
  refuse("unknown type '{}'.{} The types are {}.", name, suggestion(name, names), fmt::join(names, ", "));
}

at::Tensor RoundedMatrix::group_scales() const { return by_group(scales, steps); }

at::Tensor RoundedMatrix::group_offsets() const {
  return offsets.defined() ? by_group(offsets, offset_steps) : at::zeros_like(steps, at::kFloat);
}

at::Tensor RoundedMatrix::values(const Grid& grid) const {
  const at::Tensor levels = grid.level_tensor(codes.device()).index_select(0, codes.flatten().to(at::kInt));
  const at::Tensor scaled = levels.view({codes.size(0), -1, grid.group}).mul_(group_scales().unsqueeze(2));
  return (offsets.defined() ? scaled.add_(group_offsets().unsqueeze(2)) : scaled).flatten(1);
}

at::Tensor RoundedMatrix::weight(const Grid& grid, int64_t inputs) const {
  return (grid.rotated ? ops::hadamard(values(grid)).mul_(input_scales) : values(grid))
      .slice(1, 0, inputs)
      .contiguous();
}

RoundedMatrix RoundedMatrix::rows(const at::Tensor& indices) const {
  RoundedMatrix some = *this;
  for (const auto& [name, part] : kRows) {
    if ((this->*part).defined()) some.*part = (this->*part).index_select(0, indices);
  }
  return some;
}

RoundedMatrix RoundedMatrix::cpu() const {
  const auto here = [](const at::Tensor& x) { return x.defined() ? x.cpu() : x; };
  return {here(codes), here(steps), here(offset_steps), here(scales), here(offsets), here(input_scales)};
}

RoundedMatrix RoundedMatrix::stacked(std::span<const RoundedMatrix> parts) {
  RoundedMatrix all = parts[0];
  for (const auto& [name, part] : kRows) {
    std::vector<at::Tensor> own(parts.size());
    std::ranges::transform(parts, own.begin(), part);
    if (own[0].defined()) all.*part = at::cat(own);
  }
  return all;
}

}  // namespace palmette::compress
