// Rounded matrices as the blocks of ggml's types, which GGUF files hold.
#pragma once

#include "compress/rounding/grid.h"

namespace palmette::compress {

struct GgmlType {
  uint32_t number;
  uint32_t file_type;   ///< What a file that is mostly of this type calls itself.
  int64_t block_bytes;  ///< For a span of weights.
};

const GgmlType& ggml_type_of(const Grid& grid);

/// Returns the blocks as uint8 [blocks, block_bytes]. The matrix is on the CPU.
at::Tensor ggml_blocks(const Grid& grid, const RoundedMatrix& matrix);

}  // namespace palmette::compress
