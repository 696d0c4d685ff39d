#include "domains/language/model/token_pass.h"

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

}  // namespace

bool TokenPass::takes(const Block& block) {
  const DecoderConfig& c = *block.config;
  return block.linears[0].panels() != nullptr && c.norm_first && !c.parallel_halves && !c.interleaves_heads &&
         c.score_cap == 0 && c.qkv_limit == 0;
}

TokenPass::TokenPass(const Block& block) : block_(block) {
  const DecoderConfig& c = *block.config;
  const ModuleNames& n = c.names;
  attention_ = {
      half_of(c, std::span(block.linears).first(n.attention_in.size() + 1),
              norm_if(n.attention_norm, block.attention_norm), norm_if(n.attention_out_norm, block.attention_out_norm)),
      norm_if(n.query_norm, block.query_norm),
      norm_if(n.key_norm, block.key_norm),
      c.heads,
      c.attention_windows[block.index],
      static_cast<float>(c.attention_scales[block.index])};
  if (c.mixture_in(block.index) != nullptr) return;
  mlp_ = {
      half_of(c, block.mlp_layers(), norm_if(n.mlp_norm, block.mlp_norm), norm_if(n.mlp_out_norm, block.mlp_out_norm)),
      c.activation};
}

at::Tensor TokenPass::forward(const at::Tensor& x, const TokenPositions& place) const {
  const int64_t index = block_.index, rotary = place.rotations.empty() ? -1 : block_.config->rotary_of_block[index];
  const at::Tensor none;
  attention_.add_to(x, {place.cache->keys[index], place.cache->values[index], place.cache->length,
                        rotary < 0 ? none : place.rotations[rotary].cosine(),
                        rotary < 0 ? none : place.rotations[rotary].signed_sine()});
  if (!mlp_) return block_.mlp_half(x);
  mlp_->add_to(x);
  return x;
}

}  // namespace palmette::language
