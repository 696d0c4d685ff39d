#include "compress/rounding/layer_inputs.h"

#include <ATen/ATen.h>

#include "compress/layer/damping.h"
#include "core/random.h"
#include "ops/dense/cholesky.h"
#include "ops/device.h"
#include "ops/packed/rounding.h"

namespace palmette::compress {
namespace {

/// Squares as shares of their usual size, none of which is near zero.
at::Tensor relative_sizes(const at::Tensor& squares) {
  const at::Tensor usual = squares.median().maximum(1e-4 * squares.mean()).clamp_min(1e-30);
  return squares / usual + 0.01;
}

}  // namespace

InputBasis::InputBasis(const at::Tensor& gram, int64_t width, at::Tensor input_scales)
    : gram_(gram), input_scales_(std::move(input_scales)), width_(width) {
  if (!gram.defined() || (!input_scales_.defined() && width == gram.size(0))) return;
  const int64_t inputs = gram.size(0);
  gram_ = at::constant_pad_nd(gram, {0, width - inputs, 0, width - inputs});
  if (input_scales_.defined()) gram_.mul_(input_scales_).mul_(input_scales_.unsqueeze(1));
  gram_.diagonal().slice(0, inputs).copy_(0.01 * gram_.diagonal().slice(0, 0, inputs).median());
  if (!input_scales_.defined()) return;
  gram_ = ops::hadamard(gram_);  // A statement for each, so that only two copies are alive.
  gram_ = ops::row_major(gram_.t());
  gram_ = ops::hadamard(gram_);
}

at::Tensor InputBasis::padded(const at::Tensor& matrix) const {
  return matrix.size(1) == width_ ? matrix.contiguous() : at::constant_pad_nd(matrix, {0, width_ - matrix.size(1)});
}

at::Tensor InputBasis::weight_for(const at::Tensor& weight) const {
  return input_scales_.defined() ? ops::hadamard(padded(weight) / input_scales_) : padded(weight);
}

const SweepOrder& InputBasis::sweep(int64_t group, bool sorted, double damping) const {
  const std::tuple key(group, sorted, damping);
  if (sweeps_.contains(key)) return sweeps_.at(key);
  const at::Tensor sizes = gram_.diagonal().cpu().reshape({-1, group}) * (sorted ? 1 : 0);
  const at::Tensor groups = sizes.sum(1).argsort(/*stable=*/true, 0, /*descending=*/true);
  const at::Tensor within = sizes.index_select(0, groups).argsort(/*stable=*/true, 1, /*descending=*/true);
  SweepOrder made{.order = ops::upload((within + groups.unsqueeze(1) * group).flatten(), gram_.device()),
                  .groups = {groups.const_data_ptr<int64_t>(), groups.const_data_ptr<int64_t>() + groups.numel()}};
  double shift = damping * damping_unit(gram_);
  std::vector<std::string> notes;
  made.root = factor_with_damping(ops::principal_submatrix(gram_.contiguous(), made.order.flip(0)), shift, notes);
  made.root = made.root.flip({0, 1});
  std::vector<at::Tensor> inverses;
  for (int64_t first = 0; first < gram_.size(0); first += group)
    inverses.push_back(ops::invert_lower(made.root.narrow(0, first, group).narrow(1, first, group).t()).t());
  made.inverses = at::stack(inverses);
  return sweeps_[key] = std::move(made);
}

const InputBasis& LayerInputs::seen_by(const Grid& grid) const {
  const std::pair key(grid.rotated, grid.padded(column_squares_.numel()));
  if (bases_.contains(key)) return bases_.at(key);
  return bases_.try_emplace(key, gram_, key.second, grid.rotated ? balancing_scales(grid.group) : at::Tensor())
      .first->second;
}

// A rotation spreads each group's error evenly, so its weights should be alike in size, and so should its inputs. The
// powers are a compromise that measured best. Random signs keep a constant from landing on one input.
at::Tensor LayerInputs::balancing_scales(int64_t group) const {
  at::Tensor sizes = relative_sizes(column_squares_).pow(0.25);
  if (gram_.defined()) sizes = sizes * relative_sizes(gram_.diagonal()).pow(-0.125);
  sizes = at::constant_pad_nd(sizes, {0, -sizes.numel() & (group - 1)}, 1);
  Random random(0);
  std::vector<float> signs(sizes.numel());
  for (float& sign : signs) sign = random.below(2) == 0 ? -1 : 1;
  return sizes * ops::upload(at::tensor(signs), sizes.device());
}

at::Tensor with_ridge(const at::Tensor& gram, double share) {
  const at::Tensor ridged = gram.clone(at::MemoryFormat::Contiguous), sizes = gram.diagonal();
  ridged.diagonal().add_(sizes + 0.01 * sizes.median().maximum(1e-4 * sizes.mean()), share);
  return ridged;
}

}  // namespace palmette::compress
