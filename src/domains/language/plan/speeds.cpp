#include "domains/language/plan/speeds.h"

#include <ATen/Parallel.h>
#include <omp.h>

#include <future>

#include "domains/language/model/block.h"
#include "ops/choice.h"
#include "ops/device.h"
#include "ops/parallel.h"

namespace palmette::language {

Speeds::Speeds(const Workload& workload, const Cluster& cluster, std::string optimizer, Options options,
               const Trial& trial)
    : workload_(workload),
      cluster_(cluster),
      optimizer_(std::move(optimizer)),
      options_(std::move(options)),
      trial_(trial),
      overhead_(Overhead::here(trial.device)) {
  for (const Island& island : cluster.islands) local_ranks_ += island.rates ? 0 : island.count;
}

int Speeds::lane_count() const {
  return ops::traits_of(trial_.device).host_threads ? std::min(local_ranks_, at::get_num_threads()) : 1;
}

std::optional<double> Speeds::modelled_flops(int slices, int64_t samples) const {
  if (!ops::traits_of(trial_.device).host_threads) return std::nullopt;
  const Mixture mixture = workload_.config.mixture.value_or(Mixture());
  double flops = 0, seconds = 0;
  for (const LinearSpec& layer : linear_specs(workload_.config, workload_.config.layers - 1)) {
    const bool writes = layer.input == kAttentionOut || layer.input == kMlpOut;
    const ops::Work work{.site = ops::Site::kTraining,
                         .rows = ops::divide_up(samples * workload_.window * (layer.expert < 0 ? 1 : mixture.chosen),
                                                layer.expert < 0 ? 1 : mixture.experts),
                         .depth = ops::divide_up(layer.inputs, writes ? slices : 1),
                         .columns = ops::divide_up(layer.outputs, writes ? 1 : slices),
                         .type = trial_.type,
                         .threads = at::get_num_threads() / lane_count()};
    const std::optional<double> expected = ops::expected_seconds(work);
    if (!expected) return std::nullopt;
    flops += 6 * static_cast<double>(work.rows * work.depth * work.columns);
    seconds += *expected * local_ranks_ / lane_count();
  }
  return flops / seconds;
}

std::vector<double> Speeds::side_by_side(const std::function<std::vector<double>()>& measure) const {
  const int cores = at::get_num_threads(), lanes = lane_count();
  std::vector<std::future<std::vector<double>>> results(lanes);
  for (auto& result : results) {
    result = std::async(std::launch::async, [&] {
      at::internal::lazy_init_num_threads();
      omp_set_num_threads(cores / lanes);
      return measure();
    });
  }
  const double crowding = ops::traits_of(trial_.device).host_threads ? 1.0 * local_ranks_ / lanes : 1;
  std::vector<double> slowest;
  for (auto& result : results) {
    const std::vector<double> seconds = result.get();
    slowest.resize(seconds.size());
    for (size_t i = 0; i < seconds.size(); ++i) slowest[i] = std::max(slowest[i], crowding * seconds[i]);
  }
  return slowest;
}

Rates Speeds::rates(size_t island) {
  if (const std::optional<Rates>& given = cluster_.islands[island].rates) return *given;
  if (rates_.empty()) {
    rates_ = side_by_side([&] {
      const Rates found = time_device(trial_);
      return std::vector{1 / found.flops, 1 / found.bytes};
    });
  }
  return {1 / rates_[0], 1 / rates_[1]};
}

ByKind<LayerTime> Speeds::measured(size_t island, int slices, int64_t samples) {
  constexpr double kLongest = 1.5, kMostWeights = 3e7;  // Beyond these a layer is all products, and slow to try.
  Rates reached = rates(island);
  reached.flops = modelled_flops(slices, samples).value_or(reached.flops);
  ByKind<LayerTime> times = workload_.times_at(reached, slices, static_cast<double>(samples));
  const auto of_block = [](const auto& all, auto member) {
    return std::invoke(member, all[kAttentionLayer]) + std::invoke(member, all[kMlpLayer]);
  };
  if (of_block(workload_.loads, &Workload::Load::weights) > kMostWeights ||
      of_block(times, &LayerTime::passes) > kLongest)
    return times;
  if (updates_.empty()) {
    updates_ = side_by_side([&] {
      const ByKind<double> found = time_updates(workload_, optimizer_, options_, trial_);
      return std::vector(found.begin(), found.end());
    });
  }
  const int64_t blocks = of_block(times, &LayerTime::passes) < kLongest / 16 ? 4 : 1;
  const std::vector<double> seconds = side_by_side([&] {
    return flattened(time_passes(workload_, {slices, samples, trial_.type, trial_.device, trial_.seconds, blocks}));
  });
  times = unflattened(seconds.data());
  for (size_t kind = 0; kind < times.size(); ++kind) times[kind].update = updates_[kind] / slices;
  return times;
}

const ByKind<LayerTime>& Speeds::times(size_t island, int slices, int64_t samples) {
  const std::optional<Rates>& given = cluster_.islands[island].rates;
  const std::tuple key(given ? island : cluster_.islands.size(), slices, samples);
  if (!times_.contains(key))
    times_[key] =
        given ? workload_.times_at(*given, slices, static_cast<double>(samples)) : measured(island, slices, samples);
  return times_.at(key);
}

}  // namespace palmette::language
