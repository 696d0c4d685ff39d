#include "compress/layer/solver.h"

#include <ATen/ATen.h>

#include <cfloat>
#include <ranges>

#include "compress/gradual/sparsifier.h"
#include "core/require.h"
#include "core/text.h"
#include "ops/dense/matmul.h"
#include "ops/sparse/masks.h"

namespace palmette::compress {
namespace {

std::map<std::string, LayerSolver>& solvers() {
  static std::map<std::string, LayerSolver> instance;
  return instance;
}

const LayerSolver& find_solver(const std::string& name) {
  const MethodInfo& info = method(name);
  require(info.family != kGradualFamily,
          "'{0}' needs the loss's gradients, so `palmette train` runs it: set model.from, sparse.method = \"{0}\" and "
          "sparse.sparsity, and for one shot sparse.end = 0.",
          name);
  require(solvers().contains(name), "'{}' belongs to the family '{}' and does not prune a layer. {}", name, info.family,
          info.summary);
  return solvers().at(name);
}

}  // namespace

at::Tensor LayerProblem::support_first(const at::Tensor& scores) const {
  return support.defined() ? at::where(support, scores.abs().clamp_min(FLT_MIN), 0) : scores;
}

at::Tensor LayerProblem::select(const at::Tensor& scores) const {
  const at::Tensor mask = pattern.select(support_first(scores));
  return support.defined() ? mask & support : mask;
}

bool register_layer_solver(MethodInfo info, LayerSolver solver) {
  info.family = solver.refines ? "refine" : "prune";
  solvers().emplace(info.name, solver);
  return register_method(std::move(info));
}

std::string methods_or_default(const std::string& methods, const std::string& pattern) {
  if (!methods.empty()) return methods;
  return lower_case(pattern) == "channels" ? "obs" : "alps";
}

std::vector<std::string> chained_names(const std::string& methods) {
  const std::string joined = replaced(methods, ",", "+");
  std::vector<std::string> names;
  for (const auto part : std::views::split(joined, '+'))
    names.push_back(lower_case(trimmed(std::string_view(part.begin(), part.end()))));
  return names;
}

SolverChain::SolverChain(const std::string& methods, const Settings& settings, bool mask_is_given)
    : names_(chained_names(methods)) {
  require(!names_.empty(), "no method is named");
  if (!mask_is_given && find_solver(names_.front()).refines) names_.insert(names_.begin(), "wanda");
  for (const std::string& name : names_) {
    const LayerSolver& solver = find_solver(name);
    require(solver.refines || (steps_.empty() && !mask_is_given),
            "'{}' makes its own mask and would discard the one before it. It can only come first.", name);
    steps_.push_back({.solver = solver, .options = Options(name, settings)});
  }
}

bool SolverChain::needs_gram() const {
  return std::ranges::any_of(steps_, [](const Step& step) { return step.solver.needs_gram; });
}

Pattern SolverChain::pattern(const std::string& text, std::optional<double> sparsity) const {
  const Pattern pattern = Pattern::parse(text, sparsity, steps_.front().solver.usual_scope);
  for (size_t i = 0; i < steps_.size(); ++i) {
    const LayerSolver& solver = steps_[i].solver;
    require(pattern.scope == Scope::kChannels ? solver.takes_channels : solver.usual_scope != Scope::kChannels,
            "'{}' cannot follow the pattern {}. Leave out the method to get one that can.", names_[i], pattern.name());
  }
  return pattern;
}

PrunedLayer SolverChain::solve(LayerProblem problem, const at::Tensor& mask) const {
  if (ops::is_pruned(problem.weight, ops::kBeyondChance)) problem.support = problem.weight != 0;
  PrunedLayer layer;
  if (const auto dead = problem.input_norms.eq(0).sum().item<int64_t>(); dead > 0) {
    layer.notes.push_back(fmt::format("{} of {} inputs are dead (always zero)", dead, problem.weight.size(1)));
  }
  if (mask.defined()) {
    keep_unchanged(problem, mask, layer);
  } else if (problem.pattern.sparsity == 0) {
    keep_unchanged(problem, at::ones_like(problem.weight, at::kBool), layer);
    return layer;
  }
  if (const Step& first = steps_.front(); first.solver.scores != nullptr)
    problem.first_scores = [&] { return first.solver.scores(problem, first.options); };
  for (const Step& step : steps_) step.solver.run(problem, step.options, layer);
  if (!layer.weight.abs().amax().isfinite().item<bool>()) {
    throw RunError("the solver produced weights that are not finite; try more damping or more calibration text");
  }
  return layer;
}

void keep_unchanged(const LayerProblem& problem, const at::Tensor& mask, PrunedLayer& layer) {
  layer.weight = at::where(mask, problem.weight, 0);
  layer.mask = problem.support.defined() ? mask & problem.support : mask;
}

at::Tensor wanda_scores(const at::Tensor& weight, const at::Tensor& input_norms) {
  return weight.abs().mul_(input_norms);
}

at::Tensor row_losses(const LayerProblem& problem, const at::Tensor& pruned) {
  const at::Tensor difference = problem.weight - pruned;
  return ops::matmul(difference, problem.gram).mul_(difference).sum(1, false, at::kDouble);
}

}  // namespace palmette::compress
