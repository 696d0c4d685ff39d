#include "domains/pde/series/series_solver.h"

#include <ATen/ATen.h>
#include "domains/pde/equations/blind_spots.h"
#include "domains/pde/series/branches.h"

namespace palmette::pde {
namespace {

constexpr double kRounding = 1e-12;  // A small series is taken this far, whatever the tolerance.
constexpr int64_t kCheapWeights = 600;
constexpr double kWorkOfResiduals = 2e7;  // The least, in multiplications, that any evaluation is worth.
constexpr double kMostGrowth = 2;         // Of a small change within one window, as a logarithm.
constexpr double kShortest = 1e-10;       // Of half the time.
constexpr double kTail = 0.8;
constexpr int64_t kHighestUsefulDegree = 1200;

using Axes = std::vector<SeriesBasis::Axis>;

double length_of_window(const Series& series) { return 2 * series.basis.lengths().back(); }

int64_t degree_for(const SeriesBasis::Axis& axis, double factor) {
  const int64_t degree = std::llround(factor * static_cast<double>(axis.degree)) + (factor > 1 ? 1 : 0);
  return degree + (axis.periodic ? degree % 2 : 0);
}

/// Shortens a change of the weights, in place, until it takes the series across no pole.
void stop_before_poles(const Series& series, const at::Tensor& change, const Collocation::Site& interior) {
  constexpr int kMostShortenings = 16;
  Series there = series;
  for (int i = 0; i < kMostShortenings; ++i) {
    there.weights = series.weights + change;
    if (!crosses_a_pole(there, interior)) return;
    change.mul_(0.6);
  }
}

Axes first_axes(const FieldProblem& problem) {
  const Space& space = problem.space;
  const bool marches = !problem.state().empty();
  const int64_t products = space.dimensions() == 1 ? 10 : 20 * space.dimensions() * (marches ? 3 : 1);
  if (!marches) return even_axes(space, products);
  const double start = space.geometry().lower.back(), end = space.geometry().upper.back();
  return even_axes(
      space, products, space.dimensions() == 1 ? 16 : 8, start,
      std::min(std::lerp(start, end, 0.25), problem.equations.breaks(space.dimensions() - 1).end_after(start)));
}

}  // namespace

SeriesSolver::SeriesSolver(const FieldProblem& problem, const Limits& limits)
    : problem_(problem),
      limits_(limits),
      tolerance_(1e-5 * limits.accuracy),
      marches_(!problem.state().empty()),
      linear_(problem.is_linear()),
      jumps_(problem.jumps_with_fields()),
      trial_(Series::first_guess(problem, SeriesBasis(first_axes(problem)))),
      largest_(problem.space.fields.size()) {}

Scales SeriesSolver::scales_for(const Series& series) const {
  Scales scales = problem_.scales;
  const at::Tensor norms = series.coefficients().norm(2, {1});
  for (size_t i = 0; i < largest_.size(); ++i) {
    // Outside a region that is no box a series may be anything, so its coefficients do not tell its size.
    const double guess = std::hypot(scales.centres[i], scales.sizes[i]);
    const double own = problem_.space.geometry().is_box() ? norms[static_cast<int64_t>(i)].item<double>() : guess;
    const double size = limits_.follows_decay ? own : std::max(largest_[i], own);
    scales.sizes[i] = size > 0 ? std::max(size, (limits_.follows_decay ? 1e-100 : 1e-6) * guess) : guess;
  }
  return scales;
}

bool SeriesSolver::is_at_a_jump(const Series& series) const {
  const double share = length_of_window(series) / problem_.space.geometry().lengths().back();
  const bool has_stalled = halvings_ > 0 && latest_ && latest_->residual < 10 * kRounding;
  return marches_ && jumps_ && share < (has_stalled ? 1e4 : 1) * kShortest;
}

bool SeriesSolver::sticks() const {
  constexpr int64_t kWindows = 200;  // One crossing takes some dozens.
  if (!jumps_ || std::ssize(done_.windows) < kWindows) return false;
  const double since = done_.windows.end()[-kWindows].basis.axes().back().low;
  return trial_.basis.axes().back().low - since < 1e-4 * problem_.space.geometry().lengths().back();
}

SeriesSolver::Fit SeriesSolver::stepped_across(Series series) {
  const SeriesEquations equations(problem_, series.basis, done_.windows.empty() ? nullptr : &done_.windows.back());
  const Linearized system = equations.linearize(series, scales_for(series));
  series.weights = series.weights + system.steps((equations.residuals(series) * system.row_weights).unsqueeze(0))[0];
  work_ += system.work() + kWorkOfResiduals;
  return {series, series.weights.isfinite().all().item<bool>() ? 0 : INFINITY, 0, scales_for(series)};
}

SeriesSolver::Fit SeriesSolver::fitted(Series series) {
  const SeriesEquations equations(problem_, series.basis, done_.windows.empty() ? nullptr : &done_.windows.back());
  at::Tensor residuals = equations.residuals(series);
  const at::Tensor signature = equations.signature(series), earlier = std::exchange(signature_, signature);
  std::vector<double> shape = {static_cast<double>(residuals.numel()), static_cast<float>(length_of_window(series)),
                               done_.windows.empty() ? 0.0 : 1.0};
  for (const SeriesBasis::Axis& axis : series.basis.axes()) shape.push_back(static_cast<double>(axis.degree));
  if (std::exchange(system_shape_, shape) != shape) system_.reset();
  const bool is_exact =
      linear_ && system_ && earlier.sizes() == signature.sizes() && earlier.allclose(signature, 1e-9, 0);
  const auto size = [&](const at::Tensor& all) { return (all * system_->row_weights).norm().item<double>(); };
  const auto evaluated = [&](const Series& at) {
    work_ += kWorkOfResiduals + 100 * static_cast<double>(residuals.numel() * series.weights.numel());
    return equations.residuals(at);
  };
  // One step of the system in hand, shortened until it gains. Returns the share of the residual that is left.
  const auto step = [&](int tries) {
    const double before = size(residuals);
    const at::Tensor change = system_->steps((residuals * system_->row_weights).unsqueeze(0))[0];
    Series there = series;
    stop_before_poles(series, change, equations.interior());
    for (int i = 0; i < tries; ++i) {
      there.weights = series.weights.add(change, std::pow(0.4, i));
      const at::Tensor found = evaluated(there);
      if (!(size(found) < before)) continue;
      std::tie(series, residuals) = std::pair(there, found);
      return size(found) / before;
    }
    return 1.0;
  };
  const auto steps = [&](int tries) {
    double left = step(tries);
    double latest = left;
    while (latest < 0.5 && size(residuals) > kRounding / 100) left *= latest = step(1);
    return left;
  };
  if (system_) steps(1);
  const int most_systems = marches_ ? 6 : 30;
  for (int made = 0; made < most_systems && !is_exact && residuals.isfinite().all().item<bool>(); ++made) {
    if (system_ && is_good({series, size(residuals)})) break;
    system_.reset();
    work_ += system_.emplace(equations.linearize(series, scales_for(series))).work();
    double left = steps(linear_ ? 1 : 5);
    while (left == 1 && !linear_ && !marches_ && size(residuals) > tolerance_ && system_->damp_more()) left = steps(1);
    // A linear problem's second system only corrects the rows' weights, once the fields' sizes are known.
    if (left > (marches_ ? 0.8 : 0.98) || (linear_ && made + static_cast<int>(latest_ || !done_.windows.empty()) > 0))
      break;
  }
  if (!system_) return {.series = series, .scales = problem_.scales};
  const at::Tensor weighted = (residuals * system_->row_weights).nan_to_num_(INFINITY, INFINITY, INFINITY);
  auto residual = weighted.slice(0, 0, equations.first_measured_row()).norm().item<double>();
  if (residual < 1e3 * tolerance_) residual += equations.overlooked(series, system_->row_weights);
  return {series, residual, weighted.slice(0, equations.first_measured_row()).norm().item<double>(),
          scales_for(series)};
}

bool SeriesSolver::is_good(const Fit& fit) const {
  const bool cheap = fit.series.weights.numel() < kCheapWeights && (!marches_ || problem_.space.dimensions() == 1);
  return fit.residual + fit.misfit <= (cheap ? kRounding : tolerance_);
}

bool SeriesSolver::refine(const Fit& fit) {
  std::vector<double> tails = fit.series.tails(kTail, fit.scales);
  if (marches_) tails.pop_back();
  const auto fields = std::ssize(problem_.space.fields);
  for (const double growth : {2.0, 1.5, 1.2}) {
    if (marches_ && growth > 1.2 && fit.residual < 1e3 * tolerance_) continue;  // Every later window pays for it.
    const auto is_coarse = [&](double tail) { return tail >= 0.03 * std::ranges::max(tails); };
    const auto coarse = static_cast<double>(std::ranges::count_if(tails, is_coarse));
    Axes axes = fit.series.basis.axes();
    for (size_t i = 0; i < tails.size(); ++i) {
      if (is_coarse(tails[i])) axes[i].degree = degree_for(axes[i], std::min(1.5, std::pow(growth, 1 / coarse)));
    }
    if (coarse == 0 || std::ranges::max(axes, {}, &SeriesBasis::Axis::degree).degree > kHighestUsefulDegree ||
        fields * SeriesBasis(axes).size() > limits_.weights)
      continue;
    // A coarse fit may have found another eigenvalue than the one nearest the guess.
    const bool starts_over = !problem_.space.unknowns.empty() && !problem_.has_noise() && fit.residual > 1e-4;
    trial_ = starts_over ? Series::first_guess(problem_, SeriesBasis(axes)) : fit.series.at_degrees(axes);
    return true;
  }
  return false;
}

SeriesSolver::Fit SeriesSolver::on_the_best_branch(const Fit& fit) {
  constexpr double kRough = 1e-3;  // A residual at which a series tells one solution from another.
  constexpr int64_t kAmpleDegree = 60;
  const bool is_plain = problem_.measured.empty() && problem_.space.unknowns.empty() && problem_.start == nullptr;
  const bool has_failed = !(fit.residual < kRough);
  if (linear_ || !is_plain || fit.series.weights.numel() > kCheapWeights ||
      (has_failed && fit.series.basis.axes()[0].degree < kAmpleDegree) ||
      std::exchange(has_failed ? has_retried_ : has_compared_, true))
    return fit;
  Branches branches(problem_, fit.series.basis, has_failed ? problem_.scales : fit.scales);
  const auto differ = [](const Fit& a, const Fit& b) {
    const at::Tensor distances = (a.series.coefficients() - b.series.coefficients()).norm(2, {1});
    return (distances > 0.02 * at::tensor(a.scales.sizes, at::kDouble).maximum(at::tensor(b.scales.sizes, at::kDouble)))
        .any()
        .item<bool>();
  };
  Fit best = fit;
  for (const Series& start : branches.starts(fit.series)) {
    system_.reset();
    const Fit other = fitted(start);
    if (!(other.residual < kRough) && !(other.residual < 0.1 * best.residual)) continue;
    const bool is_a_rival = best.residual < kRough && differ(best, other);
    has_rivals_ |= is_a_rival;
    if (is_a_rival ? branches.rank(other.series) < branches.rank(best.series) : !(best.residual < kRough)) best = other;
  }
  system_.reset();
  work_ += branches.work;
  has_compared_ |= best.residual < kRough;
  return best;
}

bool SeriesSolver::advance_steady(const Fit& fit) {
  const double total = std::hypot(fit.residual, fit.misfit);
  const double before = latest_ ? std::hypot(latest_->residual, latest_->misfit) : INFINITY;
  // Once only the measurements' noise is left, higher degrees would fit that.
  const bool at_noise = latest_ && latest_->residual < 0.1 * latest_->misfit && total > 0.9 * before;
  const bool at_rounding = std::max(before, total) < tolerance_ && total > 0.5 * before;
  if (!std::isfinite(total) || at_noise || at_rounding) return false;
  latest_ = fit;
  done_.windows = {fit.series};
  return !is_good(fit) && work_ < limits_.work && refine(fit);
}

void SeriesSolver::start_window(Axes axes, double length) {
  const Geometry& geometry = problem_.space.geometry();
  const double start = done_.windows.empty() ? geometry.lower.back() : done_.windows.back().basis.axes().back().high;
  axes.back().low = start;
  const double end = problem_.equations.breaks(std::ssize(axes) - 1).end_after(start);
  axes.back().high = start + 1.01 * length > end ? end : start + length;
  trial_ = done_.windows.empty() ? Series::first_guess(problem_, SeriesBasis(axes)) : done_.windows.back().held(axes);
}

bool SeriesSolver::accept(const Fit& fit) {
  done_.windows.push_back(fit.series);
  std::copy_n(fit.scales.sizes.begin(), largest_.size(), largest_.begin());
  Axes axes = fit.series.basis.axes();
  if (axes.back().high == problem_.space.geometry().upper.back()) return false;
  const std::vector<double> tails = fit.series.tails(kTail, fit.scales), longer = fit.series.tails(0.6, fit.scales);
  const double in_space = axes.size() > 1 ? *std::max_element(tails.begin(), tails.end() - 1) : 0;
  coarse_tails_.push_back(in_space);
  if (in_space < limits_.accuracy / 2 || fit.residual < limits_.accuracy / 100) coarse_tails_.clear();
  // A jump in the first state may smooth itself out. Detail that stays is beyond these degrees.
  if (coarse_tails_.size() > 4 && in_space > 0.7 * coarse_tails_.end()[-5]) return false;
  for (size_t i = 0; i + 1 < axes.size(); ++i) {
    if (axes[i].degree > 12 && longer[i] < 0.01 * tolerance_) axes[i].degree = degree_for(axes[i], 0.75);
  }
  const bool has_room = axes.size() == 1 || tails.back() < 0.01 * std::max(tolerance_, in_space);
  // A longer window needs a new system, so after each one that fails it waits twice as long.
  if (std::exchange(doubled_, false)) patience_ = halvings_ > 0 && axes.size() > 1 ? 2 * patience_ : 1;
  calm_ = halvings_ > 0 ? 0 : calm_ + 1;
  doubled_ = has_room && calm_ >= patience_;
  start_window(axes, length_of_window(fit.series) * (doubled_ ? 2 : 1));
  latest_.reset();
  halvings_ = idle_halvings_ = 0;
  return true;
}

bool SeriesSolver::advance_in_time(const Fit& fit) {
  const Geometry& geometry = problem_.space.geometry();
  const double length = length_of_window(fit.series), start = fit.series.basis.axes().back().low;
  if (growth_at_rest(problem_, fit.series, start, start + length, 8) > kMostGrowth) {
    ++halvings_;
    start_window(fit.series.basis.axes(), length / 2);
    return true;
  }
  if (is_good(fit)) return accept(fit);
  const bool halved = latest_ && length < 0.75 * length_of_window(latest_->series);
  if (halved) idle_halvings_ = fit.residual > 0.7 * latest_->residual ? idle_halvings_ + 1 : 0;
  latest_ = fit;
  std::vector<double> tails = fit.series.tails(kTail, fit.scales);
  const double in_time = std::exchange(tails.back(), 0);
  // Without convergence the tails say nothing, and a shorter window is nearer to its first guess.
  const bool failed = !std::isfinite(fit.residual) || (!linear_ && fit.residual > 1e-2 && halvings_ < 2);
  const bool nears_a_jump = jumps_ && tails.size() == 1 && length < 1e-4 * geometry.lengths().back();
  // Halving stops gaining at the rounding, and where the conditions clash at the first time.
  const bool gains = fit.residual < (nears_a_jump ? kRounding : tolerance_) ? idle_halvings_ == 0
                                                                            : tails.size() == 1 || idle_halvings_ < 3;
  const bool finer = fit.residual > tolerance_ && refine(fit);
  const bool shorter = (failed || in_time >= (finer ? 0.3 : 3) * std::ranges::max(tails)) && gains;
  if (!shorter && finer) return true;
  if (!shorter && std::isfinite(fit.residual)) return accept(fit);
  if (length < std::max(1e-12 * std::abs(start), 1e-18 * (geometry.upper.back() - geometry.lower.back()))) {
    for (size_t i = 0; i < largest_.size(); ++i) {
      if (largest_[i] > 1e6 * std::hypot(problem_.scales.centres[i], problem_.scales.sizes[i]))
        obstacle_ =
            fmt::format("The solution ends: {} grows without bound near t = {:.6g}.", problem_.space.fields[i], start);
    }
    return false;
  }
  ++halvings_;
  start_window(fit.series.basis.axes(), length / 2);
  return true;
}

bool SeriesSolver::advance() {
  constexpr double kLeastWork = 2e9;
  for (const double start = work_; work_ < start + kLeastWork;) {
    if (!fit_next()) return false;
  }
  return true;
}

bool SeriesSolver::fit_next() {
  if (!marches_) {
    done_.windows.clear();
    const Fit fit = on_the_best_branch(fitted(trial_));
    if (latest_) done_.windows = {latest_->series};
    return advance_steady(fit);
  }
  if (sticks()) {
    obstacle_ = fmt::format(
        "Near t = {:.4g} the solution sticks at a switch, as under dry friction or a thermostat, and neither side of "
        "that holds. Make the switch a steep ramp, such as tanh(x_t/1e-4) for sign(x_t).",
        trial_.basis.axes().back().low);
    return false;
  }
  const Fit fit = is_at_a_jump(trial_) ? stepped_across(trial_) : fitted(trial_);
  const Geometry& geometry = problem_.space.geometry();
  const double reached =
      (fit.series.basis.axes().back().high - geometry.lower.back()) / (geometry.upper.back() - geometry.lower.back());
  // A march that is far behind its allowance would not arrive.
  return advance_in_time(fit) && work_ < limits_.work * std::min(1.0, 0.2 + 2 * reached);
}

std::shared_ptr<const SeriesWindows> SeriesSolver::solution() const {
  if (done_.windows.empty()) return nullptr;
  const auto all = std::make_shared<SeriesWindows>(done_);
  Axes rest = done_.windows.back().basis.axes();
  rest.back() = {rest.back().high, problem_.space.geometry().upper.back(), false, 0};
  if (rest.back().low < rest.back().high) all->windows.push_back(done_.windows.back().held(rest));
  return all;
}

}  // namespace palmette::pde
