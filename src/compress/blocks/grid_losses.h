#pragma once

#include "compress/blocks/round_block.h"
#include "compress/blocks/sensitivity.h"

namespace palmette::compress {

/// What each grid would cost a model, if this matrix were rounded to it. They are zeros if it has met too few tokens.
std::vector<double> grid_losses(const Sensitivity& matrix, std::span<const Grid> grids, const RoundingRecipe& recipe);

}  // namespace palmette::compress
