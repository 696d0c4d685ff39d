// A sync policy decides what the ranks exchange, and when. The ranks run in spans of steps, and synchronise between two
// spans.
#pragma once

#include "core/problem.h"
#include "distributed/codecs/compressor.h"
#include "optim/engine/clip.h"
#include "palmette/core/options.h"

namespace palmette::distributed {

/// Some of the samples of one of the span's steps.
struct BatchShare {
  int64_t step;
  Share share;
};

/// A summed loss, and the number of its terms.
struct LossSum {
  double loss = 0;  ///< Summed.
  int64_t terms = 0;
  at::Tensor unread;  ///< If defined, the loss is this float64 scalar on the device instead.
};

/// A rank's own model, data and optimizer.
class Worker {
 public:
  virtual ~Worker() = default;

  /// Leaves the gradient of the summed loss in the weights' grad().
  virtual LossSum gradient(const BatchShare& batch_share) = 0;
  /// Moves `trained` by their grad().
  virtual void update(int64_t step) = 0;
  /// Takes a whole step without other ranks. Returns the number of terms that it saw.
  virtual int64_t train(const BatchShare& batch_share);
  /// Returns the learning rate at a step, up to a constant factor.
  [[nodiscard]] virtual double rate(int64_t step) const = 0;
  /// The optimizer's state of each parameter, and the "betas" of its moments if it has a projection.
  [[nodiscard]] virtual std::vector<NamedState> slots() = 0;

  void count(const LossSum& more);
  /// Averages and clips the gradient, and updates unless there is a fault. `whole` is as for optim::average_and_clip.
  virtual void apply(int64_t step, int64_t terms, const optim::WholeSquares& whole);

  Tensors trained;
  double clip = 0;
  bool exhausted = false;  ///< It has no more samples.

  /// The device for whose results it does not wait, if any. The loss and the norm then stay there, and the weights move
  /// even by a gradient that is not finite. The caller reads both later.
  std::optional<at::Device> queue;
  // These are of the span so far.
  LossSum loss_sum;
  double norm = 0;
  at::Tensor unread_norm;
  std::string fault;  ///< The first thing that was not finite.
};

inline constexpr const char* kBadNorm = "the gradient's norm";  ///< It may follow from another rank's fault.

/// The first cause among the ranks' faults, with its rank unless all have it. Empty if there is none.
std::string first_fault(const ProcessGroup& group, const std::vector<std::string>& faults);

/// A tensor of a rank's state.
struct StateTensor {
  enum class Scope : uint8_t {
    kReplicated,  ///< The leader's is everyone's.
    kShard,       ///< Part of a state that does not depend on the number of ranks.
    kPrivate
  };

  at::Tensor tensor;
  Scope scope = Scope::kReplicated;
  std::optional<int64_t> first_row;     ///< Of a shard that is not a whole tensor.
  bool optional = false;                ///< A checkpoint may lack it.
  std::optional<int64_t> first_column;  ///< Of a shard that is cut by columns. It needs a first row.
  ProcessGroup* among = nullptr;        ///< The ranks that the scope is about, if not all.
};

/// A rank's state, by name. Several pieces of one tensor have names that differ after an "@".
using RankState = std::map<std::string, StateTensor>;

void hold(RankState& all, const std::string& prefix, const NamedState& tensors, StateTensor::Scope scope);

/// The chosen tensors with the ranks that hold them too, in an order that all the ranks share.
std::vector<std::pair<ProcessGroup*, Tensors>> by_group(const RankState& all, ProcessGroup& everyone,
                                                        const std::function<bool(const StateTensor&)>& chosen);

/// A parameter, or some rows of one.
struct ParameterShard {
  Parameter parameter;
  size_t origin;
  std::optional<int64_t> first_row;
};

/// What a sync policy is made from.
struct SyncSetup {
  ProcessGroup& group;
  Options options;
  std::vector<Parameter> parameters;
  /// What the optimizer's step costs on each parameter, for sharding; 0 if it treats each entry on its own.
  std::vector<double> costs;
  std::vector<std::vector<size_t>> blocks;  ///< The parameters of each block that reports through enter().
  uint64_t seed = 0;
  /// The bytes that each parameter counts for in a bucket, if not its own. Ranks with unequal slices of the same
  /// matrices give the same, so that they choose the same owners.
  std::vector<double> bytes;
};

/// The base of the sync policies, which keep the replicas of a model in step.
class Sync {
 public:
  explicit Sync(const SyncSetup& setup);
  Sync(const Sync&) = delete;
  Sync& operator=(const Sync&) = delete;
  virtual ~Sync() = default;

