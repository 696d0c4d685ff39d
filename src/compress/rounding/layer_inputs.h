// What rounding knows of a layer's inputs. It is worked out once for any number of rows and grids.
#pragma once

#include <map>

#include "compress/rounding/grid.h"

namespace palmette::compress {

/// An order of the inputs that keeps each group together, and the factor of the Gram matrix in that order.
struct SweepOrder {
  at::Tensor order;             ///< int64 [inputs]
  std::vector<int64_t> groups;  ///< The group at each place.
  at::Tensor root;              ///< Upper triangular R with R R^T = G + shift I.
  at::Tensor inverses;          ///< [groups, group, group]: those of R's diagonal blocks.
};

/// The inputs as one kind of grid sees them.
class InputBasis {
 public:
  /// The Gram matrix may be undefined. The inputs x are padded to `width`, and with `input_scales` t become (x t) H.
  InputBasis(const at::Tensor& gram, int64_t width, at::Tensor input_scales);

  [[nodiscard]] const at::Tensor& gram() const { return gram_; }
  [[nodiscard]] const at::Tensor& input_scales() const { return input_scales_; }
  /// A matrix with a column for each input, padded with zeros.
  [[nodiscard]] at::Tensor padded(const at::Tensor& matrix) const;
  /// The weight that gives the same outputs from these inputs.
  [[nodiscard]] at::Tensor weight_for(const at::Tensor& weight) const;
  /// If `sorted`, the largest inputs come first, both among the groups and within each. `damping` is as damping_option
  /// has it.
  [[nodiscard]] const SweepOrder& sweep(int64_t group, bool sorted, double damping) const;

 private:
  at::Tensor gram_, input_scales_;
  int64_t width_;
  mutable std::map<std::tuple<int64_t, bool, double>, SweepOrder> sweeps_;
};

class LayerInputs {
 public:
  /// `gram` may be undefined. `column_squares` are the mean squares of the weight's columns.
  LayerInputs(at::Tensor gram, at::Tensor column_squares)
      : gram_(std::move(gram)), column_squares_(std::move(column_squares)) {}

  [[nodiscard]] const InputBasis& seen_by(const Grid& grid) const;

 private:
  [[nodiscard]] at::Tensor balancing_scales(int64_t group) const;

  at::Tensor gram_, column_squares_;
  mutable std::map<std::pair<bool, int64_t>, InputBasis> bases_;
};

/// A Gram matrix with this share of each diagonal entry added to it. Unlike a share of their mean, that is not ruled by
/// a few huge inputs.
at::Tensor with_ridge(const at::Tensor& gram, double share);

}  // namespace palmette::compress
