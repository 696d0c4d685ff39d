#include "domains/pde/search/attempts.h"

#include <ATen/ATen.h>

#include "core/device.h"
#include "domains/pde/lines/line_solver.h"
#include "domains/pde/search/forward_fit.h"
#include "domains/pde/series/series_solver.h"
#include "domains/pde/splines/spline_solver.h"
#include "optim/solvers/solver.h"

namespace palmette::pde {
namespace {

/// As many of so many weights as the free memory allows a series, and the larger one that estimates its error.
int64_t affordable(int64_t weights) {
  constexpr double kBytesForEachPair = 160;
  return std::min<int64_t>(weights,
                           std::llround(std::sqrt(static_cast<double>(available_memory()) / kBytesForEachPair)));
}

class SeriesAttempt final : public Attempt {
 public:
  SeriesAttempt(std::shared_ptr<FittedFields> own, int64_t weights, double work, bool follows_decay = false)
      : problem_(own->posed()), solver_(problem_, {own->accuracy(), affordable(weights), work, follows_decay}) {
    fields = std::move(own);
    title = fmt::format("series of up to {} terms", affordable(weights));
  }

  bool step() override {
    const auto is_long = [](const Collocation::Site& site) { return site.set.size() > kMostMeasurements; };
    if (std::ranges::any_of(problem_.measured, is_long)) return false;  // A network fits them all.
    const bool goes_on = solver_.advance();
    fields->adopt(solver_.solution());
    return goes_on;
  }

  [[nodiscard]] bool has_solution() const override { return fields->expansion() != nullptr; }
  [[nodiscard]] double work() const override { return 2 * solver_.work(); }  // With its estimate.
  [[nodiscard]] std::string obstacle() const override { return solver_.obstacle(); }
  [[nodiscard]] bool has_rivals() const override { return solver_.has_rivals(); }

 private:
  FieldProblem problem_;
  SeriesSolver solver_;
};

/// Whether one field spreads, by coefficients that stay within a factor of ten, and neither flows nor reacts. Such an
/// equation damps every error, as a linear one does, however its coefficients depend on the field.
bool only_diffuses(const FieldProblem& problem, const Solution& solution) {
  if (problem.space.fields.size() > 1 || problem.state().size() > 1 || problem.equations.order() != 2) return false;
  const PointSet set = problem.space.geometry().interior(4096, 0);
  return std::ranges::all_of(problem.equations.interior()->slopes, [&](const Term::Partial& p) {
    if (ops::order_of(p.by.derivative) == 2 || p.by.derivative[problem.space.dimensions() - 1] > 0) {
      const at::Tensor factors = solution.values({p.value}, set);
      return ((factors / factors.median()).min() > 0.1 * (factors / factors.median()).max()).item<bool>();
    }
    std::map<Symbol, Expression> at_rest;
    for (const Symbol& s : symbols_in(p.value)) {
      if (ops::order_of(s.derivative) > 0) at_rest[s] = number(0);
    }
    return solution.values({substituted(p.value, at_rest)}, set).eq(0).all().item<bool>();
  });
}

class MeshAttempt final : public Attempt {
 public:
  using Maker = std::unique_ptr<MeshSolver> (*)(const FieldProblem&, const Allowance&);

  /// With `checked`, the linearised problem must confirm the meshes' own estimate.
  MeshAttempt(std::shared_ptr<FittedFields> own, Maker make, double work, bool checked = false)
      : problem_(own->posed()), solver_(make(problem_, {own->aim(), work})), checked_(checked) {
    fields = std::move(own);
    title = make == make_line_solver ? "finite differences on ever finer grids" : "splines on ever finer meshes";
  }

  [[nodiscard]] bool suits() const { return solver_ != nullptr; }

  bool step() override {
    const bool goes_on = solver_->advance();
    const Refinements& levels = solver_->levels;
    if (!levels.solution()) return goes_on;
    ErrorEstimate estimate = levels.estimate();
    if (checked_ && estimate.error < 0.5 && !only_diffuses(problem_, *levels.solution()))
      estimate.error = std::max(estimate.error, estimate_error(problem_, *levels.solution(), [] {}).error);
    fields->adopt(levels.solution(), estimate);
    return goes_on;
  }

  [[nodiscard]] bool has_solution() const override { return fields->expansion() != nullptr; }
  [[nodiscard]] double work() const override { return solver_->levels.work(); }

 private:
  FieldProblem problem_;
  std::unique_ptr<MeshSolver> solver_;
  bool checked_;
};

/// If it ends with weights that do much worse on fresh points than earlier ones, it goes back to those.
class NetworkAttempt final : public Attempt {
 public:
  NetworkAttempt(std::shared_ptr<FittedFields> own, const training::TrainPlan& plan, double work) {
    constexpr double kMostSteps = 300;
    fields = std::move(own);
    const ProblemPtr first = fields->problem({});
    const auto weights = static_cast<double>(fields->weights().numel()), rows = static_cast<double>(first->rows());
    each_ = rows * weights * std::min(rows, weights) / 2;
    steps_ = std::llround(std::min(work / each_, kMostSteps));
    solver_ = optim::make_solver(plan.optimizer_name, {plan.optimizer, first, fields->weights()});
    title = fmt::format("a network of {} weights", weights);
  }

