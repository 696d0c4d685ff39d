// Rows that a data set holds more than once must not be both trained on and held out.
#pragma once

#include <ATen/core/Tensor.h>

namespace palmette::training {

/// Returns, for each row of a matrix, the first row that has the same numbers.
at::Tensor first_copies(const at::Tensor& rows);

/// Whether the columns have so few values that independent samples would often be equal, as in a truth table.
bool repeats_by_chance(const at::Tensor& rows);

/// Whether held-out rows are among the training rows more often than a training row is among the others.
bool shares_beyond_chance(const at::Tensor& training, const at::Tensor& held_out);

}  // namespace palmette::training
