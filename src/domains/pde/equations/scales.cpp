#include "domains/pde/equations/scales.h"

#include <ATen/ATen.h>

namespace palmette::pde {
namespace {

constexpr int64_t kProbePoints = 256;

/// The root mean square of the finite entries.
double typical(const at::Tensor& x) {
  const at::Tensor finite = x.nan_to_num(0, 0, 0);
  const auto largest = finite.abs().max().item<double>();
  return largest > 0 ? largest * std::sqrt((finite / largest).square().mean().item<double>()) : 0;
}

/// A site's residuals where every field is at its centre, and their slopes where each is of its usual size.
class Balance {
 public:
  Balance(const Space& space, const Collocation::Site& site, const Scales& scales, const Functions& functions)
      : space_(space),
        term_(*site.term),
        set_(site.set.slice(0, kProbePoints)),
        scales_(scales),
        functions_(functions) {}

  [[nodiscard]] at::Tensor at_centres(const Expression& e) const { return value(e, 0); }

  /// The size of a residual's terms in each field and unknown, for each unit of that one's size.
  [[nodiscard]] std::vector<double> responses(size_t residual) const {
    constexpr double kUsual = 0.7;
    const Scales unit{scales_.centres, std::vector<double>(scales_.sizes.size(), 1)};
    std::vector<double> all(scales_.sizes.size());
    for (const Term::Partial& p : term_.slopes) {
      if (p.residual == residual)
        all[unit.place_of(p.by)] += typical(value(p.value, kUsual)) * unit.size_of(p.by, space_.geometry().lengths());
    }
    return all;
  }

 private:
  [[nodiscard]] at::Tensor value(const Expression& e, double share) const {
    return Evaluator()(e, [&](const Symbol& s) {
      if (!symbol(s)->fitted) return functions_.lookup(s, set_);
      if (s.kind == Symbol::Kind::kUnknown) return at::scalar_tensor(space_.guesses[s.index], at::kDouble);
      const double centre = ops::order_of(s.derivative) == 0 ? scales_.centres[s.index] : 0;
      return at::scalar_tensor(centre + share * scales_.size_of(s, space_.geometry().lengths()), at::kDouble);
    });
  }

