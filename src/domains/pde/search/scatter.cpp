// Under even weights the largest values decide the fit, and their misses hide their noise. So each form is judged by
// its own best fit, linearised, and by the restricted likelihood (Patterson and Thompson 1971).
#include "domains/pde/search/scatter.h"

#include <ATen/ATen.h>

namespace palmette::pde {
namespace {

at::Tensor values_of(const Collocation::Site& site) { return site.set.given[site.term->slopes[0].by.index]; }

}  // namespace

at::Tensor Scatter::sizes() const {
  std::vector<at::Tensor> all;
  for (const Collocation::Site& site : problem_.measured)
    all.push_back(values_of(site).square().mean().sqrt().expand({site.set.size()}));
  return at::cat(all);
}

at::Tensor Scatter::deviations(const at::Tensor& misses, const at::Tensor& rest, double floor) const {
  const auto count = static_cast<double>(misses.numel());
  const double freedom = std::max(1.0, count - static_cast<double>(problem_.space.unknowns.size()));
  std::vector<at::Tensor> all;
  for (int64_t first = 0; const Collocation::Site& site : problem_.measured) {
    const auto own = [&](const at::Tensor& x) { return x.narrow(0, first, site.set.size()); };
    const double noise = problem_.noise[all.size()];
    const at::Tensor fitted = (own(misses) + values_of(site)).abs();
    const at::Tensor shape =
        noise > 0 ? at::ones_like(fitted) : ((fitted / (floor * fitted.max() + 1e-300)).square() + 1).sqrt();
    all.push_back(shape * ((own(rest) / shape).square().mean() * count / freedom).sqrt().clamp_min(noise));
    first += site.set.size();
  }
  return at::cat(all).maximum(1e-9 * sizes() + 1e-300);
}

std::vector<Scatter::Form> Scatter::plausible_forms(const at::Tensor& misses, const at::Tensor& slopes) const {
  constexpr double kPlausible = 4, kLeastSingular = 1e-7;  // The first is two standard deviations.
  if (misses.numel() <= slopes.size(1)) return {};
  const at::Tensor informs = misses.abs() > 1e-9 * sizes();  // An initial value may be met exactly.
  std::vector<Form> all;
  for (const double floor : {kEven, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4}) {
    const at::Tensor first = deviations(misses, misses, floor);
    const at::Tensor rest =
        misses - slopes.mv((slopes / first.unsqueeze(1)).pinverse(kLeastSingular).mv(misses / first));
    const at::Tensor own = deviations(misses, rest, floor), singular = at::linalg_svdvals(slopes / own.unsqueeze(1));
    const at::Tensor deviance = ((2 * own.log() + (rest / own).square()) * informs).sum() +
                                2 * singular.maximum(kLeastSingular * singular[0]).log().sum();
    all.push_back({floor, own, deviance.nan_to_num(1e300, 1e300, 1e300).item<double>()});
  }
  std::ranges::stable_sort(all, {}, &Form::deviance);
  std::erase_if(all, [least = all[0].deviance](const Form& form) { return form.deviance > least + kPlausible; });
  return all;
}

std::vector<at::Tensor> Scatter::plausible_deviations(const at::Tensor& misses, const at::Tensor& slopes) const {
  std::vector<at::Tensor> all;
  for (const Form& form : plausible_forms(misses, slopes)) all.push_back(form.deviations);
  return all;
}

bool Scatter::choose(const at::Tensor& misses, const at::Tensor& slopes) {
  const std::vector<Form> forms = plausible_forms(misses, slopes);
  if (forms.empty() || std::ranges::count(forms, floor_, &Form::floor) > 0) return false;
  floor_ = forms[0].floor;
  return true;
}

}  // namespace palmette::pde
