#include "io/tensors/safetensors_writer.h"

#include <ATen/ATen.h>

namespace palmette::io {
namespace {

constexpr std::array<std::pair<std::string_view, at::ScalarType>, 9> kTypes = {{{"BOOL", at::kBool},
                                                                                {"F64", at::kDouble},
                                                                                {"F32", at::kFloat},
                                                                                {"F16", at::kHalf},
                                                                                {"BF16", at::kBFloat16},
                                                                                {"I8", at::kChar},
                                                                                {"U8", at::kByte},
                                                                                {"I32", at::kInt},
                                                                                {"I64", at::kLong}}};

}  // namespace

std::optional<at::ScalarType> scalar_type_of(const std::string& dtype) {
  for (const auto& [name, type] : kTypes) {
    if (name == dtype) return type;
  }
  return std::nullopt;
}

std::string dtype_name(at::ScalarType type) {
  const auto* found = std::ranges::find(kTypes, type, &decltype(kTypes)::value_type::second);
  TORCH_CHECK(found != kTypes.end(), "cannot write a tensor of type ", type);
  return std::string(found->first);
}

void copy_tensor(const File& source, const TensorEntry& entry, const File& target, int64_t offset) {
  target.write(offset, source.map(entry.offset, entry.bytes).get(), entry.bytes);
}

void write_safetensors_header(const File& file, const std::string& header) {
  const uint64_t length = header.size();
  file.write(0, &length, kSafetensorsPrefix);
  file.write(kSafetensorsPrefix, header.data(), std::ssize(header));
}

SafetensorsWriter::SafetensorsWriter(const fs::path& path, int64_t header_room)
    : file_(path, File::Mode::kReplace), header_room_(header_bytes(header_room) - kSafetensorsPrefix) {}

int64_t SafetensorsWriter::enter(const std::string& name, const std::string& dtype, at::IntArrayRef shape,
                                 int64_t bytes) {
  require(!header_.contains(name), "two tensors would have the name '{}'", name);
  header_[name] = {{"dtype", dtype}, {"shape", shape.vec()}, {"data_offsets", {data_bytes_, data_bytes_ + bytes}}};
  return kSafetensorsPrefix + header_room_ + std::exchange(data_bytes_, data_bytes_ + bytes);
}

void SafetensorsWriter::add(const std::string& name, const at::Tensor& tensor) {
  const auto bytes = static_cast<int64_t>(tensor.nbytes());
  file_.write(enter(name, dtype_name(tensor.scalar_type()), tensor.sizes(), bytes),
              tensor.contiguous().const_data_ptr(), bytes);
}

void SafetensorsWriter::add_copy(const std::string& name, const File& source, const TensorEntry& entry) {
  copy_tensor(source, entry, file_, enter(name, entry.dtype, entry.shape, entry.bytes));
}

void SafetensorsWriter::finish(const Json& metadata) {
  if (!metadata.is_null()) header_["__metadata__"] = metadata;
  std::string header = header_.dump();
  TORCH_CHECK(std::ssize(header) <= header_room_, "the header outgrew its room");
  header.resize(header_room_, ' ');
  write_safetensors_header(file_, header);
  file_.sync();
}

void write_safetensors(const fs::path& path, const NamedState& tensors, const Json& metadata) {
  auto room = static_cast<int64_t>(metadata.dump().size()) + 32;
  for (const auto& [name, tensor] : tensors) room += std::ssize(Json(name).dump()) + 96 + 20 * tensor.dim();
  const fs::path temporary = path.string() + ".tmp";
  try {
    SafetensorsWriter writer(temporary, room);
    for (const int64_t size : {8, 4, 2, 1}) {
      for (const auto& [name, tensor] : tensors) {
        if (tensor.element_size() == size) writer.add(name, tensor.cpu());
      }
    }
    writer.finish(metadata);
    move_into_place(temporary, path);
  } catch (...) {
    std::error_code ignored;
    fs::remove(temporary, ignored);
    throw;
  }
}

}  // namespace palmette::io
