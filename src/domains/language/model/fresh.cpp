#include "domains/language/model/fresh.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "core/device.h"
#include "io/sha256.h"

namespace palmette::language {
namespace {

OptionInfo size_option(const std::string& name, int64_t value, const std::string& help, double most) {
  return {.name = name, .default_value = value, .help = help, .min = value > 0 ? 1.0 : 0.0, .max = most};
}

}  // namespace

std::vector<OptionInfo> shape_options() {
  return {size_option("layers", 2, "Blocks.", 4096),
          size_option("width", 128, "Of the residual stream.", 1 << 20),
          size_option("heads", 0, "Attention heads; 0 gives each 32 channels, or 64 from a width of 384.", 4096),
          size_option("key_heads", 0, "Key-value heads; 0 is as many.", 4096),
          size_option("mlp_width", 0, "Of the gated MLP; 0 is about 8/3 of the width.", 1 << 22),
          size_option("context", 128, "The most positions.", 1 << 22),
          {.name = "activation",
           .default_value = std::string("silu"),
           .help = "Of the MLP's gate.",
           .choices = {"silu", "relu2", "relu", "gelu"}},
          {.name = "qk_norm", .default_value = true, .help = "Normalise each head's queries and keys."},
          {.name = "tied", .default_value = false, .help = "The output layer is the embedding."},
          {.name = "init",
           .default_value = std::string("speedrun"),
           .help = "Unit embeddings and zero output layers, or N(0, 0.02) everywhere.",
           .choices = {"speedrun", "normal"}}};
}

io::Json fresh_config(const Options& shape, int64_t vocabulary, int64_t end_id) {
  const auto or_else = [&](const char* key, int64_t fallback) {
    return shape.integer(key) > 0 ? shape.integer(key) : fallback;
  };
  const int64_t width = shape.integer("width");
  const int64_t heads = or_else("heads", std::max<int64_t>(1, width / (width >= 384 ? 64 : 32)));
  const int64_t key_heads = or_else("key_heads", heads);
  require(width % (2 * heads) == 0,
          "model.width is {}, which {} heads do not share in even parts. Change it, or model.heads.", width, heads);
  require(heads % key_heads == 0, "model.key_heads is {}, which does not divide the {} heads", key_heads, heads);
  const bool qwen = shape.flag("qk_norm");
  const io::Json end = end_id >= 0 ? io::Json(static_cast<uint64_t>(end_id)) : io::Json();
  return {{"architectures", {qwen ? "Qwen3ForCausalLM" : "LlamaForCausalLM"}},
          {"model_type", qwen ? "qwen3" : "llama"},
          {"vocab_size", vocabulary},
          {"hidden_size", width},
          {"num_hidden_layers", shape.integer("layers")},
          {"num_attention_heads", heads},
          {"num_key_value_heads", key_heads},
          {"head_dim", width / heads},
          {"intermediate_size", or_else("mlp_width", std::max<int64_t>(1, (width + 12) / 24) * 64)},
          {"max_position_embeddings", shape.integer("context")},
          {"hidden_act", shape.text("activation")},
          {"rms_norm_eps", 1e-6},
          {"rope_theta", 10000.0},
          {"tie_word_embeddings", shape.flag("tied")},
          {"bos_token_id", end},
          {"eos_token_id", end}};
}

Blueprint fresh_blueprint(const Options& shape, const DecoderConfig& config, uint64_t seed) {
  const auto deviation = [config, normal = shape.text("init") == "normal"](const TensorSpec& spec) -> double {
    if (normal || (config.tied && spec.role == Role::kHead)) return 0.02;
    if (spec.role == Role::kEmbedding) return 1;
    const bool writes = spec.role == Role::kHead || spec.reads == kAttentionOut || spec.reads == kMlpOut;
    return writes ? 0 : std::sqrt(0.33 / static_cast<double>(spec.shape[1]));
  };
  // One stream of random numbers serves all the tensors, so those that are left out are drawn too.
  const auto make = [deviation, specs = tensor_specs(config, config.tied), next = std::make_shared<size_t>(),
                     generator = at::detail::createCPUGenerator(seed)](const TensorSpec& wanted) {
    for (;;) {
      const TensorSpec& spec = specs.at((*next)++);
      at::Tensor value = at::ones(spec.shape, at::kFloat);
      if (spec.role != Role::kVector) value.normal_(0, deviation(spec), generator);
      if (spec.name == wanted.name) return value;
    }
  };
  return {config, config.tied, make};
}

io::Json fresh_vision_config(int64_t layers, int64_t width, int64_t tile, int64_t patch) {
  const int64_t heads = std::max<int64_t>(1, width / (width >= 384 ? 64 : 32));
  require(width % heads == 0, "model.vision_width is {}, which {} heads do not share evenly", width, heads);
  require(tile % patch == 0, "model.patch is {}, which does not divide the model.tile of {}", patch, tile);
  return {{"num_hidden_layers", layers},  {"hidden_size", width}, {"intermediate_size", 4 * width},
          {"num_attention_heads", heads}, {"image_size", tile},   {"patch_size", patch}};
}

at::Tensor fresh_tensor(const TensorSpec& spec, uint64_t seed) {
  const auto is = [&](std::initializer_list<const char*> ends) {
    return std::ranges::any_of(ends, [&](const char* end) { return spec.name.ends_with(end); });
  };
  if (is({".bias", "lora_B.weight", "out_proj.weight", "fc2.weight"})) return at::zeros(spec.shape, at::kFloat);
  if (spec.role == Role::kVector) return at::ones(spec.shape, at::kFloat);
  const int64_t inputs = c10::multiply_integers(spec.shape) / spec.shape[0];
  const uint64_t own = seed ^ std::stoull(io::sha256(spec.name).substr(0, 15), nullptr, 16);
  return at::empty(spec.shape, at::kFloat)
      .normal_(0, spec.role == Role::kEmbedding ? 1 : std::sqrt(0.33 / static_cast<double>(inputs)),
               at::detail::createCPUGenerator(own));
}

double require_training_memory(double weights, bool sharded, at::Device device) {
  const auto available = static_cast<double>(available_memory(device));
  const double bytes = (sharded ? 4 : 12) * weights;  // The latter with their gradients, and at least one moment.
  require(bytes <= available,
          "[model] has {:.3g} weights on this rank, which take at least {:.1f} GB to train, and {:.1f} GB are free. "
          "A new model shrinks with model.width and model.layers. `palmette plan` finds layouts that fit; the tasks "
          "chat and vlm "
          "can also freeze parts, or take LoRA.",
          weights, 1e-9 * bytes, 1e-9 * available);
  return bytes;
}

}  // namespace palmette::language
