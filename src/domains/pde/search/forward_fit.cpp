// One series cannot follow a step at the boundary, or a long time, and would then bend the unknowns to make up for
// that. Here every method for a forward problem serves. Gauss-Newton moves the logarithms of the unknowns, with central
// differences for the Jacobian.
#include "domains/pde/search/forward_fit.h"

#include <ATen/ATen.h>

#include "domains/pde/search/with_unknowns.h"

namespace palmette::pde {
namespace {

/// The setup of the problem in which the unknowns are constants.
TaskSetup forward_setup(TaskSetup setup, const Space& space, const at::Tensor& values) {
  setup.sink = [](const Event&) {};
  for (const char* key : {"measurements", "measurement_weight", "noise", "reference", "allow_overlap", "exact"})
    setup.settings.erase(fmt::format("task.{}", key));
  for (int64_t i = 0; const std::string& name : space.unknowns) {
    setup.settings.erase("task.unknowns." + name);
    setup.settings["task.constants." + name] = fmt::format("{}", values[i++].item<double>());
  }
  return setup;
}

class ForwardFit final : public Attempt {
 public:
  ForwardFit(std::shared_ptr<FittedFields> own, TaskSetup setup, const training::TrainPlan& plan, double work)
      : problem_(own->posed()),
        setup_(std::move(setup)),
        plan_(plan),
        allowed_(work),
        guesses_(at::tensor(problem_.space.guesses, at::kDouble)) {
    fields = std::move(own);
    if (const std::shared_ptr<const Expansion> earlier = fields->expansion()) {
      const at::Tensor all = earlier->values(problem_.space.fitted(), problem_.space.geometry().interior(1, 0));
      guesses_ = all.flatten().slice(0, std::ssize(problem_.space.fields));
      fields->adopt(nullptr);
    }
    title = "a forward solution for each value of the unknowns";
  }

  /// Throws an InputError if the forward problem is not determined.
  void require_determined() const {
    FittedFields(forward_setup(setup_, problem_.space, guesses_)).require_determined();
  }

  bool step() override {
    constexpr int kMostSteps = 25, kMostTries = 4;
    constexpr double kLongestStep = 1.5;
    if (!current_.task && !choose_method()) return false;
    const at::Tensor deviations = deviations_of(current_),
                     jacobian = jacobian_at(current_.place) / deviations.unsqueeze(1);
    if (!jacobian.isfinite().all().item<bool>()) return false;
    const at::Tensor inverse = jacobian.pinverse(kLeastSingular);
    const ErrorEstimate estimate = estimate_of(jacobian, inverse, deviations);
    fields->adopt(std::make_shared<WithUnknowns>(current_.solution, unknowns_at(current_.place)), estimate);
    const at::Tensor change = -inverse.mv(current_.misses / deviations);
    const auto length = change.abs().max().item<double>();
    const bool has_settled = (change.abs() <= (0.1 * inverse.norm(2, {1})).clamp_max(3e-5)).all().item<bool>();
    if (has_settled || ++steps_ == kMostSteps || work_ > allowed_) return false;
    for (int tried = 0; tried < kMostTries; ++tried) {
      const Trial next =
          solved_at(current_.place + change * (std::min(1.0, kLongestStep / length) * std::pow(0.3, tried)));
      if (!((next.misses / deviations).norm() < (current_.misses / deviations).norm()).item<bool>()) continue;
      current_ = next;
      return true;
    }
    return false;
  }

  [[nodiscard]] bool has_solution() const override { return fields->expansion() != nullptr; }
  [[nodiscard]] double work() const override { return work_; }

 private:
  static constexpr double kLeastSingular = 1e-5;  // As a share of the largest. The differences hide less.

  /// A forward solution, and what it leaves of each measurement. Those are NaN if it failed.
  struct Trial {
    at::Tensor place, misses;
    std::shared_ptr<const Expansion> solution;
    std::shared_ptr<FittedFields> task;
  };

  /// An unknown keeps the sign that it starts with. One that starts at 0 moves in units of 1.
  [[nodiscard]] at::Tensor unknowns_at(const at::Tensor& place) const {
    return at::where(guesses_ != 0, guesses_ * place.exp(), place);
  }

  /// Meshes are refined at least as far as before, so that the differences are between equal ones.
  Trial solved_at(const at::Tensor& place) {
    Trial trial{place, at::full({1}, NAN, at::kDouble)};
    try {
      const TaskSetup setup = forward_setup(setup_, problem_.space, unknowns_at(place));
      const std::unique_ptr<Attempt> attempt = make_attempt(method_, FittedFields(setup), setup, plan_, allowed_ / 20);
      if (!attempt) return trial;
      const auto is_fine = [&] {
        return attempt->fields->known_error() && attempt->fields->known_error()->error < attempt->fields->aim() / 30;
      };
      int levels = 1;
      while (attempt->step() && (levels < levels_ || !is_fine())) ++levels;
      levels_ = std::max(levels_, levels);
      work_ += attempt->work();
      if (!attempt->has_solution()) return trial;
      trial.task = attempt->fields;
    } catch (const InputError&) {  // Such as a formula that is undefined at these values.
      return trial;
    }
    trial.solution = trial.task->expansion();
    std::vector<at::Tensor> misses;
    for (const Collocation::Site& site : problem_.measured)
      misses.push_back(trial.solution->values(site.term->residuals, site.set)[0]);
    trial.misses = at::cat(misses);
    return trial;
  }

