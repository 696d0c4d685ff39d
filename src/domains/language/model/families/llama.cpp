// Llama.
#include "domains/language/model/families/family.h"

namespace palmette::language {
namespace {

using io::Json;
using io::value_or;

void parse_llama(const Json& json, DecoderConfig& c) {
  parse_llama_block(json, c);
  c.mlp_bias = value_or(json, "mlp_bias", false);
}

const bool kLlamaRegistered = register_family("llama", {parse_llama, Json::object()});

}  // namespace
}  // namespace palmette::language
