// The memory that a decoder's pass takes, which is checked before it is asked for.
#pragma once

#include "domains/language/model/network.h"
#include "train/task/task.h"

namespace palmette::language {

/// What the samples of one pass hold.
struct PassLoad {
  int64_t samples;             ///< How many run at once.
  double tokens, most_tokens;  ///< In a usual sample and in the largest.
  double sample_bytes = 0;     ///< What a sample takes besides the decoder's activations, such as its images.
  std::string shorter;         ///< How to make a sample smaller, by the keys.
};

/// The samples that a pass has, given the task's `usual` number. A pipeline may choose as few as one.
int64_t samples_in_pass(const TaskSetup& setup, int64_t usual);

/// Refuses a model whose weights, or whose pass beside them, do not fit in the memory that is free. `other_weights` are
/// those of a reference or a teacher.
void require_pass_fits(const Blueprint& blueprint, const TaskSetup& setup, const PassLoad& load, double other_weights);

}  // namespace palmette::language
