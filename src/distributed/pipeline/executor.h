// Runs a rank's list of a schedule.
#pragma once

#include "core/progress.h"
#include "distributed/comm/channel.h"
#include "distributed/pipeline/simulator.h"
#include "distributed/pipeline/stage_pass.h"
#include "distributed/pipeline/weight_versions.h"

namespace palmette::distributed {

/// A weight that two ranks use. The owner trains it and sends it to the reader before each batch, and the reader sends
/// its gradient back.
struct TiedWeight {
  int owner, reader;
  at::Tensor weight;  ///< Defined only on those two ranks.
};

/// A rank's part in a pipeline.
struct StageWork {
  Layers* layers = nullptr;
  std::map<int, RecomputePlan> recompute_plans;  ///< One for each of its stages.
  std::vector<TiedWeight> tied_weights;          ///< The same list on every rank.
  at::Device device = at::kCPU;
  WeightVersions* versions = nullptr;  ///< Set only under 2bw.
  std::function<bool()> idle_work;     ///< A short piece of other work, for while it waits. False once there is none.
  /// Is told before each pass which other stage the rank will run next, if any.
  std::function<void(std::optional<int>)> look_ahead;
};

/// Runs one rank's actions, and exchanges activations and gradients with the other stages.
class Executor {
 public:
  /// Every rank of the group must construct its executor at the same time. Passes record gradients if autograd is on.
  Executor(ProcessGroup& group, const Schedule& schedule, StageWork stage_work);

  void run(std::span<const Action> actions);
  void close() { channel_.close(); }

  /// The sum of the last stage's losses since the last call, as a float64 scalar on the device.
  at::Tensor take_loss();
  /// give_sums and take_sums add numbers over the ranks under 2bw, without a synchronisation point: each rank gives its
  /// numbers on closing a batch, and takes the totals at that batch's update. Those that were on the CPU stay there.
  void give_sums(int batch, Tensors numbers);
  Tensors take_sums(int batch);

  std::vector<TimedAction> log;  ///< The actions run, in seconds since construction, without the waits for inputs.

 private:
  void send_tied_weights(int batch);
  void return_tied_gradients(int batch);
  [[nodiscard]] Tensors take_between_idle_work(int peer, const Channel::Key& key);
  [[nodiscard]] Tensors awaited(const Action& action);
  void compute(const Action& action, const Tensors& received);

  ProcessGroup& group_;
  Routes routes_;
  StageWork stage_work_;
  Channel channel_;
  Stopwatch clock_;
  std::map<std::pair<int, int>, StagePass> passes_;
  int begun_ = -1;
  std::vector<at::Tensor> losses_;
};

}  // namespace palmette::distributed
