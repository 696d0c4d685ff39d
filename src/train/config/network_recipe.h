// The parts from which the flat tasks build their defaults. docs/benchmarks/ has the measurements behind them.
#pragma once

#include "palmette/core/methods.h"

namespace palmette::training {

/// The method that takes the steps, which may be another's smoother or base, and the section of its options.
struct Stepping {
  std::string section, name;
};

Stepping stepping_method(const Settings& config, const std::string& optimizer);

/// Defaults for a run with a given optimizer. What is added first stays, so a task adds its own before the usual ones.
class FlatRecipe {
 public:
  FlatRecipe(const Settings& config, const std::string& optimizer);

  void add(const std::string& section, const Settings& values);
  [[nodiscard]] bool has(const std::string& key) const { return all_.contains(key); }
  /// Adds the budget, and how often to log, validate and save.
  void pace(int64_t steps, int64_t log_every);
  /// Adds the rates and options that suit a small network under this method.
  void add_for_network();
  /// Returns all that was added, and for the rest float64 steps at a constant rate.
  [[nodiscard]] Settings finished();

  /// Whether the stepping method is a Gauss-Newton one.
  [[nodiscard]] bool is_second_order() const;
  /// Whether the method cycles over levels or subdomains.
  [[nodiscard]] bool has_cycles() const;
  /// Whether the stepping method is meant for mini-batches.
  [[nodiscard]] bool takes_batches() const;

  const std::string method;
  const Stepping stepping;

 private:
  Settings all_;
};

/// Whether the method is one of the multilevel family that AdaGrad's weights steer.
bool is_adagrad(const std::string& method);

}  // namespace palmette::training
