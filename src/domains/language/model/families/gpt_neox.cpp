// GPT-NeoX, which the Pythia models are.
#include "domains/language/model/families/family.h"

namespace palmette::language {
namespace {

using io::Json;
using io::value_or;

void parse_gpt_neox(const Json& json, DecoderConfig& c) {
  c.names = {.base = "gpt_neox.",
             .tokens = "embed_in",
             .final_norm = "final_layer_norm",
             .blocks = "layers",
             .attention_norm = "input_layernorm",
             .mlp_norm = "post_attention_layernorm",
             .attention_in = {"attention.query_key_value"},
             .attention_out = "attention.dense",
             .mlp_in = {"mlp.dense_h_to_4h"},
             .mlp_out = "mlp.dense_4h_to_h",
             .head = "embed_out"};
  c.layers = size_of(json, "num_hidden_layers", 44, kMostLayers);
  c.hidden = c.embedding_width = size_of(json, "hidden_size", 6144, 1 << 20);
  c.heads = size_of(json, "num_attention_heads", 64);
  c.mlp_width_key = "intermediate_size";
  c.mlp_width = size_of(json, c.mlp_width_key, 24576);
  c.vocabulary = size_of(json, "vocab_size", 50432);
  c.context = size_of(json, "max_position_embeddings", 2048);
  c.norm_epsilon = value_or(json, "layer_norm_eps", 1e-5);
  c.activation = activation_of(json, "hidden_act", "gelu");
  c.mlp_bias = c.interleaves_heads = true;
  c.parallel_halves = value_or(json, "use_parallel_residual", true);
  set_plain_attention(c);
  c.attention_in_bias = c.attention_out_bias = value_or(json, "attention_bias", true);
  Json renamed = json;
  renamed.update({{"rope_theta", factor_of(json, "rotary_emb_base", 1e4)},
                  {"partial_rotary_factor", factor_of(json, "rotary_pct", 0.25)}});
  add_rotary(renamed, c, {.turns_a_part = true});
}

const bool kGptNeoxRegistered = register_family("gpt_neox", {parse_gpt_neox, Json::object()});

}  // namespace
}  // namespace palmette::language
