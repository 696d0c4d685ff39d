#include "train/steppers/gradient_stepper.h"

#include <ATen/ATen.h>

#include "ops/device.h"
#include "train/steppers/solver_stepper.h"
#include "train/steppers/step_parts.h"

namespace palmette::training {
namespace {

using distributed::BatchShare;
using distributed::LossSum;
using distributed::StateTensor;

/// Plain data parallelism in one all-reduce after the backward pass, or in none on a single rank. Unlike the policy
/// with buckets, it lets the trained tensors change their shapes between steps, as sparse layers do.
class SingleAllReduce final : public distributed::Sync {
 public:
  /// `all_terms` gives the terms of the whole batch in hand.
  SingleAllReduce(const distributed::SyncSetup& setup, std::function<int64_t()> all_terms)
      : Sync(setup), all_terms_(std::move(all_terms)) {}

  [[nodiscard]] int64_t span() const override { return 1; }
  [[nodiscard]] StateTensor::Scope optimizer_scope() const override { return StateTensor::Scope::kReplicated; }

  [[nodiscard]] distributed::RankState state() const override {
    distributed::RankState all = Sync::state();
    all.erase("parallel/taken");  // So that a checkpoint does not depend on the ranks.
    return all;
  }

  bool step(distributed::Worker& worker) override {
    const LossSum own = worker.gradient({0, {group_.rank(), group_.rank() + 1, group_.size()}});
    worker.count(own);
    if (group_.size() > 1) {
      Tensors gradients;
      for (const at::Tensor& weight : worker.trained) {
        if (!weight.grad().defined()) weight.mutable_grad() = at::zeros_like(weight);
        gradients.push_back(weight.grad());
      }
      group_.all_reduce(gradients);
    }
    worker.apply(0, group_.size() > 1 ? all_terms_() : own.terms, {});
    return false;
  }

 private:
  std::function<int64_t()> all_terms_;
};

class GradientStepper final : public Stepper, public distributed::Worker {
 public:
  GradientStepper(const StepperSetup& setup, RecordedLoss* recorded, SparseLoss* sparse)
      : Stepper(setup.objective.parameters()), context_{setup.plan, setup.group, parameters_, weights_, trained} {
    const TrainPlan& plan = setup.plan;
    const bool at_once = plan.is_plain() && (setup.group.size() == 1 || setup.sparse);
    if (at_once && setup.sparse) plan.parallel.forbid("bucket_mb", "a sparse run sums its gradients at once");
    if (!plan.is_rule()) solver_ = make_solver_stepper(setup, nullptr);
    const bool queued = ops::traits_of(setup.device).queued;
    context_.defers = queued && !solver_ && (at_once || plan.sync_traits().queues());
    if (context_.defers) queue = setup.device;
    PassKind kind = at_once || solver_ ? PassKind::kPlain : PassKind::kStreamed;
    // Collectives on a device do not overlap its work, so a graph loses nothing by keeping the gradients to its end.
    const bool would_overlap = plan.sync_traits().every_step && setup.group.size() > 1 && !setup.group.is_connected();
    if (context_.defers && !setup.sparse && plan.shard() < 2 && !would_overlap) kind = PassKind::kReplayed;
    source_ = recorded != nullptr ? recorded_gradients(context_, *recorded, kind)
                                  : flat_gradients(context_, *setup.objective.flat_loss(), kind);
    constraint_ =
        setup.sparse ? mask_constraint(setup, context_, source_.get(), sparse) : std::make_unique<Constraint>();
    make_sync(at_once);
    std::vector<Parameter> own;
    for (const distributed::ParameterShard& shard : context_.shards)
      trained.push_back(own.emplace_back(shard.parameter).value);
    if (!solver_) optimizer_ = std::make_unique<optim::GroupOptimizer>(plan.optimizer_name, plan.optimizer, own);
    context_.optimizer = optimizer_.get();
    routes_ = solver_ ? solver_->routes() : routes_of(*whole_optimizer(), plan);
    clip = plan.train.real("clip");
    constraint_->begin();
  }

  Step step(const Request& request) override {
    request_ = &request;
    distributed::Sync& sync = *context_.sync;
    const int64_t steps = std::min(sync.span(), request.most_steps);
    source_->begin_span(request, steps);
    constraint_->before_step(request);
    sync.begin(steps);
    while (sync.step(*this)) {
    }
    sync.end(*this);
    const LossSum seen = std::exchange(loss_sum, {});
    Step done{.gradient_norm = norm,
              .loss = seen.loss,
              .terms = source_->logs_sums() ? seen.terms : 0,
              .steps = steps,
              .fault = std::exchange(fault, ""),
              .state_bytes = state_bytes_};
    if (seen.unread.defined())
      done.unread = at::stack({seen.unread, unread_norm.defined() ? unread_norm : at::zeros_like(seen.unread)});
    return done;
  }

  [[nodiscard]] Metrics measure(const Samples& batch) override { return source_->measure(batch); }
  [[nodiscard]] bool may_stop() const override { return constraint_->finished(); }
  [[nodiscard]] std::vector<OptimizerRoute> routes() override { return routes_; }

  /// A graph keeps the memory of a pass, and validation may need as much again.
  [[nodiscard]] Metrics validate(const Objective& objective, const std::function<void()>& heartbeat) override {
    try {
      return objective.validate(heartbeat);
    } catch (const c10::OutOfMemoryError&) {
      source_->release_memory();
      return objective.validate(heartbeat);
    }
  }

