// Phi-3 and Phi-4.
#include "domains/language/model/families/family.h"

namespace palmette::language {
namespace {

using io::Json;

void parse_phi3(const Json& json, DecoderConfig& c) {
  parse_llama_shape(json, c);
  c.names.attention_in = {"self_attn.qkv_proj"};
  c.names.mlp_in = {"mlp.gate_up_proj"};
  c.joins_gate_and_up = true;
  parse_one_window(json, c);
  add_rotary(json, c, {.turns_a_part = true, .yarn_is_longrope = true});
}

const bool kPhi3Registered = register_family("phi3", {parse_phi3,
                                                      {{"vocab_size", 32064},
                                                       {"hidden_size", 3072},
                                                       {"intermediate_size", 8192},
                                                       {"max_position_embeddings", 4096},
                                                       {"original_max_position_embeddings", 4096},
                                                       {"rms_norm_eps", 1e-05}}});

}  // namespace
}  // namespace palmette::language
