#include "domains/pde/search/restarts.h"

#include <ATen/ATen.h>

#include <map>
#include <numbers>
#include <set>

namespace palmette::pde {
namespace {

constexpr double kClearDeviance = 9;  // Three standard deviations.

at::Tensor times(const at::Tensor& unknowns, int64_t i, double factor) {
  at::Tensor changed = unknowns.clone();
  changed[i].mul_(factor);
  return changed;
}

}  // namespace

Restarts::Restarts(ForwardModel& model, const ForwardModel::Trial& fit, const at::Tensor& slopes,
                   const at::Tensor& guesses, Fit quality, double work)
    : model_(model),
      guesses_(guesses),
      quality_(quality),
      guessed_(model.solved_at(guesses)),  // However dear that is, the limit must allow it.
      fits_{fit},
      least_deviance_(deviance(fit)),
      most_work_(work),
      most_solutions_(model.solutions() + (quality == Fit::kGood ? 600 : 1500)),
      scans_left_(quality == Fit::kGood ? 0 : guesses.numel()) {
  if (guessed_.task) guessed_ratio_ = model_.nyquist_ratio(guessed_);
  if (guessed_ratio_ > 1) scans_left_ = guesses.numel();  // An alias may be meant.
  model_.limit_work(10);
  for (int64_t i = 0; quality == Fit::kPoor && i < guesses.numel(); ++i) starts_.push_back(times(fit.unknowns, i, -1));
  start_about(fit.unknowns);
  start_with_guessed_signs(fit.unknowns);
  start_turns_away(fit, slopes);
}

void Restarts::start_about(const at::Tensor& unknowns) {
  constexpr double kFar = 30;
  const int64_t count = unknowns.numel();
  swaps_.clear();  // They were those of a worse fit, and so were the aliases.
  has_tried_aliases_ = false;
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t j = 0; j < i; ++j) {
      const auto ratio = (unknowns[j] / unknowns[i]).abs().item<double>();
      if (std::abs(std::log10(ratio)) < 4) swaps_.push_back(times(times(unknowns, i, ratio), j, 1 / ratio));
    }
  }
  for (const double factor : {1 / kFar, kFar}) {
    for (int64_t i = 0; i < count; ++i) starts_.push_back(times(unknowns, i, factor));
  }
}

void Restarts::start_with_guessed_signs(const at::Tensor& unknowns) {
  for (int64_t i = 0; i < unknowns.numel(); ++i) {
    if ((unknowns[i] * guesses_[i]).item<double>() < 0) swaps_.push_back(times(unknowns, i, -1));
  }
}

bool Restarts::has_work_left() const { return model_.work() < most_work_ && model_.solutions() < most_solutions_; }

bool Restarts::step() {
  const auto descend_from = [&](std::deque<at::Tensor>& starts) {
    const at::Tensor start = starts.front();
    starts.pop_front();
    descend(model_.solved_at(start));
  };
  if (scans_left_ > 0) {
    quality_ == Fit::kStillPoor ? scan_misses(--scans_left_) : scan(--scans_left_);
  } else if (guessed_.task && (has_work_left() || swaps_.empty())) {
    descend(std::exchange(guessed_, {}));
  } else if (has_slips_left()) {
    --most_slips_;
    descend_from(slips_);
  } else if (!std::exchange(has_tried_aliases_, true)) {
    const ForwardModel::Trial fit = best_fits().front();
    const double ratio = model_.nyquist_ratio(fit);
    for (int64_t unknown = 0; unknown < guesses_.numel(); ++unknown) try_aliases(fit, ratio, unknown);
  } else {
    descend_from(!starts_.empty() && (has_work_left() || swaps_.empty()) ? starts_ : swaps_);
  }
  return has_rivals_left() || (!starts_.empty() && has_work_left());
}

// A frequency or an exponent fits only within a few percent. The golden ratio spreads the values evenly wherever the
// work cuts them off. An alias may hide the frequency that the measurements resolve, so each kind has its own best.
void Restarts::scan(int64_t unknown) {
  constexpr int kValues = 144;
  constexpr double kWidest = 12;
  const double most_work = std::lerp(model_.work(), most_work_, 1 / static_cast<double>(scans_left_ + 2));
  if (guesses_[unknown].item<double>() == 0) return;
  std::array<ForwardModel::Trial, 2> bests;
  for (int i = 1; i <= kValues && model_.work() < most_work; ++i) {
    const double place = 2 * std::fmod(i * std::numbers::phi, 1) - 1;
    ForwardModel::Trial trial = model_.solved_at(times(guesses_, unknown, std::pow(kWidest, place)));
    if (trial.task) keep_better(bests.at(model_.nyquist_ratio(trial) > 1 ? 1 : 0), trial);
  }
  for (ForwardModel::Trial& best : bests) descend(std::move(best));
}

