// What a task gives the training loop.
#pragma once

#include <functional>
#include <memory>

#include "palmette/core/parameter.h"

namespace palmette {

using Metrics = std::map<std::string, double>;

/// The run [first, end) of so many equal parts.
struct Share {
  int64_t first = 0, end = 1, parts = 1;

  /// Returns this share's first item out of `count` items, and how many it has.
  [[nodiscard]] std::pair<int64_t, int64_t> of(int64_t count) const {
    return {count * first / parts, count * end / parts - count * first / parts};
  }
};

/// A loss as a function of one flat vector. It is not part of the public interface.
class Problem;
using ProblemPtr = std::shared_ptr<const Problem>;

/// A run of the endless sequence of training samples. A sample depends on its number alone, so a run can be resumed,
/// or shared out in any way, without a sampler's state.
struct Samples {
  int64_t first;
  int64_t count;
  std::shared_ptr<const std::vector<int64_t>> chosen;  ///< If set, the run is of this list of numbers.

  int64_t operator[](int64_t i) const { return chosen ? (*chosen)[first + i] : first + i; }
};

/// The loss of some samples.
struct BatchLoss {
  at::Tensor sum;  ///< A scalar that records its gradient.
  int64_t terms;   ///< How many were summed: for a language model, the tokens that were predicted.
};

/// All that a loss reads of some samples, as tensors on the CPU.
struct BatchInputs {
  std::vector<at::Tensor> tensors;
  int64_t terms = 0;
};

/// A loss that autograd differentiates at the parameters' present values.
class RecordedLoss {
 public:
  virtual ~RecordedLoss() = default;

  /// The loss, summed over the samples.
  [[nodiscard]] virtual BatchLoss loss(const Samples& samples) const = 0;
  /// `inputs` and `loss_of` compute the summed loss in two parts, so that a GPU can replay the second as a graph.
  /// `loss_of` gets the tensors on the device. It must do the same operations whatever their values, and read no
  /// result. If `inputs` returns no tensors, no graph is used.
  [[nodiscard]] virtual BatchInputs inputs(const Samples& /*samples*/) const { return {}; }
  [[nodiscard]] virtual at::Tensor loss_of(const std::vector<at::Tensor>& /*inputs*/) const { return {}; }
  /// Whether several threads may call `loss` at once. A small model then runs a part of each batch on each thread.
  [[nodiscard]] virtual bool concurrent() const { return true; }
  /// The terms of that loss, without working it out.
  [[nodiscard]] virtual int64_t terms(const Samples& samples) const = 0;
  /// The most samples that are worth running at once.
  [[nodiscard]] virtual int64_t usual_micro_batch() const = 0;
  /// Returns the samples that a rank, a pass or a thread is to take. Where samples differ in cost, the shares differ in
  /// count.
  [[nodiscard]] virtual Samples share_of(const Samples& samples, const Share& share) const {
    const auto [first, count] = share.of(samples.count);
    return {samples.first + first, count, samples.chosen};
  }
  /// Hints that these samples follow the current step.
  virtual void expect(const Samples& /*samples*/) const {}
  /// How many weights the passes read besides the parameters.
  [[nodiscard]] virtual int64_t frozen_weights() const { return 0; }

  /// Returns, for each repeated block, the indices of the parameters that only it reads.
  [[nodiscard]] virtual std::vector<std::vector<size_t>> blocks() const { return {}; }
  /// Registers `enter` to be called before each block's forward and backward pass.
  virtual void watch_blocks(const std::function<void(size_t)>& /*enter*/) {}
};

/// A recorded loss whose pruned matrices can run on their kept entries alone.
class SparseLoss : public RecordedLoss {
 public:
  [[nodiscard]] virtual bool has_sparse_form(size_t parameter) const = 0;
  /// Makes recorded passes read a parameter's kept entries from the vector `values`. An undefined mask undoes it.
  virtual void keep_only(size_t parameter, const at::Tensor& mask, const at::Tensor& values) = 0;
};

/// A loss that is a function of a vector, which holds the parameters one after another.
class FlatLoss {
 public:
  virtual ~FlatLoss() = default;

  /// Returns the loss on these samples. It is the same pointer for as long as it is the same function.
  [[nodiscard]] virtual ProblemPtr problem(const Samples& samples) = 0;
  /// Called before each step, and may choose new points. `spent` is the share of the budget.
  virtual void prepare(int64_t /*step*/, double /*spent*/) {}
  /// Whether every step has the same problem.
  [[nodiscard]] virtual bool fixed() const = 0;
  /// What prepare has chosen.
  [[nodiscard]] virtual NamedState state() const { return {}; }
};

/// A mean that is still being summed.
struct Mean {
  double sum = 0, count = 0;
};

/// What the training loop minimises: parameters, a loss in one of two forms, and a validation.
class Objective {
 public:
  virtual ~Objective() = default;

  [[nodiscard]] virtual const std::vector<Parameter>& parameters() const = 0;
  /// Returns "validation_loss", the mean on held-out data, and whatever else the task measures. `heartbeat` is called
  /// now and then, and may throw.
  [[nodiscard]] virtual Metrics validate(const std::function<void()>& heartbeat) const = 0;
  /// What it has noted of its samples since it was last asked. The names are always the same.
  [[nodiscard]] virtual std::map<std::string, Mean> take_means() const { return {}; }
  /// Tensors that change during training but have no gradient, such as running means. Checkpoints hold them.
  [[nodiscard]] virtual NamedState buffers() const { return {}; }

  /// The loss. Exactly one of these two is not null.
  [[nodiscard]] virtual RecordedLoss* recorded_loss() { return nullptr; }
  [[nodiscard]] virtual FlatLoss* flat_loss() { return nullptr; }
  /// The loss in a form whose layers can skip their zeros, or null. After asking for it, use no other loss.
  [[nodiscard]] virtual SparseLoss* sparse_loss() { return nullptr; }
};

}  // namespace palmette
