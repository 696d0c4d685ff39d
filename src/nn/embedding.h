#pragma once

#include "core/registry.h"
#include "ops/fields/jets.h"
#include "palmette/core/parameter.h"

namespace palmette::nn {

/// The fixed features that a network reads. An input becomes z = (x - centre) / scale, or sin(pi z) and cos(pi z) if it
/// is periodic. Fourier features add sin(B e) and cos(B e) of those.
struct Embedding {
  /// Makes the features that `model` asks for. The embedding's tensors are float64 on the CPU.
  Embedding(const at::Tensor& centres, const at::Tensor& scales, std::vector<int64_t> periodic_inputs,
            const Options& model, uint64_t seed);

  [[nodiscard]] int64_t features() const;
  /// Returns the features, with their derivatives, of points [inputs, count].
  [[nodiscard]] at::Tensor jets(const at::Tensor& points, const ops::Jet& jet, const at::TensorOptions& like) const;
  [[nodiscard]] NamedState state(const std::string& prefix) const;

  at::Tensor centre, scale, frequencies;
  std::vector<int64_t> periodic;
};

}  // namespace palmette::nn
