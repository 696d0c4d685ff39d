#include "domains/language/plan/estimate.h"

#include <numeric>

namespace palmette::language {
namespace {

using distributed::Link;
using distributed::ScheduleShape;
using distributed::StageCost;

/// A reduce-scatter or an all-gather; a sum is one of each.
double half_sum(const Link& link, int ranks, double bytes) { return (ranks - 1) * link.seconds(bytes / ranks); }

double half_sum_bytes(int ranks, double bytes) { return (ranks - 1) * bytes / ranks; }

int ranks_at_a_place(const Arrangement& layout) { return layout.replicas * layout.slices; }

/// The sums between slices in a layer's forward pass, and in its backward pass.
std::pair<double, double> joins_of(LayerKind kind) {
  return {kind == kHeadLayer ? 0 : 1, kind == kEmbeddingLayer ? 0 : 1};
}

/// How often in a step a stage is fetched for each kind of pass.
double units_of(const ScheduleShape& shape) {
  if (!shape.traits().sharded) return shape.micro_batches;
  return std::ceil(1.0 * shape.micro_batches / shape.full_unit());
}

/// An exchange in halves of a sum. Sharded gradients need only the first, unless they are coded.
double halves_of(const Exchange& exchange, const Arrangement& layout) {
  if (!exchange.summable) return layout.replicas;
  return layout.shard > 0 && exchange.ratio == 1 ? 1 : 2;
}

/// No rank can start before the first micro-batch has reached it, nor end before it has done all its work.
double lower_bound(const Estimate& estimate) {
  const ScheduleShape& shape = estimate.layout.schedule;
  double bound = 0, lead = 0;
  for (int place = 0; place < shape.ranks; ++place) {
    double work = 0;
    for (size_t stage = place; stage < estimate.costs.stages.size(); stage += shape.ranks) {
      const StageCost& cost = estimate.costs.stages[stage];
      work += cost.forward + cost.input_gradient + cost.weight_gradient;
      if (!estimate.costs.keeps_gathered) work += 2 * cost.gather;
    }
    bound = std::max(bound, (shape.traits().delayed ? 0 : lead) + shape.micro_batches * work);
    const StageCost& first = estimate.costs.stages[place];
    lead += first.forward + (shape.splits() ? 0 : first.input_gradient + first.weight_gradient);
  }
  return bound + estimate.after;
}

}  // namespace

double Estimate::excess() const {
  double most = -HUGE_VAL;
  for (size_t i = 0; i < memory.size(); ++i) most = std::max(most, memory[i].total() - limits[i]);
  return most;
}

double Estimate::bubble() const {
  return std::max(0.0, 1 - std::reduce(busy.begin(), busy.end()) / static_cast<double>(busy.size()) / seconds);
}

ScheduleShape Estimator::shortened(ScheduleShape shape, int multiple) {
  const int stride = shape.traits().sharded ? shape.full_unit() : shape.ranks;
  if (shape.order.empty() && shape.micro_batches > std::max(32, 2 * stride))
    shape.micro_batches = multiple * std::max(stride, 16 / stride * stride);
  return shape;
}

const Estimator::Known& Estimator::known(const ScheduleShape& shape) {
  if (const auto found = schedules_.find(shape); found != schedules_.end()) return found->second;
  Known& made = schedules_[shape] = {distributed::make_schedule(shape)};
  made.in_flight = distributed::most_in_flight(made.schedule);
  return made;
}

std::vector<Estimator::Place> Estimator::places_of(const Arrangement& layout) {
  std::vector<Place> places(layout.schedule.ranks);
  const int width = ranks_at_a_place(layout), slices = layout.slices;
  const double stream = workload_.activations(kMlpLayer, 1, static_cast<double>(layout.samples)).output;
  for (int first = 0; Place& place : places) {
    for (size_t island = cluster_.island_of(first); island <= cluster_.island_of(first + width - 1); ++island) {
      const ByKind<LayerTime>& times = speeds_.times(island, slices, layout.samples);
      if (times[kMlpLayer].passes() > place.times[kMlpLayer].passes()) place.times = times;
      place.memory = std::min(place.memory, cluster_.islands[island].memory);
      place.overhead = std::ranges::max(place.overhead, speeds_.overhead(island), {}, &Overhead::program);
      place.copy_rate = std::min(place.copy_rate, speeds_.rates(island).bytes);
    }
    if (!rules_.memory.empty())
      place.memory = std::min(place.memory, rules_.memory[std::min<size_t>(first / width, rules_.memory.size() - 1)]);
    // The slices' groups repeat along the nodes, so the first few stand for all.
    for (int group = first; group < first + std::min(width, 64 * slices) && slices > 1; group += slices)
      place.slices =
          std::ranges::min(cluster_.slowest_link(group, group + slices - 1), place.slices, {}, &Link::bytes_per_second);
    if (layout.replicas > 1) place.replicas = cluster_.slowest_link(first, first + width - 1);
    if (layout.sharers() > 1) place.sharers = cluster_.slowest_link(first, first + layout.sharers() * slices - 1);
    place.joining.fill(2 * half_sum(place.slices, slices, stream) + (slices > 1 ? 3 * stream / place.copy_rate : 0));
    first += width;
  }
  return places;
}

distributed::Cuts Estimator::cuts_for(const Arrangement& layout, const std::vector<Place>& places, double by_memory) {
  distributed::Cuts& cuts = cuts_[{layout.schedule.ranks, layout.schedule.chunks, layout.slices, by_memory}];
  if (!cuts.empty()) return cuts;
  std::vector<std::vector<double>> costs;
  double all_seconds = 0, all_memory = 0;
  for (const Place& place : places) {
    std::vector<double>& own =
        costs.emplace_back(workload_.seconds_by_layer(place.times, rules_.recompute == Recompute::kAlways));
    for (int layer = 0; layer < workload_.layers(); ++layer) {
      const LayerKind kind = workload_.kind_of(layer);
      all_seconds += own[layer] += (joins_of(kind).first + joins_of(kind).second) * place.joining[kind];
    }
    all_memory += place.memory;
  }
  // A layer's share of the weights, over the place's share of the memory, in the same units as the mean time.
  const double unit = all_seconds * all_memory / std::pow(places.size(), 2) / workload_.weights();
  for (size_t i = 0; i < places.size() && by_memory > 0; ++i) {
    for (int layer = 0; double& cost : costs[i])
      cost = std::lerp(cost, unit * workload_.weights_of(workload_.kind_of(layer++), 1) / places[i].memory, by_memory);
  }
  return cuts = distributed::balanced_cuts(costs, layout.schedule.ranks * layout.schedule.chunks);
}

std::vector<bool> Estimator::fit_memory(Estimate& estimate, const std::vector<Place>& places) {
  const Arrangement& layout = estimate.layout;
  const bool holds_all = layout.schedule.traits().forwards_first;  // So a shortened schedule would hold too few.
  std::vector<distributed::InFlight> in_flight = known(shortened(layout.schedule)).in_flight;
  if (holds_all) std::ranges::fill(in_flight, distributed::InFlight{layout.schedule.micro_batches});
  std::vector<bool> recomputed(workload_.layers());
  estimate.recomputed.resize(in_flight.size());
  for (int number = 0; const Place& place : places) {
    Memory& memory = estimate.memory.emplace_back(resting_memory(workload_, layout, number));
    const double room = place.overhead.room(memory, estimate.limits.emplace_back(place.memory));
    const StageActivations stages(workload_, layout, number++, in_flight, place.times);
    const bool chooses = rules_.recompute == Recompute::kAsNeeded && room > 0;
    const std::vector<double> budgets = chooses ? stages.budgets(room) : std::vector<double>();
    memory.activations = stages.deferred;
    for (size_t i = 0; i < stages.chains.size(); ++i) {
      const Chain& chain = stages.chains[i];
      std::vector<bool> marks = chooses ? greedy_recomputation(chain, budgets[i]) : chain.repeatables();
      if (rules_.recompute == Recompute::kNever) marks.assign(marks.size(), false);
      memory.activations += chain.peak_of(distributed::recompute_plan_of(chain.first, marks));
      std::copy(marks.begin(), marks.end(), recomputed.begin() + chain.first);
      estimate.recomputed[distributed::stage_of_layer(layout.cuts, chain.first)] =
          static_cast<int>(std::ranges::count(marks, true));
    }
    // Palmette fetches all of a rank's layers to validate and to save them.
    if (layout.shard == 3 && !workload_.mixed)
      memory.buffers = std::max(memory.buffers, memory.gradients * layout.sharers() - memory.activations);
    memory.process = place.overhead.bytes(memory);
  }
  return recomputed;
}

void Estimator::add_place(Estimate& estimate, int number, const Place& place,
                          const std::vector<bool>& recomputed) const {
  const Arrangement& a = estimate.layout;
  const Exchange& exchange = rules_.exchange;
  const ScheduleShape& shape = a.schedule;
  const int replicas = a.replicas, sharers = a.sharers(), count = shape.micro_batches;
  const double stream = workload_.activations(kMlpLayer, 1, static_cast<double>(a.samples)).output;
  const double units = units_of(shape), halves = halves_of(exchange, a), owners = a.shard > 0 ? sharers : 1;
  // An exact sum of shards is taken among the sharers, and then across the sets of them.
  const int summing = halves == 1 ? sharers : replicas, sets = replicas / summing;
  const Link& within = halves == 1 ? place.sharers : place.replicas;
  const double reductions =
      exchange.period > 0 ? 1.0 / static_cast<double>(exchange.period) : (a.shard >= 2 ? units : 1);
  double &busy = estimate.busy.emplace_back(0), update = 0, after = 0, rounds = 0, joins = 0, hosted = 0, sent = 0;
  for (size_t stage = number; stage + 1 < a.cuts.size(); stage += shape.ranks) {
    StageCost& cost = estimate.costs.stages[stage] = {0, 0, 0, 0, 0, 0, stream};
    double bytes = 0, fetched = 0, dense = 0;
    for (int layer = a.cuts[stage]; layer < a.cuts[stage + 1]; ++layer) {
      const LayerKind kind = workload_.kind_of(layer);
      const LayerTime& time = place.times[kind];
      const double again = recomputed[layer] ? 1 : 0;
      const double forward = joins_of(kind).first, backward = again + joins_of(kind).second;
      cost.forward += time.forward + forward * place.joining[kind];
      cost.input_gradient += time.input_gradient + again * time.forward + backward * place.joining[kind];
      cost.weight_gradient += time.weight_gradient;
      cost.update += time.update / owners;
      busy += count * (time.passes() + again * time.forward);
      joins += count * (forward + backward);
      const double own = workload_.value_bytes() * workload_.weights_of(kind, a.slices);
      bytes += own;
      dense += exchange.dense_weights * own + exchange.dense_state * workload_.loads[kind].state_bytes / a.slices;
      fetched += a.shard == 3 && (workload_.mixed || in_block(kind)) ? own : 0;
      hosted += 3 * workload_.value_bytes() * workload_.loads[kind].hosted / a.slices / owners;
    }
    const double reduce = halves * half_sum(within, summing, exchange.ratio * bytes) +
                          2 * half_sum(place.replicas, sets, bytes / summing) +
                          (dense > 0 ? 2 * half_sum(place.replicas, replicas, dense) : 0);
    const double copying = replicas > 1 ? 5 * bytes / place.copy_rate : 0;  // The device's own part in an exchange.
    const double shared = a.shard > 0 ? bytes - fetched : 0;
    if (fetched > 0) cost.gather = half_sum(place.sharers, sharers, fetched) + 5 * fetched / place.copy_rate;
    if (exchange.period == 0) cost.reduce = reduce;
    after += reductions * copying;
    rounds += exchange.period > 0 ? reductions * reduce : 0;
    if (shared > 0) after += half_sum(place.sharers, sharers, shared) + copying * shared / bytes;
    sent += reductions * (half_sum_bytes(summing, halves * exchange.ratio * bytes) +
                          half_sum_bytes(sets, 2 * bytes / summing) + half_sum_bytes(replicas, 2 * dense));
    sent += half_sum_bytes(sharers, shared + 2 * units * fetched);
    update += cost.update;
  }
  busy += update;
  after += exchange.delayed ? std::max(0.0, rounds - busy) : rounds;
  after += (shape.traits().delayed ? 0 : update) + half_sum(place.slices, a.slices, hosted);
  estimate.after = std::max(estimate.after, after);
  estimate.tensor_bytes = std::max(estimate.tensor_bytes, half_sum_bytes(a.slices, 2 * joins * stream + hosted));
  estimate.replica_bytes = std::max(estimate.replica_bytes, sent);
}

void Estimator::add_links(Estimate& estimate) const {
  const Arrangement& a = estimate.layout;
  const int width = ranks_at_a_place(a), ranks = a.schedule.ranks;
  estimate.costs.link = [&cluster = cluster_, width](int from, int to) {
    return std::ranges::min(cluster.link(from * width, to * width),
                            cluster.link((from + 1) * width - 1, (to + 1) * width - 1), {}, &Link::bytes_per_second);
  };
  if (ranks == 1) return;
  const double tied = workload_.value_bytes() * workload_.tied_weights(a.slices);
  if (tied > 0) estimate.after += 2 * estimate.costs.link(0, ranks - 1).seconds(tied);
  const int messages = 2 * a.schedule.chunks - (ranks == 2 ? 1 : 0);
  estimate.pipeline_bytes = messages * a.schedule.micro_batches * estimate.costs.stages[0].bytes + tied;
}

Estimate Estimator::prepare(const Arrangement& layout) {
  const std::vector<Place> places = places_of(layout);
  Estimate best = prepare(layout, places, 0);
  const auto [least, most] = std::ranges::minmax(places, {}, &Place::memory);
  for (int eighths = 1; eighths <= 8 && !best.fits() && layout.cuts.empty() && least.memory < most.memory; ++eighths)
    best = std::ranges::min(prepare(layout, places, eighths / 8.0), best, {}, &Estimate::excess);
  return best;
}

Estimate Estimator::prepare(Arrangement layout, const std::vector<Place>& places, double by_memory) {
  if (layout.cuts.empty()) layout.cuts = cuts_for(layout, places, by_memory);
  layout.copies = rules_.exchange.copies;
  Estimate estimate{.layout = std::move(layout)};
  const ScheduleShape& shape = estimate.layout.schedule;
  estimate.costs = {std::vector<StageCost>(estimate.layout.cuts.size() - 1), {}, shape.traits().sharded, shape.streams};
  const std::vector<bool> recomputed = fit_memory(estimate, places);
  for (int number = 0; number < shape.ranks; ++number) add_place(estimate, number, places[number], recomputed);
  add_links(estimate);
  estimate.least_seconds = lower_bound(estimate);
  return estimate;
}

// Beyond the first few, each further micro-batch or undrained batch adds the same time.
void Estimator::time(Estimate& estimate) {
  const auto makespan = [&](const ScheduleShape& shape) {
    return distributed::simulate(known(shape).schedule, estimate.costs).makespan;
  };
  const auto whole = [&](ScheduleShape shape, int batches) {
    shape.batches = batches;
    const ScheduleShape one = shortened(shape, 1), two = shortened(shape, 2);
    const double longer = makespan(two);
    if (one == two) return longer;
    return longer + (longer - makespan(one)) * (shape.micro_batches - two.micro_batches) / one.micro_batches;
  };
  const ScheduleShape& shape = estimate.layout.schedule;
  double seconds = whole(shape, 1);
  if (const auto steps = static_cast<double>(rules_.drain_every); shape.traits().delayed && steps > 1)
    seconds = (seconds + (steps - 1) * (whole(shape, 4) - seconds) / 3) / steps;
  estimate.seconds = std::max(estimate.least_seconds, seconds + estimate.after);
}

}  // namespace palmette::language
