#include "optim/multilevel/closure_problem.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/autograd.h>

#include "core/require.h"
#include "ops/nn/softmax_factor.h"

namespace palmette::optim {
namespace {

bool classifies(const Evaluation& e) { return e.target.defined() && !e.target.is_floating_point(); }
ops::SoftmaxFactor softmax_of(const Evaluation& e) { return {e.output.detach().t(), e.target.to(at::kLong)}; }

void check(const Evaluation& e) {
  require(e.output.defined() && e.output.is_floating_point() && e.output.numel() > 0,
          "the closure must return a floating-point tensor that is not empty");
  if (!e.target.defined()) return;
  require(classifies(e) ? e.output.dim() == 2 && e.target.sizes() == e.output.sizes().slice(0, 1)
                        : e.output.dim() > 0 && e.target.sizes() == e.output.sizes(),
          "the closure's outputs are {} and its {} are {}", e.output.sizes().vec(),
          classifies(e) ? "labels" : "targets", e.target.sizes().vec());
  require(!classifies(e) || ((e.target >= 0) & (e.target < e.output.size(1))).all().item<bool>(),
          "a label is outside [0, {})", e.output.size(-1));
}

at::Tensor sum_of_terms(const Evaluation& e) {
  const c10::AutoGradMode record(true);
  at::Tensor sum;
  for (const auto& [name, loss] : e.terms) {
    require(!loss.defined() || loss.dim() == 0, "the loss '{}' is not a scalar", name);
    if (loss.defined()) sum = sum.defined() ? sum + loss : loss;
  }
  return sum;
}

/// Clusters count as equally likely.
std::vector<LossTerm> terms_of(const Evaluation& e) {
  std::vector<LossTerm> all;
  all.reserve(e.terms.size());
  const auto present =
      static_cast<double>(std::ranges::count_if(e.terms, [](const auto& t) { return t.second.defined(); }));
  for (const auto& [name, loss] : e.terms)
    all.push_back({name, loss.defined() ? 1.0 : 0, loss.defined() ? 1 / present : 0});
  const at::Tensor counts = classifies(e) ? e.target.cpu().bincount({}, e.output.size(1)) : at::zeros({0}, at::kLong);
  for (const int64_t count : std::span(counts.const_data_ptr<int64_t>(), counts.numel())) {
    const double share = static_cast<double>(count) / static_cast<double>(e.target.numel());
    all.push_back({std::to_string(all.size()), share, share});
  }
  for (LossTerm& term : all) term.probability = 1 / static_cast<double>(all.size());
  return all;
}

}  // namespace

at::Tensor gathered(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> parts;
  parts.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) parts.push_back(tensor.detach().reshape({-1}));
  return at::cat(parts);
}

void scatter(const at::Tensor& x, const std::vector<at::Tensor>& tensors) {
  int64_t offset = 0;
  for (const at::Tensor& tensor : tensors)
    tensor.detach().copy_(
        x.narrow(0, std::exchange(offset, offset + tensor.numel()), tensor.numel()).view(tensor.sizes()));
}

ClosureProblem::Found ClosureProblem::evaluate(const at::Tensor& x) const {
  scatter(x, parameters_);
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
  Found found{[&] {
    const c10::AutoGradMode record(true);
    return closure_();
  }()};
  Evaluation& e = found.given;
  if (!e.terms.empty()) e.output = sum_of_terms(e);
  check(e);
  if (classifies(e)) {
    found.value = softmax_of(e).loss();
  } else if (e.output.dim() == 0) {
    found.value = e.output.item<double>();
  } else {
    found.scale = e.target.defined() ? 1 / std::sqrt(e.output.size(0)) : 1;
    const c10::AutoGradMode record(true);  // The target may depend on the parameters too.
    if (e.target.defined()) e.output = e.output - e.target;
    found.residuals = (e.output.detach() * found.scale).flatten().to(x);
    found.value = dot_product(found.residuals, found.residuals) / 2;
  }
  const Form form = classifies(e) ? Form::kGaussNewton : (e.output.dim() == 0 ? Form::kGeneral : Form::kLeastSquares);
  shape_ = {form, e.output.numel(), e.jacobian != nullptr, terms_of(e)};
  if (!first_value) first_value = found.value;
  return found;
}

const ClosureProblem::Shape& ClosureProblem::shape() const {
  if (!shape_) std::ignore = evaluate(gathered(parameters_));
  return *shape_;  // NOLINT(bugprone-unchecked-optional-access): evaluate sets it.
}

