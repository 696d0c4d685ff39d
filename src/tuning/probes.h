// Random work for each site, on the engine's own paths.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "core/random.h"
#include "ops/choice.h"

namespace palmette::tuning {

/// A piece of work that can be timed under each choice.
struct Probe {
  using Run = std::function<void()>;

  ops::Work work;
  /// Prepares a run. Both it and the run are called while the choice is in force. Its own time counts as a 16th of a
  /// run's.
  std::function<Run(const ops::Choice&)> prepare;
};

/// Draws random probes.
class Probes {
 public:
  /// Seeds the draws. No probe has more than `most_products` multiply-adds for each of its threads.
  Probes(uint64_t seed, double most_products);
  Probes(const Probes&) = delete;
  Probes& operator=(const Probes&) = delete;
  ~Probes();

  /// Draws one probe, or a few that share their weights. Torch keeps their number of threads until the next draw.
  std::vector<Probe> draw(ops::Site site);

 private:
  void vary_threads();
  [[nodiscard]] int64_t between(double least, double most);
  [[nodiscard]] int64_t width();
  [[nodiscard]] ops::Work shape(ops::Site site);
  [[nodiscard]] at::Tensor matrix(int64_t rows, int64_t columns, double density = 1);
  [[nodiscard]] std::vector<Probe> decoding(ops::Work work);

  Random random_;
  int threads_;
  int64_t draws_ = 0;
  double most_products_;
  at::Tensor noise_;
};

}  // namespace palmette::tuning
