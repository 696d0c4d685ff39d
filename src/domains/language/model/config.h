#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "io/json.h"
#include "ops/nn/layers.h"

namespace palmette::language {

/// Where a family keeps its modules. All are under `base`, and those of a block also under `blocks` and its number.
struct ModuleNames {
  std::string base;  ///< Some files leave it out.
  std::string tokens, positions, final_norm, project_in, project_out, blocks;
  std::string attention_norm, mlp_norm, query_norm, key_norm;
  std::vector<std::string> attention_in;  ///< Query, key and value, or one layer for all three.
  std::string attention_out;
  std::vector<std::string> mlp_in;  ///< Gate and up, or one layer.
  std::string mlp_out;
};

struct VisionConfig;

/// A decoder-only transformer, in terms that cover every supported family. An empty name means no such module.
struct DecoderConfig {
  std::string family;
  ModuleNames names;
  std::string mlp_width_key;  ///< In config.json.
  int64_t layers = 0, hidden = 0, heads = 0, key_heads = 0, head_width = 0, mlp_width = 0;
  int64_t vocabulary = 0, context = 0, embedding_width = 0;
  int64_t position_offset = 0;  ///< Position p reads this row plus p.
  int64_t start_token = -1;     ///< What a document starts with, if known.
  bool tied = false;
  bool transposed = false;  ///< Block matrices are stored [in, out].
  bool rms_norm = false, affine_norm = true, norm_first = true;
  double norm_epsilon = 1e-5;
  bool attention_in_bias = false, attention_out_bias = false, mlp_bias = false;
  ops::Activation activation = ops::Activation::kRelu;
  std::vector<float> rotary_frequencies;  ///< Empty without RoPE.
  double rotary_scale = 1;
  std::vector<double> attention_scales;        ///< For each block.
  std::vector<int64_t> attention_windows;      ///< For each block.
  std::shared_ptr<const VisionConfig> vision;  ///< Null if it reads only text.
  int64_t adapter_rank = 0;                    ///< With LoRA, a block's matrix W acts as W + scale B A.
  double adapter_scale = 1;
};

/// The encoder and connector of Idefics3.
struct VisionConfig {
  DecoderConfig encoder;  ///< Of its blocks, which attend both ways.
  int64_t image_size = 0, patch = 0;
  int64_t shuffle = 1;  ///< A square of so many patches a side becomes a token.
  int64_t image_token = 0;
};

/// Returns the config without an encoder or adapters.
DecoderConfig text_only(DecoderConfig config);

/// Reads a config.json of transformers 4 or 5. Any other family or feature is refused by name.
DecoderConfig parse_config(const io::Json& json);

}  // namespace palmette::language
