// The memory, traffic and time of a layout.
#pragma once

#include "domains/language/plan/footprint.h"
#include "domains/language/plan/speeds.h"

namespace palmette::language {

/// What the replicas send each other.
struct Exchange {
  int64_t period = 0;    ///< Steps in a round; 0 for gradients at every step.
  double ratio = 1;      ///< A payload's bytes over the tensor's.
  bool summable = true;  ///< If not, every rank gets every payload.
  double copies = 0;     ///< As in Arrangement.
  /// What a round also sums, uncoded: so many times the weights, and the optimizer's state.
  double dense_weights = 0, dense_state = 0;
  bool delayed = false;  ///< A round's exchange runs during the next.
};

/// The predicted memory, traffic and step time of one layout.
struct Estimate {
  Arrangement layout;
  std::vector<Memory> memory;   ///< At each place of the pipeline,
  std::vector<double> limits;   ///< which has this much.
  std::vector<int> recomputed;  ///< Layers, in each stage.
  distributed::Costs costs;
  std::vector<double> busy;                                        ///< Seconds of computing in a step, at each place.
  double after = 0;                                                ///< Seconds of a step that follow the schedule.
  double tensor_bytes = 0, pipeline_bytes = 0, replica_bytes = 0;  ///< The most that a rank sends in a step.
  double least_seconds = 0;                                        ///< A bound, from before the simulation.
  double seconds = 0;

  /// By how many bytes the fullest rank exceeds its memory; negative if it fits.
  [[nodiscard]] double excess() const;
  [[nodiscard]] bool fits() const { return excess() <= 0; }
  /// The share of a step in which the mean rank does not compute.
  [[nodiscard]] double bubble() const;
};

/// Estimates layouts of one model on one cluster.
class Estimator {
 public:
  enum class Recompute : uint8_t { kNever, kAsNeeded, kAlways };

  struct Rules {
    Exchange exchange;
    Recompute recompute = Recompute::kAsNeeded;
    std::vector<double> memory;  ///< Limits besides the devices' own: one for all, or one for each place.
    int64_t drain_every = 1;     ///< Under 2bw.
    int shard_ranks = 0;         ///< As in Arrangement.
  };

  Estimator(const Workload& workload, const Cluster& cluster, Speeds& speeds, const Rules& rules)
      : workload_(workload), cluster_(cluster), speeds_(speeds), rules_(rules) {}

  /// Estimates all but `seconds`, which time() adds. It chooses the cuts if the layout has none.
  [[nodiscard]] Estimate prepare(const Arrangement& layout);
  void time(Estimate& estimate);
  [[nodiscard]] const Rules& rules() const { return rules_; }

  /// Returns the shape with so few micro-batches that it is quick to simulate, yet enough to reach its steady state.
  [[nodiscard]] static distributed::ScheduleShape shortened(distributed::ScheduleShape shape, int multiple = 2);

 private:
  struct Place {
    ByKind<LayerTime> times;  ///< On its slowest device,
    ByKind<double> joining;   ///< and of the messages between slices, in either direction.
    double memory = HUGE_VAL, copy_rate = HUGE_VAL;
    Overhead overhead;
    distributed::Link slices, replicas, sharers;
  };

  struct Known {
    distributed::Schedule schedule;
    std::vector<distributed::InFlight> in_flight;
  };

  [[nodiscard]] const Known& known(const distributed::ScheduleShape& shape);
  [[nodiscard]] std::vector<Place> places_of(const Arrangement& layout);
  /// Returns cuts that even out the time if `by_memory` is 0, and the use of memory if it is 1.
  [[nodiscard]] distributed::Cuts cuts_for(const Arrangement& layout, const std::vector<Place>& places,
                                           double by_memory);
  [[nodiscard]] Estimate prepare(Arrangement layout, const std::vector<Place>& places, double by_memory);
  /// Returns for each layer whether it is recomputed.
  std::vector<bool> fit_memory(Estimate& estimate, const std::vector<Place>& places);
  void add_place(Estimate& estimate, int number, const Place& place, const std::vector<bool>& recomputed) const;
  void add_links(Estimate& estimate) const;

  const Workload& workload_;
  const Cluster& cluster_;
  Speeds& speeds_;
  Rules rules_;
  std::map<distributed::ScheduleShape, Known> schedules_;
  std::map<std::tuple<int, int, int, double>, distributed::Cuts> cuts_;
};

}  // namespace palmette::language
