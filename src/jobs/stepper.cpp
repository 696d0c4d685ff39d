#include "jobs/stepper.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "jobs/batch_gradient.h"
#include "multilevel/closure_problem.h"
#include "optim/optimizer.h"
#include "optim/solver.h"

namespace palmette::jobs {
namespace {

using optim::Tensors;

Tensors values_in(const std::vector<Parameter>& parameters) {
  Tensors values;
  for (const Parameter& p : parameters) values.push_back(p.value);
  return values;
}

int64_t micro_batch_of(const RecordedLoss& loss, const TrainPlan& plan) {
  return plan.train.integer("micro_batch") > 0 ? plan.train.integer("micro_batch") : loss.usual_micro_batch();
}

class RuleStepper final : public Stepper {
 public:
  RuleStepper(const RecordedLoss& loss, const std::vector<Parameter>& parameters, const TrainPlan& plan)
      : loss_(loss),
        weights_(values_in(parameters)),
        plan_(plan),
        optimizer_(plan.optimizer_name, plan.optimizer, parameters) {}

  Step step(const Request& request) override {
    const auto [loss, terms, norm] = batch_gradient(loss_, weights_, request.batch, micro_batch_of(loss_, plan_),
                                                    plan_.train.real("clip"), request.heartbeat);
    if (!std::isfinite(loss)) throw NonFinite("the loss");
    if (!std::isfinite(norm)) throw NonFinite("the gradient's norm");
    Tensors gradients;
    for (const at::Tensor& weight : weights_) gradients.push_back(weight.grad());
    optimizer_.step(gradients, request.factor);
    return {norm, loss, terms};
  }

  [[nodiscard]] NamedState state() override { return optimizer_.state(); }
  [[nodiscard]] Tensors averages() const override { return optimizer_.averages(); }

  [[nodiscard]] std::vector<OptimizerRoute> routes() override {
    std::vector<OptimizerRoute> all;
    for (const optim::Optimizer::Route& r : optimizer_.routes())
      all.push_back({role_name(r.role), r.rule, r.rate * plan_.rate_scale, r.tensors, r.weights, r.state_bytes});
    return all;
  }

 private:
  const RecordedLoss& loss_;
  Tensors weights_;
  const TrainPlan& plan_;
  optim::Optimizer optimizer_;
};

/// A recorded loss as a function of one vector. Its coarse levels have fewer of the batch's samples.
class Flattened final : public FlatLoss {
 public:
  Flattened(const RecordedLoss& loss, const std::vector<Parameter>& parameters, const TrainPlan& plan)
      : loss_(loss),
        weights_(values_in(parameters)),
        layout_(layout_of(parameters)),
        micro_batch_(micro_batch_of(loss, plan)) {}

  [[nodiscard]] bool fixed() const override { return false; }

  [[nodiscard]] ProblemPtr problem(const Samples& samples) override {
    latest = {};
    return std::make_shared<Batch>(*this, samples);
  }

  BatchGradient latest{};  ///< The first evaluation on the latest batch.

 private:
  class Batch final : public Problem {
   public:
    Batch(Flattened& owner, const Samples& samples) : owner_(owner), samples_(samples) {}

    [[nodiscard]] const Layout& layout() const override { return owner_.layout_; }
    [[nodiscard]] double cost() const override { return static_cast<double>(samples_.count); }
    [[nodiscard]] bool concurrent() const override { return false; }

    [[nodiscard]] Slope slope(const at::Tensor& x) const override {
      multilevel::scatter(x, owner_.weights_);
      const BatchGradient found =
          batch_gradient(owner_.loss_, owner_.weights_, samples_, owner_.micro_batch_, 0, [] {});
      if (owner_.latest.terms == 0) owner_.latest = found;
      Tensors parts;
      for (const at::Tensor& w : owner_.weights_) parts.push_back(w.grad().defined() ? w.grad() : at::zeros_like(w));
      return {found.loss / static_cast<double>(found.terms), multilevel::gathered(parts)};
    }

    [[nodiscard]] std::optional<Subspace> coarser(const Coarsening& how) const override {
      std::ignore = how.among({"samples", "layers"}, {});
      if (samples_.count == 1) return std::nullopt;
      const Samples fewer{samples_.first, std::max<int64_t>(1, samples_.count / how.factor)};
      return Subspace{nullptr, std::make_shared<Batch>(owner_, fewer)};
    }

