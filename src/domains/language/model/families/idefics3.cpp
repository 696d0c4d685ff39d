// Idefics3 and SmolVLM: a decoder of another family, with an encoder of images.
#include "domains/language/model/families/family.h"
#include "ops/nn/attention.h"

namespace palmette::language {
namespace {

using io::Json;
using io::value_or;

VisionConfig parse_vision(const Json& json) {
  VisionConfig vision{.image_size = size_of(json, "image_size", 224, 4096), .patch = size_of(json, "patch_size", 32)};
  require(vision.patch <= vision.image_size, "'patch_size' is above 'image_size'");
  require(size_of(json, "num_channels", 3) == 3, "'num_channels' must be 3");
  DecoderConfig& c = vision.encoder;
  c.names = {.base = "model.vision_model.",
             .tokens = "embeddings.patch_embedding",
             .positions = "embeddings.position_embedding",
             .final_norm = "post_layernorm",
             .blocks = "encoder.layers",
             .attention_norm = "layer_norm1",
             .mlp_norm = "layer_norm2",
             .attention_in = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
             .attention_out = "self_attn.out_proj",
             .mlp_in = {"mlp.fc1"},
             .mlp_out = "mlp.fc2"};
  c.layers = size_of(json, "num_hidden_layers", 12, kMostLayers);
  c.hidden = size_of(json, "hidden_size", 1152, 1 << 20);
  c.heads = size_of(json, "num_attention_heads", 16);
  c.mlp_width = size_of(json, "intermediate_size", 3072);
  c.norm_epsilon = value_or(json, "layer_norm_eps", 1e-6);
  c.activation = activation_of(json, "hidden_act", "gelu_pytorch_tanh");
  c.mlp_bias = true;
  set_plain_attention(c);
  c.attention_windows.assign(c.layers, ops::kBothWays);
  return vision;
}

void parse_idefics3(const Json& json, DecoderConfig& config) {
  Json text = io::member(json, "text_config");
  require(text.is_object(), "'text_config' is missing");
  text.emplace("model_type", "llama");
  config = io::reading("text_config", [&] { return parse_config(text); });
  require(config.rms_norm && !config.vision && config.embedding_scale == 1,
          "the text model is {}, and must be one such as llama, mistral, qwen2 or qwen3",
          io::excerpt(text["model_type"]));
  VisionConfig vision = io::reading("vision_config", [&] { return parse_vision(io::member(json, "vision_config")); });
  vision.shuffle = size_of(json, "scale_factor", 2, 64);
  vision.image_token = value_or<int64_t>(json, "image_token_id", 128257);
  config.vision = std::make_shared<VisionConfig>(vision);
  config.names.base = "model.text_model.";
}

const bool kIdefics3Registered = register_family("idefics3", {parse_idefics3, Json::object()});
const bool kSmolvlmRegistered = register_family("smolvlm", {parse_idefics3, Json::object()});

}  // namespace
}  // namespace palmette::language
