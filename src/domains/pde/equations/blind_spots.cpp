#include "domains/pde/equations/blind_spots.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <numbers>
#include "domains/pde/formulas/intervals.h"

namespace palmette::pde {
namespace {

/// The size of each residual's terms, as [residuals, points]: the sum of |s dr/ds| over the symbols s.
at::Tensor term_sizes(const Term& term, const Solution& solution, const PointSet& set) {
  at::Tensor sizes = at::zeros({std::ssize(term.residuals), set.size()}, at::kDouble);
  for (const Term::Partial& p : term.slopes)
    sizes[static_cast<int64_t>(p.residual)].add_(solution.values({call("*", {p.value, symbol(p.by)})}, set)[0].abs_());
  return sizes;
}

/// At which points each residual is small beside its terms.
at::Tensor holds_at(const Term& term, const Solution& solution, const PointSet& set) {
  const at::Tensor sizes = term_sizes(term, solution, set);
  return (solution.values(term.residuals, set).abs_() <= 0.1 * sizes + 1e-6 * sizes.mean(1, true)).all(0);
}

/// A formula with the solution in place of its fields, and so of the coordinates alone. A normal is that of the nearest
/// point of `edge`.
Expression along(const Expression& formula, const Solution& solution, const PointSet& edge) {
  const int64_t dimensions = edge.points.size(0);
  Expressions coordinates;
  for (int64_t a = 0; a < dimensions; ++a) coordinates.push_back(symbol({Symbol::Kind::kCoordinate, a}));
  std::map<Symbol, Expression> values;
  for (const Symbol& s : symbols_in(formula)) {
    if (s.kind == Symbol::Kind::kCoordinate) continue;
    const auto evaluate = [&solution, s, edge](const std::vector<at::Tensor>& x) {
      const std::vector<at::Tensor> all = at::broadcast_tensors(x);
      const at::Tensor points = at::stack(all).view({std::ssize(all), -1});
      if (symbol(s)->fitted) return solution.values({symbol(s)}, {points}).view_as(all[0]);
      const auto in_space = [&](const at::Tensor& p) { return p.slice(0, 0, edge.given.size(0)).t(); };
      return edge.lookup(s).take(at::cdist(in_space(points), in_space(edge.points)).argmin(1)).view_as(all[0]);
    };
    const auto enclose = [=](const std::vector<Intervals>& sides) { return range_at_corners(evaluate, sides); };
    values[s] =
        call(std::make_shared<Function>("solution", dimensions, evaluate, nullptr, false, enclose), coordinates);
  }
  return substituted(formula, values);
}

/// Some of a site's points at both ends of a window, which tell how far its fields go.
PointSet at_both_ends(const PointSet& set, const Geometry& window) {
  const PointSet ends = set.chosen(at::arange(std::min<int64_t>(set.size(), 32)).repeat({2}));
  const std::vector<at::Tensor> times = ends.points[-1].chunk(2);
  times[0].fill_(window.lower.back());
  times[1].fill_(window.upper.back());
  return ends;
}

/// Whether two groups of points of the boundary lie on one piece of it, as far as their spacing tells.
bool are_joined(const FieldProblem& problem, const at::Tensor& points, const at::Tensor& first,
                const at::Tensor& second) {
  constexpr int64_t kMost = 512;
  const at::Tensor places =
      (points / problem.space.geometry().half_sides()).slice(0, 0, problem.space.scope.space()).t();
  const auto some = [&](const at::Tensor& which) {
    const at::Tensor all = places.index({which});
    return all.slice(0, 0, {}, all.size(0) / kMost + 1);
  };
  const at::Tensor both = at::cat({some(first), some(second)}),
                   distances = at::cdist(both, both).fill_diagonal_(INFINITY);
  const int64_t count = some(first).size(0);
  const double reach = std::min(0.9, 4 * distances.amin(1).max().item<double>() + 1e-6);
  return distances.slice(0, 0, count).slice(1, count).le(reach).any().item<bool>();
}

bool skips_a_band(const FieldProblem& problem, const Solution& solution, const Geometry& window,
                  const Collocation::Site& read) {
  const bool lasts = !problem.state().empty() && read.term != problem.equations.initial();
  for (Bands& bands : problem.equations.bands(read.term)) {
    const PointSet ends = lasts ? at_both_ends(read.set, window) : read.set.slice(0, 1);
    const at::Tensor own = solution.values({bands.of}, read.set)[0],
                     values = at::cat({own, solution.values({bands.of}, ends)[0]});
    const auto low = values.min().item<double>(), high = values.max().item<double>();
    if (!(high - low > 1e-9 * std::abs(high) && high - low < 1e100)) continue;
    at::Tensor held;
    for (const auto& [from, to] : bands.within(low, high)) {
      if (!held.defined()) held = own.masked_select(holds_at(*read.term, solution, read.set));
      const at::Tensor both = at::tensor({std::max(from, low), std::min(to, high)}, at::kDouble);
      const at::Tensor seen =
          std::get<0>(at::cat({both, held.masked_select((held > both[0]) & (held < both[1]))}).sort());
      const auto [gap, place] = seen.diff().max(0);
      if (gap.item<double>() <= (to - from) / 2) continue;
      // Two walls may have values on either side of a band, which then nothing passes.
      const at::Tensor below = values <= seen[place], above = values >= seen[place + 1];
      if (!read.set.given.defined() || !(below | above).all().item<bool>() ||
          are_joined(problem, at::cat({read.set.points, ends.points}, 1), below, above))
        return true;
    }
  }
  return false;
}

// The search is over the whole window. For a condition, a spike counts if it is near that condition's place.
bool skips_a_coupling(const FieldProblem& problem, const Solution& solution, const Geometry& window,
                      const Collocation::Site& read) {
  constexpr int64_t kMostDimensions = 4, kNormals = 64, kPoints = 1 << 14;
  if (problem.space.dimensions() > kMostDimensions) return false;
  for (const Expression& formula : sharp_couplings_in(read.term->residuals)) {
    std::vector<Spike> spikes =
        spikes_of(along(formula, solution, read.set.slice(0, kNormals)), window.lower, window.upper);
    if (spikes.empty()) continue;
    const PointSet place = problem.equations.points_of(read.term, window, kPoints);
    std::erase_if(spikes, [&](const Spike& spike) {
      if (read.term != problem.equations.interior()) return !spike.is_near(place.points).any().item<bool>();
      std::vector<double> top(spike.sides.size());
      std::ranges::transform(spike.sides, top.begin(), &Spike::Side::middle);
      return !window.contains(at::tensor(top, at::kDouble).unsqueeze(1)).item<bool>();
    });
    const at::Tensor held = read.set.chosen(holds_at(*read.term, solution, read.set).nonzero().flatten()).points;
    if (!std::ranges::all_of(spikes, [&](const Spike& spike) { return spike.is_seen_at(held); })) return true;
  }
  return false;
}

/// Whether, along the one coordinate, two tests turn between the same two points, and the equation fails in between.
bool skips_a_switch(const Solution& solution, const Geometry& window, const Collocation::Site& read) {
  constexpr int kMostHalvings = 36;
  Expressions switches = switches_in(read.term->residuals, /*jumps_too=*/true);
  std::erase_if(switches, [](const Expression& e) { return !e->fitted; });
  std::set<Symbol> tested;  // Tests of a single one make a band.
  for (const Expression& e : switches) tested.merge(symbols_in(e));
  if (window.lower.size() > 1 || switches.size() < 2 || tested.size() < 2) return false;
  const at::Tensor all =
      std::get<0>(at::cat({read.set.points[0], at::tensor({window.lower[0], window.upper[0]}, at::kDouble)}).sort());
  at::Tensor low = all.slice(0, 0, -1), high = all.slice(0, 1);
  const auto signs = [&](const at::Tensor& x) { return solution.values(switches, {x.unsqueeze(0)}).gt(0); };
  for (int halving = 0; halving < kMostHalvings; ++halving) {
    const at::Tensor both = (signs(low) != signs(high)).sum(0) > 1;
    if (!both.any().item<bool>()) return false;
    std::tie(low, high) = std::pair(low.masked_select(both), high.masked_select(both));
    const at::Tensor middle = (low + high) / 2, there = signs(middle);
    const at::Tensor is_new = (there != signs(low)).any(0) & (there != signs(high)).any(0);
    if ((is_new & ~holds_at(*read.term, solution, {middle.unsqueeze(0)})).any().item<bool>()) return true;
    std::tie(low, high) = std::pair(at::cat({low, middle}), at::cat({middle, high}));
  }
  return false;
}

bool has_space_derivative(const Symbol& s, int64_t time) { return ops::order_of(s.derivative) > s.derivative[time]; }

/// For a second derivative along an axis, the least wave number that the field's boundary values allow. Otherwise 0.
double slowest_wave(const FieldProblem& problem, const Symbol& s) {
  const int64_t axis = std::ranges::find(s.derivative, 2) - s.derivative.begin();
  if (ops::order_of(s.derivative) != 2 || axis >= problem.space.scope.space() ||
      std::ranges::count(problem.space.periodic, axis) > 0)
    return 0;
  const Geometry& geometry = problem.space.geometry();
  const PointSet edge = geometry.boundary(64, 0, nullptr);
  at::Tensor is_held = at::zeros({edge.size()}, at::kBool);
  for (const Equations::Condition& condition : problem.equations.conditions()) {
    const std::vector<Term::Partial>& slopes = condition.term->slopes;
    if (slopes.size() == 1 && slopes[0].by == Symbol{Symbol::Kind::kField, s.index})
      is_held |= geometry.selects(condition.place, edge);
  }
  const auto holds = [&](const at::Tensor& side) { return is_held.masked_select(side).all().item<bool>() ? 1 : 0; };
  return (holds(edge.given[axis] > 0) + holds(edge.given[axis] < 0)) * std::numbers::pi / 4 / geometry.lengths()[axis];
}

/// The matrices A [points, state, state] of s' = A s, for a small change s of the state that is as even in space as it
/// can be.
at::Tensor reaction_rates(const FieldProblem& problem, const Solution& solution, const PointSet& set) {
  const std::vector<Symbol> state = problem.state();
  const Term& term = *problem.equations.interior();
  const int64_t time = problem.space.dimensions() - 1, size = std::ssize(state);
  const auto place_of = [&](const Symbol& s) { return std::ranges::find(state, s) - state.begin(); };
  // The equations are M s' + K s = 0, and below them a row for each rate that is itself in the state.
  const at::Tensor both = at::zeros({2, set.size(), std::ssize(term.residuals) + size, size}, at::kDouble);
  for (int64_t i = 0; i < size; ++i) {
    Symbol rate = state[i];
    ++rate.derivative[time];
    if (place_of(rate) == size) continue;
    both[0].select(1, i - size).select(1, i).fill_(1);
    both[1].select(1, i - size).select(1, place_of(rate)).fill_(-1);
  }
  for (const Term::Partial& p : term.slopes) {
    const Symbol field{Symbol::Kind::kField, p.by.index};
    if (const double wave = slowest_wave(problem, p.by); wave > 0 && place_of(field) < size) {
      both[1]
          .select(1, static_cast<int64_t>(p.residual))
          .select(1, place_of(field))
          .sub_(solution.values({p.value}, set)[0], wave * wave);
    }
    Symbol lower = p.by;
    --lower.derivative[time];
    const bool is_state = place_of(p.by) < size;
    const auto is_transport = [&](const Symbol& s) { return has_space_derivative(s, time); };
    if ((!is_state && place_of(lower) == size) || std::ranges::any_of(symbols_in(p.value), is_transport)) continue;
    both[is_state ? 1 : 0]
        .select(1, static_cast<int64_t>(p.residual))
        .select(1, place_of(is_state ? p.by : lower))
        .add_(solution.values({p.value}, set)[0]);
  }
  const at::Tensor rows = both.nan_to_num_(0, 0, 0)[0].abs().amax(2, true);
  both.div_(rows.where(rows > 0, 1));
  return -at::linalg_pinv(both[0]).bmm(both[1]).nan_to_num_(0, 0, 0);
}

/// Whether a denominator becomes a small difference, and Newton's steps are not far shorter than the way to its zero.
/// Both are taken as shares of the fields.
bool nears_a_pole(const Solution& solution, const Collocation::Site& site, const Expression& denominator) {
  const at::Tensor sizes = term_sizes(Term({"denominator"}, {denominator}, 1), solution, site.set);
  const auto way = (solution.values({denominator}, site.set).abs_() / sizes).nan_to_num_(1).min().item<double>();
  if (way > 0.05) return false;
  const at::Tensor steps = solution.values(site.term->residuals, site.set) / term_sizes(*site.term, solution, site.set);
  for (int64_t i = 0; const Expression& residual : site.term->residuals) {
    bool has_it = false;
    visit_parts({residual}, [&](const Expression& e) { return !(has_it |= e == denominator); });
    if (has_it && steps[i].abs().nanmedian().item<double>() > 0.01 * std::max(way, 1e-3)) return true;
    ++i;
  }
  return false;
}

}  // namespace

bool skips_a_peak(const FieldProblem& problem, const Solution& solution, const Geometry& window,
                  std::span<const Collocation::Site> read) {
  return std::ranges::any_of(read, [&](const Collocation::Site& site) {
    return site.set.size() > 0 &&
           (skips_a_band(problem, solution, window, site) || skips_a_coupling(problem, solution, window, site) ||
            (site.term == problem.equations.interior() && skips_a_switch(solution, window, site)));
  });
}

bool crosses_a_pole(const Solution& solution, const Collocation::Site& site) {
  constexpr int64_t kSteps = 64, kRounds = 6;
  Expressions denominators;
  visit_parts(site.term->residuals, [&](const Expression& e) {
    const std::string_view name = e->function ? e->function->name : "";
    if (name == "/" && e->arguments[1]->fitted) denominators.push_back(e->arguments[1]);
    if (name == "^" && e->fitted && constant_value(e->arguments[1]).value_or(0) < 0)
      denominators.push_back(e->arguments[0]);
    return e->fitted;
  });
  if (denominators.empty() || site.set.given.defined()) return false;
  const at::Tensor values = solution.values(denominators, site.set).nan_to_num_();
  for (int64_t i = 0; const Expression& denominator : denominators) {
    const at::Tensor own = values[i++];
    if (nears_a_pole(solution, site, denominator)) return true;
    // A field that only touches zero, as the depth at a front does, may pass it by the error of its fit.
    if (!(own.min() < -1e-3 * own.max()).item<bool>() || !(own.max() > -1e-3 * own.min()).item<bool>()) continue;
    const PointSet ends = site.set.chosen(at::stack({own.argmin(), own.argmax()}));
    PointSet around = ends;
    for (int round = 0; round < kRounds; ++round) {
      const PointSet line{at::lerp(around.points.slice(1, 0, 1), around.points.slice(1, 1),
                                   at::linspace(0, 1, kSteps + 1, at::kDouble))};
      const auto first =
          solution.values({denominator}, line)[0].slice(0, 1).ge(0).to(at::kInt).argmax().item<int64_t>();
      around = {line.points.slice(1, first, first + 2)};
    }
    const at::Tensor usual =
        (solution.values(site.term->residuals, ends).abs_() + term_sizes(*site.term, solution, ends)).sum(1);
    if ((solution.values(site.term->residuals, around).abs_().amin(1) > 100 * usual).any().item<bool>()) return true;
  }
  return false;
}

at::Tensor growth_rates(const FieldProblem& problem, const Solution& solution, const PointSet& set) {
  return at::real(at::linalg_eigvals(reaction_rates(problem, solution, set))).amax(1);
}

double growth_at_rest(const FieldProblem& problem, const Solution& solution, double from, double to, int64_t samples) {
  constexpr double kAtRest = 1e-5;  // Of a field's size, between two samples.
  const std::vector<Symbol> state = problem.state();
  if (state.empty()) return 0;
  const at::Tensor places = problem.space.geometry().at_time(from, 8, 0).points;
  const PointSet set{places.repeat({1, samples + 1})};
  set.points[-1].copy_(at::linspace(from, to, samples + 1, at::kDouble).repeat_interleave(places.size(1)));
  Expressions fields;
  std::vector<double> sizes;
  for (const Symbol& s : state) {
    fields.push_back(symbol({Symbol::Kind::kField, s.index}));
    sizes.push_back(std::hypot(problem.scales.centres[s.index], problem.scales.sizes[s.index]));
  }
  const at::Tensor values = solution.values(fields, set).unflatten(1, {samples + 1, -1});
  const at::Tensor pairs = at::cat({values.slice(1, 1), values.slice(1, 0, -1)}, 2);
  const at::Tensor rests = (pairs.amax(2) - pairs.amin(2)).t() < kAtRest * at::tensor(sizes, at::kDouble);
  if (!rests.any().item<bool>()) return 0;
  const at::Tensor rates = reaction_rates(problem, solution, set).unflatten(0, {samples + 1, -1}).slice(0, 1);
  const at::Tensor among = (rests.unsqueeze(1) & rests.unsqueeze(2)).unsqueeze(1);
  const at::Tensor sums = (at::real(at::linalg_eigvals(rates * among)).amax({1, 2}) * (to - from) / samples).cumsum(0);
  return (sums - std::get<0>(sums.cummin(0)).clamp_max(0)).max().item<double>();
}

// Along a part of length l and thickness h, a residual r of the equation changes the field by about r l^2, and a flux f
// through its sides by f l^2 / h. Quantiles leave out the singular corners.
double leak_of_slender_parts(const FieldProblem& problem, const Solution& solution) {
  constexpr int64_t kPoints = 2048;
  constexpr double kSlender = 32;
  const Geometry& geometry = problem.space.geometry();
  if (geometry.is_box() || problem.space.scope.space() < 2) return 0;
  const Term& interior = *problem.equations.interior();
  const auto shares_of = [&](const Term& term, const PointSet& set) {
    const at::Tensor usual = at::zeros({std::ssize(term.residuals), set.size()}, at::kDouble);
    for (const Term::Partial& p : term.slopes) {
      usual[static_cast<int64_t>(p.residual)].add_(solution.values({p.value}, set)[0].abs(),
                                                   problem.scales.size_of(p.by, geometry.lengths()));
    }
    return (solution.values(term.residuals, set).abs() / usual).nan_to_num(0, 0).amax(0);
  };
  double sum = 0;
  at::Tensor volume, inner_share;
  for (const Collocation::Site& site : problem.equations.sites_within(geometry, {}, kPoints, 0, 0)) {
    if (site.term == problem.equations.interior() || !site.term->has_derivatives()) continue;
    const at::Tensor slenderness = geometry.slenderness(site.set),
                     which = (slenderness >= kSlender).nonzero().flatten();
    if (which.numel() == 0) continue;
    const PointSet part = site.set.chosen(which);
    const at::Tensor own = slenderness.index_select(0, which);
    const at::Tensor each = shares_of(*site.term, part) * own + shares_of(interior, part);
    const double length = std::min(1.0, 2.0 * static_cast<double>(part.size()) / kPoints);
    sum += each.median().item<double>() * length * length / 2;
    // Whatever a thick part gains or loses must pass through the slender one.
    if (!volume.defined()) {
      const at::Tensor anywhere =
          at::rand({std::ssize(geometry.lower), kPoints}, at::make_generator<at::CPUGeneratorImpl>(0), at::kDouble);
      volume = geometry.contains(geometry.centre() + (2 * anywhere - 1) * geometry.half_sides()).mean(at::kDouble);
      inner_share = shares_of(interior, geometry.interior(kPoints, 0)).quantile(0.75);
    }
    const at::Tensor imbalance = inner_share + shares_of(*site.term, site.set).quantile(0.75);
    sum += (imbalance * volume * own.median() * length).item<double>();
  }
  return std::min(sum, 1.0);
}

// Over its factor of the highest derivatives, each residual integrates to a gradient times an area.
double unbalanced_load(const FieldProblem& problem, const Solution& solution, const Solution& zero) {
  constexpr int64_t kPoints = 4096;
  const Geometry& geometry = problem.space.geometry();
  const std::vector<double> halves = geometry.lengths();
  if (!geometry.is_box() || problem.space.has_time() || problem.space.fields.size() < 2 ||
      std::ranges::max(halves) < 3 * std::ranges::min(halves) || !problem.is_linear())
    return 0;
  const at::Tensor area_by_volume = geometry.half_sides().reciprocal().sum();
  at::Tensor lost = at::zeros({}, at::kDouble), loads = at::zeros({}, at::kDouble);
  for (const Collocation::Site& site : problem.equations.sites(geometry.interior(kPoints, 0), kPoints, 0)) {
    const bool is_inside = site.term == problem.equations.interior();
    const at::Tensor sources = zero.values(site.term->residuals, site.set), factors = at::zeros_like(sources);
    for (const Term::Partial& p : site.term->slopes) {
      if (ops::order_of(p.by.derivative) == (is_inside ? 2 : 1))
        factors[static_cast<int64_t>(p.residual)].clamp_min_(zero.values({p.value}, site.set)[0].abs() *
                                                             problem.scales.sizes[p.by.index]);
    }
    if (is_inside && factors.eq(0).any().item<bool>()) return 0;
    const at::Tensor measure = (is_inside ? 1 / area_by_volume : at::ones({})).div(factors).nan_to_num_(0, 0, 0);
    lost += (solution.values(site.term->residuals, site.set).abs() * measure).sum();
    loads += (sources.abs() * measure).sum();
  }
  return (lost / loads).nan_to_num(0, 0).clamp_max(1).item<double>();
}

std::string vanished_unknown(const FieldProblem& problem, const Solution& solution, const Solution& guessed) {
  constexpr double kVanished = 1e-4;
  const Space& space = problem.space;
  const PointSet set = space.geometry().interior(64, 0);
  const Term& equations = *problem.equations.interior();
  // For each equation, the largest factor of a field, as a share of that at the guesses.
  std::map<size_t, double> largest;
  for (const Term::Partial& p : equations.slopes) {
    if (p.by.kind != Symbol::Kind::kField) continue;
    const auto size_in = [&](const Solution& own) { return own.values({p.value}, set).norm().item<double>(); };
    if (const double usual = size_in(guessed); usual > 0 && std::isfinite(usual))
      largest[p.residual] = std::max(largest[p.residual], size_in(solution) / usual);
  }
  if (std::ranges::none_of(largest, [](const auto& own) { return own.second < kVanished; })) return "";
  const at::Tensor shares = (solution.unknowns(space) / guessed.unknowns(space)).abs().nan_to_num(1, 1);
  return shares.min().item<double>() < kVanished ? space.unknowns[shares.argmin().item<int64_t>()] : "";
}

}  // namespace palmette::pde
