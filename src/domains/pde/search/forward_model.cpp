#include "domains/pde/search/forward_model.h"

#include <ATen/ATen.h>

#include <numbers>

namespace palmette::pde {

ForwardModel::ForwardModel(const FieldProblem& problem, TaskSetup setup, const at::Tensor& start, bool is_smooth,
                           double work)
    : scatter(problem), problem_(problem), setup_(std::move(setup)), start_(start), mesh_work_(work) {
  setup_.sink = [](const Event&) {};
  for (const char* key : {"measurements", "measurement_weight", "noise", "reference", "allow_overlap", "exact"})
    setup_.settings.erase(fmt::format("task.{}", key));
  for (const std::string& name : problem_.space.unknowns) setup_.settings.erase("task.unknowns." + name);
  const bool flows = !is_smooth && problem_.space.has_time() && problem_.space.dimensions() > 1;
  untried_ = flows ? std::deque{kLines, kSmallSeries, kSplines} : std::deque{kSmallSeries, kSplines};
}

TaskSetup ForwardModel::setup_at(const at::Tensor& unknowns) const {
  TaskSetup setup = setup_;
  for (int64_t i = 0; const std::string& name : problem_.space.unknowns)
    setup.settings["task.constants." + name] = fmt::format("{}", unknowns[i++].item<double>());
  return setup;
}

void ForwardModel::require_determined() const { FittedFields(setup_at(start_)).require_determined(); }

ForwardModel::Trial ForwardModel::next_method(const at::Tensor& unknowns, double accuracy) {
  const std::tuple before(method_, levels_, dearest_, error_);
  while (!untried_.empty()) {
    std::tie(method_, levels_, dearest_) = std::tuple(untried_.front(), 0, 0.0);
    untried_.pop_front();
    Trial trial = solved_at(unknowns);
    error_ = trial.task ? trial.task->estimate([] {}).reported() : 1;
    if (error_ <= accuracy / 3) return trial;
  }
  std::tie(method_, levels_, dearest_, error_) = before;
  return {};
}

// Meshes are refined at least as far as before, so that the differences are between equal ones.
ForwardModel::Trial ForwardModel::solved_at(const at::Tensor& unknowns) {
  Trial trial{unknowns, at::full({1}, NAN, at::kDouble)};
  ++solutions_;
  try {
    const std::unique_ptr<Attempt> attempt =
        make_classical_attempt(method_, std::make_shared<FittedFields>(setup_at(unknowns)), mesh_work_);
    if (!attempt) return trial;
    const auto is_fine = [&] {
      return attempt->fields->known_error() && attempt->fields->known_error()->error < attempt->fields->aim() / 30;
    };
    int levels = 1;
    while (attempt->step() && attempt->work() <= most_work_ && (levels < levels_ || !is_fine())) ++levels;
    work_ += attempt->work();
    if (!attempt->has_solution() || attempt->work() > most_work_) return trial;
    levels_ = std::max(levels_, levels);
    dearest_ = std::max(dearest_, attempt->work());
    trial.task = attempt->fields;
  } catch (const InputError&) {  // Such as a formula that is undefined at these values.
    return trial;
  }
  std::vector<at::Tensor> misses;
  for (const Collocation::Site& site : problem_.measured)
    misses.push_back(trial.task->expansion()->values(site.term->residuals, site.set)[0]);
  trial.misses = at::cat(misses);
  return trial;
}

// The step of a Jacobian balances the curvature against the solutions' error.
double ForwardModel::difference() const { return std::clamp(std::cbrt(error_), 1e-4, 0.02); }

at::Tensor ForwardModel::rough_jacobian(const Trial& trial, const at::Tensor& deviations) {
  std::vector<at::Tensor> columns;
  for (const at::Tensor& step : (difference() * at::eye(start_.numel(), at::kDouble)).unbind())
    columns.push_back((solved_at(moved(trial.unknowns, step)).misses - trial.misses) / deviations);
  return at::stack(columns, 1) / difference();
}

std::pair<at::Tensor, at::Tensor> ForwardModel::jacobians(const Trial& trial, const at::Tensor& deviations) {
  std::vector<at::Tensor> of_misses, of_fields;
  for (const at::Tensor& step : (difference() * at::eye(start_.numel(), at::kDouble)).unbind()) {
    const Trial above = solved_at(moved(trial.unknowns, step)), below = solved_at(moved(trial.unknowns, -step));
    if (!above.task || !below.task) return {at::full({1}, NAN, at::kDouble), {}};
    of_misses.push_back((above.misses - below.misses) / deviations);
    of_fields.push_back(fields_of(above) - fields_of(below));
  }
  return {at::stack(of_misses, -1) / (2 * difference()), at::stack(of_fields, -1) / (2 * difference())};
}

at::Tensor ForwardModel::fields_of(const Trial& trial) const {
  const Space& space = trial.task->posed().space;
  return trial.task->expansion()->values(space.fitted(), space.geometry().interior(512, 0));
}

// The field's angular frequency is the size of its slope over its deviation, and Nyquist's limit is pi over the gap.
// The gap is the lower quartile, which a few close pairs do not change.
double ForwardModel::nyquist_ratio(const Trial& trial) const {
  const Space& space = problem_.space;
  const PointSet set = space.geometry().interior(512, 0);
  double slowest = INFINITY;
  for (const Collocation::Site& site : problem_.measured) {
    double fastest = 0;
    for (int64_t axis = space.has_time() ? space.dimensions() - 1 : 0; axis < space.dimensions(); ++axis) {
      const at::Tensor steps = std::get<0>(site.set.points[axis].sort()).diff();
      const at::Tensor gaps = steps.masked_select(steps > 1e-9 * steps.sum());
      if (gaps.numel() == 0) continue;
      Symbol slope = site.term->slopes[0].by;
      const Expression field = symbol(slope);
      ++slope.derivative[axis];
      const at::Tensor both = trial.task->expansion()->values({field, symbol(slope)}, set);
      const at::Tensor ratio =
          both[1].square().mean().sqrt() * gaps.quantile(0.25) / (std::numbers::pi * both[0].std());
      fastest = std::fmax(fastest, ratio.item<double>());
    }
    slowest = std::min(slowest, fastest);
  }
  return slowest;
}

ForwardModel::Trial ForwardModel::improved(const Trial& trial, const at::Tensor& jacobian,
                                           const at::Tensor& deviations) {
  constexpr int kMostTries = 4;
  const auto [left, singular, right] = at::linalg_svd(jacobian, /*full_matrices=*/false);
  const at::Tensor misses = trial.misses / deviations, least = kLeastSingular * singular[0];
  const at::Tensor slopes = singular * left.t().mv(misses) * (singular > least);
  at::Tensor damping = 1e-3 * least.square() + 1e-300;
  double radius = 2;
  for (int tried = 0; tried < kMostTries; ++tried) {
    const auto damped = [&] { return slopes / (singular.square() + damping); };
    while (damped().norm().item<double>() > radius) damping *= 1.5;
    Trial next = solved_at(moved(trial.unknowns, -right.t().mv(damped())));
    if (((next.misses / deviations).norm() < misses.norm()).item<bool>()) return next;
    radius = 0.3 * damped().norm().item<double>();
  }
  return {};
}

at::Tensor ForwardModel::moved(const at::Tensor& unknowns, const at::Tensor& step) const {
  return at::where(start_ != 0, unknowns * step.exp(), unknowns + step);
}

at::Tensor ForwardModel::units(const at::Tensor& unknowns) const { return at::where(start_ != 0, unknowns.abs(), 1); }

at::Tensor ForwardModel::distances(const at::Tensor& from, const at::Tensor& to) const {
  return at::where((start_ != 0) & (from != 0), (to / from).clamp_min(0).log(), to - from).abs();
}

}  // namespace palmette::pde
