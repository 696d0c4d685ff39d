// A run's sparsifier, with what it needs to know of the model and the ranks.
#pragma once

#include "compress/gradual/sparsifier.h"
#include "train/steppers/stepper.h"

namespace palmette::training {

class RunMasks : public compress::Sparsifier {
 public:
  explicit RunMasks(const StepperSetup& setup) : RunMasks(setup, setup.objective.parameters(), setup.group, {}) {}
  /// Makes the masks of a model in parts. `parameters` has this rank's part of every hidden matrix, and `replicas` hold
  /// the same.
  RunMasks(const StepperSetup& setup, const std::vector<Parameter>& parameters, distributed::ProcessGroup& replicas,
           compress::Holders holders);

  /// The rounds that are due. `gradient` gives every parameter's, on some samples. All ranks end with the leader's.
  void advance(double spent, const std::function<compress::Tensors(const Samples&)>& gradient);
  /// Picks the hidden matrices' tensors from a list that has one for every parameter.
  [[nodiscard]] compress::Tensors chosen_from(const compress::Tensors& all) const;
  void add_state(distributed::RankState& all) const;

  std::vector<size_t> numbers;  ///< The index of the parameter that each mask belongs to.

 private:
  const Options& options_;
  distributed::ProcessGroup& group_;
  EventSink sink_;
  compress::Tensors values_;
};

}  // namespace palmette::training
