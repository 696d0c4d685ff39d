#include "domains/pde/equations/noise.h"

#include <ATen/ATen.h>

#include "core/require.h"
#include "domains/pde/series/series.h"

namespace palmette::pde {

double estimated_noise(const Space& space, const at::Tensor& points, const at::Tensor& values) {
  constexpr int64_t kFewest = 20, kMost = 4000, kMostProducts = 600;
  const at::Tensor y = values.slice(0, 0, kMost);
  if (y.numel() < kFewest) return 0;
  double least = INFINITY;
  for (int64_t products = 3; products <= std::min(kMostProducts, y.numel() / 3); products += products / 2) {
    const SeriesBasis basis(even_axes(space, products));
    if (2 * basis.size() > y.numel()) break;
    SeriesBasis::Tables tables(basis, points.slice(1, 0, kMost));
    const at::Tensor matrix = at::zeros({basis.size(), y.numel()}, at::kDouble);
    basis.add_products(matrix, {}, at::ones_like(y), tables);
    const at::Tensor q = std::get<0>(at::linalg_qr(matrix.t()));
    // Each value is foretold by the others. That is fair to noise that is larger at one end, where a series bends most.
    const at::Tensor missed = (y - q.mv(q.t().mv(y))) / (1 - q.square().sum(1)).clamp_min(0.2);
    least = std::min(least, missed.square().mean().sqrt().item<double>());
  }
  return std::isfinite(least) ? least : 0;
}

std::string contradicting_measurements(const FieldProblem& problem, const Solution& solution, double accuracy) {
  size_t hopeless = 0;  // The fields that it misses by over half their size, which needs no estimate of their noise.
  for (size_t i = 0; const Collocation::Site& site : problem.measured) {
    const double given = problem.noise[i++];
    const int64_t field = site.term->slopes[0].by.index;
    const at::Tensor values = site.set.given[field];
    const auto misfit = solution.values(site.term->residuals, site.set).square().mean().sqrt().item<double>();
    const auto size = values.square().mean().sqrt().item<double>();
    hopeless += size > 0 && misfit > std::max(size / 2, 2 * given) ? 1 : 0;
    if (!are_many(site) || misfit <= accuracy * values.std().item<double>()) continue;
    const double noise = std::max(given, estimated_noise(problem.space, site.set.points, values));
    if (noise > 0 && misfit > (1.5 + 6 / std::sqrt(site.set.size())) * noise) {
      return fmt::format(
          "this fit misses the measurements of {} by {:.2g}, and their noise is about {:.2g}. Either the "
          "equations do not describe them, or the first guesses are too far off{}",
          problem.space.fields[field], misfit, noise, given > 0 ? ", or task.noise should be higher" : "");
    }
  }
  if (hopeless == 0 || hopeless < problem.measured.size()) return "";
  return "this fit misses the measurements by over half their size. Either the equations do not describe them, or the "
         "first guesses are too far off, or task.noise must say that they are so noisy";
}

std::vector<int64_t> coefficient_fields(const FieldProblem& problem) {
  const Term& equations = *problem.equations.interior();
  size_t count = 0;  // One such as a_t = 0 only says what a field depends on.
  for (size_t i = 0; i < equations.residuals.size(); ++i)
    count += std::ranges::count(equations.slopes, i, &Term::Partial::residual) > 1 ? 1 : 0;
  std::vector<int64_t> all;
  for (int64_t field = 0; field < std::ssize(problem.space.fields); ++field) {
    const auto measures = [&](const Collocation::Site& site) {
      return site.term->slopes[0].by.index == field && are_many(site);
    };
    if (problem.has_noise() && count < problem.space.fields.size() && std::ranges::none_of(problem.measured, measures))
      all.push_back(field);
  }
  return all;
}

}  // namespace palmette::pde
