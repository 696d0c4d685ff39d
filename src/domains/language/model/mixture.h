// The routed layer of a mixture of experts.
#pragma once

#include "domains/language/model/block.h"

namespace palmette::language {

/// Which experts each token goes to.
struct Routing {
  at::Tensor experts;  ///< int64 [tokens, chosen]
  at::Tensor gates;    ///< float32 [tokens, chosen]: the factors of their outputs.
};

/// Chooses the experts with the largest p = softmax(router x), for x [tokens, hidden]. If the mixture has a balancing
/// loss, the gates carry its gradient. That loss is E sum_e f_e P_e for each of the `terms` of the pass's loss, or if
/// that is 0 for each token, as a mean over those of the model's `layers` that have experts, where the share f_e of the
/// tokens chooses e and P_e is the mean of p_e.
Routing route(const Mixture& mixture, int64_t layers, const at::Tensor& router, const at::Tensor& x, int64_t terms);

/// Returns the sum of gate down(f(gate_layer x) up x) over each token's experts. `layers` holds those three for each
/// expert in turn. With an observer it stops at the last layers' inputs, and returns nothing.
at::Tensor run_experts(std::span<const nn::Linear> layers, ops::Activation activation, const at::Tensor& x,
                       const Routing& routing, const Block::Observer& observer);

/// The same for a few tokens, on a device that makes the choice among the experts itself.
at::Tensor run_experts(std::span<const ops::RoutedMatrices> layers, ops::Activation activation, const at::Tensor& x,
                       const Routing& routing);

/// Returns the three layers that such a device needs, or none unless its kernels take every expert's.
std::vector<ops::RoutedMatrices> routed_layers(std::span<const nn::Linear> layers, at::Device device);

/// Whether so few tokens are best multiplied each on its own.
inline bool routes_each_token(const Mixture& mixture, int64_t tokens) {
  return tokens * mixture.chosen <= 4 * mixture.experts;
}

}  // namespace palmette::language
