#include "compress/rounding/head_feedback.h"

#include <ATen/ATen.h>

#include "ops/parallel.h"

namespace palmette::compress {
namespace {

/// The rows of a head that are rounded together.
int64_t turn_size(int64_t width) { return ops::divide_up(width, 8); }

/// With errors e in the rows C, the loss is least if the later rows R move by H_RR^-1 H_RC e.
at::Tensor factors_of(const at::Tensor& grams) {
  constexpr double kRidge = 0.3;
  const at::Tensor sizes = grams.diagonal(0, 1, 2), factors = at::zeros_like(grams);
  const at::Tensor ridged = grams + at::diag_embed(kRidge * (sizes + 0.01 * sizes.mean(1, true)) + 1e-300);
  const int64_t width = grams.size(1), size = turn_size(width);
  for (int64_t end = size; end < width; end += size) {
    const at::Tensor later = ridged.slice(1, end);
    factors.slice(1, end)
        .narrow(2, end - size, size)
        .copy_(at::linalg_solve(later.slice(2, end), later.narrow(2, end - size, size)));
  }
  return factors;
}

}  // namespace

std::pair<HeadFeedback, double> HeadFeedback::measured(const at::Tensor& some, const at::Tensor& others,
                                                       const at::Tensor& row_squares) {
  constexpr double kClearGain = 0.9;
  const int64_t heads = some.size(0), width = some.size(1);
  const at::Tensor squares = row_squares.view({heads, width}).to(at::kCPU, at::kDouble);
  const at::Tensor both = at::stack({some, others}).to(at::kCPU, at::kDouble);
  const at::Tensor order = (both.sum(0).diagonal(0, 1, 2) * squares).argsort(/*stable=*/true, 1, /*descending=*/true);
  const at::Tensor grams =
      both.take_along_dim(order.view({1, heads, width, 1}), 2).take_along_dim(order.view({1, heads, 1, width}), 3);
  const auto loss = [&](const at::Tensor& factors) {
    const at::Tensor errors = at::eye(width, at::kDouble) - factors;
    return ((grams[1].bmm(errors) * errors).sum(1) * squares.gather(1, order)).sum(1);
  };
  const at::Tensor without = loss(at::zeros_like(grams[0])), with = loss(factors_of(grams[0]));
  const at::Tensor gains = with < kClearGain * without;
  if (!gains.any().item<bool>()) return {{}, 1};
  return {{order + width * at::arange(heads, at::kLong).unsqueeze(1),
           (factors_of(grams.sum(0)) * gains.view({heads, 1, 1})).to(at::kFloat)},
          (with.where(gains, without).sum() / without.sum()).item<double>()};
}

RoundedMatrix HeadFeedback::round(const RoundingChain& chain, const at::Tensor& weight, const LayerInputs& inputs,
                                  const Grid& grid) const {
  const int64_t size = turn_size(order.size(1));
  const at::Tensor targets = weight.index_select(0, order.flatten()).unflatten(0, order.sizes());
  std::vector<RoundedMatrix> parts;
  std::vector<at::Tensor> places;
  for (int64_t begin = 0; begin < order.size(1); begin += size) {
    const at::Tensor own = targets.slice(1, begin, begin + size).contiguous();
    const at::Tensor found =
        parts.emplace_back(chain.round(own.flatten(0, 1), inputs, grid)).weight(grid, weight.size(1));
    targets.baddbmm_(factors.slice(2, begin, begin + size), own - found.view_as(own));
    places.push_back(order.slice(1, begin, begin + size).flatten());
  }
  return RoundedMatrix::stacked(parts).rows(at::cat(places).argsort());
}

}  // namespace palmette::compress
