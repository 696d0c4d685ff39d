#include "domains/pde/series/series_equations.h"

#include <ATen/ATen.h>
#include "domains/pde/equations/blind_spots.h"
#include "domains/pde/equations/noise.h"

namespace palmette::pde {
namespace {

constexpr int64_t kOversampling = 3;  // Points for each product.
constexpr uint64_t kSeriesSeed = 0x5E21;
constexpr double kFirstDamping = 1e-15;
// Beside an equation's 1. Conditions hold almost exactly, and noise must not bend the equations.
constexpr double kConditionWeight = 30, kMeasurementWeight = 0.1;
// A window may drop what it cannot follow of the state before it. Were it held to that, such parts would grow.
constexpr double kSeamWeight = 1;

/// A field's second derivatives, in coordinates that run from -1 to 1.
TermPtr curvature_of(int64_t field, const std::vector<double>& lengths) {
  Expressions all;
  for (size_t a = 0; a < lengths.size(); ++a) {
    for (size_t b = 0; b <= a; ++b) {
      Symbol s{Symbol::Kind::kField, field};
      ++s.derivative[a];
      ++s.derivative[b];
      all.push_back(call("*", {number(lengths[a] * lengths[b] * std::sqrt(a == b ? 1 : 2)), symbol(s)}));
    }
  }
  return std::make_shared<Term>(std::vector<std::string>(all.size(), "smoothness"), all, 1);
}

/// A factor [residuals, points] that brings the rows whose coefficients are far above the usual ones, as 1 / r is near
/// a thin wire, down to ten times those. Otherwise a fit would give up all the other rows for them, and not know it.
at::Tensor evenness(const Term& term, const at::Tensor& slopes, const Scales& scales,
                    const std::vector<double>& lengths, int64_t space) {
  const at::Tensor sizes = slopes.new_zeros({std::ssize(term.residuals), slopes.size(1)});
  for (int64_t i = 0; const Term::Partial& p : term.slopes)
    sizes[static_cast<int64_t>(p.residual)].add_(slopes[i++].abs(), scales.size_of(p.by, lengths));
  const at::Tensor most = 10 * std::get<0>(sizes.median(1, /*keepdim=*/true));
  at::Tensor factors = at::where((sizes > most) & (most > 0), most / sizes, 1);
  const auto is_a_place = [&](const Symbol& s) { return s.kind == Symbol::Kind::kCoordinate && s.index < space; };
  for (int64_t i = 0; i < factors.size(0); ++i) {
    if (std::ranges::none_of(symbols_in(term.residuals[i]), is_a_place)) factors[i].fill_(1);
  }
  return factors;
}

}  // namespace

Linearized::Linearized(const at::Tensor& transposed, at::Tensor weights_of_rows, const at::Tensor& sizes)
    : row_weights(std::move(weights_of_rows)),
      units_(transposed.norm(2, {1}).square().add_(1).rsqrt_()),
      transposed_(transposed.mul_(units_.unsqueeze(1))),
      equations_(transposed_) {
  units_.mul_(sizes);
  std::ignore = damp_more();
}

bool Linearized::damp_more() {
  const auto raise = [&] { return damping_ = damping_ > 0 ? (damping_ < 1e-11 ? 10 : 1e3) * damping_ : kFirstDamping; };
  while (damping_ < 1) {
    if (equations_.factor(raise())) return true;
  }
  return false;
}

at::Tensor Linearized::steps(const at::Tensor& residuals) const {
  const at::Tensor all = residuals.mm(transposed_.t());
  for (const at::Tensor& one : all.unbind()) one.copy_(equations_.solve(one));
  return all.mul_(units_).neg_();
}

at::Tensor Linearized::times(const at::Tensor& changes) const { return (changes / units_).mm(transposed_); }

at::Tensor Linearized::inverse_times(const at::Tensor& v) const { return equations_.solve(v * units_) * units_; }

double Linearized::work() const {
  constexpr double kEachEntry = 300;  // Filling and scaling it is bound by memory.
  return static_cast<double>(transposed_.numel()) * (static_cast<double>(transposed_.size(0)) / 2 + kEachEntry);
}

SeriesEquations::SeriesEquations(const FieldProblem& problem, SeriesBasis basis, const Solution* before)
    : problem_(problem), basis_(std::move(basis)), has_seam_(before != nullptr) {
  const Geometry geometry = box(Geometry::Spread::kChebyshev);
  const int64_t count = kOversampling * basis_.size() + 16;
  // A side of the box has about this share of the products.
  const auto side = [&](int64_t axis) { return 3 * count / 2 / (basis_.axes()[axis].degree + 1); };
  int64_t edge = 0;
  for (int64_t axis = 0; axis < problem.space.scope.space(); ++axis) edge = std::max(edge, side(axis));
  edge *= 2 * problem.space.scope.space() * (geometry.is_box() ? 1 : 2);
  if (problem.space.scope.space() > 3) edge = std::min(edge, count);
  const int64_t at_one_time = side(problem.space.dimensions() - 1);
  sites_ = problem.equations.sites_within(geometry, geometry.interior(count, kSeriesSeed), std::max<int64_t>(edge, 64),
                                          before == nullptr ? at_one_time : 0, kSeriesSeed);
  if (before != nullptr) {
    PointSet start = geometry.at_time(geometry.lower.back(), at_one_time, kSeriesSeed);
    Expressions state, jumps;
    for (const Symbol& s : problem.state()) {
      jumps.push_back(call("-", {symbol(s), symbol({Symbol::Kind::kGiven, std::ssize(state)})}));
      state.push_back(symbol(s));
    }
    start.given = before->values(state, start);
    sites_.push_back({std::make_shared<Term>(std::vector<std::string>(jumps.size(), "equation"), jumps, 1), start});
  }
  first_measured_ = sites_.size();
  for (const Collocation::Site& site : problem.measured)
    sites_.push_back({site.term, site.set.slice(0, kMostMeasurements)});
  for (const int64_t field : coefficient_fields(problem))
    sites_.push_back({curvature_of(field, basis_.lengths()), even_points()});
  first_rows_ = {0};
  for (const Collocation::Site& site : sites_)
    first_rows_.push_back(first_rows_.back() + std::ssize(site.term->residuals) * site.set.size());
}

Geometry SeriesEquations::box(Geometry::Spread spread) const {
  return problem_.space.geometry().narrowed(basis_.axes().back().low, basis_.axes().back().high, spread);
}

double SeriesEquations::weight_of(size_t site) const {
  // The one value that fixes an eigenfunction's size is a condition. With less weight, the fit would sink to zero.
  if (first_rows_[site] >= first_measured_row()) return problem_.has_noise() ? kMeasurementWeight : kConditionWeight;
  if (has_seam_ && site + 1 == sites_.size()) return kSeamWeight;
  return site > 0 ? kConditionWeight : 1;
}

bool SeriesEquations::is_a_flux(size_t site) const {
  return site + (has_seam_ ? 1 : 0) < first_measured_ && site > 0 && sites_[site].set.given.defined() &&
         sites_[site].term->has_derivatives();
}

// In a thin plate whose faces give fluxes, diffusion along it decides the solution, and is far the smaller term.
std::vector<double> SeriesEquations::gains_of_thinness(const Solution& solution, const Scales& scales) const {
  std::vector<double> gains(sites_.size(), 1);
  const int64_t space = problem_.space.scope.space();
  if (space < 2) return gains;
  std::vector<double> diffusion(space);
  for (const Term::Partial& p : sites_[0].term->slopes) {
    const int64_t axis = std::ranges::find(p.by.derivative, 2) - p.by.derivative.begin();
    if (axis >= space || ops::order_of(p.by.derivative) != 2) continue;
    diffusion[axis] += solution.values({p.value}, sites_[0].set.slice(0, 64)).abs().nanmedian().item<double>() *
                       scales.size_of(p.by, basis_.lengths());
  }
  const auto [least, most] = std::ranges::minmax_element(diffusion);
  if (!(*least > 0 && *most > 1e3 * *least)) return gains;
  for (size_t s = 1; s < first_measured_; ++s) {
    if (is_a_flux(s) && sites_[s].set.given[most - diffusion.begin()].abs().max().item<double>() > 0.5)
      gains[s] = (gains[0] = *most / *least) / kConditionWeight;
  }
  return gains;
}

double SeriesEquations::bias(const at::Tensor& weighted) const {
  double largest = 0;
  for (size_t s = 0; first_rows_[s] < first_measured_row(); ++s) {
    const int64_t count = sites_[s].set.size();
    const at::Tensor own = weighted.slice(0, first_rows_[s], first_rows_[s + 1]).view({-1, count});
    const at::Tensor means = (s == 0 && problem_.has_spare_equations() ? own.abs() : own).mean(1);
    largest = std::max(largest, means.abs().max().item<double>() * std::sqrt(count) / weight_of(s));
  }
  return largest;
}

// A fit follows few measurements closely, whatever their noise. So their scatter is pooled, and counts for the degrees
// of freedom that the unknowns leave. What only smoothness decides is as uncertain as a measurement.
at::Tensor SeriesEquations::uncertainties(const at::Tensor& weighted, double noise) const {
  constexpr int64_t kFewToPool = 100;
  const at::Tensor all = weighted.clone();
  const auto count = static_cast<double>(first_prior_row() - first_measured_row());
  const double freedom = std::max(1.0, count - static_cast<double>(problem_.space.unknowns.size()));
  for (size_t i = 0; i < problem_.measured.size(); ++i) {
    const at::Tensor own = all.slice(0, first_rows_[first_measured_ + i], first_rows_[first_measured_ + i + 1]);
    const double scatter = std::sqrt(own.square().mean().item<double>() * count / freedom);
    if (problem_.noise[i] > 0) {
      own.fill_(std::max(scatter, noise));
    } else if (own.numel() < kFewToPool) {
      own.fill_(scatter);
    }
  }
  all.slice(0, first_prior_row()).fill_(noise);
  return all;
}

bool SeriesEquations::sees_every_detail(const Collocation::Site& site) const {
  const bool is_edge = site.set.given.defined(), is_whole = !is_edge && problem_.space.geometry().is_box();
  for (int64_t a = 0; a < problem_.space.dimensions(); ++a) {
    const at::Tensor x = site.set.points[a];
    const double least = x.min().item<double>(), most = x.max().item<double>();
    const bool in_space = a < problem_.space.scope.space();
    if (least == most || (is_edge && in_space && site.set.given[a].abs().min().item<double>() > 0.99)) continue;
    const auto [from, to] =
        is_whole || !in_space ? std::pair(basis_.axes()[a].low, basis_.axes()[a].high) : std::pair(least, most);
    if (!problem_.equations.breaks(a, site.term).are_seen_by(x, from, to)) return false;
  }
  const auto is_in_window = [&](const Spike::Side& side) {
    const SeriesBasis::Axis& axis = basis_.axes()[side.axis];
    return side.is_narrow() ? side.middle() >= axis.low && side.middle() <= axis.high
                            : side.high > axis.low && side.low < axis.high;
  };
  return std::ranges::all_of(problem_.equations.spikes(site.term), [&](const Spike& spike) {
    return !std::ranges::all_of(spike.sides, is_in_window) || spike.is_seen_at(site.set.points);
  });
}

double SeriesEquations::overlooked(const Solution& solution, const at::Tensor& row_weights) const {
  constexpr double kPointsInAll = 1 << 16, kSurprise = 10;
  const double share = basis_.lengths().back() / problem_.space.geometry().lengths().back();
  const int64_t count = std::max<int64_t>(std::llround(kPointsInAll * share), sites_[0].set.size());
  const Geometry geometry = box(Geometry::Spread::kEven);
  const auto read = std::span(sites_).first(first_measured_ - (has_seam_ ? 1 : 0));
  if (!std::ranges::all_of(read, [&](const Collocation::Site& site) { return sees_every_detail(site); }) ||
      skips_a_peak(problem_, solution, geometry, read))
    return 1;
  // Near an end, a series of degree p resolves about 1 / p^2 of its length.
  for (int64_t a = 0; const SeriesBasis::Axis& axis : basis_.axes()) {
    if (std::pow(axis.degree, 2) * problem_.equations.breaks(a++).thinnest_grade < 50 * (axis.high - axis.low))
      return 1;
  }
  const auto varies = [](const TermPtr& term) {
    return std::ranges::any_of(term->residuals, [](const Expression& residual) {
      return std::ranges::count(symbols_in(residual), Symbol::Kind::kCoordinate, &Symbol::kind) > 0 ||
             !symbols_in_jumps(residual).empty() || !sharp_couplings_in({residual}).empty();
    });
  };
  if (std::ranges::none_of(problem_.equations.terms(), varies)) return 0;
  const PointSet inside = geometry.interior(varies(sites_[0].term) ? count : 1, kSeriesSeed + 2);
  double missed = 0;
  for (const auto& [term, set, cheaper] : problem_.equations.sites_within(
           geometry, inside, count / 4, has_seam_ ? 0 : std::llround(kPointsInAll / 4), kSeriesSeed + 2)) {
    const auto s = static_cast<size_t>(std::ranges::find(sites_, term, &Collocation::Site::term) - sites_.begin());
    if (s == sites_.size()) return 1;  // A condition whose place has had no point at all.
    if (!varies(term)) continue;
    const PointSet& own = sites_[s].set;
    const at::Tensor each = solution.values(term->residuals, set).abs_().nan_to_num_(0, 0, 0), dense = each.mean(1);
    const at::Tensor seen = solution.values(term->residuals, own).abs_().mean(1);
    const at::Tensor factors = row_weights.slice(0, first_rows_[s], first_rows_[s + 1]).view({-1, own.size()}).amax(1);
    const at::Tensor surprises = dense > kSurprise * seen, sizes = dense * surprises;
    // Where a derivative's factor is far below its usual size, as in a layer of paint, a residual does that much more.
    for (const Term::Partial& p : term->slopes) {
      const auto i = static_cast<int64_t>(p.residual);
      if (ops::order_of(p.by.derivative) == 0 || (symbols_in_jumps(p.value).empty() && !surprises[i].item<bool>()))
        continue;
      const at::Tensor slope = solution.values({p.value}, set)[0].abs_();
      sizes[i].add_((each[i] * (slope.nanmedian() / slope - 1).nan_to_num_(0, 0).clamp_min_(0)).mean());
    }
    missed += (sizes * factors).sum().item<double>() * std::sqrt(own.size()) / weight_of(s);
  }
  return missed;
}

PointSet SeriesEquations::even_points() const {
  return box(Geometry::Spread::kEven).interior(2 * basis_.size() + 16, kSeriesSeed + 1);
}

at::Tensor SeriesEquations::residuals(const Solution& solution) const {
  std::vector<at::Tensor> parts;
  parts.reserve(sites_.size());
  for (const Collocation::Site& site : sites_)
    parts.push_back(solution.values(site.term->residuals, site.set).flatten());
  return at::cat(parts);
}

// Noise that is not given is that of the solution in hand, so that Gauss-Newton finds the most likely of both.
std::vector<double> SeriesEquations::deviations(const Solution& solution, const Scales& scales) const {
  constexpr double kLeastNoise = 1e-6, kLeastCurvature = 0.1;  // As shares of a field's size.
  constexpr double kCurvedTerms = 8;  // So many of a smooth field's terms are taken to share its curvature.
  std::vector<double> all;
  for (size_t s = first_measured_; s < sites_.size(); ++s) {
    const auto& [term, set, cheaper] = sites_[s];
    const double size = scales.sizes[term->slopes[0].by.index];
    const double found = solution.values(term->residuals, set).norm().item<double>() / std::sqrt(set.size());
    if (first_rows_[s] >= first_prior_row()) {
      all.push_back(std::max(found / std::sqrt(kCurvedTerms), kLeastCurvature * size) * std::sqrt(set.size()));
    } else if (const double given = problem_.noise[s - first_measured_]; given > 0) {
      all.push_back(given);
    } else {
      all.push_back(are_many(sites_[s]) ? std::max(found, kLeastNoise * size) : 0);
    }
  }
  return all;
}

Linearized SeriesEquations::linearize(const Solution& solution, const Scales& scales, const Adjustment& adjust) const {
  const int64_t fields = std::ssize(problem_.space.fields), size = basis_.size();
  const at::Tensor all_sizes = at::tensor(scales.sizes, at::kDouble);
  const at::Tensor sizes =
      at::cat({all_sizes.narrow(0, 0, fields).repeat_interleave(size), all_sizes.slice(0, fields)});
  const at::Tensor transposed = at::zeros({sizes.numel(), first_rows_.back()}, at::kDouble);
  const at::Tensor weights = at::empty({first_rows_.back()}, at::kDouble);
  // The field that is measured best has the usual weight, and all others follow by their noise.
  const std::vector<double> deviation = deviations(solution, scales);
  double noise = INFINITY;
  for (size_t i = 0;
       const auto& [term, set, cheaper] : std::span(sites_).subspan(first_measured_, problem_.measured.size())) {
    if (const double own = deviation[i++]; own > 0)
      noise =
          std::min(noise, kMeasurementWeight * own / scales.sizes[term->slopes[0].by.index] / std::sqrt(set.size()));
  }
  const std::vector<double> gains = gains_of_thinness(solution, scales);
  for (size_t s = 0; s < sites_.size(); ++s) {
    const auto& [term, set, cheaper] = sites_[s];
    Expressions formulas;
    for (const Term::Partial& p : term->slopes) formulas.push_back(p.value);
    const at::Tensor slopes = solution.values(formulas, set).nan_to_num_(0, 0, 0);
    for (int64_t i = 0; i < slopes.size(0) && s == 0 && adjust; ++i) adjust(term->slopes[i], slopes[i]);
    const at::Tensor even = s == 0 ? evenness(*term, slopes, scales, basis_.lengths(), problem_.space.scope.space())
                                   : slopes.new_ones({std::ssize(term->residuals), 1});
    for (int64_t i = 0; const Term::Partial& p : term->slopes) slopes[i++].mul_(even[static_cast<int64_t>(p.residual)]);
    const at::Tensor typical = slopes.square().mean(1).sqrt();
    std::vector<double> factors(term->residuals.size());
    for (int64_t i = 0; const Term::Partial& p : term->slopes)
      factors[p.residual] += typical[i++].item<double>() * scales.size_of(p.by, basis_.lengths());
    const auto rows = [&](const at::Tensor& x, size_t residual) {
      return x.narrow(-1, first_rows_[s] + static_cast<int64_t>(residual) * set.size(), set.size());
    };
    for (size_t i = 0; i < factors.size(); ++i) {
      factors[i] = gains[s] * weight_of(s) / std::sqrt(set.size()) / (std::isnormal(factors[i]) ? factors[i] : 1);

      if (s >= first_measured_ && deviation[s - first_measured_] > 0)
        factors[i] = noise / deviation[s - first_measured_];
      rows(weights, i).copy_(even[static_cast<int64_t>(i)] * factors[i]);
    }
    SeriesBasis::Tables tables(basis_, set.points);
    for (int64_t i = 0; const Term::Partial& p : term->slopes) {
      const at::Tensor slope = slopes[i++] * (factors[p.residual] * scales.sizes[scales.place_of(p.by)]);
      if (p.by.kind == Symbol::Kind::kUnknown) {
        rows(transposed[fields * size + p.by.index], p.residual).add_(slope);
      } else {
        basis_.add_products(rows(transposed.narrow(0, p.by.index * size, size), p.residual), p.by.derivative, slope,
                            tables);
      }
    }
  }
  Linearized system(transposed, weights, sizes);
  system.noise = std::isfinite(noise) ? noise : 0;
  return system;
}

at::Tensor SeriesEquations::signature(const Solution& solution) const {
  std::vector<at::Tensor> parts = {at::tensor(basis_.lengths(), at::kDouble), at::tensor(first_rows_).to(at::kDouble),
                                   at::full({1}, has_seam_ ? 1 : 0, at::kDouble)};
  for (const SeriesBasis::Axis& axis : basis_.axes()) parts.push_back(at::full({1}, axis.degree, at::kDouble));
  for (const auto& [term, set, cheaper] : sites_) {
    Expressions formulas;
    for (const Term::Partial& p : term->slopes) formulas.push_back(p.value);
    parts.push_back(solution.values(formulas, set.slice(0, 256)).flatten());
    parts.push_back(((set.points[-1] - basis_.axes().back().low) / basis_.lengths().back()).add_(1));
  }
  return at::cat(parts);
}

at::Tensor SeriesEquations::carried(const SeriesBasis& earlier, const at::Tensor& errors) const {
  SeriesBasis::Tables tables(earlier, sites_.back().set.points);
  std::vector<at::Tensor> parts = {at::zeros({errors.size(0), first_rows_[sites_.size() - 1]}, at::kDouble)};
  for (const Symbol& s : problem_.state())
    parts.push_back(-earlier.sums(errors.narrow(1, s.index * earlier.size(), earlier.size()), s.derivative, tables));
  return at::cat(parts, 1);
}

std::string SeriesEquations::worst_term(const at::Tensor& weighted) const {
  std::pair<double, std::string> worst;
  for (size_t s = 0; s < sites_.size(); ++s) {
    const at::Tensor norms =
        weighted.slice(0, first_rows_[s], first_rows_[s + 1]).view({-1, sites_[s].set.size()}).norm(2, {1});
    worst = std::max(worst, {norms.max().item<double>(), sites_[s].term->names[norms.argmax().item<int64_t>()]});
  }
  return worst.second;
}

}  // namespace palmette::pde
