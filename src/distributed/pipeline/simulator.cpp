#include "distributed/pipeline/simulator.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

namespace palmette::distributed {
namespace {

using Kind = Action::Kind;

constexpr double kNever = HUGE_VAL;

class Simulation {
 public:
  Simulation(const Schedule& schedule, const Costs& costs)
      : schedule_(schedule), costs_(costs), routes_(schedule), ranks_(schedule.lists.size()) {
    int micro_batches = 0;
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      for (const Action& action : schedule.lists[rank]) micro_batches = std::max(micro_batches, action.micro + 1);
      timeline.ranks.emplace_back().reserve(schedule.lists[rank].size());
    }
    inputs_ = gradients_ = std::vector(schedule.stages, std::vector(micro_batches, kNever));
    std::ranges::fill(inputs_[0], 0);
    for (bool moved = true; std::exchange(moved, false);) {
      for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
        while (advance(rank)) moved = true;
      }
    }
  }

  Timeline timeline;

 private:
  struct Rank {
    double free = 0, reduced = 0;
    int gathered = -1;
    double entered = kNever;                       // When it began on that stage, and to fetch the next.
    std::map<int, std::pair<Link, double>> links;  // With the time from which each is free.
  };

  double arrival(int from, int to, double bytes) {
    Rank& sender = ranks_[from];
    if (from == to || !costs_.link) return sender.free;
    if (!sender.links.contains(to)) sender.links[to] = {costs_.link(from, to), 0};
    auto& [link, free] = sender.links[to];
    free = std::max(free, sender.free) + bytes / link.bytes_per_second;
    return free + link.latency;
  }

  double ready_at(const Rank& rank, const Action& action) {
    if (action.kind == Kind::kForward) return inputs_[action.stage][action.micro];
    if (action.kind == Kind::kClose) return rank.reduced;
    return action.kind <= Kind::kInputGradient ? gradients_[action.stage][action.micro] : 0;
  }

  /// How long a pass waits for its weights.
  double fetching(Rank& rank, int stage, double start) const {
    const double whole = costs_.stages[stage].gather;
    if (!costs_.keeps_gathered) return whole;
    if (std::exchange(rank.gathered, stage) == stage) return 0;
    const double left = std::clamp(rank.entered + whole - start, 0.0, whole);
    rank.entered = start + left;
    return left;
  }

  double duration(Rank& rank, const Action& action, double start) const {
    const StageCost& cost = costs_.stages[action.stage];
    if (action.kind == Kind::kWeightGradient) return cost.weight_gradient;
    if (!action.computes()) return action.kind == Kind::kUpdate ? cost.update : 0;
    const double wait = fetching(rank, action.stage, start);
    if (action.kind == Kind::kForward) return wait + cost.forward;
    return wait + cost.input_gradient + (action.ends_weights() ? cost.weight_gradient : 0);
  }

  /// It goes on beside the pass that feeds it, but for the last layer's share. Sharded gradients cannot pile up.
  void reduce(Rank& rank, double start, double seconds) const {
    const double tail = seconds / 8;
    rank.reduced = std::max(std::max(rank.reduced, start) + seconds, rank.free + tail);
    if (costs_.streams) rank.free = rank.reduced - tail;
  }

  bool advance(int number) {
    std::vector<TimedAction>& done = timeline.ranks[number];
    if (done.size() == schedule_.lists[number].size()) return false;
    Rank& rank = ranks_[number];
    const Action& action = schedule_.lists[number][done.size()];
    const auto& [kind, stage, micro, reduces] = action;
    const double start = std::max(rank.free, ready_at(rank, action));
    if (start == kNever) return false;
    rank.free = start + duration(rank, action, start);
    done.push_back({action, start, rank.free});
    timeline.makespan = std::max(timeline.makespan, rank.free);
    if (reduces) reduce(rank, start, costs_.stages[stage].reduce);
    if (kind == Kind::kForward && stage + 1 == schedule_.stages) {
      gradients_[stage][micro] = rank.free;
    } else if (kind == Kind::kForward) {
      inputs_[stage + 1][micro] = arrival(number, routes_.rank_of(stage + 1, micro), costs_.stages[stage].bytes);
    } else if (kind <= Kind::kInputGradient && stage > 0) {
      gradients_[stage - 1][micro] = arrival(number, routes_.rank_of(stage - 1, micro), costs_.stages[stage - 1].bytes);
    }
    return true;
  }

  const Schedule& schedule_;
  const Costs& costs_;
  Routes routes_;
  std::vector<Rank> ranks_;
  std::vector<std::vector<double>> inputs_, gradients_;
};

}  // namespace

Timeline simulate(const Schedule& schedule, const Costs& costs) { return Simulation(schedule, costs).timeline; }

std::string deadlock_of(const Schedule& schedule) {
  const Timeline reached = simulate(schedule, {std::vector<StageCost>(schedule.stages)});
  const bool chunked = schedule.stages > std::ssize(schedule.lists);
  std::vector<std::string> waits;
  for (size_t rank = 0; rank < schedule.lists.size(); ++rank) {
    if (const size_t done = reached.ranks[rank].size(); done < schedule.lists[rank].size())
      waits.push_back(fmt::format("rank {} waits at {}", rank, action_name(schedule.lists[rank][done], chunked)));
  }
  return fmt::to_string(fmt::join(waits, ", "));
}

void InFlight::count(const Action& action) {
  if (action.kind <= Kind::kInputGradient) kept += action.kind == Kind::kForward ? 1 : -1;
  if (action.kind == Kind::kInputGradient) ++deferred;
  if (action.kind == Kind::kWeightGradient) --deferred;
}

std::vector<InFlight> most_in_flight(const Schedule& schedule) {
  std::vector<InFlight> most(schedule.stages);
  for (const Actions& list : schedule.lists) {
    std::map<int, InFlight> now;
    int peak = 0;
    for (const Action& action : list) {
      if (!action.computes()) continue;
      now[action.stage].count(action);
      int total = 0;  // What waits for a weight gradient is about two thirds as large.
      for (const auto& [stage, held] : now) total += 3 * held.kept + 2 * held.deferred;
      if (total <= peak) continue;
      peak = total;
      for (const auto& [stage, held] : now) most[stage] = held;
    }
  }
  for (InFlight& held : most) held.kept = std::max(held.kept, 1);
  return most;
}

}  // namespace palmette::distributed
