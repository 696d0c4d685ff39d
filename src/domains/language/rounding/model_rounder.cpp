#include "domains/language/rounding/model_rounder.h"

#include <ATen/ATen.h>

#include "compress/blocks/grid_losses.h"
#include "compress/rounding/packed_grids.h"
#include "domains/language/compress/decoder_block.h"
#include "domains/language/rounding/sensitivities.h"
#include "io/tensors/checkpoint.h"

namespace palmette::language {
ModelRounder::ModelRounder(const CompressPlan& plan, const LanguageModel& model, const Allocation& allocation,
                           fs::path scratch, EventSink sink)
    : plan_(plan),
      model_(model),
      allocation_(allocation),
      scratch_(std::move(scratch)),
      sink_(std::move(sink)),
      streams_(plan.samples, {1, plan.window, model.config().hidden}, model.device()),
      store_(scratch_) {}

int64_t ModelRounder::scratch_bytes() const {
  const DecoderConfig& c = model_.config();
  const int64_t windows = std::max(4 * plan_.samples, (c.layers + 1) * measured_windows(plan_.samples, plan_.window));
  return windows * plan_.window * c.hidden * int64_t{sizeof(float)} + model_.parameters() * 3 / 2;
}

fs::path ModelRounder::stream_path(int64_t depth, bool dense) const {
  return scratch_ / fmt::format("{}-{}.bin", dense ? "dense" : "pruned", depth);
}

fs::path ModelRounder::emphases_path(int64_t block) const { return scratch_ / fmt::format("emphases-{}.bin", block); }

Allocation::Losses ModelRounder::measure(const at::Tensor& tokens, uint64_t seed) const {
  Allocation::Losses losses;
  NamedState grams, emphases;
  int64_t block = model_.config().layers - 1;
  const int64_t windows = measured_windows(plan_.samples, plan_.window);
  visit_sensitivities(
      model_, tokens.slice(0, 0, windows), seed, scratch_, sink_,
      [&](const ModelMatrix& matrix, compress::Sensitivity& found) {
        // Blocks come from the last to the first, and then the tables.
        if (matrix.block != block)
          io::write_checkpoint(emphases_path(std::exchange(block, matrix.block)), std::exchange(emphases, {}),
                               io::Json::object());
        if (allocation_.grids_of(matrix).empty()) return;
        if (!(found.inputs.square().sum() + found.influence.sum()).isfinite().item<bool>())
          throw RunError(fmt::format("the inputs or gradients of {} hold NaN or overflow float32", matrix.name));
        compress::Emphasis emphasis;
        if (plan_.chain.emphasises() && matrix.block != ModelMatrix::kTable && !matrix.routed)
          emphasis = compress::Emphasis::of(found, windows);
        emphasis.save(emphases, matrix.name);
        const std::span grids = allocation_.grids_of(matrix);
        std::vector<double>& own = losses[matrix.name] = compress::grid_losses(found, grids, plan_);
        for (size_t i = 0; i < own.size(); ++i) own[i] *= grids[i].is_masked() ? 1 : emphasis.share;
        if (matrix.block != ModelMatrix::kTable) return;
        ops::GramSum gram;
        gram.add(found.inputs);
        grams[matrix.name] = plan_.regularised(gram.finish(), found.inputs.size(0));
      });
  io::write_checkpoint(scratch_ / "grams.bin", grams, io::Json::object());
  return losses;
}

void ModelRounder::choose(const Allocation::Choices& choices) {
  for (const ModelMatrix& matrix : allocation_.matrices())
    store_.grids[matrix.name] = allocation_.grids_of(matrix)[choices.at(matrix.name)];
}

void ModelRounder::round_tables() const {
  const NamedState grams = io::Checkpoint(scratch_ / "grams.bin").tensors();
  std::map<std::string, compress::RoundedMatrix> tables;
  for (const ModelMatrix& matrix : allocation_.matrices()) {
    if (matrix.block != ModelMatrix::kTable) continue;
    Progress progress(sink_, fmt::format("rounding the {} layer", matrix.kind), static_cast<double>(matrix.outputs));
    const auto rows = [&](const at::Tensor& indices) { return rows_of(model_, matrix, indices).to(model_.device()); };
    const at::Tensor all = at::arange(matrix.outputs, at::kLong);
    const at::Tensor sample = all.slice(0, 0, std::nullopt, matrix.outputs / LanguageModel::kHeadSlice + 1);
    const compress::LayerInputs inputs(grams.at(matrix.name).to(model_.device()), rows(sample).square().mean(0));
    std::vector<compress::RoundedMatrix> parts;
    for (const at::Tensor& indices : all.split(LanguageModel::kHeadSlice)) {
      parts.push_back(compress::round_rows(plan_.chain, rows(indices), indices, inputs, store_.grids.at(matrix.name)));
      progress.advance(static_cast<double>(indices.numel()));
    }
    tables[matrix.name] = compress::RoundedMatrix::stacked(parts);
  }
  store_.write(ModelMatrix::kTable, tables);
}

void ModelRounder::embed(const at::Tensor& tokens, const LanguageModel& rounded) {
  for (const bool dense : {false, true})
    streams_.write(stream_path(0, dense),
                   [&](int64_t i) { return (dense ? model_ : rounded).embed(tokens.narrow(0, i, 1)); });
}

void ModelRounder::round(int64_t index, const std::function<void(double)>& report) {
  DecoderBlock::Plan own{.samples = plan_.samples, .held_out = 0, .last = index + 1 == model_.config().layers};
  std::vector<compress::Grid> grids;
  const std::vector<LinearSpec> specs = linear_specs(model_.config(), index);
  for (size_t i = 0; i < specs.size(); ++i) {
    const auto found = store_.grids.find(module_name(model_.config(), index, specs[i].name) + ".weight");
    if (found == store_.grids.end()) continue;
    own.layers.push_back(i);
    grids.push_back(found->second);
  }
  DecoderBlock block(model_, index, own, streams_, [&](int64_t depth, DecoderBlock::Stream stream) {
    return stream_path(depth, stream == DecoderBlock::Stream::kDense);
  });
  for (const NamedState emphases = io::Checkpoint(emphases_path(index)).tensors();
       compress::BlockLayer& layer : block.layers)
    layer.emphasis = compress::Emphasis::saved(emphases, layer.name + ".weight", model_.device());
  std::map<std::string, compress::RoundedMatrix> matrices;
  for (size_t i = 0; compress::RoundedMatrix& matrix : compress::round_block(block, plan_, grids, report))
    matrices[block.layers[i++].name + ".weight"] = std::move(matrix);
  store_.write(index, matrices);
}

void ModelRounder::discard_inputs(int64_t index) {
  for (const bool dense : {false, true}) streams_.remove(stream_path(index, dense));
}

}  // namespace palmette::language
