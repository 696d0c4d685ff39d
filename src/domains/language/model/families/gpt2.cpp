// GPT-2.
#include "domains/language/model/families/family.h"

namespace palmette::language {
namespace {

using io::Json;
using io::value_or;

void parse_gpt2(const Json& json, DecoderConfig& c) {
  require(!value_or(json, "add_cross_attention", false), "'add_cross_attention' is not supported");
  c.names = {.base = "transformer.",
             .tokens = "wte",
             .positions = "wpe",
             .final_norm = "ln_f",
             .blocks = "h",
             .attention_norm = "ln_1",
             .mlp_norm = "ln_2",
             .attention_in = {"attn.c_attn"},
             .attention_out = "attn.c_proj",
             .mlp_in = {"mlp.c_fc"},
             .mlp_out = "mlp.c_proj"};
  // Transformers also takes the other families' keys for these sizes, and lets them override GPT-2's own.
  const auto key = [&](const char* common, const char* own) { return json.contains(common) ? common : own; };
  c.layers = size_of(json, key("num_hidden_layers", "n_layer"), 12, kMostLayers);
  c.hidden = c.embedding_width = size_of(json, key("hidden_size", "n_embd"), 768);
  c.heads = size_of(json, key("num_attention_heads", "n_head"), 12);
  c.mlp_width_key = "n_inner";
  c.mlp_width = size_of(json, c.mlp_width_key, 4 * c.hidden);
  c.vocabulary = size_of(json, "vocab_size", 50257);
  c.context = size_of(json, key("max_position_embeddings", "n_positions"), 1024);
  c.norm_epsilon = value_or(json, "layer_norm_epsilon", 1e-5);
  c.activation = activation_of(json, "activation_function", "gelu_new");
  c.transposed = c.mlp_bias = true;
  set_plain_attention(c);
  for (int64_t i = 0; i < c.layers; ++i) {
    if (!value_or(json, "scale_attn_weights", true)) c.attention_scales[i] = 1;
    if (value_or(json, "scale_attn_by_inverse_layer_idx", false)) c.attention_scales[i] /= static_cast<double>(i + 1);
  }
}

const bool kGpt2Registered = register_family("gpt2", {parse_gpt2, {{"tie_word_embeddings", true}}});

}  // namespace
}  // namespace palmette::language
