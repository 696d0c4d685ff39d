#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "ops/parallel.h"
#include "optim/multilevel/closure_problem.h"
#include "train/steppers/batch_gradient.h"
#include "train/steppers/step_parts.h"

namespace palmette::training {
namespace {

using distributed::BatchShare;
using distributed::LossSum;

/// Calls a function when autograd has added to a weight's gradient.
class ReadyHook final : public torch::autograd::PostAccumulateGradHook {
 public:
  explicit ReadyHook(std::function<void()> ready) : ready_(std::move(ready)) {}
  void operator()(const at::Tensor& /*weight*/) override { ready_(); }

 private:
  std::function<void()> ready_;
};

class RecordedGradients final : public GradientSource {
 public:
  RecordedGradients(StepContext& context, RecordedLoss& loss, PassKind kind)
      : context_(context),
        loss_(loss),
        micro_batch_(micro_batch_of(loss, context.plan)),
        stage_(context.plan.shard()),
        announced_(context.leaves.size()) {
    if (kind == PassKind::kReplayed) graph_.emplace();
    for (size_t i = 0; i < context.leaves.size() && kind == PassKind::kStreamed; ++i)
      torch::autograd::impl::set_post_acc_grad_hooks(context.leaves[i],
                                                     std::make_unique<ReadyHook>([this, i] { announce(i); }));
    if (stage_ < 3) return;
    loss.watch_blocks([this](size_t block) {
      if (constraint_ != nullptr) context_.sync->enter(block, {});
    });
  }

  LossSum gradient(const Stepper::Request& request, const BatchShare& turn, Constraint& constraint) override {
    constraint_ = &constraint;
    const auto leave = c10::make_scope_exit([&] { constraint_ = nullptr; });
    const Samples batch = request.batch_of(turn.step), own = loss_.share_of(batch, turn.share);
    if (turn.step + 1 < request.most_steps) loss_.expect(loss_.share_of(request.batch_of(turn.step + 1), turn.share));
    // From stage 2 on a pass is collective, so every rank makes as many as the one with the most samples.
    const int64_t most = stage_ >= 2 ? ops::divide_up(batch.count, context_.group.size()) : own.count;
    const int64_t passes = ops::divide_up(most, micro_batch_);
    for (const at::Tensor& leaf : context_.leaves) leaf.mutable_grad().reset();
    for (const at::Tensor& weight : context_.trained) weight.mutable_grad().reset();
    const bool replays = graph_ && passes > 0 && own.count % passes == 0;  // A graph has one shape.
    if (graph_ && !replays) graph_->forget();
    Tensors sums;  // They are read at the end, so that a device need not stop after each pass.
    LossSum total;
    for (int64_t pass = 0; pass < passes; ++pass) {
      const Samples part = loss_.share_of(own, {pass, pass + 1, passes});
      context_.sync->begin_pass(pass + 1 == passes, request.pace(turn.step).factor);
      announced_.assign(announced_.size(), false);
      if (part.count > 0) {
        const BatchLoss loss = replays
                                   ? add_replayed_gradient(*graph_, loss_, context_.leaves, part, pass + 1 == passes)
                                   : add_gradient(loss_, context_.leaves, part, /*in_lanes=*/stage_ < 2);
        sums.push_back(loss.sum);
        total.terms += loss.terms;
      } else if (stage_ == 3) {
        const c10::AutoGradMode record(true);
        (loss_.loss({batch.first, 1}).sum * 0).backward();
      }
      for (size_t i = 0; i < announced_.size(); ++i) {
        if (!announced_[i]) constraint.before_sync(i);
      }
      context_.sync->end_pass();
      request.heartbeat();
    }
    if (!context_.defers) {
      for (const at::Tensor& sum : sums) total.loss += sum.item<double>();
    } else {
      total.unread = sums.empty() ? context_.leaves[0].new_zeros({}, at::kDouble) : at::stack(sums).sum(at::kDouble);
    }
    return total;
  }

  [[nodiscard]] Tensors private_gradient(const Samples& samples) override {
    std::ignore = batch_gradient(loss_, context_.leaves, samples, micro_batch_);
    Tensors all;
    for (const at::Tensor& leaf : context_.leaves) all.push_back(leaf.grad());
    return all;
  }

