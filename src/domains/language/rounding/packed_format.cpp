// Palmette's own packed folder.
#include <ATen/ATen.h>

#include "compress/rounding/packed_grids.h"
#include "domains/language/compress/packing.h"
#include "domains/language/rounding/model_format.h"

namespace palmette::language {
namespace {

/// The tensors of its files that a model does not read.
std::vector<std::string> unread_tensors(const LanguageModel& model) {
  std::vector<std::string> names = unread_masks(model);
  const std::string head = head_name(model.config());
  if (model.tied() && model.weights().contains(head) && model.matrices().back().name != head) names.push_back(head);
  return names;
}

class PackedFormat final : public ModelFormat {
 public:
  PackedFormat(io::ModelSource& source, const LanguageModel& model)
      : source_(source), model_(model), writer_(model.weights().shards(), model.matrices(), unread_tensors(model)) {}

  [[nodiscard]] std::vector<compress::Grid> grids_for(const ModelMatrix& matrix) const override {
    return fitting_grids(compress::Grid::Home::kPacked, matrix.inputs);
  }

  [[nodiscard]] int64_t bytes_of(const ModelMatrix& m, const compress::Grid& grid) const override {
    return compress::packed_bytes(grid, m.outputs, m.inputs);
  }

  [[nodiscard]] int64_t other_bytes() const override { return writer_.other_bytes(); }

  [[nodiscard]] fs::path write(const fs::path& folder, const RoundedStore& store,
                               const EventSink& sink) const override {
    std::map<std::string, ModelMatrix> matrices;
    for (const ModelMatrix& matrix : matrices_of(model_)) matrices.emplace(matrix.stored.name, matrix);
    const auto pack = [&](const io::MatrixName& name, const at::Tensor& /*weight*/) {
      const ModelMatrix& matrix = matrices.at(name.name);
      return compress::packed_matrix(store.grids.at(matrix.name), store.read(matrix), matrix.inputs);
    };
    copy_other_files(source_, model_.weights(), folder, sink);
    if (const fs::path path = folder / "model.safetensors.index.json"; fs::exists(path)) {
      io::Json index = io::read_json(path);
      for (const std::string& name : unread_tensors(model_)) index["weight_map"].erase(name);
      write_file_atomically(path, io::to_text(index));
    }
    writer_.write(folder / io::kPackedFileName, pack, sink);
    return folder / io::kPackedFileName;
  }

 private:
  io::ModelSource& source_;
  const LanguageModel& model_;
  io::PackedFileWriter writer_;
};

}  // namespace

std::unique_ptr<ModelFormat> packed_format(io::ModelSource& source, const LanguageModel& model) {
  return std::make_unique<PackedFormat>(source, model);
}

}  // namespace palmette::language
