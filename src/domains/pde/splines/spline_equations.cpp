#include "domains/pde/splines/spline_equations.h"

#include <ATen/ATen.h>

#include <unordered_map>

namespace palmette::pde {
namespace {

constexpr uint64_t kSplineSeed = 0x5B11;
// Beside the 1 of an equation of second order. One of first order often says that something is conserved.
constexpr double kEdgeWeight = 0.5, kFirstOrderWeight = 3;

/// The residuals, and then each slope followed by its symbol.
at::Tensor terms_at(const Solution& solution, const Term& term, const PointSet& set) {
  Expressions formulas = term.residuals;
  for (const Term::Partial& p : term.slopes) formulas.insert(formulas.end(), {p.value, symbol(p.by)});
  return solution.values(formulas, set);
}

bool has_a_singular_end(const FieldProblem& problem) {
  for (int64_t axis = 0; axis < problem.space.scope.space(); ++axis) {
    if (std::isfinite(problem.equations.breaks(axis).thinnest_grade)) return true;
  }
  return false;
}

/// So many even points on the boundary reach even the smallest cells.
int64_t edge_points(const std::vector<Knots>& axes, int64_t space) {
  std::vector<double> finest;
  double all = 1, sum = 0;
  for (const Knots& axis : axes) {
    const at::Tensor widths = axis.widths();
    all *= finest.emplace_back((widths.sum() / widths.masked_select(widths > 0).min()).item<double>());
  }
  for (int64_t a = 0; a < space; ++a) sum += all / finest[a];
  return std::llround(std::clamp(24 * sum, 4096.0, axes.size() > 2 ? 4e5 : 2e5));
}

}  // namespace

SplineEquations::SplineEquations(const FieldProblem& problem, std::vector<Knots> axes)
    : problem_(problem), axes_(std::move(axes)), per_cell_(axes_[0].degree - 1) {
  const Geometry& geometry = problem.space.geometry();
  const int64_t space = problem.space.scope.space();
  for (const Knots& axis : axes_) nodes_.push_back(gauss_rule(axis, per_cell_).first);
  const TermPtr& interior = problem.equations.interior();
  sites_ = {on_grid(interior, nodes_, 1)};
  std::vector<at::Tensor> cuts;
  for (const auto& [term, set, cheaper] :
       problem.equations.sites_within(geometry, {}, edge_points(axes_, space), 1, kSplineSeed)) {
    if (term == interior) continue;
    if (!set.given.defined()) {  // It holds at one time.
      std::vector<std::vector<double>> lines = nodes_;
      lines.back() = {set.points[-1][0].item<double>()};
      sites_.push_back(on_grid(term, lines, kEdgeWeight));
      continue;
    }
    const at::Tensor points = sites_.emplace_back(thinned(term, set, kEdgeWeight)).set.points;
    sites_.back().has_normals = true;
    if (term->has_derivatives() && !geometry.is_box())  // Or else a slender part would leak.
      sites_.back().weights *= (geometry.slenderness(sites_.back().set) / 8).clamp_min(1);
    const at::Tensor is_cut =
        ((points - geometry.centre()).abs() < (1 - 1e-9) * geometry.half_sides()).slice(0, 0, space);
    cuts.push_back(points.index_select(1, is_cut.all(0).nonzero().flatten()));
  }
  // A spline that reached only the boundary's points would meet the conditions there at no cost.
  if (!cuts.empty() && at::cat(cuts, 1).numel() > 0) sites_.push_back(thinned(interior, {at::cat(cuts, 1)}, 0.3));
  for (const Collocation::Site& site : problem.measured)
    sites_.push_back({site.term, site.set, at::ones({site.set.size()}, at::kDouble)});
}

SplineEquations::Site SplineEquations::on_grid(const TermPtr& term, std::vector<std::vector<double>> lines,
                                               double weight) const {
  std::vector<at::Tensor> all, in_space;
  at::Tensor weights = at::full({1}, weight, at::kDouble);
  for (int64_t a = 0; a < std::ssize(lines); ++a) {
    all.push_back(at::tensor(lines[a], at::kDouble));
    in_space.push_back(a < problem_.space.scope.space() ? all.back() : all.back().slice(0, 0, 1));
    if (lines[a].size() > 1) weights = weights.outer(gauss_rule(axes_[a], per_cell_).second.sqrt()).flatten();
  }
  const Geometry& geometry = problem_.space.geometry();
  const PointSet set{Geometry::grid(all)};
  if (geometry.is_box()) return {term, set, weights};
  const at::Tensor within = geometry.contains(Geometry::grid(in_space));
  const at::Tensor kept = within.repeat_interleave(set.size() / within.numel()).nonzero().flatten();
  return {term, set.chosen(kept), weights.index_select(0, kept)};
}

SplineEquations::Site SplineEquations::thinned(const TermPtr& term, const PointSet& set, double weight) const {
  const int64_t most = axes_.size() > 2 ? 8 : 6;
  const at::Tensor cells = cells_of(axes_, set.points), keys = at::zeros({set.size()}, at::kLong);
  for (int64_t a = 0; a < cells.size(0); ++a) keys.mul_(axes_[a].cells()).add_(cells[a]);
  const int64_t* const key = keys.const_data_ptr<int64_t>();
  std::unordered_map<int64_t, int64_t> counts;
  std::vector<int64_t> kept;
  for (int64_t i = 0; i < set.size(); ++i) {
    if (counts[key[i]]++ < most) kept.push_back(i);
  }
  std::vector<double> weights(kept.size());
  std::ranges::transform(kept, weights.begin(),
                         [&](int64_t i) { return weight / std::sqrt(std::min(most, counts[key[i]])); });
  return {term, set.chosen(at::tensor(kept)), at::tensor(weights, at::kDouble)};
}

// Each residual then counts as the change of the field that it causes, so that the few small cells at a singular corner
// do not outweigh all others. A cell that is thin along one axis counts as if it were not, but for one derivative of an
// equation: otherwise a flux could jump across it at no cost.
std::vector<at::Tensor> SplineEquations::steepness(const Site& site) const {
  const at::Tensor cells = cells_of(axes_, site.set.points);
  std::vector<at::Tensor> shares;
  std::vector<double> widest;
  for (int64_t a = 0; a < cells.size(0); ++a) {
    const at::Tensor widths = axes_[a].widths();
    shares.push_back((widths / widest.emplace_back(widths.max().item<double>())).index_select(0, cells[a]));
  }
  // A line has no corners, but a singular end is like one.
  const at::Tensor largest =
      shares.size() > 1 || has_a_singular_end(problem_) ? at::stack(shares).amax(0) : at::ones_like(shares[0]);
  std::vector<at::Tensor> all;
  for (const Term::Partial& p : site.term->slopes) {
    at::Tensor thinnest = largest;
    double length = 1;
    for (size_t a = 0; a < axes_.size(); ++a) {
      length *= std::pow(widest[a], p.by.derivative[a]);
      if (p.by.derivative[a] > 0 && site.term == sites_[0].term) thinnest = thinnest.minimum(shares[a]);
    }
    all.push_back((length * largest.pow(ops::order_of(p.by.derivative) - 1) * thinnest).reciprocal_());
  }
  return all;
}

at::Tensor SplineEquations::residuals(const Solution& solution) const {
  std::vector<at::Tensor> parts;
  parts.reserve(sites_.size());
  for (const Site& site : sites_) parts.push_back(solution.values(site.term->residuals, site.set).flatten());
  return at::cat(parts);
}

SplineEquations::Linear SplineEquations::linearize(const Solution& solution, const at::Tensor& sizes) const {
  std::vector<SplineRows> sets;
  std::vector<at::Tensor> all_weights, all_offsets;
  for (const Site& site : sites_) {
    const Term& term = *site.term;
    const int64_t count = std::ssize(term.residuals);
    const at::Tensor found = terms_at(solution, term, site.set);
    const at::Tensor offsets = found.slice(0, 0, count), terms = at::zeros_like(offsets);
    const std::vector<at::Tensor> steep = steepness(site);
    SplineRows& rows = sets.emplace_back(SplineRows{site.set.points, count});
    for (int64_t i = 0; const Term::Partial& p : term.slopes) {
      const at::Tensor slope = found[count + 2 * i].nan_to_num_(0, 0, 0);
      const auto residual = static_cast<int64_t>(p.residual);
      offsets[residual].addcmul_(slope, found[count + 2 * i + 1], -1);
      rows.parts.push_back({residual, {p.by.index, p.by.derivative}, slope * sizes[p.by.index]});
      terms[residual].addcmul_(rows.parts.back().factors.abs(), steep[i++]);
    }
    // Most rows lie near a singular end, if there is one, so their median says nothing of the others.
    const double least = has_a_singular_end(problem_) ? 1e-30 : 1e-3;
    const at::Tensor weights =
        (site.weights / terms.maximum(least * std::get<0>(terms.median(1, /*keepdim=*/true)))).nan_to_num_(0, 0, 0);
    std::vector<double> factors(count, site.term == sites_[0].term ? kFirstOrderWeight : 1);
    for (const Term::Partial& p : term.slopes)
      factors[p.residual] = ops::order_of(p.by.derivative) > 1 ? 1 : factors[p.residual];
    weights.mul_(at::tensor(factors, at::kDouble).unsqueeze(1));
    for (const SplineRows::Part& part : rows.parts) part.factors.mul_(weights[part.condition]);
    all_weights.push_back(weights.flatten());
    all_offsets.push_back((offsets * weights).flatten());
  }
  return {spline_system(axes_, sizes.numel(), sets, problem_.space.geometry().is_box() ? 1e-15 : 1e-12),
          at::cat(all_weights), at::cat(all_offsets)};
}

double SplineEquations::bias(const Solution& solution, const at::Tensor& sizes) const {
  const Scales unit{std::vector<double>(sizes.numel()), std::vector<double>(sizes.numel(), 1)};
  double largest = 0;
  for (const Site& site : sites_) {
    if (site.term == sites_[0].term && &site != sites_.data()) continue;
    const int64_t count = std::ssize(site.term->residuals);
    const at::Tensor found = terms_at(solution, *site.term, site.set).nan_to_num_(0, 0, 0);
    const at::Tensor cells = cells_of(axes_, site.set.points), measures = site.weights.square();
    for (int64_t a = 0; a < cells.size(0); ++a) {
      const at::Tensor across =
          site.has_normals && a < problem_.space.scope.space() ? site.set.given[a].square() : at::zeros({});
      measures.mul_(axes_[a].widths().index_select(0, cells[a]).pow(1 - across));
    }
    const at::Tensor terms = at::zeros({count}, at::kDouble);
    for (int64_t i = count; const Term::Partial& p : site.term->slopes) {
      const at::Tensor usual = sizes[p.by.index] * unit.size_of(p.by, problem_.space.geometry().lengths());
      terms[static_cast<int64_t>(p.residual)].add_((found[i].abs() * (found[i + 1].abs() + usual)).dot(measures));
      i += 2;
    }
    if (&site == sites_.data() && problem_.has_spare_equations()) found.abs_();
    largest =
        std::max(largest, (found.slice(0, 0, count).mv(measures) / terms).abs().nan_to_num(0, 0).max().item<double>());
  }
  return std::min(largest, 1.0);
}

}  // namespace palmette::pde