// At a wrong frequency, a fit shrinks the amplitude until no frequency matters to it. So the change that a value makes
// is judged by its direction alone, as a periodogram does. The values lie closest about the first guess.
void Restarts::scan_misses(int64_t unknown) {
  constexpr int kValues = 233, kKept = 3;
  constexpr double kWidest = 12;
  const double most_work = std::lerp(model_.work(), most_work_, 1 / static_cast<double>(scans_left_ + 1));
  const ForwardModel::Trial fit = fits_.front();
  if (guesses_[unknown].item<double>() == 0 ||
      deviance(fit) - least_deviance_ > static_cast<double>(fit.misses.numel()))
    return;
  const at::Tensor deviations = deviations_of(fit), misses = fit.misses / deviations;
  std::multimap<double, ForwardModel::Trial> bests;  // By the cosine of the change with the misses.
  for (int i = 1; i <= kValues && model_.work() < most_work; ++i) {
    const double place = 2 * std::fmod(i * std::numbers::phi, 1) - 1;
    const at::Tensor values = fit.unknowns.clone();
    values[unknown].copy_(guesses_[unknown] * std::pow(kWidest, place * std::abs(place)));
    ForwardModel::Trial trial = model_.solved_at(values);
    if (!trial.task) continue;
    const auto cosine = at::cosine_similarity(trial.misses / deviations - misses, misses, 0).item<double>();
    if (cosine < 0) bests.emplace(cosine, std::move(trial));
    if (bests.size() > kKept) bests.erase(std::prev(bests.end()));
  }
  for (auto& [cosine, best] : bests) descend(with_others_fitted(std::move(best), unknown));
}

// In units of Nyquist's limit, the aliases of r are 2 m + r and 2 m - r, which is one between each two whole numbers.
// Every second one reverses the phase, which the other unknowns may be unable to follow.
// The frequency is taken to go as some power of the unknown, and is known only to a few percent.
void Restarts::try_aliases(const ForwardModel::Trial& fit, double ratio, int64_t unknown) {
  constexpr double kProbe = 1.5, kStep = 1.015;
  constexpr double kCoarse = 0.25;  // Eight measurements in a swing. With more, an alias is over seven times as fast.
  if (!(std::max(ratio, guessed_ratio_) > kCoarse) || !std::isfinite(ratio)) return;
  const double folded = std::abs(std::remainder(ratio, 2));
  const auto ratio_at = [&](const at::Tensor& unknowns) {
    const ForwardModel::Trial trial = model_.solved_at(unknowns);
    return trial.task ? model_.nyquist_ratio(trial) : NAN;
  };
  const double power = std::log(ratio_at(times(fit.unknowns, unknown, kProbe)) / ratio) / std::log(kProbe);
  if (!(std::abs(power) > 0.2)) return;
  const double guessed = std::floor(guessed_ratio_);
  for (const double band : std::set{0.0, std::max(guessed - 1, 0.0), guessed, guessed + 1, guessed + 2}) {
    if (band == std::floor(ratio)) continue;
    const double alias = std::fmod(band, 2) == 0 ? band + folded : band + 1 - folded;
    const at::Tensor near = times(fit.unknowns, unknown, std::pow(alias / ratio, 1 / power));
    const double correction = alias / ratio_at(near);
    ForwardModel::Trial best;
    for (int i = -3; i <= 3 && std::isfinite(correction); ++i)
      keep_better(best, model_.solved_at(times(near, unknown, std::pow(correction * std::pow(kStep, i), 1 / power))));
    descend(with_others_fitted(std::move(best), unknown));
  }
}

// Another frequency may need another amplitude. Until it has that, a step in its frequency overshoots.
ForwardModel::Trial Restarts::with_others_fitted(ForwardModel::Trial trial, int64_t fixed) {
  constexpr int kSteps = 3;
  for (int step = 0; step < kSteps && guesses_.numel() > 1 && trial.task; ++step) {
    if (deviance(trial) < least_deviance_ + kClearDeviance) break;
    const at::Tensor deviations = deviations_of(trial), jacobian = model_.rough_jacobian(trial, deviations);
    jacobian.select(1, fixed).zero_();
    if (!jacobian.isfinite().all().item<bool>() || !jacobian.any().item<bool>()) break;
    ForwardModel::Trial next = model_.improved(trial, jacobian, deviations);
    if (!next.task) break;
    trial = std::move(next);
  }
  return trial;
}

