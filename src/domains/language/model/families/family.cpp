#include "domains/language/model/families/family.h"

#include <cmath>

namespace palmette::language {
namespace {

using io::Json;
using io::value_or;

constexpr int64_t kMostHeadWidth = 65536, kMostExperts = 4096;

std::map<std::string, Family>& known_families() {
  static std::map<std::string, Family> all;
  return all;
}

}  // namespace

const std::map<std::string, Family>& families() { return known_families(); }

bool register_family(const std::string& model_type, Family family) {
  return known_families().emplace(model_type, std::move(family)).second;
}

int64_t size_of(const Json& json, const std::string& key, int64_t fallback, int64_t limit) {
  const int64_t value = value_or(json, key, fallback);
  require(value >= 1 && value <= limit, "'{}' is {}, outside [1, {}]", key, value, limit);
  return value;
}

double factor_of(const Json& json, const std::string& key, double fallback) {
  const double value = value_or(json, key, fallback);
  require(value > 0 && value < 1e30, "'{}' is {}, and must be a positive number", key, value);
  return value;
}

ops::Activation activation_of(const Json& json, const std::string& key, const std::string& fallback) {
  const std::string name = value_or(json, key, fallback);
  if (name == "relu") return ops::Activation::kRelu;
  if (name == "relu2") return ops::Activation::kReluSquared;
  if (name == "gelu") return ops::Activation::kGelu;
  if (name == "silu" || name == "swish") return ops::Activation::kSilu;
  require(name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh",
          "the activation '{}' is not supported", name);
  return ops::Activation::kGeluTanh;
}

void set_plain_attention(DecoderConfig& c) {
  require(c.hidden % c.heads == 0, "{} heads do not divide the hidden size {}", c.heads, c.hidden);
  c.key_heads = c.heads;
  c.head_width = c.hidden / c.heads;
  c.attention_in_bias = c.attention_out_bias = c.mlp_bias;
  c.attention_scales.assign(c.layers, 1 / std::sqrt(c.head_width));
  c.attention_windows.assign(c.layers, kNoWindow);
}

void parse_llama_shape(const Json& json, DecoderConfig& c) {
  c.names = {.base = "model.",
             .tokens = "embed_tokens",
             .final_norm = "norm",
             .blocks = "layers",
             .attention_norm = "input_layernorm",
             .mlp_norm = "post_attention_layernorm",
             .attention_in = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
             .attention_out = "self_attn.o_proj",
             .mlp_in = {"mlp.gate_proj", "mlp.up_proj"},
             .mlp_out = "mlp.down_proj"};
  c.layers = size_of(json, "num_hidden_layers", 32, kMostLayers);
  c.hidden = c.embedding_width = size_of(json, "hidden_size", 4096);
  c.heads = size_of(json, "num_attention_heads", 32);
  c.key_heads = size_of(json, "num_key_value_heads", c.heads);
  require(c.heads % c.key_heads == 0, "{} key-value heads do not divide {} attention heads", c.key_heads, c.heads);
  c.head_width = size_of(json, "head_dim", c.hidden / c.heads, kMostHeadWidth);
  c.mlp_width_key = "intermediate_size";
  c.mlp_width = size_of(json, c.mlp_width_key, 11008);
  c.vocabulary = size_of(json, "vocab_size", 32000);
  c.context = size_of(json, "max_position_embeddings", 2048);
  c.rms_norm = true;
  c.norm_epsilon = value_or(json, "rms_norm_eps", 1e-6);
  c.activation = activation_of(json, "hidden_act", "silu");
  c.attention_scales.assign(c.layers, 1 / std::sqrt(c.head_width));
  c.attention_windows.assign(c.layers, kNoWindow);
}

void parse_llama_block(const Json& json, DecoderConfig& c) {
  parse_llama_shape(json, c);
  c.attention_in_bias = c.attention_out_bias = value_or(json, "attention_bias", false);
  add_rotary(json, c);
}

void parse_windows(const Json& json, DecoderConfig& c, const std::function<bool(int64_t)>& slides) {
  const Json& types = io::member(json, "layer_types");
  for (int64_t i = 0; i < c.layers; ++i) {
    const std::string usual = slides(i) ? "sliding_attention" : "full_attention";
    const std::string type = types.is_null() ? usual : types.at(i).get<std::string>();
    require(type == "sliding_attention" || type == "full_attention", "the layer type '{}' is not supported", type);
    if (type == "sliding_attention") c.attention_windows[i] = size_of(json, "sliding_window", kNoWindow);
  }
}

void parse_one_window(const Json& json, DecoderConfig& c) {
  c.attention_windows.assign(c.layers, size_of(json, "sliding_window", kNoWindow));
}

Mixture& parse_mixture(const Json& json, DecoderConfig& c, int64_t usual_experts) {
  constexpr int64_t kMostInAll = 1 << 16;
  Mixture& mixture = c.mixture.emplace();
  mixture.experts = size_of(json, "num_experts", size_of(json, "num_local_experts", usual_experts), kMostExperts);
  require(mixture.experts * c.layers <= kMostInAll, "it has more than {} experts in all", kMostInAll);
  mixture.chosen = size_of(json, "num_experts_per_tok", 2, mixture.experts);
  mixture.width = c.mlp_width;
  if (value_or(json, "output_router_logits", false)) mixture.balance = value_or(json, "router_aux_loss_coef", 0.001);
  mixture.router = "mlp.gate";
  mixture.module = "mlp.experts";
  return mixture;
}

}  // namespace palmette::language
