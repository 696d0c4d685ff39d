// The layers of a masked model that run on their kept entries alone.
#pragma once

#include "train/steppers/run_masks.h"
#include "train/steppers/step_parts.h"

namespace palmette::training {

/// A thin layer's passes read a vector of its kept entries in place of its matrix. If the optimizer treats each entry
/// on its own, the layer is also compact: the optimizer then knows only that vector, and its state shrinks to match.
class SparseLayers {
 public:
  /// Manages the layers that `masks` prunes. Without a `loss`, no layer is ever thin.
  SparseLayers(StepContext& context, const RunMasks& masks, SparseLoss* loss);

  [[nodiscard]] bool is_thin(size_t parameter) const { return places_[parameter].defined(); }
  [[nodiscard]] bool is_compact(size_t parameter) const;

  /// Makes thin the layers that are faster so. All the ranks take the leader's choice.
  void choose();
  /// Makes thin the layers that `chosen` marks.
  void thin();
  /// Makes every layer dense again.
  void widen();
  /// Copies the compact layers' entries to their matrices.
  void write_back() const;
  /// Copies the entries of the other thin layers from their matrices.
  void read_entries() const;
  /// A matrix of the parameter's shape, with these kept entries.
  [[nodiscard]] at::Tensor spread(size_t parameter, const at::Tensor& entries) const;

  at::Tensor chosen;  ///< For each mask, whether its layer is to be thin. Checkpoints hold it.

 private:
  [[nodiscard]] const at::Tensor& matrix(size_t parameter) const { return context_.parameters[parameter].value; }
  /// Refuses the checkpoint of a run with compact layers, in a run whose layers stay dense.
  void require_none_compact() const;
  void set_leaf(size_t parameter, const at::Tensor& leaf);

  StepContext& context_;
  const RunMasks& masks_;
  SparseLoss* loss_;
  Tensors places_;  // For each parameter: if it is thin, where its kept entries lie.
};

}  // namespace palmette::training
