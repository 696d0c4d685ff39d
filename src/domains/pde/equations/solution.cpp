#include "domains/pde/equations/solution.h"

#include <ATen/ATen.h>

#include "domains/pde/equations/field_model.h"

namespace palmette::pde {

at::Tensor Solution::unknowns(const Space& space) const {
  return values(space.fitted(), space.geometry().interior(1, 0)).slice(0, std::ssize(space.fields)).select(1, 0);
}

at::Tensor Solution::values(const Expressions& formulas, const PointSet& set) const {
  constexpr int64_t kMostPoints = 1 << 14;
  std::set<Symbol> fitted;
  for (const Expression& formula : formulas) fitted.merge(symbols_in(formula));
  std::erase_if(fitted, [](const Symbol& s) { return !symbol(s)->fitted; });
  at::Tensor all = at::empty({std::ssize(formulas), set.size()}, at::kDouble);
  for (int64_t first = 0; first < set.size(); first += kMostPoints) {
    const PointSet part = set.slice(first, first + kMostPoints);
    const Values known = fitted.empty() ? Values() : at(fitted, part.points);
    const auto lookup = [&](const Symbol& s) { return known.contains(s) ? known.at(s) : part.lookup(s); };
    Evaluator evaluator;
    for (int64_t i = 0; i < all.size(0); ++i)
      all[i].narrow(0, first, part.size()).copy_(evaluator(formulas[i], lookup));
  }
  return all;
}

Solution::Values NetworkSolution::at(const std::set<Symbol>& fitted, const at::Tensor& points) const {
  Expressions formulas;
  for (const Symbol& s : fitted) formulas.push_back(symbol(s));
  const at::Tensor found = evaluate(network_, weights_, formulas, {points}, {});
  Values all;
  for (int64_t i = 0; const Symbol& s : fitted) all[s] = found[i++][0];
  return all;
}

std::vector<Symbol> FieldProblem::state() const {
  const int64_t time = space.dimensions() - 1;
  if (!equations.starts_only() || !measured.empty() || !space.unknowns.empty() ||
      std::ranges::count(space.periodic, time) > 0)
    return {};
  std::set<Symbol> all;
  for (const Symbol& used : equations.symbols()) {
    for (Symbol lower{Symbol::Kind::kField, used.index}; lower.derivative[time] < used.derivative[time];
         ++lower.derivative[time])
      all.insert(lower);
  }
  return {all.begin(), all.end()};
}

bool FieldProblem::jumps_with_fields() const {
  const auto jumps = [](const Expression& residual) {
    return std::ranges::any_of(symbols_in_jumps(residual), [](const Symbol& s) { return symbol(s)->fitted; });
  };
  return std::ranges::any_of(equations.terms(),
                             [&](const TermPtr& term) { return std::ranges::any_of(term->residuals, jumps); });
}

bool FieldProblem::is_linear() const {
  return !jumps_with_fields() && std::ranges::all_of(equations.terms(), [](const TermPtr& term) {
    return std::ranges::none_of(term->slopes, [](const Term::Partial& p) { return p.value->fitted; });
  });
}

}  // namespace palmette::pde