  bool step() override {
    constexpr int64_t kJudgedEvery = 10;
    fields->prepare(taken_, static_cast<double>(taken_) / static_cast<double>(steps_));
    const at::Tensor x = fields->weights().clone();
    const optim::StepReport report = solver_->step(fields->problem({}), x);
    const bool finite = std::isfinite(report.gradient_norm + length(x));
    if (finite) fields->weights().copy_(x);
    const bool last = ++taken_ == steps_ || !finite;
    if (taken_ % kJudgedEvery != 0 && !last) return true;
    // By the discrepancy principle, a fit to measurements that gains less than this is fitting their noise.
    const bool noisy = fields->posed().has_noise();
    const double loss = fields->fresh_terms().at("loss");
    if (loss < (noisy ? 0.9 : 1) * best_loss_)
      std::tie(best_loss_, best_weights_, best_step_) = std::tuple(loss, fields->weights().clone(), taken_);
    if (!last && !(noisy && taken_ - best_step_ >= kPatience) && !is_lost()) return true;
    if (best_weights_.defined() && (noisy || !(loss < 2 * best_loss_))) fields->weights().copy_(best_weights_);
    return false;
  }

  [[nodiscard]] bool suits() const { return steps_ >= kPatience / 2; }
  [[nodiscard]] bool has_solution() const override { return taken_ > 0; }
  [[nodiscard]] double work() const override { return each_ * static_cast<double>(taken_); }

 private:
  static constexpr int64_t kPatience = 60;

  /// Over a long time, a network that has not found the solution's shape by then settles on another.
  [[nodiscard]] bool is_lost() const {
    return taken_ == kPatience && !fields->posed().state().empty() && fields->estimate([] {}).error > 0.5;
  }

  std::unique_ptr<optim::Solver> solver_;
  int64_t steps_ = 0, taken_ = 0, best_step_ = 0;
  double each_ = 0, best_loss_ = INFINITY;
  at::Tensor best_weights_;
};

template <typename Own>
std::unique_ptr<Attempt> if_it_suits(std::unique_ptr<Own> attempt) {
  return attempt->suits() ? std::move(attempt) : nullptr;
}

/// Multiplies the defaults of the network's width and of its points, and gives it sines.
void enlarge(TaskSetup& setup, double width, double points) {
  for (const Options& section : FittedFields(setup).sections()) {
    for (const auto& [key, factor] : {std::pair{"width", width}, {"points", points}, {"boundary_points", points}}) {
      if (!section.values().contains(key)) continue;
      setup.defaults[section.prefix() + "." + key] =
          std::to_string(std::llround(factor * static_cast<double>(section.integer(key))));
    }
  }
  setup.defaults["model.activation"] = "sin";
}

}  // namespace

std::shared_ptr<FittedFields> fields_for(Approach approach, const FittedFields& first, TaskSetup setup) {
  if (approach < kNetwork) return std::make_shared<FittedFields>(first);  // These leave its network alone.
  setup.sink = [](const Event&) {};                                       // The search has said it all once.
  if (approach == kWiderNetwork) enlarge(setup, 1.5, 2);
  if (approach == kWidestNetwork) enlarge(setup, 2, 3);
  return std::make_shared<FittedFields>(setup);
}

// Two cores do about 4e10 multiplications a second.
std::unique_ptr<Attempt> make_classical_attempt(Approach approach, const std::shared_ptr<FittedFields>& fields,
                                                double work) {
  const bool marches = !fields->posed().state().empty();
  const bool is_an_ode = marches && fields->posed().space.dimensions() == 1;
  if (approach == kSmallSeries)
    return std::make_unique<SeriesAttempt>(fields, marches ? 1200 : 3000, is_an_ode ? 5e11 : (marches ? 5e10 : 1.5e11));
  // Explicit steps shrink with the power of the spacing that is the equation's order.
  const double on_lines = std::min(work, fields->posed().equations.order() > 2 ? 5e11 : 1.2e13);
  if (approach == kLines) return if_it_suits(std::make_unique<MeshAttempt>(fields, make_line_solver, on_lines));
  if (approach == kSplines || approach == kLateSplines) {
    // Over all of time at once, a nonlinear problem may settle on a wrong solution, on mesh after mesh. One of high
    // order is often chaotic.
    const bool is_risky = marches && !fields->posed().is_linear();
    if ((is_risky && fields->posed().equations.order() > 2) != (approach == kLateSplines)) return nullptr;
    return if_it_suits(std::make_unique<MeshAttempt>(fields, make_spline_solver, std::min(work, 5e12), is_risky));
  }
  return std::make_unique<SeriesAttempt>(fields, marches ? 3000 : 5000, std::min(work / 2, 6e12), is_an_ode);
}

std::unique_ptr<Attempt> make_attempt(Approach approach, const FittedFields& first, const TaskSetup& setup,
                                      const training::TrainPlan& plan, double work) {
  const std::shared_ptr<FittedFields> fields = fields_for(approach, first, setup);
  if (approach == kForwardFit) return make_forward_fit(fields, setup, work / 2);
  if (approach < kNetwork) return make_classical_attempt(approach, fields, work);
  if (!setup.value_of("task.guess").empty()) return nullptr;  // A network would not start from it.
  return if_it_suits(std::make_unique<NetworkAttempt>(fields, plan, std::min(work, 5e12)));
}

}  // namespace palmette::pde
