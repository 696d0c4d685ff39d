// Mistral, and Mixtral, its mixture of experts.
#include "domains/language/model/families/family.h"

namespace palmette::language {
namespace {

using io::Json;

void parse_mistral(const Json& json, DecoderConfig& c) {
  parse_llama_shape(json, c);
  add_rotary(json, c);
  parse_windows(json, c, [](int64_t) { return true; });
}

void parse_mixtral(const Json& json, DecoderConfig& c) {
  parse_llama_shape(json, c);
  add_rotary(json, c);
  parse_one_window(json, c);
  Mixture& mixture = parse_mixture(json, c, 8);
  mixture.renormalises = true;
  mixture.router = "block_sparse_moe.gate";
  mixture.module = "block_sparse_moe.experts";
  mixture.layers = {"w1", "w3", "w2"};
}

const bool kMistralRegistered = register_family("mistral", {parse_mistral,
                                                            {{"num_key_value_heads", 8},
                                                             {"intermediate_size", 14336},
                                                             {"max_position_embeddings", 131072},
                                                             {"sliding_window", 4096}}});
const bool kMixtralRegistered = register_family("mixtral", {parse_mixtral,
                                                            {{"num_key_value_heads", 8},
                                                             {"intermediate_size", 14336},
                                                             {"max_position_embeddings", 131072},
                                                             {"rms_norm_eps", 1e-05},
                                                             {"rope_theta", 1000000.0}}});

}  // namespace
}  // namespace palmette::language
