#include "io/tensors/gguf_writer.h"

#include <ATen/ATen.h>

#include <ranges>

namespace palmette::io {
namespace {

template <class T>
void append_to(std::string& bytes, const T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
  } else {
    append_to<uint64_t>(bytes, value.size());
    for (const auto& item : value) append_to(bytes, item);
  }
}

}  // namespace

void GgufWriter::set(const std::string& key, const Value& value) {
  // The numbers of Value's types. An array has 9, and then that of its items.
  static const std::array<std::vector<uint32_t>, 7> kNumbers = {{{4}, {6}, {7}, {8}, {9, 5}, {9, 6}, {9, 8}}};
  ++keys_;
  append_to(metadata_, key);
  for (const uint32_t number : kNumbers.at(value.index())) append_to(metadata_, number);
  std::visit([&](const auto& own) { append_to(metadata_, own); }, value);
}

std::string GgufWriter::header() const {
  std::string bytes = "GGUF";
  append_to<uint32_t>(bytes, 3);
  append_to<uint64_t>(bytes, tensors_.size());
  append_to(bytes, keys_);
  bytes += metadata_;
  for (int64_t offset = 0; const Entry& tensor : tensors_) {
    append_to(bytes, tensor.name);
    append_to<uint32_t>(bytes, tensor.shape.size());
    for (const int64_t size : std::views::reverse(tensor.shape)) append_to(bytes, size);
    append_to(bytes, tensor.type);
    append_to(bytes, std::exchange(offset, offset + padded(tensor.bytes)));
  }
  bytes.resize(padded(std::ssize(bytes)));
  return bytes;
}

int64_t GgufWriter::bytes() const {
  int64_t total = std::ssize(header());
  for (const Entry& tensor : tensors_) total += padded(tensor.bytes);
  return total;
}

void GgufWriter::write(const fs::path& path, const EventSink& sink) const {
  const File file(path, File::Mode::kReplace);
  const std::string start = header(), zeros(32, '\0');
  file.write(0, start.data(), std::ssize(start));
  Progress progress(sink, "writing", static_cast<double>(tensors_.size()));
  for (int64_t offset = std::ssize(start); const Entry& tensor : tensors_) {
    const at::Tensor data = tensor.data().contiguous();
    TORCH_CHECK(std::cmp_equal(data.nbytes(), tensor.bytes), "'", tensor.name,
                "' is not of the size that was promised");
    file.write(offset, data.const_data_ptr(), tensor.bytes);
    file.write(offset + tensor.bytes, zeros.data(), padded(tensor.bytes) - tensor.bytes);
    offset += padded(tensor.bytes);
    progress.advance();
  }
  file.sync();
}

}  // namespace palmette::io
