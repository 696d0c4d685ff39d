#include "domains/language/model/layout.h"
#include <ATen/ATen.h>

namespace palmette::language {
namespace {

void add_norm(std::vector<TensorSpec>& specs, const DecoderConfig& c, const std::string& module, int64_t width,
              int layer) {
  if (c.affine_norm) specs.push_back({module + ".weight", {width}, Role::kVector, false, layer});
  if (c.affine_norm && !c.rms_norm) specs.push_back({module + ".bias", {width}, Role::kVector, false, layer});
}

/// Where an expert's layer is in its block's stacks.
io::TensorPiece stacked_piece(const DecoderConfig& c, int64_t block, const LinearSpec& layer) {
  const Mixture& mixture = *c.mixture_in(block);
  if (layer.input == kMlpOut) return {module_name(c, block, mixture.stacked_out), layer.expert, mixture.experts};
  return {module_name(c, block, mixture.stacked_in),
          2 * layer.expert + (layer.name.ends_with(mixture.layers[1]) ? 1 : 0), 2 * mixture.experts};
}

void add_linear(std::vector<TensorSpec>& specs, const DecoderConfig& c, int64_t block, const LinearSpec& spec,
                int layer) {
  const std::string module = module_name(c, block, spec.name), weight = module + ".weight";
  specs.push_back({weight,
                   {spec.outputs, spec.inputs},
                   Role::kHidden,
                   c.transposed,
                   layer,
                   spec.input,
                   Part::kLanguage,
                   spec.parts});
  if (spec.expert >= 0) specs.back().stacked = stacked_piece(c, block, spec);
  if (spec.biased)
    specs.push_back(
        {module + ".bias", {spec.outputs}, Role::kVector, false, layer, spec.input, Part::kLanguage, spec.parts});
  if (!is_adapted(c, spec)) return;
  specs.push_back(
      {adapter_name(weight, 'A'), {c.adapters.rank, spec.inputs}, Role::kHidden, false, layer, {}, Part::kAdapter});
  specs.push_back(
      {adapter_name(weight, 'B'), {spec.outputs, c.adapters.rank}, Role::kHidden, false, layer, {}, Part::kAdapter});
}

void add_blocks(std::vector<TensorSpec>& specs, const DecoderConfig& c) {
  const ModuleNames& n = c.names;
  for (int i = 0; i < c.layers; ++i) {
    const int attention = 2 * i + 1, mlp = c.parallel_halves ? attention : attention + 1;
    for (const LinearSpec& spec : linear_specs(c, i))
      add_linear(specs, c, i, spec, spec.input < kMlpIn ? attention : mlp);
    if (const Mixture* mixture = c.mixture_in(i))
      specs.push_back(
          {module_name(c, i, mixture->router) + ".weight", {mixture->experts, c.hidden}, Role::kHidden, false, mlp});
    for (const auto& [norm, layer] : {std::pair{n.attention_norm, attention},
                                      {n.mlp_norm, mlp},
                                      {n.attention_out_norm, attention},
                                      {n.mlp_out_norm, mlp}}) {
      if (!norm.empty()) add_norm(specs, c, module_name(c, i, norm), c.hidden, layer);
    }
    if (n.query_norm.empty()) continue;
    for (const auto& [norm, heads] : {std::pair{n.query_norm, c.heads}, {n.key_norm, c.key_heads}}) {
      add_norm(specs, c, module_name(c, i, norm), (c.norms_all_heads ? heads : 1) * c.head_width, attention);
      if (c.norms_all_heads) specs.back().reads = kAttentionIn;  // It is sliced with the heads.
    }
  }
}

std::vector<TensorSpec> vision_specs(const VisionConfig& vision, int64_t text_width) {
  const DecoderConfig& c = vision.encoder;
  const ModuleNames& n = c.names;
  const int64_t side = vision.image_size / vision.patch;
  std::vector<TensorSpec> specs = {{tokens_name(c), {c.hidden, 3, vision.patch, vision.patch}, Role::kHidden},
                                   {n.base + n.tokens + ".bias", {c.hidden}, Role::kVector},
                                   {n.base + n.positions + ".weight", {side * side, c.hidden}, Role::kEmbedding}};
  add_blocks(specs, c);
  add_norm(specs, c, n.base + n.final_norm, c.hidden, 0);
  for (TensorSpec& spec : specs)
    spec = {.name = spec.name, .shape = spec.shape, .role = spec.role, .part = Part::kVision};
  specs.push_back({.name = kConnectorName,
                   .shape = {text_width, c.hidden * vision.shuffle * vision.shuffle},
                   .role = Role::kHidden,
                   .part = Part::kConnector});
  return specs;
}

}  // namespace

std::string module_name(const DecoderConfig& config, int64_t block, const std::string& module) {
  return fmt::format("{}{}.{}.{}", config.names.base, config.names.blocks, block, module);
}

std::string tokens_name(const DecoderConfig& config) { return config.names.base + config.names.tokens + ".weight"; }

LayerKind kind_of_layer(const DecoderConfig& config, int layer) {
  if (layer == 0) return kEmbeddingLayer;
  if (layer + 1 == layer_count(config)) return kHeadLayer;
  return layer % 2 == 1 ? kAttentionLayer : kMlpLayer;
}

bool is_adapted(const DecoderConfig& config, const LinearSpec& layer) {
  const auto names = [&](const std::string& target) { return ("." + layer.name).ends_with("." + target); };
  const std::vector<std::string>& targets = config.adapters.targets;
  return config.adapters.rank > 0 && (targets.empty() ? layer.expert < 0 : std::ranges::any_of(targets, names));
}

std::string adapter_name(const std::string& weight, char factor) {
  return fmt::format("{}.lora_{}.weight", weight.substr(0, weight.rfind('.')), factor);
}

std::vector<TensorSpec> tensor_specs(const DecoderConfig& c, bool tied) {
  const ModuleNames& n = c.names;
  const int head = layer_count(c) - 1;
  std::vector<TensorSpec> specs = c.vision ? vision_specs(*c.vision, c.hidden) : std::vector<TensorSpec>();
  specs.push_back({tokens_name(c), {c.vocabulary, c.embedding_width}, tied ? Role::kHead : Role::kEmbedding});
  if (!tied) specs.push_back({head_name(c), {c.vocabulary, c.embedding_width}, Role::kHead, false, head});
  if (!n.positions.empty())
    specs.push_back({n.base + n.positions + ".weight", {c.context + c.position_offset, c.hidden}, Role::kEmbedding});
  if (!n.final_norm.empty()) add_norm(specs, c, n.base + n.final_norm, c.hidden, head);
  if (!n.project_in.empty()) {
    specs.push_back({n.base + n.project_in + ".weight", {c.hidden, c.embedding_width}, Role::kHidden});
    specs.push_back({n.base + n.project_out + ".weight", {c.embedding_width, c.hidden}, Role::kHidden, false, head});
  }
  add_blocks(specs, c);
  return specs;
}

double weight_count(const DecoderConfig& config, bool tied) {
  double count = 0;
  for (const TensorSpec& spec : tensor_specs(config, tied))
    count += static_cast<double>(c10::multiply_integers(spec.shape));
  return count;
}

std::optional<std::pair<std::string, at::Tensor>> FileTensors::add(const TensorSpec& spec, const at::Tensor& value) {
  const at::Tensor stored = (spec.transposed ? value.t() : value).to(type_);
  if (type_ == at::kHalf && stored.isinf().any().item<bool>())
    throw RunError(fmt::format("{} overflows float16. Set model.dtype to float32, and resume the run.", spec.name));
  if (!stacks_ || !spec.stacked) return std::pair(spec.name, stored);
  const auto& [stack, index, count] = *spec.stacked;
  waiting_[stack].push_back(stored);
  if (index + 1 < count) return std::nullopt;
  return std::pair(stack, at::cat(waiting_.extract(stack).mapped()).unflatten(0, {experts_, -1}));
}

nn::Norm assemble_norm(const DecoderConfig& config, const std::string& module, const TensorByName& tensor) {
  nn::Norm norm{.rms = config.rms_norm, .epsilon = config.norm_epsilon, .from_one = config.gains_from_one};
  if (config.affine_norm) norm.weight = tensor(module + ".weight");
  if (config.affine_norm && !norm.rms) norm.bias = tensor(module + ".bias");
  return norm;
}

Block assemble_block(const std::shared_ptr<const DecoderConfig>& config, int64_t index, const TensorByName& tensor,
                     const LinearByName& linear) {
  const DecoderConfig& c = *config;
  const auto norm = [&](const std::string& name) {
    return name.empty() ? nn::Norm() : assemble_norm(c, module_name(c, index, name), tensor);
  };
  Block block{.config = config,
              .index = index,
              .attention_norm = norm(c.names.attention_norm),
              .mlp_norm = norm(c.names.mlp_norm),
              .query_norm = norm(c.names.query_norm),
              .key_norm = norm(c.names.key_norm),
              .attention_out_norm = norm(c.names.attention_out_norm),
              .mlp_out_norm = norm(c.names.mlp_out_norm)};
  if (const Mixture* mixture = c.mixture_in(index))
    block.router = tensor(module_name(c, index, mixture->router) + ".weight");
  for (const LinearSpec& spec : linear_specs(c, index)) {
    const std::string module = module_name(c, index, spec.name);
    block.linears.push_back(linear(module + ".weight", spec.biased ? tensor(module + ".bias") : at::Tensor()));
  }
  return block;
}

}  // namespace palmette::language
