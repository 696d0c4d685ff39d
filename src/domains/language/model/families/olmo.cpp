// OLMo 2, and OLMoE, the mixture of experts.
#include "domains/language/model/families/family.h"

namespace palmette::language {
namespace {

using io::Json;
using io::value_or;

void parse_olmo_block(const Json& json, DecoderConfig& c) {
  parse_llama_block(json, c);
  c.names.query_norm = "self_attn.q_norm";
  c.names.key_norm = "self_attn.k_norm";
  c.norms_all_heads = true;
}

/// Each half normalises what it writes, and not what it reads.
void parse_olmo2(const Json& json, DecoderConfig& c) {
  parse_olmo_block(json, c);
  c.names.attention_norm = c.names.mlp_norm = "";
  c.names.attention_out_norm = "post_attention_layernorm";
  c.names.mlp_out_norm = "post_feedforward_layernorm";
}

void parse_olmoe(const Json& json, DecoderConfig& c) {
  parse_olmo_block(json, c);
  if (!io::member(json, "clip_qkv").is_null()) c.qkv_limit = factor_of(json, "clip_qkv", 0);
  parse_mixture(json, c, 64).renormalises = value_or(json, "norm_topk_prob", false);
}

const bool kOlmo2Registered = register_family("olmo2", {parse_olmo2, {{"vocab_size", 50304}, {"rms_norm_eps", 1e-05}}});
const bool kOlmoeRegistered = register_family("olmoe", {parse_olmoe,
                                                        {{"vocab_size", 50304},
                                                         {"rms_norm_eps", 1e-05},
                                                         {"hidden_size", 2048},
                                                         {"intermediate_size", 2048},
                                                         {"num_hidden_layers", 16},
                                                         {"num_attention_heads", 16},
                                                         {"max_position_embeddings", 4096},
                                                         {"num_experts_per_tok", 8},
                                                         {"router_aux_loss_coef", 0.01}}});

}  // namespace
}  // namespace palmette::language
