#include "distributed/sync/owners.h"

#include <numeric>

namespace palmette::distributed {
namespace {

/// The numbers of the costs, from the largest.
std::vector<size_t> falling(const std::vector<double>& costs) {
  std::vector<size_t> order(costs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return costs[i]; });
  return order;
}

/// A matrix goes to the rank in whose part of the bucket its middle lies, which snaps each cut to the nearest boundary.
void cut_bucket(const std::vector<size_t>& bucket, double size, const std::vector<double>& costs, double even,
                std::vector<double>& loads, std::vector<int>& owners) {
  std::vector<double> ends;
  std::transform_inclusive_scan(loads.begin(), loads.end(), std::back_inserter(ends), std::plus(),
                                [&](double load) { return std::max(0.0, even - load); });
  double before = 0;
  for (const size_t i : bucket) {
    if (costs[i] == 0) continue;
    const double middle = (before + costs[i] / 2) / size * ends.back();
    owners[i] = static_cast<int>(std::upper_bound(ends.begin(), ends.end() - 1, middle) - ends.begin());
    loads[owners[i]] += costs[i];
    before += costs[i];
  }
}

}  // namespace

std::vector<int> owners_of(const std::vector<Parameter>& parameters, const std::vector<double>& costs,
                           const Buckets& buckets, int ranks) {
  std::vector<int> owners(parameters.size(), kByRows);
  std::vector<double> sizes, loads(ranks), entries(ranks);
  for (const std::vector<size_t>& bucket : buckets)
    sizes.push_back(
        std::transform_reduce(bucket.begin(), bucket.end(), 0.0, std::plus(), [&](size_t i) { return costs[i]; }));
  const double even = std::reduce(sizes.begin(), sizes.end()) / ranks;
  for (const size_t bucket : falling(sizes)) cut_bucket(buckets[bucket], sizes[bucket], costs, even, loads, owners);
  for (size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& value = parameters[i].value;
    if (costs[i] > 0 || (value.dim() > 0 && value.size(0) >= 2 * ranks)) continue;  // One row would pass for a vector.
    owners[i] = static_cast<int>(std::ranges::min_element(entries) - entries.begin());
    entries[owners[i]] += static_cast<double>(value.numel());
  }
  return owners;
}

std::vector<MicroGroup> micro_groups(const std::vector<double>& costs, const std::vector<double>& sizes,
                                     double capacity, int ranks) {
  std::vector<MicroGroup> groups;
  std::vector<std::pair<double, double>> loads(ranks);  // In the latest group, and in all.
  std::vector<double> filled(ranks);
  const auto idlest = [&] { return static_cast<int>(std::ranges::min_element(loads) - loads.begin()); };
  for (const size_t i : falling(costs)) {
    if (costs[i] == 0) break;
    if (groups.empty() || (filled[idlest()] > 0 && filled[idlest()] + sizes[i] > capacity)) {
      groups.emplace_back();
      std::ranges::fill(filled, 0);
      for (auto& load : loads) load.first = 0;
    }
    const int host = idlest();
    groups.back().members.push_back(i);
    groups.back().hosts.push_back(host);
    loads[host] = {loads[host].first + costs[i], loads[host].second + costs[i]};
    filled[host] += sizes[i];
  }
  return groups;
}

}  // namespace palmette::distributed
