#include "compress/blocks/emphasis.h"

#include <ATen/ATen.h>

#include "ops/device.h"
#include "ops/sparse/masks.h"

namespace palmette::compress {
namespace {

template <typename Own>
auto parts_of(Own& emphasis) {
  return std::array{std::pair{".first_tokens", &emphasis.first_tokens}, std::pair{".order", &emphasis.heads.order},
                    std::pair{".factors", &emphasis.heads.factors}};
}

}  // namespace

Emphasis Emphasis::of(Sensitivity& matrix, int64_t windows) {
  constexpr double kMostTokens = 1e4;  // With more, float32 would lose the other tokens.
  Emphasis made;
  if (matrix.head_grams[1].defined()) {
    const at::Tensor rows = matrix.rows(at::arange(matrix.importance.numel(), at::kLong));
    if (!ops::is_pruned(rows, ops::kBeyondRounding))  // Its mask rules the feedback out.
      std::tie(made.heads, made.share) =
          HeadFeedback::measured(matrix.head_grams[0], matrix.head_grams[1], rows.square().mean(1));
  }
  const at::Tensor influence = matrix.influence.view({windows, -1}), first = influence.slice(1, 0, kFirstTokens);
  if (influence.size(1) < 4 * kFirstTokens) return made;
  const at::Tensor usual = influence.slice(1, kFirstTokens).mean().clamp_min(1e-30);
  made.first_tokens = (first.mean(0) / usual - 1).clamp(0, kMostTokens);
  first.div_(1 + made.first_tokens);
  return made;
}

Emphasis Emphasis::saved(const NamedState& tensors, const std::string& name, at::Device device) {
  Emphasis made;
  for (const auto& [suffix, part] : parts_of(made)) {
    if (tensors.contains(name + suffix)) *part = ops::upload(tensors.at(name + suffix), device);
  }
  return made;
}

void Emphasis::save(NamedState& tensors, const std::string& name) const {
  for (const auto& [suffix, part] : parts_of(*this)) {
    if (part->defined()) tensors[name + suffix] = *part;
  }
}

}  // namespace palmette::compress
