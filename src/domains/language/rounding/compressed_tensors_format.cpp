// The format "pack-quantized" of compressed-tensors, which vLLM and transformers open.
#include <ATen/ATen.h>

#include "domains/language/compress/packing.h"
#include "domains/language/rounding/model_format.h"
#include "io/tensors/safetensors_writer.h"
#include "ops/packed/rounding.h"

namespace palmette::language {
namespace {

class CompressedTensorsFormat final : public ModelFormat {
 public:
  CompressedTensorsFormat(io::ModelSource& source, const LanguageModel& model) : source_(source), model_(model) {
    const DecoderConfig& c = model.config();
    require(!c.transposed && !c.mixture && !c.vision,
            "compressed-tensors is written only for models of plain linear layers, without experts or images, which {} "
            "is not. Take another --format.",
            c.family);
    for (const ModelMatrix& matrix : matrices_of(model)) {
      if (matrix.block == ModelMatrix::kTable) continue;
      while (matrix.inputs % group_ != 0) group_ /= 2;
      require(group_ >= 32, "compressed-tensors needs a multiple of 32 inputs, and {} has {}", matrix.name,
              matrix.inputs);
      rounded_.emplace(matrix.name, matrix);
    }
    for (const TensorSpec& spec : tensor_specs(c, model.tied())) {
      header_room_ += (rounded_.contains(spec.name) ? 3 : 1) * (std::ssize(spec.name) + 112);
      if (!rounded_.contains(spec.name)) plain_.push_back(spec.name);
    }
  }

  [[nodiscard]] std::vector<compress::Grid> grids_for(const ModelMatrix& matrix) const override {
    if (!rounded_.contains(matrix.name)) return {};
    std::vector<compress::Grid> grids = fitting_grids(compress::Grid::Home::kCompressedTensors, 128);
    for (compress::Grid& grid : grids) {
      grid.group = grid.span = group_;
      grid.scale_type = model_.weights().dtype(matrix.stored.name);  // Readers convert the scales to it.
    }
    return grids;
  }

  [[nodiscard]] int64_t bytes_of(const ModelMatrix& m, const compress::Grid& grid) const override {
    const auto scale_bytes = static_cast<int64_t>(c10::elementSize(grid.scale_type));
    return m.outputs * (m.inputs * grid.bits() / 8 + m.inputs / group_ * scale_bytes) + 2 * int64_t{sizeof(int64_t)};
  }

  [[nodiscard]] bool joins_matrices() const override { return true; }  // As vLLM does.

  [[nodiscard]] int64_t other_bytes() const override {
    int64_t bytes = io::SafetensorsWriter::header_bytes(header_room_);
    for (const std::string& name : plain_) bytes += model_.weights().stored_bytes(model_.stored_name(name));
    return bytes;
  }

  [[nodiscard]] fs::path write(const fs::path& folder, const RoundedStore& store,
                               const EventSink& sink) const override {
    copy_other_files(source_, model_.weights(), folder, sink);
    fs::remove(folder / "model.safetensors.index.json");
    write_file_atomically(folder / "config.json", io::to_text(config_for(store)));
    io::SafetensorsWriter writer(folder / "model.safetensors", header_room_);
    Progress progress(sink, "writing", static_cast<double>(rounded_.size()));
    for (const auto& [name, m] : rounded_) writer.add(name + "_shape", at::tensor({m.outputs, m.inputs}));
    for (const auto& [name, matrix] : rounded_) {
      writer.add(name + "_packed",
                 ops::packed_bits(store.read(matrix).codes, 0, store.grids.at(name).bits(), 1).view(at::kInt));
      progress.advance();
    }
    for (const auto& [name, matrix] : rounded_)
      writer.add(name + "_scale", store.read(matrix).scales.to(store.grids.at(name).scale_type));
    for (const std::string& name : plain_) writer.add(name, model_.weights().view(model_.stored_name(name)));
    writer.finish({{"format", "pt"}});
    return folder / "model.safetensors";
  }

 private:
  [[nodiscard]] io::Json config_for(const RoundedStore& store) const {
    std::map<int, std::vector<std::string>> modules;
    for (const auto& [name, matrix] : rounded_)
      modules[store.grids.at(name).bits()].push_back(name.substr(0, name.rfind('.')));
    io::Json config = io::read_json(source_.get("config.json")), groups;
    for (const auto& [bits, targets] : modules) {
      groups[fmt::format("group_{}", groups.size())] = {
          {"targets", modules.size() == 1 ? std::vector<std::string>{"Linear"} : targets},
          {"format", "pack-quantized"},
          {"weights",
           {{"num_bits", bits}, {"type", "int"}, {"symmetric", true}, {"strategy", "group"}, {"group_size", group_}}}};
    }
    const ModuleNames& n = model_.config().names;
    std::vector<std::string> ignored = {n.head};
    if (!n.project_in.empty()) ignored.insert(ignored.end(), {n.base + n.project_in, n.base + n.project_out});
    config["quantization_config"] = {{"quant_method", "compressed-tensors"},
                                     {"format", "pack-quantized"},
                                     {"quantization_status", "compressed"},
                                     {"config_groups", groups},
                                     {"ignore", ignored}};
    return config;
  }

  io::ModelSource& source_;
  const LanguageModel& model_;
  std::map<std::string, ModelMatrix> rounded_;
  std::vector<std::string> plain_;
  int64_t group_ = 128, header_room_ = 64;
};

}  // namespace

std::unique_ptr<ModelFormat> compressed_tensors_format(io::ModelSource& source, const LanguageModel& model) {
  return std::make_unique<CompressedTensorsFormat>(source, model);
}

}  // namespace palmette::language
