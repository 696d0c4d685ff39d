// SmolLM3.
#include "domains/language/model/families/family.h"

namespace palmette::language {
namespace {

using io::Json;
using io::value_or;

void parse_smollm3(const Json& json, DecoderConfig& c) {
  parse_llama_block(json, c);
  c.mlp_bias = value_or(json, "mlp_bias", false);
  const Json& turns = io::member(json, "no_rope_layers");  // Despite the name, 1 marks a block with RoPE.
  for (int64_t block = 0; block < c.layers; ++block) {
    if (turns.is_null() ? (block + 1) % size_of(json, "no_rope_layer_interval", 4) == 0 : turns.at(block) == 0)
      c.rotary_of_block[block] = -1;
  }
  parse_windows(json, c, [&](int64_t block) {
    return value_or(json, "use_sliding_window", false) && c.rotary_of_block[block] < 0;
  });
}

const bool kSmollm3Registered = register_family("smollm3", {parse_smollm3,
                                                            {{"vocab_size", 128256},
                                                             {"hidden_size", 2048},
                                                             {"num_hidden_layers", 36},
                                                             {"num_attention_heads", 16},
                                                             {"num_key_value_heads", 4},
                                                             {"max_position_embeddings", 32768},
                                                             {"rope_theta", 2000000.0},
                                                             {"tie_word_embeddings", true}}});

}  // namespace
}  // namespace palmette::language
