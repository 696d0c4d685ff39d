#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <set>

#include "io/tensors/window_file.h"

namespace palmette::language {

/// The activations of the calibration windows at some depths. Each stream is a file, from which a stopped run goes on.
/// A GPU keeps the streams that it has room for, and writes their files only when they are saved.
class WindowStreams {
 public:
  WindowStreams(int64_t windows, std::vector<int64_t> shape, at::Device device);

  /// The result must not be changed.
  [[nodiscard]] at::Tensor read(const fs::path& path, int64_t window);
  /// Replaces a stream by the windows that `make` returns.
  void write(const fs::path& path, const std::function<at::Tensor(int64_t)>& make);
  /// Frees the memory of a stream that is read no more, and leaves any file.
  void release(const fs::path& path);
  void remove(const fs::path& path);

  /// Flushes every stream to disk.
  void save();
  [[nodiscard]] bool are_saved() const { return unsaved_.empty(); }

 private:
  [[nodiscard]] io::WindowFile open(const fs::path& path, File::Mode mode) const;
  void write_file(const fs::path& path, const std::function<at::Tensor(int64_t)>& make) const;
  /// Memory on the device for a whole stream, or an undefined tensor.
  [[nodiscard]] at::Tensor room() const;

  int64_t windows_;
  std::vector<int64_t> shape_;
  at::Device device_;
  std::map<fs::path, at::Tensor> resident_;  // Undefined for a stream that has no room.
  std::set<fs::path> unsaved_;
};

}  // namespace palmette::language
