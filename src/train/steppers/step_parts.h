// The parts of which a gradient step is composed. It takes a gradient from a GradientSource, exchanges it through a
// distributed::Sync, clips it, updates the weights, and keeps them within a Constraint. No part knows which others it
// is combined with.
#pragma once

#include "compress/gradual/holders.h"
#include "optim/engine/optimizer.h"
#include "train/steppers/stepper.h"

namespace palmette::training {

/// What the parts of a step share.
struct StepContext {
  const TrainPlan& plan;
  distributed::ProcessGroup& group;  ///< The ranks that hold the same parameters.
  const std::vector<Parameter>& parameters;
  /// What autograd differentiates by, for each parameter: its value, or the entries that a sparse layer keeps.
  Tensors leaves;
  /// The tensors that this rank clips and updates: whole leaves, or under ZeRO its rows of them.
  Tensors& trained;
  std::vector<distributed::ParameterShard> shards;  ///< Where each of those lies.
  distributed::Sync* sync = nullptr;
  optim::GroupOptimizer* optimizer = nullptr;  ///< Null if a solver takes the local steps.
  compress::Holders holders;                   ///< If the model is in parts, the ranks that have the others.
  bool defers = false;                         ///< Losses stay on the device, unread.
};

/// A rule that the weights must keep, such as a mask. This base class is the absence of one.
class Constraint {
 public:
  virtual ~Constraint() = default;

  /// Comes when the other parts have been made, and again when a checkpoint has been restored.
  virtual void begin() {}
  /// Comes before each step. All the ranks call it together.
  virtual void before_step(const Stepper::Request& /*request*/) {}
  /// Comes when a parameter's own gradient is whole, before that is sent to the other ranks.
  virtual void before_sync(size_t /*parameter*/) {}
  /// Comes when the ranks' gradients have been summed. `spent` is the share of the budget.
  virtual void before_clip(double /*spent*/) {}
  /// May replace the clipped gradients that the optimizer is about to get.
  virtual void before_update(Tensors& /*gradients*/) {}
  virtual void after_update() {}

  /// Makes the parameters' values current, before they are evaluated.
  virtual void write_back() {}
  /// Makes the optimizer's averages of the weights keep the rule too.
  virtual void constrain(Tensors& /*averages*/) const {}
  /// False while it has work left that must be done before the run ends.
  [[nodiscard]] virtual bool finished() const { return true; }
  [[nodiscard]] virtual Metrics counters() const { return {}; }
  virtual void add_state(distributed::RankState& /*all*/) const {}
  /// Restores that part of a checkpoint from which the shapes of the rest follow.
  virtual void restore_shapes(const Stepper::Fill& /*fill*/) {}
};

/// Where a step's gradient comes from.
class GradientSource {
 public:
  virtual ~GradientSource() = default;

  /// Comes before a span of so many steps.
  virtual void begin_span(const Stepper::Request& /*request*/, int64_t /*steps*/) {}
  /// Leaves the gradient of the summed loss in the leaves' grad(), and tells the constraint and the sync policy as each
  /// becomes whole.
  virtual distributed::LossSum gradient(const Stepper::Request& request, const distributed::BatchShare& turn,
                                        Constraint& constraint) = 0;
  /// Each parameter's mean gradient on some samples, of which no other part learns. The weights must be whole.
  [[nodiscard]] virtual Tensors private_gradient(const Samples& samples) = 0;

  /// The terms of the loss on a batch, and the samples that it has.
  [[nodiscard]] virtual int64_t terms(const Samples& batch) = 0;
  [[nodiscard]] virtual int64_t samples(const Samples& batch) = 0;
  /// The parameters of each repeated block, which ZeRO's third stage fetches together.
  [[nodiscard]] virtual std::vector<std::vector<size_t>> blocks() const { return {}; }
  /// The loss and its terms on the latest batch, for the log.
  [[nodiscard]] virtual Metrics measure(const Samples& /*batch*/) { return {}; }
  /// Whether the log takes the loss from the steps' own sums, and not from `measure`.
  [[nodiscard]] virtual bool logs_sums() const = 0;
  /// Frees what it keeps on the device from step to step, such as a graph's memory.
  virtual void release_memory() = 0;
  /// What it has chosen so far, such as its points.
  [[nodiscard]] virtual NamedState state() const { return {}; }
};

/// How a pass runs.
enum class PassKind : uint8_t {
  kPlain,
  kStreamed,  ///< Gradients leave for the other ranks during the backward pass.
  kReplayed   ///< As a graph, if the loss allows it. The leaves must then stay the same tensors.
};

/// Micro-batches under autograd.
std::unique_ptr<GradientSource> recorded_gradients(StepContext& context, RecordedLoss& loss, PassKind kind);
/// The gradient of a loss of one vector.
std::unique_ptr<GradientSource> flat_gradients(StepContext& context, FlatLoss& loss, PassKind kind);

/// Masks on the hidden matrices, which a gradual method narrows round by round. It must be made while the weights are
/// whole. If `loss` is not null, the layers move to its sparse kernels as they thin out. Pruning by gradients needs a
/// `source`.
std::unique_ptr<Constraint> mask_constraint(const StepperSetup& setup, StepContext& context, GradientSource* source,
                                            SparseLoss* loss);

}  // namespace palmette::training
