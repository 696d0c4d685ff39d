// What each kind of layer weighs and computes, from the model's shape alone.
#pragma once

#include "core/registry.h"
#include "distributed/pipeline/mesh.h"
#include "domains/language/model/layout.h"

namespace palmette::language {

template <class T>
using ByKind = std::array<T, kLayerKinds>;

/// The seconds of one micro-batch in one layer of one rank. The update is of the rank's slice of the layer.
struct LayerTime {
  double forward = 0, input_gradient = 0, weight_gradient = 0, update = 0;

  [[nodiscard]] double passes() const { return forward + input_gradient + weight_gradient; }
};

/// A device's speed, as far as it is reached.
struct Rates {
  double flops;
  double bytes;  ///< To and from its memory, a second.
};

/// A model's sizes and operation counts, from which the planner estimates memory and time.
struct Workload {
  /// The weights of one kind of layer, and what the optimizer spends on them.
  struct Load {
    double weights = 0;
    double unsliced = 0;  ///< The weights that every slice has.
    double hosted = 0;    ///< The weights whose rule needs whole matrices.
    double largest = 0;   ///< In one tensor.
    double state_bytes = 0;
    double update_flops = 0;
  };

  /// The bytes of one micro-batch's activations in one layer of one rank.
  struct Activations {
    double output = 0;
    double kept = 0;      ///< From the forward pass to the backward pass, with the input.
    double deferred = 0;  ///< From the input's gradient to the weights'.
    double scratch = 0;
  };

  /// Counts a model's sizes and operations from its shape. With `in_16_bits`, weights, gradients and activations have
  /// 16 bits, beside a float32 copy in the optimizer.
  Workload(DecoderConfig shape, bool is_tied, int64_t tokens, const std::string& optimizer, const Options& options,
           bool in_16_bits = false);

  [[nodiscard]] int layers() const { return layer_count(config); }
  [[nodiscard]] LayerKind kind_of(int layer) const { return kind_of_layer(config, layer); }
  [[nodiscard]] distributed::Divisible divisible() const {
    return {layers(), config.key_heads,
            std::min({config.vocabulary, config.mlp_width, config.mixture ? config.mixture->width : INT64_MAX})};
  }
  [[nodiscard]] double value_bytes() const { return mixed ? 2 : 4; }
  [[nodiscard]] double weights() const;
  [[nodiscard]] double weights_of(LayerKind kind, int slices) const;
  /// A slice of the embedding that the head reads, or nothing if they are not tied.
  [[nodiscard]] double tied_weights(int slices) const;
  /// Gives it this many weights, in the same proportions.
  void scale_to(double count);

  [[nodiscard]] Activations activations(LayerKind kind, int slices, double samples) const;
  /// Returns the operations of a forward pass for each token: in products with weights, and in all.
  [[nodiscard]] std::pair<double, double> flops(LayerKind kind) const;
  [[nodiscard]] ByKind<LayerTime> times_at(const Rates& rates, int slices, double samples) const;
  /// Returns each layer's seconds for all the passes of one micro-batch.
  [[nodiscard]] std::vector<double> seconds_by_layer(const ByKind<LayerTime>& times, bool recomputes) const;

  DecoderConfig config;
  bool tied, mixed;
  int64_t window;
  ByKind<Load> loads;
};

/// Returns the config with only one block.
DecoderConfig with_one_block(DecoderConfig config);

}  // namespace palmette::language
