#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <array>
#include "io/json.h"
#include "ops/nn/layers.h"

namespace palmette::language {

/// Where a family keeps its modules. All but the head are under `base`, and those of a block also under `blocks` and
/// its number.
struct ModuleNames {
  std::string base;  ///< Some files leave it out.
  std::string tokens, positions, final_norm, project_in, project_out, blocks;
  std::string attention_norm, mlp_norm, query_norm, key_norm;
  std::vector<std::string> attention_in;  ///< Query, key and value, or one layer for all three.
  std::string attention_out;
  std::vector<std::string> mlp_in;  ///< Gate and up, or one layer.
  std::string mlp_out;
  std::string attention_out_norm, mlp_out_norm;  ///< Of what each half adds to the residual stream.
  std::string head = "lm_head";
};

/// Rotary position embedding. Channel i of a head turns with channel i + the number of frequencies, and any further
/// ones stay.
struct Rotary {
  std::vector<float> frequencies;
  double scale = 1;
};

/// A mixture of experts, which takes the place of a block's MLP.
struct Mixture {
  int64_t experts = 0, chosen = 0, width = 0;
  bool renormalises = false;       ///< The chosen experts' probabilities are divided by their sum.
  double balance = 0;              ///< The coefficient of the balancing loss.
  std::set<int64_t> dense_blocks;  ///< These keep an MLP.
  std::string router, module;      ///< Expert e is under `module` and e,
  std::array<std::string, 3> layers = {"gate_proj", "up_proj", "down_proj"};  ///< with these layers.
  /// Or else files stack all the experts in two tensors, [experts, 2 width, hidden] and [experts, hidden, width].
  std::string stacked_in = "mlp.experts.gate_up_proj", stacked_out = "mlp.experts.down_proj";
  bool written_stacked = false;
};

/// Low-rank adapters (LoRA), with which a block's matrix W acts as W + scale B A.
struct Adapters {
  int64_t rank = 0;
  double scale = 1, dropout = 0;
  std::vector<std::string> targets;  ///< The last parts of their layers' names. If empty, all but the experts'.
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
  bool gains_from_one = false;   ///< A norm multiplies by 1 + its weight.
  bool norms_all_heads = false;  ///< Queries and keys are normalised as a whole, and not head by head.
  double norm_epsilon = 1e-5;
  bool attention_in_bias = false, attention_out_bias = false, mlp_bias = false;
  bool interleaves_heads = false;  ///< One layer gives the query, key and value of each head in turn.
  bool joins_gate_and_up = false;  ///< One layer gives both.
  bool parallel_halves = false;    ///< Attention and the MLP both read the block's input.
  ops::Activation activation = ops::Activation::kRelu;
  double embedding_scale = 1, residual_scale = 1, logit_scale = 1;
  double score_cap = 0, logit_cap = 0;  ///< A cap c turns x into c tanh(x / c); 0 for none.
  double qkv_limit = 0;                 ///< Queries, keys and values are clamped to this size; 0 for none.
  std::vector<Rotary> rotaries;
  std::vector<int> rotary_of_block;        ///< Its place among those, or -1. It is empty without RoPE.
  std::vector<double> attention_scales;    ///< For each block.
  std::vector<int64_t> attention_windows;  ///< For each block.
  std::optional<Mixture> mixture;
  std::shared_ptr<const VisionConfig> vision;  ///< Null if it reads only text.
  Adapters adapters;
  double dropout = 0;  ///< In training, of what each half of a block adds to the residual stream.

  /// The mixture of a block, or null if it has an MLP.
  [[nodiscard]] const Mixture* mixture_in(int64_t block) const {
    return mixture && !mixture->dense_blocks.contains(block) ? &*mixture : nullptr;
  }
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
