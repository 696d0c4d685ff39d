#include "domains/pde/equations/singular_ends.h"

#include <ATen/ATen.h>

namespace palmette::pde {

// The factors a of a derivative and b of the one below it give the length |a / b|, which is r for u_rr + u_r / r. It is
// taken at an end and well inside, for constant fields.
std::map<double, double> singular_ends(const Term& equations, const Geometry& geometry, int64_t axis) {
  const double low = geometry.lower[axis], high = geometry.upper[axis];
  const at::Tensor places = at::tensor({low, high, (low + high) / 2}, at::kDouble);
  const auto along = [&](const Expression& factor) {
    const auto lookup = [&](const Symbol& s) {
      if (s.kind != Symbol::Kind::kCoordinate) return at::full_like(places, ops::order_of(s.derivative) == 0 ? 1 : 0);
      return s.index == axis ? places
                             : at::full_like(places, std::lerp(geometry.lower[s.index], geometry.upper[s.index], 0.57));
    };
    return Evaluator()(factor, lookup).expand_as(places);
  };
  std::map<double, double> found;
  for (const Term::Partial& a : equations.slopes) {
    Symbol below = a.by;
    --below.derivative[axis];
    for (const Term::Partial& b : equations.slopes) {
      if (b.residual != a.residual || b.by != below) continue;
      const at::Tensor lengths = (along(a.value) / along(b.value)).abs() / (high - low);
      for (const int64_t end : {0, 1}) {
        const auto own = lengths[end].item<double>();
        if (own > 1e-13 && own < 1e-3 && lengths[2].item<double>() > 100 * own)
          found[end == 0 ? low : high] = own * (high - low);
      }
    }
  }
  return found;
}

}  // namespace palmette::pde
