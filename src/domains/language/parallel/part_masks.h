// The constraint of a gradient step, for a rank that holds a part of the model.
#pragma once

#include "domains/language/parallel/placement.h"
#include "train/steppers/step_parts.h"

namespace palmette::language {

/// Masks on a rank's slices of its layers, or no constraint in a dense run. All the ranks make theirs together, while
/// their weights are whole.
class PartMasks {
 public:
  /// `replicas` hold the same part, of which this rank updates `trained`.
  PartMasks(const CutSetup& setup, const Placement& placement, const ModelPart& part,
            distributed::ProcessGroup& replicas, distributed::Tensors& trained);

  /// Gives the constraint the other parts of the step.
  void begin(distributed::Sync& sync, std::vector<distributed::ParameterShard> shards,
             optim::GroupOptimizer& optimizer);
  /// Adds the masks as pieces of the whole ones, so that any layout can resume from them.
  void add_state(distributed::RankState& all) const;
  /// Restores that part of a checkpoint from which the shapes of the rest follow.
  void restore_shapes(const training::Stepper::Fill& fill) const;

  [[nodiscard]] training::Constraint& constraint() const { return *constraint_; }

 private:
  const ModelPart& part_;
  std::vector<Parameter> parameters_;  // The part's, and then an empty one for each that other stages hold.
  training::StepContext context_;
  std::unique_ptr<training::Constraint> constraint_;
};

}  // namespace palmette::language
