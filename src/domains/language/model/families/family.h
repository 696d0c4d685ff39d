// What a family of models is written with. A family is a function that turns its config.json into a DecoderConfig.
#pragma once

#include <functional>
#include <map>

#include "domains/language/model/config.h"
#include "domains/language/model/rotary.h"

namespace palmette::language {

inline constexpr int64_t kMostLayers = 4096;
inline constexpr int64_t kNoWindow = INT32_MAX;

struct Family {
  void (*parse)(const io::Json&, DecoderConfig&);
  io::Json defaults;  ///< What transformers takes for the keys that a file leaves out.
};

/// The families by their model_type.
const std::map<std::string, Family>& families();
bool register_family(const std::string& model_type, Family family);

/// Reads a positive size. The fallback is for a key that is missing or null.
int64_t size_of(const io::Json& json, const std::string& key, int64_t fallback, int64_t limit = INT32_MAX);
/// Reads a positive factor in the same way.
double factor_of(const io::Json& json, const std::string& key, double fallback);
ops::Activation activation_of(const io::Json& json, const std::string& key, const std::string& fallback);

/// Gives it heads that split the hidden width evenly, attend to everything, and have biases if the MLP does.
void set_plain_attention(DecoderConfig& c);

/// Reads the shape that most families share with Llama: RMSNorm, a gated MLP and grouped keys, without biases, windows
/// or RoPE.
void parse_llama_shape(const io::Json& json, DecoderConfig& c);
/// Reads that shape with attention_bias, and with one RoPE for every block.
void parse_llama_block(const io::Json& json, DecoderConfig& c);
/// Gives sliding_window to the blocks that layer_types marks. If there is no such list, `slides` marks them.
void parse_windows(const io::Json& json, DecoderConfig& c, const std::function<bool(int64_t)>& slides);
/// Gives sliding_window to every block.
void parse_one_window(const io::Json& json, DecoderConfig& c);
/// Reads the keys that all mixtures share. The names of its modules are those of Qwen3-MoE.
Mixture& parse_mixture(const io::Json& json, DecoderConfig& c, int64_t usual_experts);

}  // namespace palmette::language
