// New decoders, as transformers' Qwen3 (with normalised queries and keys) or Llama (without).
#pragma once

#include "core/registry.h"
#include "io/json.h"
#include "models/network.h"

namespace palmette::models {

/// The keys of [model] that describe one.
std::vector<OptionInfo> shape_options();

/// Its config.json. `end_id` is negative if there is no end token.
io::Json fresh_config(const Options& shape, int64_t vocabulary, int64_t end_id);

Network fresh_network(const Options& shape, const DecoderConfig& config, uint64_t seed, at::Device device,
                      const Network::Passes& passes);

}  // namespace palmette::models
