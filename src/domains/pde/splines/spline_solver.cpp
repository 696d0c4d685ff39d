#include "domains/pde/splines/spline_solver.h"

#include <ATen/ATen.h>

#include "core/device.h"
#include "domains/pde/splines/spline_equations.h"

namespace palmette::pde {
namespace {

/// The breaks that every mesh has: the ends, and where the problem's formulas jump, unless those are too many.
std::vector<double> fixed_breaks(const FieldProblem& problem, int64_t axis) {
  const std::vector<double>& all = problem.equations.breaks(axis).ends;
  return std::ssize(all) <= std::array{1000, 200, 24}[problem.space.dimensions() - 1]
             ? all
             : std::vector{all.front(), all.back()};
}

/// Repeats each break at which the equations jump, so that their highest derivatives can jump there too.
std::vector<Knots> with_kinks(const FieldProblem& problem, std::vector<Knots> axes) {
  const TermPtr& term = problem.equations.interior();
  for (int64_t a = 0; a < std::ssize(axes); ++a) {
    int order = 1;
    for (const Term::Partial& p : term->slopes) order = std::max(order, p.by.derivative[a]);
    const std::vector<double> fixed = fixed_breaks(problem, a);
    const Breaks& own = problem.equations.breaks(a, term);
    const double hair = Breaks::kHair * (fixed.back() - fixed.front());
    std::vector<double>& breaks = axes[a].breaks;
    for (size_t i = 1; i + 1 < fixed.size(); ++i) {
      if (own.end_after(fixed[i] - hair) < fixed[i] + hair)
        breaks.insert(std::ranges::find(breaks, fixed[i]), axes[a].degree - order, fixed[i]);
    }
  }
  return axes;
}

std::vector<Knots> first_mesh(const FieldProblem& problem, double density) {
  const Space& space = problem.space;
  const Geometry& geometry = space.geometry();
  const int degree = std::max(space.dimensions() > 2 ? 3 : 4, problem.equations.order() + 1);
  const double usual = std::array{24, 12, 7}[space.dimensions() - 1];
  double mean = 1;  // Of the lengths in space, which a region's shapes relate to each other.
  for (int64_t a = 0; a < space.scope.space(); ++a)
    mean *= std::pow(geometry.lengths()[a], 1 / static_cast<double>(space.scope.space()));
  std::vector<Knots> axes;
  for (int64_t a = 0; a < space.dimensions(); ++a) {
    const double share = a < space.scope.space() && !geometry.is_box() ? 1.5 * geometry.lengths()[a] / mean : 1;
    const double cells = density * std::clamp(usual * share, degree + 1.0, 128.0);
    const std::vector<double> fixed = fixed_breaks(problem, a);
    Knots& axis = axes.emplace_back(Knots{{fixed[0]}, degree, std::ranges::count(space.periodic, a) > 0});
    for (size_t i = 1; i < fixed.size(); ++i) {
      const double own = cells * (fixed[i] - fixed[i - 1]) / (fixed.back() - fixed.front());
      const std::vector<double> more = even_breaks(fixed[i - 1], fixed[i], std::max<int64_t>(2, std::llround(own)));
      axis.breaks.insert(axis.breaks.end(), more.begin() + 1, more.end());
    }
  }
  return with_kinks(problem, axes);
}

/// For each layer of cells across an axis, the size of the splines' highest terms along that axis.
at::Tensor roughness(const Spline& spline, int64_t axis, const at::Tensor& points, const at::Tensor& sizes) {
  const Knots& knots = spline.axes[axis];
  std::vector<Spline::Wanted> highest = values_of_all(sizes.numel());
  for (Spline::Wanted& one : highest) one.by[axis] = knots.degree;
  const at::Tensor squares = (spline.at(highest, points) / sizes.unsqueeze(1)).square().sum(0);
  const at::Tensor sums =
      at::zeros({knots.cells()}, at::kDouble).index_add_(0, cells_of(spline.axes, points)[axis], squares);
  const at::Tensor widths = knots.widths();
  return (sums.sqrt() * widths.pow(knots.degree)).nan_to_num(0, 0).masked_select(widths > 0);
}

/// Divides each cell into about so many parts. Widths change gradually, and stay within a factor of `spread`.
Knots divided(Knots axis, const at::Tensor& parts, double spread, const std::vector<double>& fixed) {
  constexpr double kSlope = 0.4, kLeast = 1.15;
  axis.breaks.erase(std::ranges::unique(axis.breaks).begin(), axis.breaks.end());
  std::vector<double> widths(axis.cells());
  for (int64_t i = 0; i < axis.cells(); ++i)
    widths[i] = axis.width(i) / std::clamp(parts[i].item<double>(), kLeast, 4.0);
  const double narrowest = std::ranges::max(widths) / spread;
  for (int64_t i = 0; i < axis.cells(); ++i)
    widths[i] = std::min(std::max(widths[i], narrowest), axis.width(i) / kLeast);
  const auto limit = [&](int64_t i, int64_t by) {
    widths[i] = std::min(widths[i], widths[by] + kSlope * (axis.width(i) + axis.width(by)) / 2);
  };
  for (int64_t i = 1; i < axis.cells(); ++i) limit(i, i - 1);
  for (int64_t i = axis.cells() - 1; i > 0; --i) limit(i - 1, i);
  Knots counted{{0}};
  for (int64_t i = 0; i < axis.cells(); ++i)
    counted.breaks.push_back(counted.breaks.back() + axis.width(i) / widths[i]);
  const auto count_at = [&](double x) {
    return counted.breaks[std::ranges::lower_bound(axis.breaks, x) - axis.breaks.begin()];
  };
  Knots finer{{fixed[0]}, axis.degree, axis.periodic};
  for (size_t i = 1; i < fixed.size(); ++i) {
    const double from = count_at(fixed[i - 1]), to = count_at(fixed[i]);
    const std::vector<double> counts = even_breaks(from, to, std::llround(std::ceil(to - from)));
    for (size_t j = 1; j + 1 < counts.size(); ++j) {
      const int64_t cell = counted.cell_of(counts[j]);
      finer.breaks.push_back(std::lerp(axis.breaks[cell], axis.breaks[cell + 1],
                                       (counts[j] - counted.breaks[cell]) / counted.width(cell)));
    }
    finer.breaks.push_back(fixed[i]);
  }
  return finer;
}

/// Returns the mesh with about `growth` times the products on which all layers of cells would be equally rough.
std::vector<Knots> finer_mesh(const FieldProblem& problem, const Spline& spline, const at::Tensor& points,
                              const at::Tensor& sizes, double growth) {
  const double spread = std::array{1e6, 2000.0, 64.0}[spline.axes.size() - 1];
  std::vector<at::Tensor> demands(spline.axes.size());
  for (int64_t a = 0; a < std::ssize(demands); ++a)
    demands[a] = roughness(spline, a, points, sizes).pow(1.0 / spline.axes[a].degree);
  const at::Tensor most = at::cat(demands).max();
  std::vector<Knots> axes;
  for (int turn = 0; turn < 60; ++turn) {
    axes.clear();
    for (int64_t a = 0; a < std::ssize(demands); ++a)
      axes.push_back(divided(spline.axes[a], (demands[a] / most).nan_to_num(1) * std::pow(1.1, turn), spread,
                             fixed_breaks(problem, a)));
    axes = with_kinks(problem, axes);
    if (static_cast<double>(products_of(axes)) >= growth * static_cast<double>(products_of(spline.axes))) break;
  }
  return axes;
}

class SplineSolver final : public MeshSolver {
 public:
  SplineSolver(const FieldProblem& problem, const Allowance& allowance)
      : MeshSolver(problem, allowance),
        problem_(problem),
        linear_(problem.is_linear()),
        axes_(first_mesh(problem, density_)) {}

