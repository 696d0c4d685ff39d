// New decoders, as transformers' Qwen3 (with normalised queries and keys) or Llama (without).
#pragma once

#include "core/registry.h"
#include "domains/language/model/network.h"
#include "io/json.h"

namespace palmette::language {

/// The keys of [model] that describe a new decoder.
std::vector<OptionInfo> shape_options();

/// Returns a new decoder's config.json. `end_id` is negative if there is no end token.
io::Json fresh_config(const Options& shape, int64_t vocabulary, int64_t end_id);

Blueprint fresh_blueprint(const Options& shape, const DecoderConfig& config, uint64_t seed);

/// The "vision_config" of a new encoder.
io::Json fresh_vision_config(int64_t layers, int64_t width, int64_t tile, int64_t patch);
/// A first value for a tensor of an encoder, a connector or an adapter. It depends on no other.
at::Tensor fresh_tensor(const TensorSpec& spec, uint64_t seed);

/// Refuses so many weights if they cannot be trained in the memory that is free. Returns the least bytes that they
/// take.
double require_training_memory(double weights, bool sharded, at::Device device);

}  // namespace palmette::language
