// Palmette's update rules, such as Muon, SOAP and AdamW, on your own tensors.
#pragma once

#include <memory>

#include "palmette/core/methods.h"
#include "palmette/core/parameter.h"

namespace palmette {

/// Parameters that share their options.
struct ParameterGroup {
  std::vector<Parameter> parameters;
  Settings settings;  ///< The options in which they differ from the optimizer's, such as {{"weight_decay", "0"}}.
};

/// An update rule of the registry. Each parameter's role decides how it is treated: Muon, for example, orthogonalises
/// hidden matrices and gives the rest to AdamW. Bad input throws InputError.
class Optimizer {
 public:
  /// `settings` holds the method's options as `palmette methods NAME` lists them, such as {{"lr", "0.02"}}.
  Optimizer(const std::string& method, const std::vector<ParameterGroup>& groups, const Settings& settings = {});
  Optimizer(const std::string& method, const std::vector<Parameter>& parameters, const Settings& settings = {});
  Optimizer(Optimizer&& other) noexcept;
  Optimizer& operator=(Optimizer&& other) noexcept;
  ~Optimizer();

  /// Moves each parameter by its grad(), and leaves alone those that have none. `rate_factor` multiplies every rate, as
  /// RateSchedule::at gives it.
  void step(double rate_factor = 1);
  /// Takes a step with a separate rate factor for each group.
  void step(const std::vector<double>& rate_factors);
  /// Drops every gradient.
  void zero_grad();

  /// The option "lr" of a group.
  [[nodiscard]] double peak_rate(size_t group) const;
  /// A copy of the state, by "<parameter>.<slot>".
  [[nodiscard]] NamedState state() const;
  /// Takes a state that the same method gave for the same parameters. If it throws, nothing has changed.
  void restore(const NamedState& state);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace palmette
