// A rank's memory, from where each state is placed.
#pragma once

#include "distributed/pipeline/partition.h"
#include "distributed/pipeline/simulator.h"
#include "domains/language/plan/workload.h"
#include "domains/language/recompute/recomputation.h"

namespace palmette::language {

/// A layout: how a model and its batch are spread over the ranks.
struct Arrangement {
  distributed::ScheduleShape schedule;
  distributed::Cuts cuts;
  int slices = 1, replicas = 1, shard = 0;
  int64_t samples = 1;  ///< In a micro-batch.
  double copies = 0;    ///< The copies of the weights that a sync policy and a codec keep.
  int shard_ranks = 0;  ///< The most replicas that share one set of shards; 0 for all.

  [[nodiscard]] int sharers() const {
    return shard_ranks > 0 && shard > 0 ? std::min(shard_ranks, replicas) : replicas;
  }
  /// The layers of the rank at a place of the pipeline.
  [[nodiscard]] std::vector<int> layers_at(int place) const;
};

/// A rank's memory by its use, in bytes.
struct Memory {
  double weights = 0, gradients = 0, optimizer = 0;
  double buffers = 0;  ///< Fetched, tied or older weights, and gradients on their way.
  double activations = 0;
  double process = 0;  ///< The program itself, and the gaps in its heap.

  [[nodiscard]] double state() const { return weights + gradients + optimizer; }
  [[nodiscard]] double total() const { return state() + buffers + activations + process; }
};

/// What a process on a CPU takes besides its tensors. On another device it counts as nothing.
struct Overhead {
  /// Measures this process, before it has a model.
  static Overhead here(at::Device device);

  /// The bytes that are left for activations.
  [[nodiscard]] double room(const Memory& resting, double limit) const;
  [[nodiscard]] double bytes(const Memory& memory) const;

  double program = 0;
  double slack = 0;  ///< The gaps, as a share of the tensors that come and go.
};

/// Returns a rank's memory without the activations and the process.
Memory resting_memory(const Workload& workload, const Arrangement& arrangement, int place);

/// The activations of the stages at a place.
struct StageActivations {
  StageActivations(const Workload& workload, const Arrangement& arrangement, int place,
                   const std::vector<distributed::InFlight>& in_flight, const ByKind<LayerTime>& times);

  /// Shares out so many bytes: to each stage the least that it can do with, and the rest by what it could use.
  [[nodiscard]] std::vector<double> budgets(double bytes) const;
  [[nodiscard]] double least() const;

  std::vector<Chain> chains;
  double deferred = 0;  ///< Of the micro-batches that wait for a weight gradient.
};

}  // namespace palmette::language
