// How much each matrix of a model matters to its predictions.
#pragma once

#include "compress/blocks/sensitivity.h"
#include "domains/language/compress/model_matrices.h"

namespace palmette::language {

/// How many of some windows are enough to measure by: those that hold about 4096 tokens.
inline int64_t measured_windows(int64_t windows, int64_t length) {
  return std::clamp<int64_t>(4096 / length, 1, windows);
}

/// Passes some windows forwards and backwards through the dense model, a block at a time, and visits each of its
/// matrices. A Sensitivity's sum is then the mean KL divergence that an error of that matrix adds, to second order.
/// The windows at each depth are files in `scratch`.
void visit_sensitivities(const LanguageModel& model, const at::Tensor& windows, uint64_t seed, const fs::path& scratch,
                         const EventSink& sink,
                         const std::function<void(const ModelMatrix&, compress::Sensitivity&)>& visit);

}  // namespace palmette::language
