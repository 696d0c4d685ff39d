// The images that conversations name, by number. None is held decoded for longer than two steps.
#pragma once

#include <future>

#include "domains/language/images/image_processor.h"

namespace palmette::language {

using ImageList = std::vector<int64_t>;

class ImageStore {
 public:
  struct Entry {
    std::string source;  ///< A path or a data URI.
    std::string hash;    ///< Of its bytes.
    Tiling tiling;
    std::string fault;
  };

  explicit ImageStore(const ImageProcessor& processor) : processor_(processor) {}

  /// Adds an image and returns its number. A file that was added before keeps its number.
  int64_t add(const std::string& reference, const fs::path& base);
  /// Decodes the new images, on all threads, and fills in their entries.
  void check();

  const Entry& operator[](int64_t image) const { return entries_[image]; }
  /// The paths that were added, whether or not they could be read.
  [[nodiscard]] std::vector<fs::path> files() const;
  [[nodiscard]] const ImageProcessor& processor() const { return processor_; }
  [[nodiscard]] io::Image decoded(int64_t image) const;

  /// Starts to decode these on a thread of its own. Those of the call before the last are dropped.
  void expect(const ImageList& images) const;
  /// Returns each image's tiles, as ImageProcessor::tiles gives them.
  [[nodiscard]] std::vector<at::Tensor> tiles(const ImageList& images) const;

 private:
  struct Ahead {
    std::map<int64_t, std::shared_future<at::Tensor>> tiles;
    std::future<void> worker;
  };

  const ImageProcessor& processor_;
  std::vector<Entry> entries_;
  std::map<std::string, int64_t> numbers_;
  int64_t checked_ = 0;
  mutable std::array<Ahead, 2> ahead_;  // Last, so that the workers end first.
};

}  // namespace palmette::language
