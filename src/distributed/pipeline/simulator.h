// Times a schedule without running it.
#pragma once

#include <cmath>
#include <functional>

#include "distributed/pipeline/schedule.h"

namespace palmette::distributed {

/// The latency and bandwidth between two ranks.
struct Link {
  double latency = 0;  ///< In seconds.
  double bytes_per_second = HUGE_VAL;

  [[nodiscard]] double seconds(double bytes) const { return latency + bytes / bytes_per_second; }
};

/// The cost of one micro-batch in one stage, in seconds.
struct StageCost {
  double forward = 1, input_gradient = 1, weight_gradient = 1;
  double gather = 0;  ///< Fetching sharded weights, before a forward or a backward pass.
  double reduce = 0;  ///< Reducing gradients, which runs beside the rank's other work.
  double update = 0;
  double bytes = 0;  ///< The size of the output, and of its gradient.
};

/// All the costs that a simulation needs.
struct Costs {
  std::vector<StageCost> stages;
  std::function<Link(int from, int to)> link;  ///< If this is empty, messages take no time.
  bool keeps_gathered = false;  ///< A stage's weights stay while it runs, and the next are fetched meanwhile.
  bool streams = false;         ///< As in ScheduleShape.
};

struct TimedAction {
  Action action;
  double start, end;
};

/// The result of a simulation: when each rank runs each action, and when the last one ends.
struct Timeline {
  std::vector<std::vector<TimedAction>> ranks;
  double makespan = 0;
};

/// Simulates a schedule. An action starts once its rank is free and its input has come. A link carries one message at a
/// time each way.
Timeline simulate(const Schedule& schedule, const Costs& costs);

/// Describes where the ranks would wait for each other; empty if the schedule has no deadlock.
std::string deadlock_of(const Schedule& schedule);

/// A stage's micro-batches between the forward pass and the backward pass, and those that wait for a weight gradient.
struct InFlight {
  int kept = 0, deferred = 0;

  void count(const Action& action);
};

/// Returns each stage's micro-batches in flight, at the moment when its rank has most.
std::vector<InFlight> most_in_flight(const Schedule& schedule);

}  // namespace palmette::distributed
