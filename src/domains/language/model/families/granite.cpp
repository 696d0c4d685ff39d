// Granite, and its mixture of experts.
#include "domains/language/model/families/family.h"

namespace palmette::language {
namespace {

using io::Json;
using io::value_or;

void parse_granite_block(const Json& json, DecoderConfig& c) {
  parse_llama_block(json, c);
  c.embedding_scale = factor_of(json, "embedding_multiplier", 1);
  c.residual_scale = factor_of(json, "residual_multiplier", 1);
  c.attention_scales.assign(c.layers, factor_of(json, "attention_multiplier", 1));
  c.logit_scale = 1 / factor_of(json, "logits_scaling", 1);
}

void parse_granite(const Json& json, DecoderConfig& c) {
  parse_granite_block(json, c);
  c.mlp_bias = value_or(json, "mlp_bias", false);
}

void parse_granite_moe(const Json& json, DecoderConfig& c) {
  parse_granite_block(json, c);
  Mixture& mixture = parse_mixture(json, c, 8);
  mixture.renormalises = mixture.written_stacked = true;
  mixture.router = "block_sparse_moe.router.layer";
  mixture.module = "block_sparse_moe.experts";
  mixture.stacked_in = "block_sparse_moe.input_linear.weight";
  mixture.stacked_out = "block_sparse_moe.output_linear.weight";
}

const bool kGraniteRegistered = register_family("granite", {parse_granite, Json::object()});
const bool kGraniteMoeRegistered = register_family("granitemoe", {parse_granite_moe, Json::object()});

}  // namespace
}  // namespace palmette::language
