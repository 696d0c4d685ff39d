#include "domains/language/model/memory_use.h"

#include "core/device.h"
#include "domains/language/model/decoder.h"

namespace palmette::language {

double activation_bytes(const DecoderConfig& c, int64_t tokens) {
  const int64_t scores = c.score_cap > 0 ? 4 * c.heads * std::min(tokens, c.context) : 0;
  const int64_t attention = (3 * c.heads + 3 * c.key_heads) * c.head_width + scores;
  const int64_t dense = (c.joins_gate_and_up ? 4 : std::ssize(c.names.mlp_in)) * c.mlp_width;
  const int64_t mlp = c.mixture ? c.mixture->chosen * (2 * c.mixture->width + 3 * c.hidden) : dense;
  return static_cast<double>(tokens) * static_cast<double>(4 * c.hidden + std::max(attention, mlp)) * sizeof(float);
}

double cache_bytes(const DecoderConfig& config, int64_t tokens) {
  return static_cast<double>(tokens) * static_cast<double>(Decoder::cache_bytes(config, 1));
}

}  // namespace palmette::language
