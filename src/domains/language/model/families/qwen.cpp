// Qwen 2, Qwen 3 and its mixture of experts.
#include "domains/language/model/families/family.h"

namespace palmette::language {
namespace {

using io::Json;
using io::value_or;

void parse_qwen_windows(const Json& json, DecoderConfig& c) {
  if (!value_or(json, "use_sliding_window", false)) return;
  parse_windows(json, c, [&](int64_t block) { return block >= value_or<int64_t>(json, "max_window_layers", 28); });
}

void parse_qwen2(const Json& json, DecoderConfig& c) {
  parse_llama_shape(json, c);
  add_rotary(json, c);
  parse_qwen_windows(json, c);
  c.attention_in_bias = true;
}

void parse_qwen3_block(const Json& json, DecoderConfig& c) {
  parse_llama_block(json, c);
  c.names.query_norm = "self_attn.q_norm";
  c.names.key_norm = "self_attn.k_norm";
}

void parse_qwen3(const Json& json, DecoderConfig& c) {
  parse_qwen3_block(json, c);
  parse_qwen_windows(json, c);
}

void parse_qwen3_moe(const Json& json, DecoderConfig& c) {
  parse_qwen3_block(json, c);
  if (value_or(json, "use_sliding_window", false)) parse_one_window(json, c);
  Mixture& mixture = parse_mixture(json, c, 128);
  mixture.width = size_of(json, "moe_intermediate_size", 768);
  mixture.renormalises = value_or(json, "norm_topk_prob", false);
  for (const Json& block : io::member(json, "mlp_only_layers")) mixture.dense_blocks.insert(block.get<int64_t>());
  for (int64_t block = 0; block < c.layers; ++block) {
    if ((block + 1) % size_of(json, "decoder_sparse_step", 1) != 0) mixture.dense_blocks.insert(block);
  }
}

const bool kQwen2Registered = register_family("qwen2", {parse_qwen2,
                                                        {{"vocab_size", 151936},
                                                         {"max_position_embeddings", 32768},
                                                         {"sliding_window", 4096},
                                                         {"num_key_value_heads", 32},
                                                         {"intermediate_size", 22016}}});
const bool kQwen3Registered = register_family("qwen3", {parse_qwen3,
                                                        {{"vocab_size", 151936},
                                                         {"max_position_embeddings", 32768},
                                                         {"sliding_window", 4096},
                                                         {"num_key_value_heads", 32},
                                                         {"intermediate_size", 22016},
                                                         {"head_dim", 128}}});
const bool kQwen3MoeRegistered = register_family("qwen3_moe", {parse_qwen3_moe,
                                                               {{"vocab_size", 151936},
                                                                {"max_position_embeddings", 32768},
                                                                {"sliding_window", 4096},
                                                                {"hidden_size", 2048},
                                                                {"intermediate_size", 6144},
                                                                {"num_hidden_layers", 24},
                                                                {"num_key_value_heads", 4},
                                                                {"num_experts_per_tok", 8}}});

}  // namespace
}  // namespace palmette::language
