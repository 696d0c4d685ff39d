#include "domains/pde/series/nearest_mode.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "domains/pde/series/series_equations.h"

namespace palmette::pde {

// Inverse iteration on (A - guess B) v = B u, each turn by least squares. Then u = (eigenvalue - guess) v.
// It converges slowly if several modes are about equally near, as from far away. The guess then moves most of the way.
// It moves away from a mode whose eigenvalue is 0, such as a rigid motion, unless the guess is 0 too.
std::optional<NearestMode> nearest_mode(const Space& space, const Equations& equations) {
  constexpr int kTurns = 60, kMostMoves = 6, kMostRaises = 20;
  constexpr double kSettled = 0.03;
  if (space.unknowns.size() != 1) return std::nullopt;
  const auto fields = std::ssize(space.fields);
  double guess = 1.001 * space.guesses[0];  // At the eigenvalue itself, least squares would leave its mode out.
  const double step = guess != 0 ? 1e-3 * guess : 1;
  Scales scales{std::vector<double>(fields), std::vector<double>(fields, 1), std::vector<double>(fields)};
  scales.sizes.push_back(std::abs(step));
  const Equations::Sites unmeasured;
  const std::vector<double> no_noise;
  const FieldProblem problem{space, equations, unmeasured, scales, no_noise};
  const SeriesBasis basis(even_axes(space, space.dimensions() == 1 ? 160 : 900 / fields));
  const SeriesEquations rows(problem, basis, nullptr);
  const auto series_of = [&](const at::Tensor& coefficients, double eigenvalue) {
    return Series(basis, fields, at::constant_pad_nd(coefficients, {0, 1}, eigenvalue));
  };
  const auto random_mode = [&] {
    return at::randn({fields * basis.size()}, at::make_generator<at::CPUGeneratorImpl>(0), at::kDouble);
  };
  at::Tensor u = random_mode();
  for (int moves = 0, raises = 0;;) {
    const Linearized system = rows.linearize(series_of(at::zeros_like(u), guess), scales);
    double offset = 0, change = INFINITY;
    int turn = 0;
    for (; turn < kTurns && !(change < 1e-6); ++turn) {
      const at::Tensor slope =
          (rows.residuals(series_of(u, guess + step)) - rows.residuals(series_of(u, guess))) / step;
      const at::Tensor v = system.steps((slope * system.row_weights).unsqueeze(0))[0].slice(0, 0, -1);
      offset = (u.dot(v) / v.dot(v)).item<double>();
      change = ((u - offset * v).norm() / u.norm()).item<double>();
      u = v / v.norm();
    }
    const auto miss = [&](double eigenvalue) {
      return (rows.residuals(series_of(u, eigenvalue)) * system.row_weights).norm().item<double>();
    };
    if (guess != 0 && miss(0) < 0.01 * miss(guess) && raises++ < kMostRaises) {
      guess *= 1.3;
      u = random_mode();
      continue;
    }
    if (!(change < kSettled)) return std::nullopt;
    const bool is_far = change > 1e-4 && std::abs(offset) > std::abs(guess + offset);
    const bool has_rivals = moves == 0 && turn > kTurns / 2 && space.geometry().is_box();
    if (!(is_far || has_rivals) || moves++ == kMostMoves)
      return NearestMode{series_of(u, guess + offset), moves + raises > 0 ? guess : space.guesses[0]};
    guess += 0.9 * offset;
  }
}

}  // namespace palmette::pde
