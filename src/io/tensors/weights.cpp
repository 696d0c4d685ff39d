#include "io/tensors/weights.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <set>

#include "io/json.h"
#include "io/tensors/safetensors_writer.h"
#include "io/tensors/tensor_piece.h"

namespace palmette::io {
namespace {

constexpr const char* kSingle = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

std::map<std::string, std::string> read_index(const fs::path& path) {
  const Json index = read_json(path);
  return reading(path.string(), [&] {
    auto shard_of = index.at("weight_map").get<std::map<std::string, std::string>>();
    for (const auto& [tensor, shard] : shard_of) {
      require(is_shard_name(shard), "the shard '{}' is not the name of a safetensors file in the same folder", shard);
    }
    return shard_of;
  });
}

/// If the hub cannot be asked, only an adapter in the cache counts, since transformers then applies no other.
bool has_adapter(ModelSource& source) {
  return source.is_offline() ? fs::exists(source.folder() / "adapter_config.json") : source.has("adapter_config.json");
}

void require_usual_files(ModelSource& source) {
  const auto path = source.find("config.json");
  const Json named = path ? member(read_json(*path), "transformers_weights") : Json();
  require(named.is_null() || named == kSingle,
          "{}: 'transformers_weights' in config.json makes transformers load {}, and Palmette reads only {} or its "
          "shards. Load the model in transformers and call save_pretrained, which writes those.",
          source.name(), excerpt(named), kSingle);
}

}  // namespace

void require_no_adapter(ModelSource& source) {
  require(!has_adapter(source),
          "{} holds a PEFT adapter (adapter_config.json), which transformers applies and Palmette does not. Merge it "
          "with PEFT's merge_and_unload and save the result, or move it away to use the base model.",
          source.name());
}

Weights::Weights(ModelSource& source) : origin_(source.name()) {
  require_usual_files(source);
  require_no_adapter(source);
  if (const auto single = source.find(kSingle)) {
    add_shard(*single);
    return;
  }
  if (const auto packed = source.find(kPackedFileName)) {  // Before the index, which a packed folder keeps.
    add_packed(*packed);
    return;
  }
  const auto index = source.find(kIndex);
  if (!index) {
    require(!source.has("pytorch_model.bin") && !source.has("pytorch_model.bin.index.json"),
            "{} has only pickled weights (pytorch_model.bin), which can run code and are never opened here. Load it in "
            "transformers and call save_pretrained to get safetensors.",
            origin_);
    source.refuse_missing(kSingle);
  }
  const auto shard_of = read_index(*index);
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : shard_of) shards.insert(shard);
  for (const std::string& shard : shards) {
    const auto path = source.find(shard);
    if (!path) refuse("{} is missing the shard {}, which {} lists", origin_, shard, kIndex);
    add_shard(*path);
  }
  for (const auto& [tensor, shard] : shard_of) {
    require(contains(tensor), "{}: {} lists the tensor '{}', but {} does not hold it", origin_, kIndex, tensor, shard);
  }
  paths_.push_back(*index);
}

void Weights::add_shard(const fs::path& path) {
  paths_.push_back(path);
  for (auto& [name, entry] : read_safetensors_table(shards_.emplace_back(path, File::Mode::kRead))) {
    require(!contains(name), "{}: two shards hold the tensor '{}'", origin_, name);
    tensors_[name] = {.shard = shards_.size() - 1, .entry = std::move(entry)};
  }
}

void Weights::add_packed(const fs::path& path) {
  paths_.push_back(path);
  const File& file = shards_.emplace_back(path, File::Mode::kRead);
  const PackedFile& packed = packed_.emplace(file.map(0, file.size()), file.size(), path.string());
  for (const PackedFile::Original& original : packed.originals()) {
    for (const auto& [name, entry] : original.tensors) {
      tensors_[name] = {.shard = 0, .entry = packed.matrices_in(name, entry).empty() ? packed.table().at(name) : entry};
    }
  }
}

std::vector<std::string> Weights::weight_names() const {
  std::vector<std::string> names;
  for (const auto& [name, location] : tensors_) {
    if (at::isFloatingType(scalar_type_of(location.entry.dtype).value_or(at::kByte))) names.push_back(name);
  }
  return names;
}

const PackedFile::Matrix* Weights::find_packed(const std::string& name) const {
  return packed_ && packed_->matrices().contains(name) ? &packed_->matrices().at(name) : nullptr;
}

ops::PanelMatrix Weights::panels(const MatrixName& matrix) const {
  const PackedFile::Matrix* packed = find_packed(matrix.name);
  if (packed != nullptr && packed->transposed == matrix.transposed) return packed->panels;
  const at::Tensor weight = view(matrix.name);
  return ops::PanelMatrix::pack(matrix.transposed ? weight.t() : weight, weight.scalar_type());
}

int64_t Weights::stored_bytes(const std::string& name) const {
  const PackedFile::Matrix* packed = find_packed(name);
  return packed != nullptr ? packed->panels.decoding_bytes() : find(name).entry.bytes;
}

