// The layers' times on each island of a cluster: from its rates, or measured once for each size.
#pragma once

#include <map>

#include "domains/language/plan/cluster.h"
#include "domains/language/plan/footprint.h"
#include "domains/language/plan/profile.h"

namespace palmette::language {

class Speeds {
 public:
  /// Prepares to time the workload's layers on the cluster. Only the type and the device of `trial` are used.
  Speeds(const Workload& workload, const Cluster& cluster, std::string optimizer, Options options, const Trial& trial);

  [[nodiscard]] const ByKind<LayerTime>& times(size_t island, int slices, int64_t samples);
  [[nodiscard]] Rates rates(size_t island);
  [[nodiscard]] Overhead overhead(size_t island) const {
    return cluster_.islands[island].rates ? Overhead() : overhead_;
  }

 private:
  [[nodiscard]] int lane_count() const;
  /// What a rank reaches in a block's own products, if a cost model knows.
  [[nodiscard]] std::optional<double> modelled_flops(int slices, int64_t samples) const;
  /// Runs `measure` on as many threads as there are ranks, each with its share of the cores. Ranks wait for each other,
  /// so the slowest counts.
  [[nodiscard]] std::vector<double> side_by_side(const std::function<std::vector<double>()>& measure) const;
  [[nodiscard]] ByKind<LayerTime> measured(size_t island, int slices, int64_t samples);

  const Workload& workload_;
  const Cluster& cluster_;
  std::string optimizer_;
  Options options_;
  Trial trial_;
  Overhead overhead_;
  int local_ranks_ = 0;
  std::map<std::tuple<size_t, int, int64_t>, ByKind<LayerTime>> times_;
  std::vector<double> updates_, rates_;
};

}  // namespace palmette::language