  [[nodiscard]] int64_t terms(const Samples& batch) override { return loss_.terms(batch); }
  [[nodiscard]] int64_t samples(const Samples& batch) override { return batch.count; }
  [[nodiscard]] std::vector<std::vector<size_t>> blocks() const override { return loss_.blocks(); }
  [[nodiscard]] bool logs_sums() const override { return true; }
  void release_memory() override {
    if (graph_) graph_->forget();
  }

 private:
  void announce(size_t parameter) {
    if (constraint_ == nullptr) return;
    announced_[parameter] = true;
    constraint_->before_sync(parameter);
    context_.sync->gradient_ready(parameter);
  }

  StepContext& context_;
  RecordedLoss& loss_;
  int64_t micro_batch_, stage_;
  std::optional<ops::Replayed> graph_;
  std::vector<bool> announced_;       // In the pass in hand. Such a gradient may already be on its way.
  Constraint* constraint_ = nullptr;  // Null outside `gradient`, where passes concern no other part.
};

class FlatGradients final : public GradientSource {
 public:
  FlatGradients(StepContext& context, FlatLoss& loss, PassKind kind) : context_(context), loss_(loss) {
    if (kind == PassKind::kReplayed) graph_.emplace();
  }

  /// Ranks may be anywhere within a span, so a task's points change only between two.
  void begin_span(const Stepper::Request& request, int64_t steps) override {
    for (int64_t i = 0; i < steps; ++i) loss_.prepare(request.step + i, request.pace(i).spent);
  }

  LossSum gradient(const Stepper::Request& request, const BatchShare& turn, Constraint& constraint) override {
    const ProblemPtr whole = loss_.problem(request.batch_of(turn.step));
    const ProblemPtr& own = shares_(whole, turn.share, static_cast<double>(whole->samples()));
    // The log measures the loss afresh, so a step needs it only to tell divergence, which the gradient's norm does too.
    const Slope found = context_.defers ? Slope{0, queued_gradient(own)} : own->slope(weights());
    const std::vector<Parameter> parts = parameters_in(found.gradient, whole->layout());
    for (size_t i = 0; i < parts.size(); ++i) {
      context_.leaves[i].mutable_grad() = parts[i].value;
      constraint.before_sync(i);
    }
    context_.sync->end_pass();
    request.heartbeat();
    return {found.value, turn.share.of(whole->samples()).second,
            context_.defers ? found.gradient.new_zeros({}, at::kDouble) : at::Tensor()};
  }

  [[nodiscard]] Tensors private_gradient(const Samples& samples) override {
    const ProblemPtr problem = loss_.problem(samples);
    return values_in(parameters_in(problem->gradient(weights()), problem->layout()));
  }

  [[nodiscard]] int64_t terms(const Samples& batch) override { return samples(batch); }
  [[nodiscard]] int64_t samples(const Samples& batch) override { return loss_.problem(batch)->samples(); }
  [[nodiscard]] Metrics measure(const Samples& batch) override { return loss_.problem(batch)->terms(weights()); }
  [[nodiscard]] bool logs_sums() const override { return false; }
  void release_memory() override {
    if (graph_) graph_->forget();
  }
  [[nodiscard]] NamedState state() const override { return loss_.state(); }

 private:
  [[nodiscard]] at::Tensor weights() const { return optim::gathered(context_.leaves); }

  /// A graph serves for as long as the steps have the same problem, such as the same points.
  at::Tensor queued_gradient(const ProblemPtr& problem) {
    if (graph_ && problem != replayed_) graph_->forget();
    replayed_ = problem;
    if (!graph_ || !problem->replayable()) return problem->gradient(weights());
    return (*graph_)({}, context_.leaves[0].device(),
                     [&](const Tensors&) { return Tensors{problem->gradient(weights())}; })[0];
  }

  StepContext& context_;
  FlatLoss& loss_;
  LatestShare shares_;
  ProblemPtr replayed_;
  std::optional<ops::Replayed> graph_;
};

}  // namespace

std::unique_ptr<GradientSource> recorded_gradients(StepContext& context, RecordedLoss& loss, PassKind kind) {
  return std::make_unique<RecordedGradients>(context, loss, kind);
}

std::unique_ptr<GradientSource> flat_gradients(StepContext& context, FlatLoss& loss, PassKind kind) {
  return std::make_unique<FlatGradients>(context, loss, kind);
}

}  // namespace palmette::training
