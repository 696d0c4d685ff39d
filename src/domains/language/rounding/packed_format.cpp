// Palmette's own packed folder.
#include <ATen/ATen.h>

#include "domains/language/compress/packing.h"
#include "domains/language/rounding/model_format.h"
#include "ops/packed/coded_panels.h"
#include "ops/parallel.h"

namespace palmette::language {
namespace {

class PackedFormat final : public ModelFormat {
 public:
  PackedFormat(io::ModelSource& source, const LanguageModel& model)
      : source_(source), model_(model), writer_(model.weights().shards(), model.matrices(), unread_masks(model)) {}

  [[nodiscard]] std::vector<compress::Grid> grids_for(const ModelMatrix& matrix) const override {
    return fitting_grids(compress::Grid::Home::kPacked, matrix.inputs);
  }

  [[nodiscard]] int64_t bytes_of(const ModelMatrix& m, const compress::Grid& grid) const override {
    if (grid.rotated) return ops::coded_bytes(grid.bits(), m.outputs, m.inputs);
    return ops::divide_up(m.outputs, kernels::kPanelWidth) * kernels::kPanelWidth *
           (m.inputs + 2 * m.inputs / grid.group);
  }

  [[nodiscard]] int64_t other_bytes() const override { return writer_.other_bytes(); }

  [[nodiscard]] fs::path write(const fs::path& folder, const RoundedStore& store,
                               const EventSink& sink) const override {
    std::map<std::string, ModelMatrix> matrices;
    for (const ModelMatrix& matrix : matrices_of(model_)) matrices.emplace(matrix.stored.name, matrix);
    const auto pack = [&](const io::MatrixName& name, const at::Tensor& /*weight*/) {
      const ModelMatrix& matrix = matrices.at(name.name);
      const compress::Grid& grid = store.grids.at(matrix.name);
      const compress::RoundedMatrix m = store.read(matrix);
      if (!grid.rotated) return ops::pack_int8((m.codes - 127).view(at::kChar), m.scales, grid.group);
      return ops::pack_codes({matrix.inputs, m.codes, at::tensor(grid.levels), m.steps, m.scales, m.input_scales});
    };
    copy_other_files(source_, model_.weights(), folder, sink);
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
