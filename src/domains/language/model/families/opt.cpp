// OPT.
#include "domains/language/model/families/family.h"

namespace palmette::language {
namespace {

using io::Json;
using io::value_or;

void parse_opt(const Json& json, DecoderConfig& c) {
  c.names = {.base = "model.",
             .tokens = "decoder.embed_tokens",
             .positions = "decoder.embed_positions",
             .blocks = "decoder.layers",
             .attention_norm = "self_attn_layer_norm",
             .mlp_norm = "final_layer_norm",
             .attention_in = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
             .attention_out = "self_attn.out_proj",
             .mlp_in = {"fc1"},
             .mlp_out = "fc2"};
  c.layers = size_of(json, "num_hidden_layers", 12, kMostLayers);
  c.hidden = size_of(json, "hidden_size", 768);
  c.embedding_width = size_of(json, "word_embed_proj_dim", c.hidden);
  c.heads = size_of(json, "num_attention_heads", 12);
  c.mlp_width_key = "ffn_dim";
  c.mlp_width = size_of(json, c.mlp_width_key, 3072);
  c.vocabulary = size_of(json, "vocab_size", 50272);
  c.context = size_of(json, "max_position_embeddings", 2048);
  c.position_offset = 2;
  c.activation = activation_of(json, "activation_function", "relu");
  c.mlp_bias = value_or(json, "enable_bias", true);
  c.affine_norm = value_or(json, "layer_norm_elementwise_affine", true);
  c.norm_first = value_or(json, "do_layer_norm_before", true);
  if (c.norm_first && !value_or(json, "_remove_final_layer_norm", false))
    c.names.final_norm = "decoder.final_layer_norm";
  if (c.embedding_width != c.hidden) {
    c.names.project_in = "decoder.project_in";
    c.names.project_out = "decoder.project_out";
  }
  set_plain_attention(c);
}

const bool kOptRegistered = register_family("opt", {parse_opt, {{"tie_word_embeddings", true}}});

}  // namespace
}  // namespace palmette::language