  /// Takes the first method that solves the problem at the first guesses.
  bool choose_method() {
    const bool flows = problem_.space.has_time() && problem_.space.dimensions() > 1;
    for (const Approach method :
         flows ? std::vector{kLines, kSmallSeries, kSplines} : std::vector{kSmallSeries, kSplines}) {
      std::tie(method_, levels_) = std::pair(method, 0);
      const Trial trial = solved_at(at::zeros_like(guesses_));
      const double error = trial.task ? trial.task->estimate([] {}).reported() : 1;
      if (error > fields->accuracy() / 3) continue;
      difference_ = std::clamp(std::cbrt(error), 1e-4, 0.02);
      current_ = trial;
      return true;
    }
    return false;
  }

  at::Tensor jacobian_at(const at::Tensor& place) {
    std::vector<at::Tensor> columns;
    for (const at::Tensor& step : (difference_ * at::eye(place.numel(), at::kDouble)).unbind()) {
      const at::Tensor above = solved_at(place + step).misses, below = solved_at(place - step).misses;
      columns.push_back(((above - below) / (2 * difference_)).expand_as(current_.misses));
    }
    return at::stack(columns, 1);
  }

  /// The root mean square of each measurement's field.
  [[nodiscard]] at::Tensor sizes() const {
    std::vector<at::Tensor> all;
    for (const Collocation::Site& site : problem_.measured)
      all.push_back(site.set.given[site.term->slopes[0].by.index].square().mean().sqrt().expand({site.set.size()}));
    return at::cat(all);
  }

  /// Of each measurement: the noise that is given, or else the scatter of its field about the fit if that is larger.
  [[nodiscard]] at::Tensor deviations_of(const Trial& trial) const {
    const auto count = static_cast<double>(trial.misses.numel());
    const double freedom = std::max(1.0, count - static_cast<double>(guesses_.numel()));
    std::vector<at::Tensor> all;
    for (int64_t first = 0; const Collocation::Site& site : problem_.measured) {
      const at::Tensor own = trial.misses.narrow(0, std::exchange(first, first + site.set.size()), site.set.size());
      all.push_back(
          (own.square().mean() * count / freedom).sqrt().clamp_min(problem_.noise[all.size()]).expand_as(own));
    }
    return at::cat(all).maximum(1e-9 * sizes() + 1e-300);
  }

  /// The forward solution's own error counts as if it all pushed an unknown one way.
  [[nodiscard]] ErrorEstimate estimate_of(const at::Tensor& jacobian, const at::Tensor& inverse,
                                          const at::Tensor& deviations) const {
    ErrorEstimate found = current_.task->estimate([] {});
    const at::Tensor unknowns = unknowns_at(current_.place), units = at::where(guesses_ != 0, unknowns.abs(), 1);
    const at::Tensor noise = inverse.norm(2, {1}) * units;
    const at::Tensor unsettled = inverse.mv(current_.misses / deviations) * units;
    const at::Tensor bars =
        noise.hypot(noise * found.error * (sizes() / deviations).norm()).hypot(unsettled).contiguous();
    const at::Tensor errors = (bars / unknowns.abs()).nan_to_num(1, 1);
    const at::Tensor freedoms = 1 - inverse.mm(jacobian).diagonal();
    const bool determined = freedoms.max().item<double>() < 0.01;
    const auto worst = (determined ? errors : freedoms).argmax().item<int64_t>();
    found.error_bars = {bars.const_data_ptr<double>(), bars.const_data_ptr<double>() + bars.numel()};
    found.determined &= determined;
    if (determined && errors[worst].item<double>() <= found.error) return found;
    found.error = errors[worst].item<double>();
    found.noise = (noise / unknowns.abs()).nan_to_num(1, 1)[worst].item<double>();
    found.worst = problem_.space.unknowns[worst];
    return found;
  }

  FieldProblem problem_;
  TaskSetup setup_;
  const training::TrainPlan& plan_;
  double allowed_, work_ = 0;
  double difference_ = 0;  // The step of the Jacobian, which balances its curvature against the solutions' error.
  at::Tensor guesses_;
  Approach method_ = kSmallSeries;
  int levels_ = 0, steps_ = 0;
  Trial current_;
};

}  // namespace

std::unique_ptr<Attempt> make_forward_fit(std::shared_ptr<FittedFields> fields, const TaskSetup& setup,
                                          const training::TrainPlan& plan, double work) {
  const FieldProblem problem = fields->posed();
  if (!fields->fits_unknowns() || problem.equations.interior()->residuals.size() < problem.space.fields.size())
    return nullptr;
  auto attempt = std::make_unique<ForwardFit>(std::move(fields), setup, plan, work);
  try {
    attempt->require_determined();
  } catch (const InputError&) {
    return nullptr;
  }
  return attempt;
}

}  // namespace palmette::pde
