// One series cannot follow a step at the boundary, or a long time, and would then bend the unknowns to make up for
// that. Here every method for a forward problem serves. A descent finds one fit, restarts look for others, and a second
// descent refines the one that is chosen.
#include "domains/pde/search/forward_fit.h"

#include <ATen/ATen.h>

#include <numbers>

#include "domains/pde/search/restarts.h"
#include "domains/pde/search/with_unknowns.h"

namespace palmette::pde {
namespace {

std::vector<double> listed(const at::Tensor& numbers) {
  const at::Tensor dense = numbers.contiguous();
  return {dense.const_data_ptr<double>(), dense.const_data_ptr<double>() + dense.numel()};
}

double relative_distance(const std::vector<double>& from, const std::vector<double>& to) {
  return (at::tensor(to) / at::tensor(from) - 1).norm().item<double>();
}

class ForwardFit final : public Attempt {
 public:
  /// It starts from the unknowns of `own` if that `is_near` the solution, and otherwise from their first guesses.
  ForwardFit(std::shared_ptr<FittedFields> own, TaskSetup setup, bool is_near, double work)
      : model_(own->posed(), std::move(setup),
               at::tensor(is_near ? own->unknowns() : own->posed().space.guesses, at::kDouble), is_near, work / 20),
        allowed_(work),
        guesses_(at::tensor(own->posed().space.guesses, at::kDouble)) {
    model_.require_determined();
    fields = std::move(own);
    fields->adopt(nullptr);
    title = "a forward solution for each value of the unknowns";
  }

  bool step() override {
    if (!fit_.task) fit_ = model_.next_method(model_.start(), fields->accuracy());
    if (!fit_.task) return false;
    if (!restarts_) return descend() || change_method() || begin_restarts();
    if (has_chosen_) return descend() || restart_again();
    if (restarts_->step() && work() <= allowed_) return true;
    equals_ = restarts_->best_fits();
    const auto is_first = [&](const Trial& other) { return other.task == fit_.task; };
    const bool stays = std::ranges::any_of(equals_, is_first) && !differs(equals_.front());  // It is refined already.
    if (!stays) {
      fit_ = equals_.front();
      steps_ = 0;
      estimate_ = {.error = 1, .worst = estimate_.worst, .error_bars = listed(fit_.unknowns.abs())};
      model_.limit_work(INFINITY);
    }
    std::erase_if(equals_, is_first);
    has_chosen_ = true;
    adopt();
    return !stays || restart_again();
  }

  [[nodiscard]] bool has_solution() const override { return fields->expansion() != nullptr; }
  [[nodiscard]] double work() const override { return model_.work(); }

 private:
  using Trial = ForwardModel::Trial;

  /// Adopts the fit in hand, and returns whether it has then found a better one, or a likelier form of the noise.
  bool descend() {
    constexpr int kMostSteps = 25;
    const at::Tensor deviations = model_.scatter.deviations(fit_.misses);
    const auto [jacobian, of_fields] = model_.jacobians(fit_, deviations);
    if (!jacobian.isfinite().all().item<bool>()) return false;
    slopes_ = jacobian * deviations.unsqueeze(1);
    const at::Tensor inverse = jacobian.pinverse(ForwardModel::kLeastSingular);
    estimate_ = estimate_of(jacobian, of_fields, inverse, deviations);
    const at::Tensor gains = of_fields.square().mean(1).sqrt() / model_.fields_of(fit_).std(1, true, true);
    sets_frequency_ = (gains > 2).any(0);
    if (may_be_an_alias()) {
      estimate_.doubt =
          "it swings faster than they were taken, so other frequencies fit them too. Measure more often, or give "
          "first guesses within 5% of the values that you mean";
    }
    adopt();
    const at::Tensor change = inverse.mv(fit_.misses / deviations);
    const bool has_settled = (change.abs() <= (0.1 * inverse.norm(2, {1})).clamp_max(3e-5)).all().item<bool>();
    if (++steps_ == kMostSteps || work() > allowed_) return false;
    Trial next = has_settled ? Trial{} : model_.improved(fit_, jacobian, deviations);
    if (!next.task) return model_.scatter.choose(fit_.misses, slopes_);
    fit_ = std::move(next);
    return true;
  }

  /// The unknowns may have moved to where the method fails, as explicit steps do once diffusion is fast.
  bool change_method() {
    if (work() > allowed_ || fit_.task->estimate([] {}).reported() <= fields->accuracy() / 3) return false;
    Trial better = model_.next_method(fit_.unknowns, fields->accuracy());
    if (!better.task) return false;
    fit_ = std::move(better);
    steps_ = 0;
    return true;
  }

  /// Whether the fit is undersampled, at a frequency that an unknown sets and that its first guess does not vouch for.
  [[nodiscard]] bool may_be_an_alias() const {
    const at::Tensor is_free = sets_frequency_ & (model_.distances(guesses_, fit_.unknowns) > 0.05);
    return is_free.any().item<bool>() && model_.nyquist_ratio(fit_) > 1;
  }

