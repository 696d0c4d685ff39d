// From an image to the encoder's tiles, as Idefics3's processor does it on Pillow.
#pragma once

#include <ATen/core/Tensor.h>

#include "io/arrays/image.h"
#include "io/hub/model_source.h"
#include "io/json.h"

namespace palmette::language {

/// How an image is split into tiles. One that is split has a small copy of the whole after its tiles, and one that is
/// not has no rows.
struct Tiling {
  int64_t rows = 0, columns = 0;

  [[nodiscard]] int64_t tiles() const { return rows * columns + 1; }
  auto operator<=>(const Tiling&) const = default;
};

class ImageProcessor {
 public:
  /// Reads the settings of a preprocessor_config.json.
  explicit ImageProcessor(const io::Json& settings);
  static io::Json settings_in(io::ModelSource& source);

  [[nodiscard]] int64_t tile_size() const { return tile_; }
  [[nodiscard]] Tiling tiling(int64_t width, int64_t height) const;
  /// Returns an image's tiles as bytes [tiles, size, size, 3]. It uses only the calling thread.
  [[nodiscard]] at::Tensor tiles(io::Image image) const;
  [[nodiscard]] at::Tensor normalised(const at::Tensor& tiles) const;
  /// All that the result depends on.
  [[nodiscard]] std::string identity() const;

 private:
  using Size = std::pair<int64_t, int64_t>;

  [[nodiscard]] Size scaled(Size size) const;
  [[nodiscard]] Size in_whole_tiles(Size size) const;

  int64_t tile_, longest_;  // The latter is 0 if images keep their size.
  bool splits_;
  io::Filter filter_;
  std::array<std::array<float, 256>, 3> levels_{};
};

}  // namespace palmette::language
