#include "io/tensors/packed_file.h"

#include <ATen/ATen.h>

#include <set>

#include "core/text.h"
#include "io/tensors/safetensors_writer.h"
#include "io/tensors/tensor_piece.h"

namespace palmette::io {
namespace {

using Parts = ops::PanelMatrix::Parts;

constexpr const char* kPackedFormat = "palmette-packed";
constexpr int64_t kPackedVersion = 2;  // A file without codes says 1.

constexpr std::array<std::pair<const char*, at::Tensor Parts::*>, 9> kParts = {
    {{".values", &Parts::values},
     {".scales", &Parts::scales},
     {".masks", &Parts::masks},
     {".offsets", &Parts::offsets},
     {".negative_zeros", &Parts::negative_zeros},
     {".steps", &Parts::steps},
     {".levels", &Parts::levels},
     {".input_scales", &Parts::input_scales},
     {".leading", &Parts::leading}}};

/// `data` points at the entry's first byte.
at::Tensor tensor_at(const std::shared_ptr<const char>& data, const TensorEntry& entry) {
  const std::optional<at::ScalarType> type = scalar_type_of(entry.dtype);
  if (!type) refuse("a tensor has the unexpected type {}", entry.dtype);
  require(entry.bytes > 0 && entry.shape.size() <= 3, "a tensor has the unexpected shape {}", entry.shape);
  if (reinterpret_cast<uintptr_t>(data.get()) % sizeof(uint64_t) == 0) {
    return at::from_blob(const_cast<char*>(data.get()), entry.shape, [data](void*) {}, *type);
  }
  at::Tensor aligned = at::empty(entry.shape, *type);
  std::memcpy(aligned.data_ptr(), data.get(), entry.bytes);
  return aligned;
}

Json checked_manifest(const Json& metadata) {
  require(member(metadata, "format") == kPackedFormat, "it is not a packed model: its 'format' is {}",
          excerpt(member(metadata, "format")));
  const int64_t version = parsed_as<int64_t>(text_of(metadata, "format_version")).value_or(0);
  require(version >= 1 && version <= kPackedVersion,
          "it has format version {}, and this Palmette reads up to {}. Upgrade Palmette.",
          excerpt(member(metadata, "format_version")), kPackedVersion);
  return parse_json(text_of(metadata, "manifest"), "its manifest");
}

at::ScalarType floating_type(const TensorEntry& entry) {
  const at::ScalarType type = scalar_type_of(entry.dtype).value_or(at::kByte);
  require(entry.shape.size() == 2 && at::isFloatingType(type) && type != at::kDouble, "it was not a matrix of floats");
  return type;
}

/// `entry` is the matrix as it was, and `table` has the parts that it became.
PackedFile::Matrix matrix_at(const std::shared_ptr<const char>& data, const TensorTable& table, const std::string& name,
                             const TensorEntry& entry, const Json& description) {
  floating_type(entry);
  const bool transposed = value_or(description, "transposed", false);
  Parts parts{.outputs = entry.shape[transposed ? 1 : 0],
              .inputs = entry.shape[transposed ? 0 : 1],
              .group = value_or<int64_t>(description, "group", 0)};
  for (const auto& [suffix, part] : kParts) {
    const auto stored = table.find(name + suffix);
    if (stored != table.end()) parts.*part = tensor_at({data, data.get() + stored->second.offset}, stored->second);
  }
  return {ops::PanelMatrix(parts), transposed};
}

/// The header of the same file without some of its tensors. Returns it with the size of that file.
std::pair<std::string, int64_t> header_without(const File& shard, const std::vector<std::string>& left_out) {
  const std::string original = read_safetensors_header(shard);
  if (left_out.empty()) return {original, shard.size()};
  Json json = parse_json(original, shard.path().string());
  int64_t end = 0;
  for (const auto& [name, entry] : widest_first(read_safetensors_table(shard))) {
    if (std::ranges::count(left_out, name) > 0) {
      json.erase(name);
    } else {
      json[name]["data_offsets"] = {end, end + entry.bytes};
      end += entry.bytes;
    }
  }
  std::string header = json.dump();
  header.resize((header.size() + 7) / 8 * 8, ' ');
  return {header, kSafetensorsPrefix + std::ssize(header) + end};
}

}  // namespace

PackedFile::PackedFile(const std::shared_ptr<const char>& data, int64_t size, const std::string& origin) {
  const std::string_view header = safetensors_header_in({data.get(), static_cast<size_t>(size)}, origin);
  table_ = parse_safetensors_header(header, size, origin);
  reading(origin, [&] {
    const Json manifest = checked_manifest(member(parse_json(header, "its header"), "__metadata__"));
    converted_to_ = text_of(manifest, "converted_to");
    for (const Json& entry : manifest.at("files")) add_original(entry);
    std::set<std::string> seen;
    for (const Original& original : originals_) {
      for (const auto& [name, entry] : original.tensors) {
        require(seen.insert(name).second, "two of its files hold the tensor '{}'", name);
        if (manifest.at("matrices").contains(name) || member(manifest, "stacks").contains(name)) {
          pieces_[name] = value_or<int64_t>(member(manifest, "stacks"), name, 0);
          require(pieces_[name] >= 0 && pieces_[name] <= std::ssize(table_), "the stack '{}' is damaged", name);
        } else {
          const auto stored = table_.find(name);
          require(stored != table_.end() && stored->second.dtype == entry.dtype && stored->second.shape == entry.shape,
                  "the tensor '{}' is missing, or is not as its manifest describes it", name);
        }
        for (const auto& [matrix, place] : matrices_in(name, entry)) {
          reading(fmt::format("the matrix '{}' is damaged", matrix), [&] {
            matrices_.emplace(matrix, matrix_at(data, table_, matrix, place, manifest.at("matrices").at(matrix)));
          });
        }
      }
    }
  });
}

TensorTable PackedFile::matrices_in(const std::string& name, const TensorEntry& entry) const {
  const auto found = pieces_.find(name);
  if (found == pieces_.end()) return {};
  if (found->second == 0) return {{name, entry}};
  TensorTable all;
  for (TensorPiece piece{name, 0, found->second}; piece.index < piece.count; ++piece.index)
    all[piece.name()] = piece.within(entry);
  return all;
}

void PackedFile::add_original(const Json& entry) {
  Original original{.name = text_of(entry, "name"),
                    .header = text_of(entry, "header"),
                    .bytes = value_or<int64_t>(entry, "bytes", 0)};
  require(is_shard_name(original.name) && original.name != kPackedFileName &&
              std::ranges::count(originals_, original.name, &Original::name) == 0,
          "its manifest names the file '{}', which cannot be restored", original.name);
  original.tensors = parse_safetensors_header(original.header, original.bytes, "its record of " + original.name);
  originals_.push_back(std::move(original));
}

void PackedFile::restore(const File& file, const fs::path& folder, const EventSink& sink) const {
  double total = 0;
  for (const Original& original : originals_) total += static_cast<double>(original.bytes);
  Progress progress(sink, "unpacking", total);
  for (const Original& original : originals_) {
    const File target(folder / original.name, File::Mode::kReplace);
    write_safetensors_header(target, original.header);
    for (const auto& [name, entry] : original.tensors) {
      if (!pieces_.contains(name)) copy_tensor(file, table_.at(name), target, entry.offset);
      for (const auto& [own, place] : matrices_in(name, entry)) {
        const Matrix& matrix = matrices_.at(own);
        at::Tensor weight = matrix.panels.unpack();
        // Rounding may have carried a weight past its type's range.
        if (weight.scalar_type() != floating_type(place)) weight = weight.to(floating_type(place)).nan_to_num_();
        const at::Tensor stored = (matrix.transposed ? weight.t() : weight).contiguous();
        target.write(place.offset, stored.const_data_ptr(), place.bytes);
      }
      progress.advance(static_cast<double>(entry.bytes));
    }
    target.sync();
  }
}

PackedFileWriter::PackedFileWriter(const std::vector<File>& shards, std::vector<MatrixName> matrices,
                                   const std::vector<std::string>& left_out)
    : matrices_(std::move(matrices)) {
  for (const File& shard : shards) {
    const auto [header, bytes] = header_without(shard, left_out);
    files_.push_back({{"name", shard.path().filename()}, {"header", header}, {"bytes", bytes}});
    for (auto& [name, entry] : read_safetensors_table(shard)) {
      shard_of_[name] = &shard;
      if (std::ranges::count(left_out, name) == 0) tensors_[name] = std::move(entry);
    }
  }
  plain_ = tensors_;
  // The manifest is quoted once more, and holds the originals' entries, which the plain tensors repeat.
  header_room_ = 2 * std::ssize(Json(files_.dump()).dump()) + 320;
  for (const MatrixName& matrix : matrices_) {
    header_room_ += 7 * (std::ssize(matrix.name) + 96);
    const std::optional<TensorPiece> piece = TensorPiece::named(matrix.name);
    plain_.erase(piece ? piece->tensor : matrix.name);
  }
}

int64_t PackedFileWriter::other_bytes() const {
  int64_t bytes = SafetensorsWriter::header_bytes(header_room_);
  for (const auto& [name, entry] : plain_) bytes += entry.bytes;
  return bytes;
}

std::vector<ops::PanelMatrix::Size> PackedFileWriter::write(const fs::path& path, const Packer& pack,
                                                            const EventSink& sink) const {
  Json manifest = {{"files", files_}, {"matrices", Json::object()}};
  SafetensorsWriter writer(path, header_room_);
  std::vector<ops::PanelMatrix::Size> sizes;
  Progress progress(sink, "packing", static_cast<double>(matrices_.size()));
  bool has_codes = false;
  for (const MatrixName& matrix : matrices_) {
    const std::string& name = matrix.name;
    const std::optional<TensorPiece> piece = TensorPiece::named(name);
    const std::string& whole = piece ? piece->tensor : name;
    const TensorEntry entry = piece ? piece->within(tensors_.at(whole)) : tensors_.at(whole);
    if (piece) manifest["stacks"][whole] = piece->count;
    const at::Tensor weight = tensor_at(shard_of_.at(whole)->map(entry.offset, entry.bytes), entry);
    const ops::PanelMatrix packed = reading(fmt::format("cannot pack '{}'", name),
                                            [&] { return pack(matrix, matrix.transposed ? weight.t() : weight); });
    for (const auto& [suffix, part] : kParts) {
      if ((packed.parts().*part).defined()) writer.add(name + suffix, packed.parts().*part);
    }
    manifest["matrices"][name] = {{"transposed", matrix.transposed}, {"group", packed.parts().group}};
    has_codes |= packed.is_coded();
    if (const at::ScalarType type = packed.parts().values.scalar_type(); type != weight.scalar_type())
      manifest["converted_to"] = has_codes ? "codes" : c10::getDtypeNames(type).first;
    sizes.push_back(packed.size());
    progress.advance();
  }
  for (const auto& [name, entry] : widest_first(plain_)) writer.add_copy(name, *shard_of_.at(name), entry);
  writer.finish({{"format", kPackedFormat},
                 {"format_version", std::to_string(has_codes ? kPackedVersion : 1)},
                 {"manifest", manifest.dump()}});
  return sizes;
}

std::vector<ops::PanelMatrix::Size> write_packed_file(const fs::path& path, const std::vector<File>& shards,
                                                      const std::vector<MatrixName>& matrices,
                                                      std::optional<at::ScalarType> type,
                                                      const std::vector<std::string>& left_out, const EventSink& sink) {
  const auto pack = [&](const MatrixName& matrix, const at::Tensor& weight) {
    return ops::PanelMatrix::pack(weight, type.value_or(weight.scalar_type()), matrix.input_sizes);
  };
  return PackedFileWriter(shards, matrices, left_out).write(path, pack, sink);
}

}  // namespace palmette::io
