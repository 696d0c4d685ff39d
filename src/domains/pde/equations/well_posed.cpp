#include "domains/pde/equations/well_posed.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "core/require.h"
#include "domains/pde/formulas/intervals.h"

namespace palmette::pde {
namespace {

/// Whether a formula jumps where `kink` changes its sign, as the coordinate and the fields vary. Random pairs of points
/// on either side of the kink are bisected.
bool jumps_at(const Expression& formula, const Expression& kink, int64_t coordinate, const Geometry& geometry) {
  constexpr int64_t kPairs = 256;
  at::Generator random = at::make_generator<at::CPUGeneratorImpl>(0);
  std::map<Symbol, std::array<at::Tensor, 2>> ends;
  for (const Symbol& s : symbols_in(formula)) {
    const bool is_coordinate = s.kind == Symbol::Kind::kCoordinate;
    const at::Tensor pair =
        is_coordinate
            ? at::empty({2, kPairs}, at::kDouble).uniform_(geometry.lower[s.index], geometry.upper[s.index], random)
            : at::randn({2, kPairs}, random, at::kDouble);
    ends[s] = {pair[0], pair[(is_coordinate ? s.index == coordinate : symbol(s)->fitted) ? 1 : 0]};
  }
  const auto value = [&](const Expression& e, const at::Tensor& share) {
    return Evaluator()(e, [&](const Symbol& s) { return ends.at(s)[0].lerp(ends.at(s)[1], share); }).expand({kPairs});
  };
  const at::Tensor start = at::zeros({kPairs}, at::kDouble), end = at::ones_like(start);
  const auto is_negative = [&](const at::Tensor& share) { return value(kink, share) < 0; };
  const at::Tensor crosses = is_negative(start) != is_negative(end);
  const at::Tensor usual = value(formula, start).abs().maximum(value(formula, end).abs());
  const Intervals root = narrowed({start, end}, is_negative);
  // A ramp that no point would fall on is as bad as a jump.
  const auto differs = [&](double distance, double share) {
    return (value(formula, root.high + distance) - value(formula, root.low - distance)).abs() > share * usual;
  };
  const at::Tensor jumps = crosses & (differs(1e-12, 1e-3) | differs(1e-7, 0.05));
  return 4 * jumps.sum().item<int64_t>() > crosses.sum().item<int64_t>();
}

using Slopes = std::vector<Term::Partial>;

/// At which points of the boundary an equation with these terms in a field needs a condition: where it diffuses across,
/// or for a single field of first order, where it flows in.
at::Tensor needs_condition(const Space& space, const Slopes& terms, const PointSet& open, const PointSet& inside) {
  constexpr double kRounding = 1e-9;
  std::map<int, at::Tensor> across;  // The factors of the derivatives along the normal, by their order,
  std::map<int, double> usual;       // and their usual sizes inside.
  std::map<int, std::set<bool>> signs;
  at::Tensor rate;
  int order = 0;
  for (const Term::Partial& p : terms) {
    const int own = ops::order_of(p.by.derivative);
    const bool by_time = space.has_time() && p.by.derivative[space.dimensions() - 1] > 0;
    if (!by_time) order = std::max(order, own);
    if (p.value->fitted) continue;
    at::Tensor factor = open.values(p.value);
    if (by_time && own == 1) rate = factor;
    if (by_time) continue;
    for (int64_t axis = 0; axis < space.dimensions(); ++axis)
      factor = factor * (axis < space.scope.space() ? open.given[axis] : at::zeros({})).pow(p.by.derivative[axis]);
    across[own] = across.contains(own) ? across[own] + factor : factor;
    usual[own] += inside.values(p.value).abs().nanmedian().item<double>();
    if (std::ranges::max(p.by.derivative) == own)
      signs[own].insert(inside.values(p.value).nanmedian().item<double>() > 0);
  }
  const bool diffuses = order % 2 == 0 && signs[order].size() == 1;  // With both signs it is a wave.
  const bool flows = order == 1 && rate.defined() && space.fields.size() == 1;
  if (order == 0 || !across.contains(order) || !(diffuses || flows)) return at::zeros({open.size()}, at::kBool);
  at::Tensor needs = (flows ? -across[1] * rate.sign() : across[order].abs()) > kRounding * usual[order];
  // A singular factor, as on the axis of a cylinder, takes the place of a condition.
  for (const auto& [each, factor] : across) needs &= factor.abs() * kRounding <= usual[each] + usual[order];
  return needs;
}

}  // namespace

void refuse_hidden_jumps(const Space& space) {
  for (const auto& [formula, coordinate, origin] : *space.scope.differentiated) {
    for (const Expression& kink : switches_in({formula}, /*jumps_too=*/false)) {
      require(
          !jumps_at(formula, kink, coordinate, space.geometry()),
          "{}: this differentiates by {} a formula that jumps, and would miss the jump. Give the flux a field of its "
          "own, as in q = k*u_x and q_x = 0.",
          origin, space.scope.coordinates[coordinate]);
    }
  }
}

void refuse_unmatched_sides(const Space& space) {
  const Geometry& geometry = space.geometry();
  for (const int64_t axis : geometry.is_box() ? std::vector<int64_t>() : space.periodic) {
    const at::Tensor low = geometry.interior(2048, 0).points, high = low.clone();
    low[axis].fill_(geometry.lower[axis]);
    high[axis].fill_(geometry.upper[axis]);
    const at::Tensor on_low = geometry.contains(low), alone = (on_low != geometry.contains(high)).nonzero();
    if (alone.numel() == 0) continue;
    const auto which = alone[0].item<int64_t>();
    refuse(
        "task.periodic has {}, but task.region has the point {} and not its twin on the other side. Make the "
        "ends of task.domain.{} those of one period.",
        space.scope.coordinates[axis], space.describe((on_low[which].item<bool>() ? low : high).select(1, which)),
        space.scope.coordinates[axis]);
  }
}

void refuse_empty_conditions(const Space& space, const Equations& equations) {
  const Geometry& geometry = space.geometry();
  for (const Equations::Condition& condition : equations.conditions()) {
    const PointSet edge = equations.points_of(condition.term, geometry, 256);
    const PointSet inside{at::lerp(edge.points, geometry.centre().expand_as(edge.points), 0.31), edge.given};
    const auto size_of = [](const Expression& formula, const PointSet& set) {
      const auto lookup = [&](const Symbol& s) {
        return symbol(s)->fitted ? at::full({set.size()}, 0.73, at::kDouble) : set.lookup(s);
      };
      return Evaluator()(formula, lookup).abs().expand({set.size()});
    };
    const Expression& residual = condition.term->residuals[0];
    at::Tensor empty = size_of(residual, edge) > 1e-9 * size_of(residual, inside);
    for (const Term::Partial& p : condition.term->slopes)
      empty &= size_of(p.value, edge) < 1e-40 * size_of(p.value, inside);
    if (edge.size() == 0 || !empty.any().item<bool>()) continue;
    refuse(
        "{} cannot hold at {}, where its factors of the fields are 0. For a wire, a well or a small source, begin the "
        "domain at its radius.",
        condition.text, space.describe(edge.points.select(1, empty.nonzero()[0].item<int64_t>())));
  }
}

void refuse_open_boundary(const Space& space, const Equations& equations) {
  const PointSet open = equations.without_conditions(), inside = space.geometry().interior(256, 0);
  if (open.size() == 0 || (space.scope.space() == 1 && !space.has_time())) return;  // On a line both may be at one end.
  for (size_t residual = 0; residual < equations.interior()->residuals.size(); ++residual) {
    for (int64_t field = 0; field < std::ssize(space.fields); ++field) {
      Slopes own;
      std::ranges::copy_if(equations.interior()->slopes, std::back_inserter(own), [&](const Term::Partial& p) {
        return p.residual == residual && p.by.kind == Symbol::Kind::kField && p.by.index == field;
      });
      const at::Tensor needs = needs_condition(space, own, open, inside).nonzero();
      if (needs.numel() == 0) continue;
      refuse(
          "the boundary has no condition at {}, where the equation needs one, so it has many solutions. Add one to "
          "task.boundary, or put the coordinate in task.periodic or task.parameters.",
          space.describe(open.points.select(1, needs[0].item<int64_t>())));
    }
  }
}

void refuse_crowded_boundary(const Space& space, const Equations& equations) {
  if (space.fields.size() > 1 || !space.unknowns.empty() || space.dimensions() == 1 || equations.order() != 2) return;
  const Geometry& geometry = space.geometry();
  const PointSet edge = geometry.boundary(1024, 0, nullptr), inside = geometry.interior(256, 0);
  if (edge.size() == 0) return;
  const at::Tensor diffuses = needs_condition(space, equations.interior()->slopes, edge, inside);
  const std::vector<Equations::Condition>& all = equations.conditions();
  for (size_t i = 0; i < all.size(); ++i) {
    for (size_t j = 0; j < i; ++j) {
      const at::Tensor both = diffuses & geometry.selects(all[i].place, edge) & geometry.selects(all[j].place, edge);
      if (all[i].term->has_derivatives() == all[j].term->has_derivatives() ||
          both.mean(at::kDouble).item<double>() < 0.02)
        continue;
      refuse("{} and {} both hold at {}, where this equation takes one condition. Give each its own place, after 'on'.",
             all[j].text, all[i].text, space.describe(edge.points.select(1, both.nonzero()[0].item<int64_t>())));
    }
  }
}

bool has_a_jump_outside_its_flux(const Space& space, const Equations& equations) {
  return std::ranges::any_of(equations.interior()->slopes, [&](const Term::Partial& p) {
    const int64_t axis = std::ranges::find(p.by.derivative, 2) - p.by.derivative.begin();
    return ops::order_of(p.by.derivative) == 2 && axis < space.scope.space() &&
           symbols_in_jumps(p.value).contains({Symbol::Kind::kCoordinate, axis});
  });
}

}  // namespace palmette::pde