Weights::Location Weights::find(const std::string& name) const {
  if (const auto piece = TensorPiece::named(name)) {
    const Location whole = find(piece->tensor);
    return {whole.shard, reading(origin_, [&] { return piece->within(whole.entry); })};
  }
  require(contains(name), "{} lacks the tensor '{}', which its config.json calls for", origin_, name);
  return tensors_.at(name);
}

at::ScalarType Weights::dtype(const std::string& name) const {
  const std::string stored = find(name).entry.dtype;
  const at::ScalarType type = scalar_type_of(stored).value_or(at::kByte);
  require(at::isFloatingType(type) && type != at::kDouble,
          "{}: tensor '{}' is {}; only F32, F16 and BF16 weights are supported", origin_, name, stored);
  return type;
}

at::Tensor Weights::view(const std::string& name, int64_t begin, int64_t end) const {
  if (substitutes_.contains(name)) {
    const auto& [transposed, outputs] = substitutes_.at(name);
    if (transposed) return outputs(at::arange(shape(name)[1], at::kLong)).t().slice(0, begin, end);
    return outputs(at::arange(begin, std::min(end, shape(name)[0]), at::kLong));
  }
  if (const PackedFile::Matrix* packed = find_packed(name)) {
    return packed->transposed ? packed->panels.unpack().t().slice(0, begin, end) : packed->panels.unpack(begin, end);
  }
  const auto [shard, entry] = find(name);
  require(!packed_ || packed_->table().contains(name), "{}: '{}' was not packed as its config.json calls for", origin_,
          name);
  const at::ScalarType type = dtype(name);
  std::vector<int64_t> sizes = entry.shape;
  const int64_t row_bytes = entry.bytes / sizes.at(0);
  sizes[0] = std::min(end, sizes[0]) - begin;
  const int64_t offset = entry.offset + begin * row_bytes;
  if (offset % at::elementSize(type) != 0) {  // The format does not promise alignment.
    at::Tensor copy = at::empty(sizes, type);
    shards_[shard].read(offset, copy.data_ptr(), sizes[0] * row_bytes);
    return copy;
  }
  const auto mapping = shards_[shard].map(offset, sizes[0] * row_bytes);
  return at::from_blob(const_cast<char*>(mapping.get()), sizes, [mapping](void*) {}, type);
}

at::Tensor Weights::gather(const std::string& name, const at::Tensor& indices) const {
  if (substitutes_.contains(name)) return substitutes_.at(name).outputs(indices.flatten());
  const auto [shard, entry] = find(name);
  const at::Tensor rows = indices.contiguous();
  const bool packed = find_packed(name) != nullptr;
  const at::Tensor out = at::empty({rows.numel(), entry.shape.at(1)}, packed ? at::kFloat : dtype(name));
  const int64_t row_bytes = entry.bytes / entry.shape[0];
  for (int64_t i = 0; i < rows.numel(); ++i) {
    const int64_t row = rows.const_data_ptr<int64_t>()[i];
    require(row >= 0 && row < entry.shape[0],
            "{}: '{}' has {} rows, but the text needs row {}. Does the tokenizer belong to this model?", origin_, name,
            entry.shape[0], row);
    if (packed) {
      out.narrow(0, i, 1).copy_(view(name, row, row + 1));
    } else {
      shards_[shard].read(entry.offset + row * row_bytes, static_cast<char*>(out.data_ptr()) + i * row_bytes,
                          row_bytes);
    }
  }
  return out.to(at::kFloat);
}

void Weights::verify(const std::string& name, const std::vector<int64_t>& expected_shape) const {
  constexpr int64_t kChunkBytes = int64_t{8} << 20;
  const TensorEntry entry = find(name).entry;
  require(entry.shape == expected_shape, "{}: tensor '{}' has the shape {}, but config.json calls for {}", origin_,
          name, entry.shape, expected_shape);
  const auto require_finite = [&](const at::Tensor& values) {
    require(ops::all_finite(values), "{}: tensor '{}' holds non-finite values (NaN or infinity)", origin_, name);
  };
  if (const PackedFile::Matrix* packed = find_packed(name)) {
    const ops::PanelMatrix::Parts& parts = packed->panels.parts();
    require_finite(parts.scales.defined() ? parts.scales : parts.values);
    return;
  }
  const int64_t rows = 1 + kChunkBytes / (entry.bytes / entry.shape[0]);
  for (int64_t begin = 0; begin < entry.shape[0]; begin += rows) require_finite(view(name, begin, begin + rows));
}

void Weights::write_into_copy(const fs::path& folder, const std::map<std::string, at::Tensor>& tensors) const {
  std::map<size_t, File> opened;
  for (const auto& [name, tensor] : tensors) {
    const auto [shard, entry] = find(name);
    TORCH_CHECK(tensor.sizes() == at::IntArrayRef(entry.shape), "'", name, "' changed its shape");
    const at::Tensor stored = tensor.to(at::kCPU, dtype(name)).contiguous();
    const File& file = opened.try_emplace(shard, folder / paths_[shard].filename(), File::Mode::kUpdate).first->second;
    file.write(entry.offset, stored.const_data_ptr(), entry.bytes);
  }
  for (const auto& [shard, file] : opened) file.sync();
}

}  // namespace palmette::io