  bool advance() override {
    constexpr double kGrowth = 2.1;
    constexpr int64_t kFirstMeshes = 3, kFewestPoints = 64;
    const double before = levels.work();
    const SplineEquations equations(problem_, axes_);
    if (equations.inside().size(1) < kFewestPoints) {  // The region is thin.
      axes_ = first_mesh(problem_, density_ *= 2);
      return levels.levels() == 0 && products_of(axes_) < 500'000;
    }
    systems_ = 0;
    const auto afresh = [&] {
      return problem_.start != nullptr ? fitted(equations, *problem_.start) : fitted(equations, constant());
    };
    std::optional<Fit> fit = levels.solution() ? fitted(equations, *levels.solution()) : afresh();
    if (!fit && !linear_ && levels.levels() > 0 && levels.levels() < kFirstMeshes) fit = afresh();
    if (!fit) return false;
    const double earlier = std::exchange(bias_, equations.bias(SplineSolution(fit->spline), levels.sizes()));
    levels.add(fit->spline, equations.nodes(),
               std::max(bias_ > 0.75 * earlier ? bias_ : 0, std::min(1.0, fit->unsettled)));
    axes_ = finer_mesh(problem_, fit->spline, equations.inside(), levels.sizes(), kGrowth);
    const double growth =
        static_cast<double>(products_of(axes_)) / static_cast<double>(fit->spline.coefficients.size(1));
    const double each = (levels.work() - before) / systems_ * std::pow(growth, axes_.size() > 2 ? 1.7 : 1.3);
    constexpr double kBytesEach = 24;  // With the largest fronts.
    return each * std::min(systems_, 3) < levels.work_left() && products_of(axes_) < (axes_.size() > 1 ? 1e6 : 2e4) &&
           (fit->unsettled < 0.1 || levels.levels() < kFirstMeshes) &&
           kBytesEach * numbers_ * std::pow(growth, 1.4) < static_cast<double>(available_memory());
  }

 private:
  struct Fit {
    Spline spline;
    at::Tensor weighted;   ///< Its residuals.
    double unsettled = 0;  ///< The relative error that rounding or Gauss-Newton's last step leaves.
  };

