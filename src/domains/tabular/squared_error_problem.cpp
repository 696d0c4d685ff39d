#include "domains/tabular/squared_error_problem.h"

#include <ATen/ATen.h>

namespace palmette::tabular {

at::Tensor SquaredErrorProblem::unread_value(const at::Tensor& x) const {
  at::Tensor sum = x.new_zeros({}, at::kDouble);
  for (int64_t first = 0; first < samples(); first += piece_size()) {
    const auto pass =
        network_->run(x, ops::Jet::of_values(), inputs_.slice(2, first, first + piece_size()).contiguous(), false);
    sum += (pass->outputs - targets_.slice(2, first, first + piece_size())).square().sum(at::kDouble);
  }
  return weight() * sum;
}

at::Tensor SquaredErrorProblem::gradient_and_value(const at::Tensor& x, double* value) const {
  at::Tensor sum = at::zeros_like(x);
  for (int64_t first = 0; first < samples(); first += piece_size()) {
    const at::Tensor inputs = inputs_.slice(2, first, first + piece_size()).contiguous();
    const auto pass = network_->run(x, ops::Jet::of_values(), inputs, true);
    const at::Tensor differences = pass->outputs - targets_.slice(2, first, first + piece_size());
    if (value != nullptr) *value += weight() * differences.square().sum(at::kDouble).item<double>();
    sum += pass->gradient(2 * weight() * differences);
  }
  return sum;
}

Slope SquaredErrorProblem::slope(const at::Tensor& x) const {
  Slope found{0};
  found.gradient = gradient_and_value(x, &found.value);
  return found;
}

at::Tensor SquaredErrorProblem::gradient(const at::Tensor& x) const { return gradient_and_value(x, nullptr); }

Linearization SquaredErrorProblem::linearize(const at::Tensor& x) const {
  const auto pass = network_->run(x, ops::Jet::of_values(), inputs_, true);
  const at::Tensor r = factor() * (pass->outputs - targets_).flatten();
  const at::Tensor transposed = x.new_empty({x.numel(), targets_.size(0), samples()});
  for (int64_t output = 0; output < targets_.size(0); ++output) {
    const at::Tensor seeds = at::zeros_like(targets_);
    seeds[output].fill_(factor());
    pass->jacobian(seeds, transposed.select(1, output));
  }
  return {dot_product(r, r) / 2, r, transposed.flatten(1)};
}

at::Tensor SquaredErrorProblem::residuals(const at::Tensor& x) const {
  return factor() * (network_->run(x, ops::Jet::of_values(), inputs_, false)->outputs - targets_).flatten();
}

at::Tensor SquaredErrorProblem::pull(const at::Tensor& x, const at::Tensor& u) const {
  return network_->run(x, ops::Jet::of_values(), inputs_, true)->gradient(factor() * u.view_as(targets_));
}

ProblemPtr SquaredErrorProblem::part_of(nn::PointNetwork::Pointer network, int64_t first, int64_t count,
                                        double gain) const {
  return std::make_shared<SquaredErrorProblem>(std::move(network), inputs_.narrow(2, first, count).contiguous(),
                                               targets_.narrow(2, first, count).contiguous(), whole_, gain);
}

ProblemPtr SquaredErrorProblem::share(const Share& share, double gain) const {
  const auto [first, count] = share.of(samples());
  // An empty share is a sample that counts for nothing.
  return part_of(network_, first, std::max<int64_t>(1, count),
                 gain_ * gain * static_cast<double>(count) / static_cast<double>(samples()));
}

std::optional<Subspace> SquaredErrorProblem::coarser(const Coarsening& how) const {
  const Coarsening kinds = how.among({"samples", "depth", "width", "layers"}, {"samples"});
  const int64_t count =
      kinds.has("samples") ? std::min(samples(), std::max<int64_t>(8, samples() / how.factor)) : samples();
  const auto [network, transfer] = network_->coarser(kinds, {});
  if (count == samples() && !transfer) return std::nullopt;
  return Subspace{transfer, part_of(network, 0, count, gain_)};
}

}  // namespace palmette::tabular