  /// Restarts get twice the work so far and some seconds, or far more after a poor fit.
  bool begin_restarts() {
    if (!has_solution() || work() > allowed_) return false;
    const bool is_poor =
        fields->misses_measurements() || !estimate_.determined || estimate_.error > 0.1 || !estimate_.doubt.empty();
    const double most = std::min(allowed_, is_poor ? 10 * work() + 1e12 : 3 * work() + 2e11);
    if (is_poor) model_.scatter.make_even();  // Its misses were not noise.
    restarts_ = std::make_unique<Restarts>(model_, fit_, slopes_, guesses_,
                                           is_poor ? Restarts::Fit::kPoor : Restarts::Fit::kGood, most);
    return true;
  }

  bool restart_again() {
    if (!fields->misses_measurements() || work() > allowed_ || std::exchange(is_second_round_, true)) return false;
    model_.scatter.make_even();
    restarts_ = std::make_unique<Restarts>(model_, fit_, slopes_, guesses_, Restarts::Fit::kStillPoor,
                                           std::min(allowed_, 3 * work() + 1e12));
    equals_.clear();
    has_chosen_ = false;
    return true;
  }

  /// Which of some other values lie beyond both the error bars and the accuracy.
  [[nodiscard]] at::Tensor where_it_differs(const Trial& other) const {
    const at::Tensor bars = at::tensor(estimate_.error_bars, at::kDouble) / model_.units(fit_.unknowns);
    return model_.distances(fit_.unknowns, other.unknowns) > 4 * bars.clamp_min(fields->accuracy());
  }

  [[nodiscard]] bool differs(const Trial& other) const { return where_it_differs(other).any().item<bool>(); }

  [[nodiscard]] bool has_same_fields(const Trial& other) const {
    const at::Tensor own = model_.fields_of(fit_);
    const at::Tensor variations = (own - own.mean(1, true)).norm(2, {1});  // A ripple may ride on a far larger level.
    return ((model_.fields_of(other) - own).norm(2, {1}) <= 3 * fields->accuracy() * variations).all().item<bool>();
  }

  /// Whether the other values are this fit with whole turns added to a phase, in radians or degrees.
  [[nodiscard]] bool is_whole_turns_away(const Trial& other) const {
    const at::Tensor gaps = (other.unknowns - fit_.unknowns).masked_select(where_it_differs(other));
    const auto are_whole = [](const at::Tensor& turns) {
      return ((turns - turns.round()).abs() < 0.01) & (turns.round() != 0);
    };
    return (are_whole(gaps / (2 * std::numbers::pi)) | are_whole(gaps / 360)).all().item<bool>() &&
           has_same_fields(other);
  }

  /// Whether the first guesses are far nearer to the fit than to one that is as good. Their order tells two rates
  /// apart, but some alias lies near any guess of a frequency. So against one that is under four times as fast, the
  /// guess must all but name the fit.
  [[nodiscard]] bool is_meant_rather_than(const Trial& rival) const {
    const at::Tensor apart = where_it_differs(rival);  // The guesses of the others favour neither.
    const auto from_guesses = [&](const Trial& to) {
      return model_.distances(guesses_, to.unknowns).masked_select(apart).norm().item<double>();
    };
    const bool is_a_near_alias = (apart & sets_frequency_).any().item<bool>() && !has_same_fields(rival) &&
                                 model_.nyquist_ratio(rival) <= 4 * model_.nyquist_ratio(fit_);
    return (is_a_near_alias ? 20 : 3) * from_guesses(fit_) < from_guesses(rival);
  }

  void adopt() {
    ErrorEstimate found = estimate_;
    if (!has_chosen_ || restarts_->has_rivals_left()) found.doubt = kUntriedValues;
    for (const Trial& other : equals_) {
      if (!found.determined || !differs(other) || restarts_->is_clearly_worse(other, fit_) ||
          is_whole_turns_away(other))
        continue;
      found.determined = is_meant_rather_than(other);
      if (found.rival.empty() || !found.determined) found.rival = listed(other.unknowns);
    }
    fields->adopt(std::make_shared<WithUnknowns>(fit_.task->expansion(), fit_.unknowns), found);
  }

  /// By how much Student's t widens two standard errors, if a scatter of few measurements stands in for their noise.
  [[nodiscard]] double widening() const {
    const auto freedom = static_cast<double>(fit_.misses.numel() - guesses_.numel());
    const bool is_given = std::ranges::min(fields->posed().noise) > 0;
    return is_given || freedom < 1 ? 1 : 1 + 1.25 / freedom + 1.53 / std::pow(freedom, 2) + 2.7 / std::pow(freedom, 4);
  }