  [[nodiscard]] SplineSolution constant() const {
    const at::Tensor means = at::tensor(problem_.scales.means, at::kDouble);
    return SplineSolution({axes_, means.unsqueeze(1).repeat({1, products_of(axes_)})});
  }

  SplineEquations::Linear linearized(const SplineEquations& equations, const Solution& solution) {
    SplineEquations::Linear linear = equations.linearize(solution, levels.sizes());
    constexpr double kEachRow = 2e5;
    levels.spend((linear.system ? 1.5 * linear.system->work() : 0) +
                 kEachRow * static_cast<double>(linear.weights.numel()));
    numbers_ = linear.system ? linear.system->numbers() : 0;
    ++systems_;
    return linear;
  }

  /// Starts with a whole step from a solution on any mesh.
  std::optional<Fit> fitted(const SplineEquations& equations, const Solution& start) {
    constexpr double kMostLost = 1e-3;
    SplineEquations::Linear linear = linearized(equations, start);
    if (!linear.system) return std::nullopt;
    const at::Tensor sizes = levels.sizes().unsqueeze(1);
    const auto step_for = [&](const at::Tensor& weighted) {
      constexpr double kEachNumber = 60;
      levels.spend(kEachNumber * numbers_);
      return linear.system.value().solve(-weighted).view({sizes.numel(), -1}) * sizes;
    };
    const auto fit_of = [&](const at::Tensor& coefficients) {
      constexpr double kEachRow = 1e4;
      levels.spend(kEachRow * static_cast<double>(linear.weights.numel()));
      const Spline spline{axes_, coefficients};
      return Fit{spline, equations.residuals(SplineSolution(spline)) * linear.weights};
    };
    const auto size = [](const Fit& fit) { return fit.weighted.norm().item<double>(); };
    const at::Tensor probes = equations.inside().slice(1, 0, {}, 1 + equations.inside().size(1) / 4096);
    const auto share_of = [&](const at::Tensor& change) {
      return Spline{axes_, change / sizes}
          .at(values_of_all(sizes.numel()), probes)
          .square()
          .mean(1)
          .sqrt()
          .max()
          .item<double>();
    };
    // Further steps recover the digits that the first has lost.
    const auto solved_from = [&](const at::Tensor& coefficients, const at::Tensor& offsets) {
      const at::Tensor rest = offsets.clone();
      at::Tensor sum = coefficients, step = coefficients;
      for (int turn = 0; turn < 3; ++turn) {
        linear.system.value().add_product((step / sizes).flatten(), rest);
        sum = sum + (step = step_for(rest));
      }
      return sum;
    };
    // Fine cells and high orders sink the smoothest changes below the rounding, and the solution would stay as it
    // began.
    const at::Tensor means = constant().spline.coefficients;
    const double lost = share_of(solved_from(sizes.expand_as(means), at::zeros_like(linear.offsets)));
    if (!(lost < kMostLost)) return std::nullopt;
    Fit fit = fit_of(solved_from(means, linear.offsets));
    fit.unsettled = lost;
    if (!std::isfinite(size(fit))) return std::nullopt;
    const int most_systems = systems_ + (levels.levels() < 3 ? 15 : 5);

    double previous = INFINITY;
    for (bool fresh = false; !linear_;) {  // A system serves for as long as its steps shrink quickly.
      const at::Tensor step = step_for(fit.weighted);
      const double length = share_of(step);
      const int tries = fresh ? 5 : 1;
      int tried = 0;
      for (; tried < tries; ++tried) {
        const Fit there = fit_of(fit.spline.coefficients.add(step, std::pow(0.4, tried)));
        if (!(size(there) < 1.001 * size(fit))) continue;
        fit = there;
        break;
      }
      fit.unsettled = length;  // These steps also recover what was lost.
      if (length < std::min(1e-3, levels.estimate().error / 100) || (fresh && tried == tries)) break;
      fresh = tried > 0 || length > 0.6 * std::exchange(previous, length);
      if (!fresh) continue;
      if (systems_ >= most_systems || levels.work_left() < 0) break;
      linear = {};
      linear = linearized(equations, SplineSolution(fit.spline));
      if (!linear.system) break;
      fit = fit_of(fit.spline.coefficients);
      previous = INFINITY;
    }
    return fit;
  }

  const FieldProblem& problem_;
  bool linear_;
  double density_ = 1;  // Of the first mesh.
  std::vector<Knots> axes_;
  double bias_ = 0;
  int systems_ = 0;     // On this mesh.
  double numbers_ = 0;  // In the latest of them.
};

}  // namespace

std::unique_ptr<MeshSolver> make_spline_solver(const FieldProblem& problem, const Allowance& allowance) {
  if (problem.space.dimensions() > 3 || !problem.space.unknowns.empty() || problem.has_noise()) return nullptr;
  return std::make_unique<SplineSolver>(problem, allowance);
}

}  // namespace palmette::pde
