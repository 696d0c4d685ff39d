#pragma once

#include "palmette/prune/layer.h"

namespace palmette {

/// Finds a Q on the grid `type`, such as "Q4_0" or "P3", with a small loss tr((W - Q) G (W - Q)^T), and returns it in
/// float32. The options are those of `palmette compress`, and prune nothing by default. Throws InputError.
at::Tensor round_layer(const at::Tensor& weight, const at::Tensor& gram, const std::string& type,
                       const LayerOptions& options = {});

}  // namespace palmette
