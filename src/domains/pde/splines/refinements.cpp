#include "domains/pde/splines/refinements.h"

#include <ATen/ATen.h>
#include "domains/pde/equations/blind_spots.h"

namespace palmette::pde {
namespace {

constexpr uint64_t kProbeSeed = 0x9B0E;

/// Whether a formula has a peak between the nodes that none of those around it shows.
bool hides_a_peak(const Expression& data, const PointSet& set, const std::vector<std::vector<double>>& nodes,
                  const Geometry& geometry) {
  const at::Tensor values = set.values(data).nan_to_num(NAN, NAN, NAN),
                   finite = values.masked_select(values.isfinite());
  if (finite.numel() == 0) return false;
  const at::Tensor excess = 0.2 * (finite.max() - finite.min()) + 1e-12 * finite.abs().max();
  std::vector<std::array<at::Tensor, 2>> sides;
  for (int64_t a = 0; a < std::ssize(nodes); ++a) {
    const at::Tensor x = set.points[a].contiguous(), all = at::tensor(nodes[a], at::kDouble),
                     next = at::bucketize(x, all);
    const at::Tensor stays = (next == 0) | (next == all.numel()) | (x == geometry.upper[a]);
    const auto side = [&](int64_t shift) {
      return at::where(stays, x, all.index_select(0, (next - shift).clamp(0, all.numel() - 1)));
    };
    sides.push_back({side(0), side(1)});
  }
  at::Tensor above = values.isfinite(), below = above.clone();
  for (int64_t corner = 0; corner < 1 << sides.size() && (above | below).any().item<bool>(); ++corner) {
    std::vector<at::Tensor> point;
    for (size_t a = 0; a < sides.size(); ++a) point.emplace_back() = sides[a][corner >> a & 1];
    const at::Tensor near = PointSet{at::stack(point), set.given}.values(data);
    above &= values > near + excess;
    below &= values < near - excess;
  }
  // The tip of a shape may poke between nodes that see the rest of it.
  const at::Tensor middle = (finite.max() + finite.min()) / 2;
  return (8 * above.sum() > (values > middle).sum()).item<bool>() ||
         (8 * below.sum() > (values < middle).sum()).item<bool>();
}

/// Whether a source, a coefficient, a boundary value or a place falls between the nodes.
bool misses_something(const FieldProblem& problem, const std::vector<std::vector<double>>& nodes) {
  const Geometry& geometry = problem.space.geometry();
  for (int64_t a = 0; a < std::ssize(nodes); ++a) {
    if (!problem.equations.breaks(a).are_seen_by(at::tensor(nodes[a], at::kDouble), geometry.lower[a],
                                                 geometry.upper[a]))
      return true;
  }
  for (const Spike& spike : problem.equations.spikes()) {
    const auto is_between_nodes = [&](const Spike::Side& side) {
      const auto next = std::ranges::lower_bound(nodes[side.axis], side.low);
      return next == nodes[side.axis].end() || *next > side.high;
    };
    if (std::ranges::any_of(spike.sides, is_between_nodes)) return true;
  }
  constexpr int64_t kPoints = 1 << 16;
  const auto data_of = [](const TermPtr& term) {
    Expressions all = given_parts(term->residuals);
    std::erase_if(all, [](const Expression& e) {
      return e->symbol || std::ranges::count(symbols_in(e), Symbol::Kind::kCoordinate, &Symbol::kind) == 0;
    });
    return all;
  };
  if (std::ranges::all_of(problem.equations.terms(), [&](const TermPtr& term) { return data_of(term).empty(); }))
    return false;
  const PointSet inside = geometry.interior(data_of(problem.equations.interior()).empty() ? 1 : kPoints, kProbeSeed);
  return std::ranges::any_of(
      problem.equations.sites(inside, kPoints / 2, kProbeSeed), [&](const Collocation::Site& site) {
        return std::ranges::any_of(
            data_of(site.term), [&](const Expression& data) { return hides_a_peak(data, site.set, nodes, geometry); });
      });
}

/// Points like those at which a mesh has read each term: some of its nodes, and each place at its times.
Equations::Sites sites_on(const FieldProblem& problem, const std::vector<std::vector<double>>& nodes) {
  constexpr int64_t kEdgePoints = 1 << 15;
  const double others = std::max(1.0, static_cast<double>(nodes.size()) - 1);
  const double each = std::pow(2e5 / static_cast<double>(nodes.back().size()), 1 / others);
  std::vector<at::Tensor> lines;
  for (const std::vector<double>& own : nodes) {
    const int64_t stride = &own == &nodes.back() ? 1 : std::llround(std::ceil(static_cast<double>(own.size()) / each));
    lines.push_back(at::tensor(own, at::kDouble).slice(0, 0, {}, stride));
  }
  PointSet read{Geometry::grid(lines)};
  const Geometry& geometry = problem.space.geometry();
  if (!geometry.is_box()) read = read.chosen(geometry.contains(read.points).nonzero().flatten());
  Equations::Sites all = problem.equations.sites(read, kEdgePoints, kProbeSeed);
  for (const auto& [term, set, cheaper] : all) {
    if (problem.space.has_time() && set.given.defined())
      set.points[-1].copy_(lines.back().take(at::arange(set.size()) % lines.back().numel()));
  }
  return all;
}

}  // namespace

Solution::Values SplineSolution::at(const std::set<Symbol>& fitted, const at::Tensor& points) const {
  std::vector<Spline::Wanted> wanted;
  wanted.reserve(fitted.size());
  for (const Symbol& s : fitted) wanted.push_back({s.index, s.derivative});
  const at::Tensor found = spline.at(wanted, points);
  Values all;
  for (int64_t i = 0; const Symbol& s : fitted) all[s] = found[i++];
  return all;
}

Refinements::Refinements(const FieldProblem& problem, const Allowance& allowance)
    : problem_(problem),
      allowance_(allowance),
      probes_(problem.space.geometry().interior(1 << 15, kProbeSeed + 1)),
      sizes_(at::tensor(problem.scales.sizes, at::kDouble)),
      estimate_{.error = 1, .worst = problem.space.fields[0]} {
  for (const TermPtr& term : problem.equations.terms()) {
    if (std::ranges::any_of(term->residuals, [](const Expression& e) { return !symbols_in_jumps(e).empty(); }))
      least_rate_ = 0.5;
  }
}

void Refinements::add(Spline solution, const std::vector<std::vector<double>>& nodes, double doubt) {
  const at::Tensor before = std::exchange(values_, solution.at(values_of_all(sizes_.numel()), probes_.points));
  solution_ = std::make_shared<SplineSolution>(std::move(solution));
  ++levels_;
  const auto mean_size = [](const at::Tensor& x) { return x.square().mean(1).sqrt(); };
  const at::Tensor expected = at::tensor(problem_.scales.sizes, at::kDouble), own = mean_size(values_);
  const at::Tensor change = before.defined() ? mean_size(values_ - before) : own;
  sizes_ = at::where((own <= 3 * change) & (own < 1e-3 * expected), expected, own).nan_to_num(1, 1);
  if (!before.defined()) return;
  differences_.push_back(change);
  // Where a jump or a corner falls within its cell is a matter of luck, so the rate is that over two refinements.
  const int64_t back = std::min<int64_t>(2, std::ssize(differences_) - 1);
  const at::Tensor fall =
      back > 0 ? (change / differences_.end()[-1 - back]).pow(1.0 / static_cast<double>(back)) : at::ones_like(change);
  const at::Tensor rate = fall.nan_to_num(1).clamp(least_rate_, 0.85);
  const at::Tensor difference =
      back > 0 ? change.maximum(0.3 * fall.nan_to_num(1).clamp(least_rate_ - 0.1, 1) * differences_.end()[-2]) : change;
  settle(2 * difference * rate / (1 - rate), nodes, doubt);
}

void Refinements::check(const PointSet& finer, const std::vector<std::vector<double>>& nodes, double doubt) {
  const at::Tensor own = solution_->spline.at(values_of_all(sizes_.numel()), finer.points);
  const at::Tensor change = (own - finer.given).square().mean(1).sqrt();
  settle(change / (1 - (change / differences_.back()).nan_to_num(1).clamp(0.5, 0.85)), nodes, doubt);
}

void Refinements::settle(const at::Tensor& sizes_of_errors, const std::vector<std::vector<double>>& nodes,
                         double doubt) {
  const at::Tensor errors = (sizes_of_errors / sizes_).nan_to_num(1, 1).clamp(1e-14, 1);
  estimate_ = {.error = std::max(errors.max().item<double>(), doubt),
               .worst = problem_.space.fields[errors.argmax().item<int64_t>()]};
  const auto is_skipping = [&] {
    return !problem_.is_linear() &&
           skips_a_peak(problem_, *solution_, problem_.space.geometry(), sites_on(problem_, nodes));
  };
  if (estimate_.error < 0.5 && (misses_something(problem_, nodes) || is_skipping())) estimate_.error = 1;
  estimate_.error = std::max(estimate_.error, leak_of_slender_parts(problem_, *solution_));
}

double Refinements::work_left() const {
  constexpr double kFewSeconds = 3e11;
  const double share = estimate_.error / allowance_.accuracy;
  if (!has_arrived()) return allowance_.work - work_;
  return share < 1e-4 ? 0 : std::min(allowance_.work, share > 0.1 ? 4 * kFewSeconds : kFewSeconds) - work_;
}

}  // namespace palmette::pde
