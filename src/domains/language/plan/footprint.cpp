#include "domains/language/plan/footprint.h"

#include "core/device.h"
#include "ops/device.h"

namespace palmette::language {
namespace {

double least_of(const Chain& chain) {
  return chain.peak_of(distributed::recompute_plan_of(chain.first, chain.repeatables()));
}

double most_of(const Chain& chain) {
  return chain.peak_of(distributed::recompute_plan_of(chain.first, std::vector<bool>(chain.layers.size())));
}

}  // namespace

std::vector<int> Arrangement::layers_at(int place) const {
  std::vector<int> layers;
  for (size_t stage = place; stage + 1 < cuts.size(); stage += schedule.ranks) {
    for (int layer = cuts[stage]; layer < cuts[stage + 1]; ++layer) layers.push_back(layer);
  }
  return layers;
}

// Measured with glibc: the code that training touches, and the gaps that aligned allocations leave.
Overhead Overhead::here(at::Device device) {
  return ops::traits_of(device).main_memory ? Overhead{static_cast<double>(resident_memory()) + 20e6, 0.4} : Overhead();
}

double Overhead::bytes(const Memory& memory) const {
  return program + slack * (memory.gradients + memory.buffers + memory.activations);
}

double Overhead::room(const Memory& resting, double limit) const {
  return (limit - resting.total() - bytes(resting)) / (1 + slack);
}

Memory resting_memory(const Workload& workload, const Arrangement& a, int place) {
  const auto share = [&](int from_shard) { return a.shard >= from_shard ? 1.0 / a.sharers() : 1; };
  Memory memory;
  double all = 0, largest_layer = 0;
  for (const int layer : a.layers_at(place)) {
    const LayerKind kind = workload.kind_of(layer);
    const Workload::Load& load = workload.loads[kind];
    const double bytes = workload.value_bytes() * workload.weights_of(kind, a.slices);
    // Palmette fetches only blocks.
    const bool fetched = workload.mixed || in_block(kind);
    memory.weights += bytes * (fetched ? share(3) : 1);
    memory.gradients += bytes * share(2);
    if (load.weights > 0)
      memory.optimizer += share(1) * load.state_bytes * workload.weights_of(kind, a.slices) / load.weights;
    if (a.slices > 1) memory.buffers += share(1) * 2 * workload.value_bytes() * load.hosted / a.slices;
    all += bytes;
    largest_layer = std::max(largest_layer, bytes);
  }
  const double unit = a.schedule.traits().sharded ? all / a.schedule.chunks : largest_layer;
  if (a.shard >= 2) memory.buffers += (a.shard - 1) * unit;
  if (a.shard == 3 && a.schedule.traits().sharded && a.schedule.chunks > 1) memory.buffers += unit;  // The next stage.
  if (a.replicas > 1) memory.buffers += 2 * std::min(largest_layer, 25 * 0x1p20);
  if (a.schedule.ranks > 1 && (place == 0 || place + 1 == a.schedule.ranks))
    memory.buffers += (place == 0 ? 1 : 2) * workload.value_bytes() * workload.tied_weights(a.slices);
  memory.buffers += (a.copies + (a.schedule.traits().delayed ? 3 : 0)) * all;
  return memory;
}

StageActivations::StageActivations(const Workload& workload, const Arrangement& a, int place,
                                   const std::vector<distributed::InFlight>& in_flight,
                                   const ByKind<LayerTime>& times) {
  ByKind<Workload::Activations> sizes;
  for (size_t kind = 0; kind < sizes.size(); ++kind)
    sizes[kind] = workload.activations(static_cast<LayerKind>(kind), a.slices, static_cast<double>(a.samples));
  for (size_t stage = place; stage + 1 < a.cuts.size(); stage += a.schedule.ranks) {
    Chain& chain = chains.emplace_back(Chain{.first = a.cuts[stage], .in_flight = in_flight[stage].kept});
    // An input gradient turns what was kept into what is deferred, so recomputing saves nothing of that.
    const bool splits = stage > 0 && a.schedule.splits();
    for (int layer = a.cuts[stage]; layer < a.cuts[stage + 1]; ++layer) {
      const LayerKind kind = workload.kind_of(layer);
      const Workload::Activations& size = sizes[kind];
      chain.layers.push_back({times[kind].forward, size.output, size.kept, size.scratch, in_block(kind)});
      if (splits) chain.layers.back().left = size.deferred;
      deferred += in_flight[stage].deferred * size.deferred;
    }
  }
}

double StageActivations::least() const {
  double sum = deferred;
  for (const Chain& chain : chains) sum += least_of(chain);
  return sum;
}

std::vector<double> StageActivations::budgets(double bytes) const {
  if (chains.size() == 1) return {bytes - deferred};
  std::vector<double> all, wishes;
  double spare = bytes - deferred, wished = 1;
  for (const Chain& chain : chains) {
    spare -= all.emplace_back(least_of(chain));
    wished += wishes.emplace_back(std::max(0.0, most_of(chain) - all.back()));
  }
  for (size_t i = 0; i < all.size(); ++i)
    all[i] += spare * (wishes[i] + 1.0 / static_cast<double>(all.size())) / wished;
  return all;
}

}  // namespace palmette::language