   private:
    Flattened& owner_;
    Samples samples_;
  };

  const RecordedLoss& loss_;
  Tensors weights_;
  Layout layout_;
  int64_t micro_batch_;
};

class SolverStepper final : public Stepper {
 public:
  SolverStepper(Objective& objective, const TrainPlan& plan, std::vector<std::shared_ptr<const Transfer>> transfers,
                const EventSink& sink)
      : plan_(plan), weights_(values_in(objective.parameters())), loss_(dynamic_cast<FlatLoss*>(&objective)) {
    if (loss_ == nullptr)
      loss_ = &flattened_.emplace(dynamic_cast<const RecordedLoss&>(objective), objective.parameters(), plan);
    const ProblemPtr first = loss_->problem({0, plan.train.integer("batch")});
    layout_ = first->layout();
    solver_ = optim::make_solver(plan.optimizer_name, {plan.optimizer, first, multilevel::gathered(weights_),
                                                       plan.smoother, std::move(transfers), plan.train.real("clip")});
    if (!solver_->advice.empty()) emit(sink, Event::Kind::kWarning, solver_->advice);
  }

  Step step(const Request& request) override {
    loss_->prepare(request.step, request.spent);
    const ProblemPtr problem = loss_->problem(request.batch);
    at::Tensor kept = multilevel::gathered(weights_);
    const auto settle = c10::make_scope_exit([&] { multilevel::scatter(kept, weights_); });
    const at::Tensor x = kept.clone();
    const double tolerance = plan_.train.real("tolerance");
    if (tolerance > 0 && first_norm_.item<double>() == 0) first_norm_.fill_(solver_->stationarity(problem, x));
    const optim::StepReport report = solver_->step(problem, x, request.factor);
    if (!std::isfinite(report.gradient_norm)) throw NonFinite("the gradient's norm");
    if (!std::isfinite(length(x))) throw NonFinite("the step");
    kept = x;
    Step done{report.gradient_norm};
    if (flattened_) std::tie(done.loss, done.terms) = std::pair(flattened_->latest.loss, flattened_->latest.terms);
    if (report.stalled && loss_->fixed()) done.ending = "stalled";
    // The norm that a step saw is from before its end.
    const double wanted = tolerance * first_norm_.item<double>();
    if (tolerance > 0 && !report.provisional && report.gradient_norm <= wanted &&
        solver_->stationarity(problem, x) <= wanted)
      done.ending = "tolerance";
    return done;
  }

  [[nodiscard]] Metrics measure(const Samples& batch) override {
    return flattened_ ? Metrics() : loss_->problem(batch)->terms(multilevel::gathered(weights_));
  }

  [[nodiscard]] Metrics counters() const override { return solver_->counters(); }

  [[nodiscard]] NamedState state() override {
    NamedState all = solver_->state();
    for (const auto& [name, tensor] : loss_->state()) all["task." + name] = tensor;
    all["first_norm"] = first_norm_;
    return all;
  }

  [[nodiscard]] Tensors averages() const override {
    const at::Tensor average = solver_->average();
    return average.defined() ? values_in(parameters_in(average, layout_)) : Tensors();
  }

  [[nodiscard]] std::vector<OptimizerRoute> routes() override {
    OptimizerRoute all{"all", plan_.optimizer_name, plan_.rate() * plan_.rate_scale, std::ssize(weights_),
                       size_of(layout_)};
    for (const auto& [name, tensor] : solver_->state()) all.state_bytes += static_cast<int64_t>(tensor.nbytes());
    return {all};
  }

 private:
  const TrainPlan& plan_;
  Tensors weights_;
  std::optional<Flattened> flattened_;
  FlatLoss* loss_;
  Layout layout_;
  std::unique_ptr<optim::Solver> solver_;

  at::Tensor first_norm_ = at::zeros({}, at::kDouble);
};

}  // namespace

std::unique_ptr<Stepper> make_stepper(Objective& objective, const TrainPlan& plan,
                                      std::vector<std::shared_ptr<const Transfer>> transfers, const EventSink& sink) {
  const auto* recorded = dynamic_cast<const RecordedLoss*>(&objective);
  if (recorded != nullptr && plan.is_rule())
    return std::make_unique<RuleStepper>(*recorded, objective.parameters(), plan);
  return std::make_unique<SolverStepper>(objective, plan, std::move(transfers), sink);
}

}  // namespace palmette::jobs
