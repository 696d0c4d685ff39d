// An update rule is a chain of transforms. Each rewrites a direction u, and the chain ends in w <- shrink w - gain u.
#pragma once

#include <ATen/core/Tensor.h>

#include <future>
#include <memory>
#include <span>
#include <vector>

#include "palmette/core/parameter.h"

namespace palmette::optim {

using Tensors = std::vector<at::Tensor>;

/// One parameter on its way through a chain. Its tensors are float32, or float64 if the parameter is.
struct Slot {
  std::string name;
  Role role = Role::kHidden;
  at::Tensor weight;
  NamedState state;
  NamedState constants;       ///< What one who changes the state from outside must know. They are not saved.
  std::future<void> pending;  ///< Work on another thread that is writing to the state.
  /// A slot of views for each matrix of a stack, such as a layer's experts. It is empty for any other parameter.
  std::vector<Slot> matrices;

  // The rest lasts for one step.
  int64_t step = 0;  ///< How many gradients it has had, this one included.
  double rate = 0;
  at::Tensor gradient;
  at::Tensor direction;  ///< At first the gradient. It may be the caller's tensor or a state, so it is only replaced.
  double shrink = 1;
  double gain = 0;         ///< At first the rate.
  at::Tensor unread_gain;  ///< If defined, a further factor of the gain, which the host would have to wait for.
  bool idle = false;       ///< It has no gradient. Only a joint link sees it, with a direction and a gain of zero.

  const at::Tensor& operator[](const std::string& key) const { return state.at(key); }
  void keep(const std::string& key, at::IntArrayRef shape) { state[key] = weight.new_zeros(shape); }
  void keep(const std::string& key) { keep(key, weight.sizes()); }
  /// Waits for the pending work, its matrices' included.
  void wait() const;
};

/// The slots that a transform gets at once: one on the CPU, where it stays in the cache; elsewhere all, for ATen's
/// multi-tensor operations.
using Slots = std::span<Slot* const>;

/// One link of an update rule, such as momentum or weight decay.
class Transform {
 public:
  virtual ~Transform() = default;

  /// Adds its state to the slot.
  virtual void prepare(Slot& /*slot*/) const {}
  virtual void apply(Slots slots) const = 0;

  /// The last of a chain may apply itself and move the weight in one pass. False if it did nothing.
  [[nodiscard]] virtual bool apply_and_move(Slot& /*slot*/) const { return false; }

  /// Whether it treats each entry on its own, so that a tensor can be cut anywhere.
  [[nodiscard]] virtual bool elementwise() const { return false; }

  /// Whether it couples a matrix's rows and columns, and so must be told a stack of matrices from a filter.
  [[nodiscard]] virtual bool needs_matrices() const { return false; }

  /// Whether it sums over all the parameters, and so must get them together. Every role's chain then has one such link.
  [[nodiscard]] virtual bool joint() const { return false; }
  /// Prepares a joint link, before `prepare`. What the parameters share goes in the first one's state.
  virtual void prepare_joint(Slots /*all*/) const {}
};

/// A transform that has nothing to gain from several tensors at once.
class TensorTransform : public Transform {
 public:
  void apply(Slots slots) const final {
    for (Slot* slot : slots) apply_to(*slot);
  }

 private:
  virtual void apply_to(Slot& slot) const = 0;
};

/// A transform of one matrix or filter. It takes the matrices of a stack one by one, and stacks their states too.
class MatrixTransform : public Transform {
 public:
  void prepare(Slot& slot) const final;
  void apply(Slots slots) const final;
  [[nodiscard]] bool needs_matrices() const override { return true; }

 private:
  virtual void prepare_matrix(Slot& /*slot*/) const {}
  virtual void apply_to(Slot& slot) const = 0;
  /// Takes several matrices of one shape and type, which a GPU is quicker to do as a batch.
  virtual void apply_to_alike(Slots slots) const {
    for (Slot* slot : slots) apply_to(*slot);
  }
  void apply_to_stack(Slot& stack) const;
};

using Link = std::shared_ptr<const Transform>;

/// An update rule: a chain of transforms and its peak rate.
struct Rule {
  std::string name;  ///< For the routing table.
  double rate = 0;
  std::vector<Link> chain;  ///< Null links are skipped.
  /// The polynomial decay of the weights' average. If it is positive, "average" in the state follows the weights, and
  /// is what gets evaluated.
  double averaging = 0;
};

/// One value of each slot: `what` is a member, or a function of a slot.
template <class What>
auto each(Slots slots, const What& what) {
  std::vector<std::decay_t<std::invoke_result_t<What, Slot&>>> values;
  values.reserve(slots.size());
  for (Slot* slot : slots) values.push_back(std::invoke(what, *slot));
  return values;
}

inline Tensors directions(Slots slots) { return each(slots, &Slot::direction); }
inline Tensors weights(Slots slots) { return each(slots, &Slot::weight); }
inline Tensors states(Slots slots, const std::string& key) {
  return each(slots, [&](const Slot& slot) { return slot[key]; });
}

inline void set_directions(Slots slots, const Tensors& values) {
  for (size_t i = 0; i < slots.size(); ++i) slots[i]->direction = values[i];
}

/// 1 - beta^step, the weight that an average from zero has gathered; 1 for a plain sum.
inline double bias_correction(double beta, int64_t step) { return beta < 1 ? 1 - std::pow(beta, step) : 1; }

/// A filter as [outputs, the rest].
inline at::Tensor as_matrix(const at::Tensor& x) { return x.reshape({x.dim() > 0 ? x.size(0) : 1, -1}); }

}  // namespace palmette::optim