  /// `inverse` takes the misses, in units of their deviations, to the unknowns. The noise passes through those into the
  /// fields, and grows in a forecast. The forward solution's own error counts as if it all pushed an unknown one way.
  [[nodiscard]] ErrorEstimate estimate_of(const at::Tensor& jacobian, const at::Tensor& of_fields,
                                          const at::Tensor& inverse, const at::Tensor& deviations) const {
    constexpr int64_t kManyMeasurements = 50;
    const Space& space = fields->posed().space;
    ErrorEstimate found = fit_.task->estimate([] {});
    const at::Tensor misses = fit_.misses / deviations, units = model_.units(fit_.unknowns);
    const at::Tensor sizes = model_.fields_of(fit_).norm(2, {1}).clamp_min(1e-300);
    // Of the unknowns and then the fields, for the covariance R R^T.
    const auto spreads = [&](const at::Tensor& root) {
      const at::Tensor squares = (of_fields.matmul(root.mm(root.t())) * of_fields).sum({1, 2}).clamp_min(0);
      return at::cat({root.norm(2, {1}) * units, squares.sqrt() / sizes});
    };
    // Another form of noise counts if it gives clearly more. With many measurements, so does the sandwich estimate
    // (White 1980).
    const at::Tensor own = spreads(inverse);
    at::Tensor most = own;
    for (const at::Tensor& other : model_.scatter.plausible_deviations(fit_.misses, jacobian * deviations.unsqueeze(1)))
      most = most.maximum(spreads(inverse * other / deviations));
    at::Tensor all = at::where(most > 1.3 * own, most, own);
    if (misses.numel() >= kManyMeasurements) all = all.maximum(spreads(inverse * misses));
    const at::Tensor noise = all.slice(0, 0, units.numel()), in_fields = all.slice(0, units.numel());
    const at::Tensor bars = noise.hypot(noise * found.error * (model_.scatter.sizes() / deviations).norm())
                                .hypot(inverse.mv(misses) * units);
    const auto shares = [&](const at::Tensor& spread) {
      return at::cat({(spread / fit_.unknowns.abs()).nan_to_num(1, 1), in_fields}) * widening();
    };
    const at::Tensor errors = shares(bars), freedoms = 1 - inverse.mm(jacobian).diagonal();
    const bool determined = freedoms.max().item<double>() < 0.01;
    const auto worst = (determined ? errors : freedoms).argmax().item<int64_t>();
    found.error_bars = listed(bars);
    found.determined &= determined;
    if (determined && errors[worst].item<double>() <= found.error) return found;
    found.error = errors[worst].item<double>();
    found.noise = shares(noise)[worst].item<double>();
    found.worst = worst < guesses_.numel() ? space.unknowns[worst] : space.fields[worst - guesses_.numel()];
    return found;
  }

  ForwardModel model_;
  double allowed_;
  at::Tensor guesses_;
  int steps_ = 0;
  Trial fit_;
  at::Tensor slopes_;  // Of its misses.
  /// Marks the unknowns that shift every later swing, and so change a field by many times their own change.
  at::Tensor sets_frequency_ = at::zeros({1}, at::kBool);
  ErrorEstimate estimate_;  // Of that fit, as if there were no other.
  std::unique_ptr<Restarts> restarts_;
  bool is_second_round_ = false;
  bool has_chosen_ = false;    // Among the restarts' fits.
  std::vector<Trial> equals_;  // The others that fit as well.
};

std::unique_ptr<Attempt> make_fit(std::shared_ptr<FittedFields> fields, const TaskSetup& setup, bool is_near,
                                  double work) {
  const FieldProblem problem = fields->posed();
  if (!fields->fits_unknowns() || problem.equations.interior()->residuals.size() < problem.space.fields.size())
    return nullptr;
  try {
    return std::make_unique<ForwardFit>(std::move(fields), setup, is_near, work);
  } catch (const InputError&) {
    return nullptr;
  }
}

}  // namespace

std::unique_ptr<Attempt> make_forward_fit(std::shared_ptr<FittedFields> fields, const TaskSetup& setup, double work) {
  const bool is_near = fields->expansion() != nullptr;
  return make_fit(std::move(fields), setup, is_near, work);
}

ErrorEstimate checked_by_forward_fit(const FittedFields& network, const TaskSetup& setup, ErrorEstimate found,
                                     const std::function<void()>& heartbeat) {
  const auto fit = make_fit(std::make_shared<FittedFields>(network), setup, /*is_near=*/true, kWorkInAll / 2);
  while (fit && fit->step()) heartbeat();
  if (!fit || !fit->has_solution()) return found;
  ErrorEstimate checked = fit->fields->estimate(heartbeat);
  const std::vector<double> own = network.unknowns(), best = fit->fields->unknowns();
  if (!checked.determined) {
    if (!checked.rival.empty() && relative_distance(own, checked.rival) < relative_distance(own, best))
      checked.rival = best;
    return checked;
  }
  for (size_t i = 0; i < own.size(); ++i) {
    checked.error_bars[i] = std::hypot(checked.error_bars[i], own[i] - best[i]);
    if (const double share = checked.error_bars[i] / std::abs(best[i]); share > checked.error) {
      checked.error = share;
      checked.worst = network.posed().space.unknowns[i];
    }
  }
  if (found.error > checked.error)
    std::tie(checked.error, checked.noise, checked.worst) = std::tie(found.error, found.noise, found.worst);
  checked.term = found.term;
  return checked;
}

}  // namespace palmette::pde