at::Tensor ClosureProblem::differentiate(const at::Tensor& output, const at::Tensor& seed) const {
  std::vector<at::Tensor> parts;
  parts.reserve(parameters_.size());
  for (const at::Tensor& parameter : parameters_) parts.push_back(parameter.grad());
  if (std::ranges::any_of(parts, &at::Tensor::defined)) {
    require(output.dim() == 0, "a closure that returns residuals or outputs must not call backward()");
  } else {
    require(output.requires_grad(), "what the closure returns has no gradient, and it has not called backward()");
    parts = torch::autograd::grad({output}, parameters_, {seed.reshape(output.sizes()).to(output)},
                                  /*retain_graph=*/true, false, /*allow_unused=*/true);
    require(std::ranges::any_of(parts, &at::Tensor::defined),
            "what the closure returns depends on none of the parameters");
  }
  for (size_t i = 0; i < parts.size(); ++i)
    parts[i] = parts[i].defined() ? parts[i].to_dense() : at::zeros_like(parameters_[i]);
  return gathered(parts);
}

Slope ClosureProblem::slope(const at::Tensor& x) const {
  const auto [given, value, residuals, scale] = evaluate(x);
  if (classifies(given)) return {value, differentiate(given.output, softmax_of(given).gradient.t())};
  return {value, differentiate(given.output, residuals.defined() ? residuals * scale : x.new_ones({}))};
}

TermSlopes ClosureProblem::term_slopes(const at::Tensor& x, const std::optional<std::string>& only) const {
  const Evaluation given = evaluate(x).given;
  require(std::ranges::none_of(parameters_, [](const at::Tensor& p) { return p.grad().defined(); }),
          "a closure that returns several losses must not call backward()");
  TermSlopes all{loss_terms()};
  all.values = at::zeros({std::ssize(all.terms)}, at::kDouble);
  all.gradients = x.new_zeros({std::ssize(all.terms), x.numel()});
  const c10::AutoGradMode record(true);
  const at::Tensor by_sample =
      classifies(given) ? at::cross_entropy_loss(given.output, given.target.to(at::kLong), {}, at::Reduction::None)
                        : at::Tensor();
  for (int64_t i = 0; i < std::ssize(all.terms); ++i) {
    if (all.terms[i].weight == 0 || (only && all.terms[i].name != *only)) continue;
    const at::Tensor loss = classifies(given) ? (by_sample * (given.target == i)).mean() : given.terms[i].second;
    all.values[i].copy_(loss.detach());
    all.gradients[i].copy_(differentiate(loss, x.new_ones({})));
  }
  return all;
}

NoisySlope ClosureProblem::noisy_slope(const at::Tensor& x, const NoiseRequest& how) const {
  const TermSlopes parts = term_slopes(x, {});
  const int64_t count = std::ssize(parts.terms);
  require(count > 1 && shape().form == Form::kGeneral,
          "the closure must return the losses of two or more equal parts of the batch, which add up to its mean loss");
  const Slope mean{parts.values.sum().item<double>(), parts.gradients.sum(0)};
  const double squares = static_cast<double>(count) * parts.gradients.square().sum().item<double>();
  double along = 0;
  for (int64_t i = 0; i < count && how.along; ++i)
    along += static_cast<double>(count) * square_along(parts.gradients[i], mean.gradient);
  return {mean, variance_of_mean(squares, mean.gradient, count), variance_of_mean(along, mean.gradient, count)};
}

at::Tensor ClosureProblem::pull(const at::Tensor& x, const at::Tensor& u) const {
  const Found found = evaluate(x);
  return differentiate(found.given.output, u * found.scale);
}

Linearization ClosureProblem::linearize(const at::Tensor& x) const {
  const auto [given, value, residuals, scale] = evaluate(x);
  const int64_t rows = given.output.numel();
  at::Tensor jacobian = x.new_empty({given.jacobian ? 0 : rows, x.numel()});
  for (int64_t i = 0; i < jacobian.size(0); ++i) {
    const at::Tensor seed = x.new_zeros({rows});
    seed[i].fill_(1);
    jacobian[i].copy_(differentiate(given.output, seed));
  }
  if (given.jacobian) jacobian = given.jacobian().detach().to(x);
  require(jacobian.numel() == rows * x.numel() && jacobian.size(-1) == x.numel(), "the Jacobian is {}, not [{}, {}]",
          jacobian.sizes().vec(), rows, x.numel());
  if (!classifies(given)) return {value, residuals, (jacobian.reshape({rows, -1}) * scale).contiguous().t()};
  const ops::SoftmaxFactor factor = softmax_of(given);
  std::vector<at::Tensor> columns;
  columns.reserve(given.output.size(1));
  for (int64_t j = 0; j < given.output.size(1); ++j) columns.push_back(factor.column(j).t().to(x));
  const at::Tensor mixed = at::stack(columns, 1).bmm(jacobian.reshape({given.output.size(0), -1, x.numel()}));
  return {value, factor.residuals().t().flatten().to(x), mixed.flatten(0, 1).t()};
}

}  // namespace palmette::optim