  [[nodiscard]] Metrics counters() const override {
    Metrics all = constraint_->counters();
    if (context_.sync->optimizer_scope() == StateTensor::Scope::kReplicated) all.merge(context_.optimizer->counters());
    return all;
  }

  [[nodiscard]] distributed::RankState state() override {
    distributed::RankState all = context_.sync->state();
    const StateTensor::Scope scope = context_.sync->optimizer_scope();
    if (solver_) {
      for (const auto& [name, held] : solver_->state()) all.emplace(name, StateTensor{held.tensor, scope});
      return all;
    }
    for (size_t i = 0; const distributed::ParameterShard& shard : context_.shards) {
      for (const auto& [key, tensor] : context_.optimizer->state_of(i++)) {
        all[fmt::format("optimizer/{}.{}", shard.parameter.name, key)] = {
            tensor, scope, tensor.dim() > 0 ? shard.first_row : std::nullopt};
      }
    }
    hold(all, "optimizer/task.", source_->state(),
         scope == StateTensor::Scope::kShard ? StateTensor::Scope::kReplicated : scope);
    constraint_->add_state(all);
    return all;
  }

  void restore(const Fill& fill) override {
    constraint_->restore_shapes(fill);
    fill(state());
    constraint_->begin();
  }

  void with_final_weights(const std::function<void()>& use) override {
    constraint_->write_back();
    context_.sync->make_whole(true);
    const Tensors mean = context_.sync->consensus();
    with_swapped(mean.empty() ? averages() : mean, use);
    context_.sync->make_whole(false);
  }

 private:
  void make_sync(bool at_once) {
    const TrainPlan& plan = context_.plan;
    distributed::SyncSetup setup{.group = context_.group,
                                 .options = plan.parallel,
                                 .parameters = parameters_,
                                 .costs = plan.shard() > 0 ? whole_optimizer()->costs() : std::vector<double>(),
                                 .blocks = source_->blocks(),
                                 .seed = static_cast<uint64_t>(plan.train.integer("seed"))};
    sync_ = at_once ? std::make_unique<SingleAllReduce>(setup, [this] { return source_->terms(request_->batch); })
                    : distributed::make_sync(setup);
    context_.sync = sync_.get();
    context_.shards = sync_->parameter_shards();
  }

  /// An optimizer of all the parameters, which takes no memory.
  [[nodiscard]] std::unique_ptr<optim::GroupOptimizer> whole_optimizer() const {
    const TrainPlan& plan = context_.plan;
    return std::make_unique<optim::GroupOptimizer>(plan.optimizer_name, plan.optimizer, optim::shapes_of(parameters_));
  }

  [[nodiscard]] Tensors averages() const override {
    Tensors all = solver_ || context_.plan.shard() > 0 ? Tensors() : context_.optimizer->averages();
    constraint_->constrain(all);
    return all;
  }

  LossSum gradient(const BatchShare& turn) override { return source_->gradient(*request_, turn, *constraint_); }

  void apply(int64_t step, int64_t terms, const optim::WholeSquares& whole) override {
    constraint_->before_clip(request_->pace(step).spent);
    Worker::apply(step, terms, whole);
  }

  void update(int64_t step) override {
    Tensors gradients;
    for (const at::Tensor& weight : trained) gradients.push_back(weight.grad());
    constraint_->before_update(gradients);
    context_.optimizer->step(gradients, rate(step));
    constraint_->after_update();
    if (state_bytes_ == 0 && context_.group.size() > 1) state_bytes_ = bytes_held(state(), {weights_, trained});
  }

  /// A local step. A solver takes it whole, since it evaluates the loss itself.
  int64_t train(const BatchShare& turn) override {
    if (!solver_) return Worker::train(turn);
    const Samples batch = request_->batch_of(turn.step);
    const int64_t samples = turn.share.of(source_->samples(batch)).second;
    if (samples == 0 || !fault.empty()) return 0;
    const auto pace = [&](int64_t) { return request_->pace(turn.step); };
    const Step done =
        solver_->checked_step({request_->step + turn.step, batch, 1, pace, request_->heartbeat, turn.share});
    count({done.loss, done.terms});
    std::tie(norm, fault) = std::pair(done.gradient_norm, done.fault);
    return samples;
  }

  [[nodiscard]] double rate(int64_t step) const override { return request_->pace(step).factor; }

  [[nodiscard]] std::vector<NamedState> slots() override {
    std::vector<NamedState> all;
    for (size_t i = 0; i < trained.size() && !solver_; ++i) all.push_back(context_.optimizer->exposed_state_of(i));
    return all;
  }

  StepContext context_;
  std::unique_ptr<distributed::Sync> sync_;
  std::unique_ptr<optim::GroupOptimizer> optimizer_;
  std::unique_ptr<Stepper> solver_;
  std::unique_ptr<GradientSource> source_;
  std::unique_ptr<Constraint> constraint_;
  std::vector<OptimizerRoute> routes_;
  const Request* request_ = nullptr;
  int64_t state_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Stepper> make_gradient_stepper(const StepperSetup& setup, RecordedLoss* recorded, SparseLoss* sparse) {
  return std::make_unique<GradientStepper>(setup, recorded, sparse);
}

}  // namespace palmette::training
