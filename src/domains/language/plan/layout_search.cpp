#include "domains/language/plan/layout_search.h"

#include "core/require.h"
#include "distributed/pipeline/mesh.h"
#include "ops/parallel.h"

namespace palmette::language {
namespace {

using distributed::ScheduleShape;

/// Nearly equal times go to the simpler layout.
double merit(const Arrangement& layout, double seconds) {
  return seconds * (1 + 1e-3 * (layout.shard + layout.schedule.chunks + (layout.slices > 1 ? 1 : 0)));
}

std::vector<int64_t> micro_batch_sizes(const Pins& pins, int64_t share) {
  if (pins.micro_batch > 0) return {pins.micro_batch};
  std::vector<int64_t> sizes = {std::min(share, pins.usual_micro_batch)};
  for (auto size = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(sizes[0] - 1))); size > 0; size /= 2)
    sizes.push_back(size);
  return sizes;
}

/// With a list for each entry of the ranking. gpipe is never faster or smaller than 1f1b, and 2bw is not exact.
std::vector<std::vector<ScheduleShape>> schedules_for(const Workload& workload, int length, const Options& cutting) {
  if (length == 1 || cutting.text("schedule") != "2bp" || cutting.given("schedule"))
    return {{distributed::schedule_shape(cutting, length, 1, false)}};
  std::vector<std::vector<ScheduleShape>> all = {{{"2bp", length}}, {{"1f1b", length}}};
  if (!cutting.text("cuts").empty() || int64_t{2} * length > workload.config.layers) return all;
  all.insert(all.end(), {{{"zeropp", length, 2}}, {{"interleaved", length, 2}}});
  for (int chunks = 3; chunks <= 4 && int64_t{chunks} * length <= workload.config.layers; ++chunks)
    all.back().push_back({"interleaved", length, chunks});
  return all;
}

class Search {
 public:
  Search(const Workload& workload, const Pins& pins, Estimator& estimator)
      : workload_(workload), pins_(pins), estimator_(estimator) {}

  void add_mesh(int length, int slices, int replicas) {
    const Arrangement mesh{.slices = slices, .replicas = replicas};
    const bool any_shard = replicas > 1 || pins_.shards.size() == 1;
    for (const std::vector<ScheduleShape>& shapes : schedules_for(workload_, length, pins_.cutting)) {
      std::vector<Estimate> candidates;
      for (const int shard : any_shard ? pins_.shards : std::vector{0}) {
        if (shapes[0].traits().sharded && shard != 3 && !pins_.cutting.given("schedule")) continue;
        for (const ScheduleShape& shape : shapes) add_candidates(candidates, mesh, shape, shard);
        // Further shards send more, so they are tried only for the memory that they save.
        const auto is_roomy = [](const Estimate& e) { return e.fits() && std::ranges::max(e.recomputed) == 0; };
        if (length * slices > 1 && shard >= 1 && !candidates.empty() && std::ranges::all_of(candidates, is_roomy))
          break;
        if (length * slices == 1) keep_best(std::exchange(candidates, {}));
      }
      keep_best(std::move(candidates));
    }
  }

  std::vector<Estimate> found;

 private:
  void add_candidates(std::vector<Estimate>& candidates, Arrangement layout, const ScheduleShape& shape, int shard) {
    const int64_t share = ops::divide_up(pins_.batch, layout.replicas);
    if (shape.ranks * shape.chunks > workload_.layers()) return;
    layout.schedule = shape;
    layout.schedule.streams = shard >= 2;
    layout.shard = shard;
    layout.shard_ranks = estimator_.rules().shard_ranks;
    if (layout.replicas % layout.sharers() != 0) return;
    if (shape.ranks > 1)
      layout.cuts = distributed::given_cuts(pins_.cutting, shape.ranks * shape.chunks, workload_.layers());
    std::vector<int64_t> sizes = shape.order.empty() ? micro_batch_sizes(pins_, share) : std::vector{pins_.micro_batch};
    std::ranges::reverse(sizes);
    for (const int64_t size : sizes) {
      layout.schedule.micro_batches =
          distributed::micro_batches_for(pins_.cutting, shape.ranks, share, size, pins_.usual_micro_batch);
      layout.samples = ops::divide_up(share, layout.schedule.micro_batches);
      if (!distributed::misfit(layout.schedule).empty()) continue;
      if (!candidates.emplace_back(estimator_.prepare(layout)).fits()) return;  // Nor would a larger one.
    }
  }

  void keep_best(std::vector<Estimate> candidates) {
    if (candidates.empty()) return;
    if (std::ranges::none_of(candidates, &Estimate::fits)) {
      found.push_back(std::move(*std::ranges::min_element(candidates, {}, &Estimate::excess)));
      return estimator_.time(found.back());
    }
    std::erase_if(candidates, [](const Estimate& e) { return !e.fits(); });
    std::ranges::sort(candidates, {}, [](const Estimate& e) { return merit(e.layout, e.least_seconds); });
    Estimate* best = nullptr;  // None is simulated that cannot beat it by a hundredth.
    for (Estimate& candidate : candidates) {
      if (best != nullptr &&
          1.01 * merit(candidate.layout, candidate.least_seconds) >= merit(best->layout, best->seconds))
        break;
      estimator_.time(candidate);
      if (best == nullptr || merit(candidate.layout, candidate.seconds) < merit(best->layout, best->seconds))
        best = &candidate;
    }
    if (best != nullptr) found.push_back(std::move(*best));
  }

  const Workload& workload_;
  const Pins& pins_;
  Estimator& estimator_;
};

}  // namespace

std::vector<Estimate> ranked_layouts(const Workload& workload, int ranks, const Pins& pins, Estimator& estimator) {
  const Options& cutting = pins.cutting;
  const distributed::Divisible model = workload.divisible();
  const std::string fault = model.fault_of_slices(static_cast<int>(cutting.integer("tensor")));
  require(fault.empty(), "{}", fault);
  Search search(workload, pins, estimator);
  for (int slices = 1; slices <= std::min<int64_t>(pins.most_slices, model.heads); ++slices) {
    if (!model.fault_of_slices(slices).empty()) continue;
    if (cutting.given("tensor") && slices != cutting.integer("tensor")) continue;
    for (int length = pins.shortest; length <= pins.longest; ++length) {
      if (ranks % (length * slices) == 0 && ranks / (length * slices) <= pins.batch)
        search.add_mesh(length, slices, ranks / (length * slices));
    }
  }
  require(
      !search.found.empty(),
      "no layout of {} ranks suits these keys of [parallel] and a train.batch of {}: each replica needs a sample, and "
      "interleaved and 2bw a micro-batch for each rank of a pipeline",
      ranks, pins.batch);
  std::ranges::stable_sort(search.found, {}, [](const Estimate& e) {
    return std::pair(std::max(0.0, e.excess()), merit(e.layout, e.seconds));
  });
  return std::move(search.found);
}

}  // namespace palmette::language