  const Space& space_;
  const Term& term_;
  PointSet set_;
  const Scales& scales_;
  const Functions& functions_;
};

/// Each field's mean over the values that conditions and measurements give it.
std::vector<Mean> given_means(const Space& space, std::span<const Collocation::Site> conditions, const Scales& zero,
                              const Functions& functions) {
  std::vector<Mean> means(space.fields.size());
  for (const Collocation::Site& site : conditions) {
    const Balance balance(space, site, zero, functions);
    for (const Term::Partial& p : site.term->slopes) {
      const auto is_fitted = [](const Symbol& s) { return symbol(s)->fitted; };
      const Expression& residual = site.term->residuals[p.residual];
      if (p.by != Symbol{Symbol::Kind::kField, p.by.index} || p.value->fitted ||
          std::ranges::count_if(symbols_in(residual), is_fitted) > 1)
        continue;
      const auto mean = -(balance.at_centres(residual) / balance.at_centres(p.value)).nanmean().item<double>();
      if (std::isfinite(mean)) means[p.by.index] = {means[p.by.index].sum + mean, means[p.by.index].count + 1};
    }
  }
  return means;
}

/// The positive level at which a term that is flat at zero, as radiation's T^4 is, matches the rest of its residual.
/// Without such a term it is 0. From zero, Newton's method would stand still or find the negative root.
double balancing_level(const Space& space, const Equations::Sites& sites, const Scales& scales, int64_t field,
                       const Functions& functions) {
  const Symbol own{Symbol::Kind::kField, field};
  for (const Collocation::Site& site : sites) {
    const Balance at_zero(space, site, scales, functions);
    for (const Term::Partial& p : site.term->slopes) {
      if (p.by != own || !symbols_in(p.value).contains(own)) continue;
      const Expression& residual = site.term->residuals[p.residual];
      const at::Tensor rest = at_zero.at_centres(residual);
      const double load = typical(rest) + at_zero.responses(p.residual)[field] * scales.sizes[field];
      Scales raised = scales;
      const Balance there(space, site, raised, functions);
      double& level = raised.centres[field] = 1e-3 * scales.sizes[field];
      for (int turn = 0; turn < 80 && typical(there.at_centres(residual) - rest) < load; ++turn) level *= 1.5;
      if (typical(there.at_centres(residual) - rest) >= load &&
          typical(there.at_centres(p.value)) > 10 * typical(at_zero.at_centres(p.value)))
        return level;
    }
  }
  return 0;
}

/// The size at which a field balances the sources and the `settled` fields, or 0 if nothing drives it. A condition
/// fixes a size, so the largest counts. Of the equations, the one that answers most strongly to the field bounds it.
/// Unless `by_any`, only those that differentiate it count, if there are such.
double balancing_size(const Space& space, const Equations::Sites& sites, bool has_interior, const Scales& scales,
                      const std::vector<bool>& settled, int64_t field, const Functions& functions, bool by_any) {
  Scales without = scales;  // What drives it cannot depend on it.
  without.sizes[field] = 0;
  double by_conditions = 0, by_equations = INFINITY;
  for (const Collocation::Site& site : sites) {
    const Balance balance(space, site, scales, functions), drive(space, site, without, functions);
    const auto differentiates = [&](const Term::Partial& p) {
      return p.by.kind == Symbol::Kind::kField && p.by.index == field && ops::order_of(p.by.derivative) > 0;
    };
    for (size_t i = 0; i < site.term->residuals.size(); ++i) {
      const std::vector<double> others = drive.responses(i);
      double load = typical(balance.at_centres(site.term->residuals[i]));
      for (size_t other = 0; other < settled.size(); ++other)
        load += settled[other] ? others[other] * scales.sizes[other] : 0;
      // An exponential answers far less strongly on one side of its centre.
      const double size = load / std::max(balance.responses(i)[field], others[field]);
      if (!std::isnormal(size)) continue;
      if (!has_interior || &site != sites.data()) {
        by_conditions = std::max(by_conditions, size);
      } else if (by_any || std::ranges::none_of(site.term->slopes, differentiates) ||
                 std::ranges::any_of(site.term->slopes,
                                     [&](const Term::Partial& p) { return p.residual == i && differentiates(p); })) {
        by_equations = std::min(by_equations, size);
      }
    }
  }
  return std::max(by_conditions, std::isfinite(by_equations) ? by_equations : 0);
}

bool is_near(double size, double least, double most) { return size >= least && size <= most; }

}  // namespace

double Scales::size_of(const Symbol& s, const std::vector<double>& lengths) const {
  double size = sizes[place_of(s)];
  for (size_t axis = 0; axis < lengths.size(); ++axis) size /= std::pow(lengths[axis], s.derivative[axis]);
  return size;
}

Scales balanced_scales(const Space& space, const Equations::Sites& sites, bool has_interior,
                       const Functions& functions) {
  const size_t fields = space.fields.size();
  Scales scales{std::vector<double>(fields), std::vector<double>(fields)};
  for (const double guess : space.guesses) scales.sizes.push_back(guess != 0 ? std::abs(guess) : 1);
  const std::vector<Mean> given = given_means(space, std::span(sites).subspan(has_interior ? 1 : 0), scales, functions);
  for (const Mean& mean : given) scales.means.push_back(mean.sum / std::max(1.0, mean.count));
  scales.centres = scales.means;
  const auto settle = [&](size_t field, std::vector<bool> others, bool by_any = false) {
    others[field] = false;
    double& size = scales.sizes[field];
    for (int turn = 0; turn < 12; ++turn) {  // In a nonlinear equation the answer depends on the size itself.
      const double next =
          balancing_size(space, sites, has_interior, scales, others, static_cast<int64_t>(field), functions, by_any);
      if (next == 0 || is_near(size / next, 0.7, 1.4)) break;
      size = size > 0 && turn > 0 ? std::sqrt(size * next) : next;
    }
    return size > 0;
  };
  // First the fields that sources drive, and then those that only others drive. Those are settled again at the end.
  std::vector<bool> settled(fields), driven;
  for (std::vector<bool> before; settled != before;) {
    before = settled;
    for (size_t field = 0; field < fields; ++field) settled[field] = before[field] || settle(field, before);
    if (driven.empty()) driven = settled;
  }
  for (size_t field = 0; field < fields; ++field) {
    if (!driven[field]) settle(field, settled, /*by_any=*/!settled[field]);  // A flux follows from its definition.
  }
  for (size_t field = 0; field < fields; ++field) {
    if (has_interior && given[field].count == 0 && scales.sizes[field] > 0)
      scales.centres[field] = scales.means[field] =
          balancing_level(space, sites, scales, static_cast<int64_t>(field), functions);
  }
  for (size_t field = 0; field < fields; ++field) {
    double &centre = scales.centres[field], &size = scales.sizes[field];
    if (size == 0 || std::abs(centre) < 3 * size) size = std::hypot(size, std::exchange(centre, 0));
    if (size == 0) size = 1;
  }
  return scales;
}

Scales rounded(Scales scales) {
  for (size_t i = 0; i < scales.sizes.size(); ++i) {
    const bool centred = i < scales.centres.size() && scales.centres[i] != 0;
    if (!centred && is_near(scales.sizes[i], 0.05, 10)) scales.sizes[i] = 1;
  }
  return scales;
}

TermPtr scaled_term(const Space& space, const Collocation::Site& site, bool interior, const Scales& scales,
                    const Functions& functions) {
  constexpr double kUnitEquation = 4;  // The size of u_xx on [0, 1].
  const Balance balance(space, site, scales, functions);
  Expressions residuals = site.term->residuals;
  for (size_t i = 0; i < residuals.size(); ++i) {
    const std::vector<double> responses = balance.responses(i);
    const double size = std::inner_product(responses.begin(), responses.end(), scales.sizes.begin(), 0.0) /
                        (interior ? kUnitEquation : 1);
    if (std::isnormal(size) && !is_near(size, 0.1, 10)) residuals[i] = call("*", {number(1 / size), residuals[i]});
  }
  if (residuals == site.term->residuals) return site.term;
  return std::make_shared<Term>(site.term->names, residuals, site.term->weight);
}

}  // namespace palmette::pde
