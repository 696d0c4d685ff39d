// Gemma 2, and the text models of Gemma 3.
#include <cmath>

#include "domains/language/model/families/family.h"

namespace palmette::language {
namespace {

using io::Json;
using io::value_or;

void parse_gemma_block(const Json& json, DecoderConfig& c, int64_t period_of_windows) {
  require(!value_or(json, "use_bidirectional_attention", false), "'use_bidirectional_attention' is not supported");
  parse_llama_shape(json, c);
  c.names.attention_out_norm = "post_attention_layernorm";
  c.names.mlp_norm = "pre_feedforward_layernorm";
  c.names.mlp_out_norm = "post_feedforward_layernorm";
  c.gains_from_one = true;
  c.activation = activation_of(json, "hidden_activation", "gelu_pytorch_tanh");
  c.attention_in_bias = c.attention_out_bias = value_or(json, "attention_bias", false);
  c.embedding_scale = std::sqrt(c.hidden);
  c.attention_scales.assign(c.layers, 1 / std::sqrt(factor_of(json, "query_pre_attn_scalar", 256)));
  c.logit_cap = std::abs(value_or(json, "final_logit_softcapping", 0.0));
  parse_windows(json, c, [&](int64_t block) { return (block + 1) % period_of_windows != 0; });
}

void parse_gemma2(const Json& json, DecoderConfig& c) {
  parse_gemma_block(json, c, 2);
  c.score_cap = std::abs(value_or(json, "attn_logit_softcapping", 0.0));
  add_rotary(json, c);
}

/// The blocks with a window have a RoPE of their own.
void parse_gemma3(const Json& json, DecoderConfig& c) {
  parse_gemma_block(json, c, size_of(json, "sliding_window_pattern", 6));
  c.names.query_norm = "self_attn.q_norm";
  c.names.key_norm = "self_attn.k_norm";
  const Json& ropes = io::member(json, "rope_parameters");
  Json full = io::member(ropes, "full_attention");
  if (io::member(json, "rope_scaling").is_object()) full.update(json["rope_scaling"]);
  add_rotary({{"rope_parameters", io::member(ropes, "sliding_attention")},
              {"rope_theta", factor_of(json, "rope_local_base_freq", 1e4)}},
             c);
  add_rotary({{"rope_parameters", full}, {"rope_theta", factor_of(json, "rope_theta", 1e6)}}, c);
  for (int64_t block = 0; block < c.layers; ++block)
    c.rotary_of_block[block] = c.attention_windows[block] == kNoWindow ? 1 : 0;
}

Json gemma_defaults(Json own) {
  own.update({{"hidden_size", 2304},
              {"intermediate_size", 9216},
              {"num_hidden_layers", 26},
              {"num_attention_heads", 8},
              {"num_key_value_heads", 4},
              {"head_dim", 256},
              {"sliding_window", 4096},
              {"tie_word_embeddings", true}});
  return own;
}

const bool kGemma2Registered =
    register_family("gemma2", {parse_gemma2, gemma_defaults({{"vocab_size", 256000},
                                                             {"max_position_embeddings", 8192},
                                                             {"final_logit_softcapping", 30.0},
                                                             {"attn_logit_softcapping", 50.0}})});
const bool kGemma3Registered = register_family(
    "gemma3_text", {parse_gemma3, gemma_defaults({{"vocab_size", 262208}, {"max_position_embeddings", 131072}})});

}  // namespace
}  // namespace palmette::language
