#include "optim/solvers/rule_driver.h"

#include <ATen/ATen.h>

#include "core/require.h"
#include "optim/engine/method.h"

namespace palmette::optim {
namespace {

const Options& base_of(const std::string& name, const SolverSetup& setup) {
  const std::string base = inner_name(setup.options);
  if (!setup.inner || !is_rule(base))
    refuse("{} hands on a gradient, so its base must be an update rule such as adamw or muon, not {}", name, base);
  return *setup.inner;
}

}  // namespace

RuleDriver::RuleDriver(const std::string& rule, const Options& options, const SolverSetup& setup)
    : layout_(setup.problem->layout()),
      weights_(setup.x.clone()),
      optimizer_(rule, options, parameters_in(weights_, layout_)),
      clip_(setup.clip) {}

RuleDriver::RuleDriver(const std::string& name, const SolverSetup& setup)
    : RuleDriver(inner_name(setup.options), base_of(name, setup), setup) {}

NamedState RuleDriver::state() {
  NamedState all = Solver::state();
  all.merge(optimizer_.state());
  return all;
}

Metrics RuleDriver::counters() const {
  Metrics all = Solver::counters();
  all.merge(optimizer_.counters());
  return all;
}

at::Tensor RuleDriver::average() const {
  Tensors parts = optimizer_.averages();
  if (!parts[0].defined()) return {};
  for (at::Tensor& part : parts) part = part.flatten();
  return at::cat(parts);
}

void RuleDriver::discount(const at::Tensor& before, const at::Tensor& after) {
  weights_.copy_(before);
  optimizer_.discount([&] { weights_.copy_(after); });
}

TermSlopes RuleDriver::slopes_of(const std::vector<LossTerm>& terms, const Metered& f, const at::Tensor& x,
                                 const std::optional<std::string>& only) {
  TermSlopes found = f.term_slopes(x, only);
  require(
      std::ranges::equal(found.terms, terms, {}, &LossTerm::name, &LossTerm::name),
      "the losses differ from those of the first step. Give all of them each time, with None for one that is absent.");
  return found;
}

StepReport RuleDriver::advance(const std::shared_ptr<Metered>& f, const at::Tensor& x, double factor) {
  const Bounds bounds = f->bounds();
  at::Tensor gradient = direction(*f, x);
  const double norm = length(bounds.any() ? bounds.descent(x, gradient) : gradient);
  if (!std::isfinite(norm)) return {norm};
  if (is_gathering()) return {.gradient_norm = norm, .provisional = true};
  if (clip_ > 0 && norm > clip_) gradient = gradient * (clip_ / norm);
  Tensors gradients;
  for (const Parameter& p : parameters_in(gradient, layout_)) gradients.push_back(p.value);
  weights_.copy_(x);
  optimizer_.step(gradients, factor);
  bounds.enforce(x.copy_(weights_));
  return {norm};
}

}  // namespace palmette::optim