  /// The steps of a whole span.
  [[nodiscard]] virtual int64_t span() const = 0;
  virtual void begin(int64_t steps);
  /// Starts early whatever exchange can run beside the next step. Otherwise that step starts it.
  virtual void anticipate() {}
  /// Takes a step. Returns false if it was this rank's last of the span.
  virtual bool step(Worker& worker) = 0;
  virtual void end(Worker& /*worker*/) {}

  // A gradient is one or more passes, each forward and backward.
  virtual void begin_pass(bool /*last*/, double /*rate*/) {}
  /// The `next` block, if it is given, is fetched meanwhile.
  virtual void enter(size_t /*block*/, std::optional<size_t> /*next*/) {}
  virtual void gradient_ready(size_t /*parameter*/) {}
  virtual void end_pass() {}
  /// Sends what these parameters' grad() have gathered; a pipeline schedule calls it in place of the four hooks above.
  /// Each must be sent at least once a step, and unless gradients are sharded, only once.
  virtual void send_gradients(const std::vector<size_t>& /*parameters*/, double /*rate*/) {}
  /// Forgets the passes since the last step.
  virtual void discard_passes() {}

  /// Returns the parameters, or rows of them, that this rank's optimizer updates.
  [[nodiscard]] virtual std::vector<ParameterShard> parameter_shards() const;
  /// How the ranks hold the weights and the optimizer's state: replicated, sharded or private.
  [[nodiscard]] virtual StateTensor::Scope weights_scope() const { return StateTensor::Scope::kReplicated; }
  [[nodiscard]] virtual StateTensor::Scope optimizer_scope() const { return StateTensor::Scope::kPrivate; }
  /// Returns the weights as "weights/NAME", and the policy's own state as "parallel/NAME".
  [[nodiscard]] virtual RankState state() const;
  /// Waits for the exchanges in flight and drops their results, before the state is overwritten.
  virtual void forget_exchanges() {}

  /// Returns the model that stands for all the ranks' own, or nothing if they are the same. Call it between spans.
  [[nodiscard]] virtual Tensors consensus() { return {}; }
  /// Fetches the weights that other ranks hold, or gives them up again. Call it between spans.
  virtual void make_whole(bool /*whole*/) {}

 protected:
  at::Tensor keep(const std::string& name, const at::Tensor& tensor, StateTensor::Scope scope);
  /// A tensor of zeros for each parameter, in float32 or wider.
  Tensors keep_each(const std::string& key, StateTensor::Scope scope);
  int64_t& counter(const std::string& name, StateTensor::Scope scope = StateTensor::Scope::kReplicated);
  [[nodiscard]] BatchShare own_share() const { return {taken_, {group_.rank(), group_.rank() + 1, group_.size()}}; }
  [[nodiscard]] Tensors mean_weights();
  /// Returns all the gradients as one vector, with zeros for those that are missing.
  [[nodiscard]] at::Tensor joined_gradients() const;
  /// The option "clock": a duration for each rank, or none.
  [[nodiscard]] std::vector<double> virtual_clock() const;

  ProcessGroup& group_;
  Options options_;
  std::vector<Parameter> parameters_;
  Tensors weights_;  // Detached.
  RankState own_;
  int64_t limit_ = 0;
  int64_t& taken_ = counter("taken");
};

/// What the code around a sync policy must know of it. That code asks these, and never compares a policy's name.
struct SyncTraits {
  bool every_step = false;  ///< Gradients are summed at each step, so the replicas never differ.
  bool rounds = false;      ///< The replicas take local steps, and synchronise at the end of each round.
  bool overlaps = false;    ///< An exchange runs beside the next steps, so its place in the span is part of the state.
  bool central = false;     ///< One rank serves the others, which must have finished before a state is read.
  bool by_arrival = false;  ///< What a rank does depends on the order in which messages arrive.
  bool chooses_samples = false;     ///< It says which samples each rank is to take.
  bool needs_gradients = false;     ///< It exchanges gradients, so its optimizer must be an update rule.
  bool replaces_optimizer = false;  ///< It takes its own steps, which hold for convex losses only.

  /// Whether the host can queue its steps on a device without reading their results.
  [[nodiscard]] bool queues() const { return !by_arrival && !replaces_optimizer; }
};

/// A sync policy's declaration.
struct SyncKind {
  std::vector<OptionInfo> options;
  std::function<std::unique_ptr<Sync>(const SyncSetup&)> make;
  std::vector<std::string> codecs;  ///< The only ones that it takes, without their options; empty for all.
  SyncTraits traits;
};

SyncKind every_step_sync();
SyncKind rounds_sync();
SyncKind gossip_sync();
SyncKind server_sync();
SyncKind coded_sync();
SyncKind dadao_sync();

OptionInfo meeting_option(int64_t steps);
OptionInfo clock_option();
OptionInfo graph_option();

Tensors copies_of(const Tensors& tensors);

}  // namespace palmette::distributed
