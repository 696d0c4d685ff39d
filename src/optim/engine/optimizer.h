#pragma once

#include <map>
#include <set>

#include "core/registry.h"
#include "optim/engine/transform.h"
#include "palmette/core/error.h"

namespace palmette::optim {

/// A step failed half way. The message is the thing that is not finite.
struct BadPreconditioner : RunError {
  using RunError::RunError;
};

/// Returns the parameters on the meta device, where an optimizer's state takes no memory.
std::vector<Parameter> shapes_of(std::vector<Parameter> parameters);

/// An update rule of the registry, on one group of parameters.
/// A parameter narrower than float32 gets a float32 master copy.
class GroupOptimizer {
 public:
  /// The rule that one role follows, and how much it covers.
  struct Route {
    Role role;
    std::string rule;
    double rate;
    int64_t tensors = 0;
    int64_t weights = 0;
    int64_t state_bytes = 0;
  };

  /// `stacks` names the parameters that hold a matrix at each index of their first axis, as stacked experts do.
  /// Any other tensor of three or more axes is a filter.
  GroupOptimizer(const std::string& name, const Options& options, std::vector<Parameter> parameters,
                 std::set<std::string> stacks = {});
  /// `settings` holds option names without a prefix. Any other key is refused.
  GroupOptimizer(const std::string& name, const Settings& settings, std::vector<Parameter> parameters,
                 std::set<std::string> stacks = {});
  GroupOptimizer(const GroupOptimizer&) = delete;
  GroupOptimizer& operator=(const GroupOptimizer&) = delete;
  ~GroupOptimizer();

  /// Updates the parameters, given a gradient for each in order; no gradient is changed. A parameter whose gradient is
  /// undefined is left alone. `factor` is the schedule's share of the peak rates.
  void step(const Tensors& gradients, double factor = 1);

  /// Advances the state as step does, but returns what it would have added to each parameter, or an undefined tensor.
  [[nodiscard]] Tensors updates(const Tensors& gradients, double factor = 1);

  /// Takes other options, and keeps the state. Those that need another state are refused.
  void retune(const Settings& settings);

  /// Whether its rule treats each entry on its own.
  [[nodiscard]] bool is_elementwise(size_t index) const;
  /// Whether its method sums over all the parameters.
  [[nodiscard]] bool is_joint() const { return joint() != nullptr; }
  /// Replaces an elementwise parameter by another tensor, such as its kept entries. `convert` does the same to its
  /// state.
  void rebind(size_t index, const at::Tensor& value, const std::function<at::Tensor(const at::Tensor&)>& convert);

  /// Runs something else that changes the weights, such as pruning, which then does not count as distance travelled.
  void discount(const std::function<void()>& change);

  /// Returns the live state, after waiting for any background work.
  [[nodiscard]] NamedState state();
  [[nodiscard]] int64_t state_bytes() const;
  /// The counters for the log: "rate_ratio", if the method finds its own rate.
  [[nodiscard]] std::map<std::string, double> counters() const;

  /// Returns one parameter's state, by the slots' own names.
  [[nodiscard]] const NamedState& state_of(size_t index);
  /// The same with the slot's constants.
  [[nodiscard]] NamedState exposed_state_of(size_t index);

  /// Returns the average that the method evaluates in each parameter's place, or an undefined tensor.
  [[nodiscard]] Tensors averages() const;

  [[nodiscard]] std::vector<Route> routes() const;

  /// Returns about how many products a step takes on each parameter, or 0 if its rule is elementwise. Sharding uses it.
  [[nodiscard]] std::vector<double> costs() const;

 private:
  using Links = std::span<const Link>;

  /// Returns the transform that needs all the parameters together, or null if there is none.
  [[nodiscard]] const Transform* joint() const;
  /// Splits a slot's chain into the links before the joint one, and the rest.
  [[nodiscard]] std::pair<Links, Links> links_of(const Slot& slot) const;
  /// Returns the slots that take part.
  std::vector<Slot*> begin_step(const Tensors& gradients, double factor);
  void run(const Tensors& gradients, double factor, Tensors* updates);
  void open(Slots slots) const;
  void close(Slots slots, Tensors* updates) const;
  void settle(Slot& slot) const;

  std::string name_;
  std::vector<Parameter> parameters_;
  std::set<std::string> stacks_;
  std::vector<Slot> slots_;
  std::map<Role, Rule> rules_;
};

}  // namespace palmette::optim
