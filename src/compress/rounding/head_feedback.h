// Error feedback among the outputs of an attention head. A query matters only by its products with the keys, so later
// rows of a head can make up for the errors of earlier ones. After BoA (Kim et al. 2024, arXiv:2406.13474), but with
// the Gram matrix of the gradients at the outputs, as in YAQA (Tseng et al. 2025, arXiv:2505.22988).
#pragma once

#include "compress/rounding/rounder.h"

namespace palmette::compress {

struct HeadFeedback {
  /// Takes two such Gram matrices for each head, [heads, width, width], from different windows. A head gets feedback
  /// only if that of the first clearly gains by the second. `row_squares` are the mean squares of the weight's rows.
  /// Returns it with the share of the loss that it leaves, and without tensors if no head gains.
  static std::pair<HeadFeedback, double> measured(const at::Tensor& some, const at::Tensor& others,
                                                  const at::Tensor& row_squares);

  /// Rounds some rows of each head at a time.
  [[nodiscard]] RoundedMatrix round(const RoundingChain& chain, const at::Tensor& weight, const LayerInputs& inputs,
                                    const Grid& grid) const;

  at::Tensor order;    ///< int64 [heads, width]: the rows, as they are rounded.
  at::Tensor factors;  ///< [heads, width, width], in that order: how much each row takes on of each earlier error.
};

}  // namespace palmette::compress
