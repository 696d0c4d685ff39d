#include "domains/language/model/token_pass.h"

#include "ops/nn/token_block.h"

namespace palmette::language {
namespace {

std::optional<nn::Norm> norm_if(const std::string& name, const nn::Norm& norm) {
  return name.empty() ? std::nullopt : std::optional(norm.plain());
}

ops::TokenHalf half_of(const DecoderConfig& c, std::span<const nn::Linear> linears, std::optional<nn::Norm> norm,
                       std::optional<nn::Norm> out_norm) {
  std::vector<ops::RowLayer> layers;
  for (const nn::Linear& linear : linears)
    layers.push_back({linear.panels(), linear.bias().defined() ? linear.bias().const_data_ptr<float>() : nullptr});
  return {std::move(norm),
          std::move(out_norm),
          {layers.begin(), layers.end() - 1},
          layers.back(),
          static_cast<float>(c.residual_scale)};
}

TokenPass pass_on_cpu(const Block& block) {
  const DecoderConfig& c = *block.config;
  const ModuleNames& n = c.names;
  if (c.interleaves_heads || c.score_cap != 0 || c.qkv_limit != 0) return {};
  const ops::TokenAttention attention{
      half_of(c, std::span(block.linears).first(n.attention_in.size() + 1),
              norm_if(n.attention_norm, block.attention_norm), norm_if(n.attention_out_norm, block.attention_out_norm)),
      norm_if(n.query_norm, block.query_norm),
      norm_if(n.key_norm, block.key_norm),
      c.heads,
      c.attention_windows[block.index],
      static_cast<float>(c.attention_scales[block.index])};
  std::optional<ops::TokenMlp> mlp;  // A mixture of experts takes the block's own way.
  if (c.mixture_in(block.index) == nullptr) {
    mlp = {half_of(c, block.mlp_layers(), norm_if(n.mlp_norm, block.mlp_norm),
                   norm_if(n.mlp_out_norm, block.mlp_out_norm)),
           c.activation};
  }
  return [&block, attention, mlp](const at::Tensor& x, const TokenPositions& place) {
    const int64_t index = block.index, rotary = place.rotations.empty() ? -1 : block.config->rotary_of_block[index];
    const at::Tensor none;
    attention.add_to(x, {place.cache->keys[index], place.cache->values[index], place.cache->length,
                         rotary < 0 ? none : place.rotations[rotary].cosine(),
                         rotary < 0 ? none : place.rotations[rotary].signed_sine()});
    if (!mlp) return block.mlp_half(x);
    mlp->add_to(x);
    return x;
  };
}

/// The layers as a device's kernels take them, or none if they cannot take one.
std::vector<ops::DeviceLayer> device_layers(std::span<const nn::Linear> linears) {
  std::vector<ops::DeviceLayer> layers;
  for (const nn::Linear& linear : linears) {
    const std::optional<ops::DeviceMatrix> weight = linear.device_matrix();
    if (!weight) return {};
    layers.push_back({*weight, linear.bias()});
  }
  return layers;
}

/// Five launches: the attention, and two products for each half.
TokenPass pass_on_device(const Block& block) {
  const DecoderConfig& c = *block.config;
  const ModuleNames& n = c.names;
  const auto attention = device_layers(std::span(block.linears).first(n.attention_in.size() + 1));
  if (attention.empty() || n.attention_norm.empty() || !n.attention_out_norm.empty()) return {};
  const auto mlp =
      device_layers(c.mixture_in(block.index) == nullptr ? block.mlp_layers() : std::span<const nn::Linear>());
  return [&block, &c, attention, mlp, attention_norm = block.attention_norm.plain(), mlp_norm = block.mlp_norm.plain()](
             const at::Tensor& x, const TokenPositions& place) {
    const auto first_of = [](std::span<const ops::DeviceLayer> half) { return half.first(half.size() - 1); };
    const at::Tensor mixed =
        block.attend({normalise_and_multiply(x, attention_norm, first_of(attention))}, 1, {&place, 1});
    add_product(x, c.residual_scale, mixed, attention.back());
    if (mlp.empty()) return block.mlp_half(x);
    add_product(x, c.residual_scale, normalise_and_multiply(x, mlp_norm, first_of(mlp)), mlp.back(), c.activation);
    return x;
  };
}

}  // namespace

TokenPass token_pass_of(const Block& block) {
  if (!block.config->norm_first || block.config->parallel_halves) return {};
  return block.linears[0].panels() != nullptr ? pass_on_cpu(block) : pass_on_device(block);
}

}  // namespace palmette::language
