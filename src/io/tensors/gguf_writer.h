// GGUF, the container of llama.cpp's models, in its version 3.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <variant>

#include "core/file.h"

namespace palmette::io {

class GgufWriter {
 public:
  using Value = std::variant<uint32_t, float, bool, std::string, std::vector<int32_t>, std::vector<float>,
                             std::vector<std::string>>;

  /// A tensor's entry. Its data is asked for only when it is written.
  struct Entry {
    std::string name;
    std::vector<int64_t> shape;  ///< As in torch, so its last size varies fastest.
    uint32_t type;               ///< ggml's number.
    int64_t bytes;
    std::function<at::Tensor()> data;
  };

  /// What so many bytes take in a file, where each tensor is aligned.
  static int64_t padded(int64_t bytes) { return (bytes + 31) / 32 * 32; }

  void set(const std::string& key, const Value& value);
  void add(Entry tensor) { tensors_.push_back(std::move(tensor)); }

  /// The size of the file.
  [[nodiscard]] int64_t bytes() const;
  void write(const fs::path& path, const EventSink& sink) const;

 private:
  [[nodiscard]] std::string header() const;

  std::string metadata_;
  uint64_t keys_ = 0;
  std::vector<Entry> tensors_;
};

}  // namespace palmette::io
