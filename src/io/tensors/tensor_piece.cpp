#include "io/tensors/tensor_piece.h"

#include <fmt/ranges.h>

#include "core/require.h"
#include "core/text.h"

namespace palmette::io {

std::optional<TensorPiece> TensorPiece::named(const std::string& name) {
  const size_t open = name.rfind('['), slash = name.find('/', open);
  if (!name.ends_with(']') || slash == std::string::npos) return std::nullopt;
  const auto index = parsed_as<int64_t>(name.substr(open + 1, slash - open - 1)),
             count = parsed_as<int64_t>(name.substr(slash + 1, name.size() - slash - 2));
  return index && count ? std::optional(TensorPiece{name.substr(0, open), *index, *count}) : std::nullopt;
}

std::string TensorPiece::name() const { return fmt::format("{}[{}/{}]", tensor, index, count); }

TensorEntry TensorPiece::within(const TensorEntry& whole) const {
  require(whole.shape.size() == 3 && whole.bytes > 0 && index >= 0 && index < count &&
              whole.shape[0] * whole.shape[1] % count == 0,
          "tensor '{}' has the shape {}, which is no stack of {} matrices", tensor, whole.shape, count);
  const int64_t bytes = whole.bytes / count;
  return {whole.dtype, {whole.shape[0] * whole.shape[1] / count, whole.shape[2]}, whole.offset + index * bytes, bytes};
}

}  // namespace palmette::io