// An unknown that sets a frequency turns the measured swings by a phase, which is their slope by its logarithm over
// their size. A fit that is whole turns off is a minimum of its own.
void Restarts::start_turns_away(const ForwardModel::Trial& fit, const at::Tensor& slopes) {
  constexpr double kLeastPhase = 8;
  const at::Tensor phases = slopes.norm(2, {0}) / model_.scatter.sizes().norm();
  for (int64_t i = 0; i < phases.numel(); ++i) {
    const auto phase = phases[i].item<double>();
    if (!(phase > kLeastPhase)) continue;
    same_fit_ = std::min(same_fit_, 1 / phase);
    for (const double turns : {0.75, -0.75, 1.25, -1.25})
      slips_.push_back(times(fit.unknowns, i, std::exp(2 * std::numbers::pi * turns / phase)));
  }
}

void Restarts::keep_better(ForwardModel::Trial& best, const ForwardModel::Trial& trial) const {
  if (trial.task && deviance(trial) < (best.task ? deviance(best) : INFINITY)) best = trial;
}

void Restarts::descend(ForwardModel::Trial trial) {
  constexpr int kMostSteps = 20;
  for (int steps = 0; trial.task && trial.misses.isfinite().all().item<bool>(); ++steps) {
    const double own = deviance(trial);
    const auto leads_to = [&](const ForwardModel::Trial& known) {
      return model_.distances(known.unknowns, trial.unknowns).max().item<double>() < same_fit_ &&
             own > deviance(known) - kClearDeviance;
    };
    if (std::ranges::any_of(fits_, leads_to)) return;
    const at::Tensor deviations = deviations_of(trial), misses = trial.misses / deviations;
    const at::Tensor jacobian = model_.rough_jacobian(trial, deviations);
    if (!jacobian.isfinite().all().item<bool>()) return;
    const auto gain =
        jacobian.mv(jacobian.pinverse(ForwardModel::kLeastSingular).mv(misses)).square().sum().item<double>();
    const bool has_settled = gain < std::max(0.1, 0.02 * (own - least_deviance_));
    ForwardModel::Trial next =
        has_settled || steps == kMostSteps ? ForwardModel::Trial{} : model_.improved(trial, jacobian, deviations);
    if (next.task) {
      trial = std::move(next);
      continue;
    }
    if (own < least_deviance_ - kClearDeviance) start_about(trial.unknowns);
    if (own < least_deviance_ + kClearDeviance) start_with_guessed_signs(trial.unknowns);
    if (own < least_deviance_) slips_.clear();
    if (own < least_deviance_ + kClearDeviance / 3) start_turns_away(trial, jacobian * deviations.unsqueeze(1));
    least_deviance_ = std::min(least_deviance_, own);
    fits_.push_back(std::move(trial));
    return;
  }
}

std::vector<ForwardModel::Trial> Restarts::best_fits() const {
  std::vector<ForwardModel::Trial> best;
  std::ranges::copy_if(fits_, std::back_inserter(best), [&](const ForwardModel::Trial& fit) {
    return deviance(fit) <= least_deviance_ + kClearDeviance;
  });
  std::ranges::stable_sort(best, {}, [&](const ForwardModel::Trial& fit) {
    return model_.distances(guesses_, fit.unknowns).norm().item<double>();
  });
  return best;
}

bool Restarts::is_clearly_worse(const ForwardModel::Trial& fit, const ForwardModel::Trial& other) const {
  return deviance(fit) > deviance(other) + kClearDeviance;
}

// Fits do not differ by what is within the forward solutions' own error.
at::Tensor Restarts::deviations_of(const ForwardModel::Trial& trial) const {
  return model_.scatter.deviations(trial.misses).maximum(std::max(1e-6, 3 * model_.error()) * model_.scatter.sizes());
}

double Restarts::deviance(const ForwardModel::Trial& trial) const {
  const at::Tensor deviations = deviations_of(trial);
  return (2 * deviations.log() + (trial.misses / deviations).square()).sum().item<double>();
}

}  // namespace palmette::pde
