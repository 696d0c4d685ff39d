#include "domains/language/compress/block_pruner.h"

#include <ATen/ATen.h>

#include "compress/blocks/block_statistics.h"
#include "compress/blocks/prune_block.h"
#include "domains/language/compress/decoder_block.h"

namespace palmette::language {
namespace {

/// The two streams are the same until the first block.
fs::path stream_path(const fs::path& scratch, int64_t depth, bool dense) {
  return scratch / fmt::format("{}-{}.bin", dense && depth > 0 ? "dense" : "pruned", depth);
}

}  // namespace

BlockPruner::BlockPruner(const PrunePlan& plan, const LanguageModel& model, fs::path scratch,
                         compress::PruneState& state, EventSink sink)
    : plan_(plan),
      model_(model),
      scratch_(std::move(scratch)),
      state_(state),
      sink_(std::move(sink)),
      streams_(plan.windows(), {1, plan.window, model.config().hidden}, model.device()) {}

int64_t BlockPruner::scratch_bytes() const {
  return (plan_.recovery ? 4 : 2 + (plan_.owl ? 1 : 0)) * plan_.windows() * plan_.window * model_.config().hidden *
         int64_t{sizeof(float)};
}

void BlockPruner::embed(const at::Tensor& tokens) {
  streams_.write(stream_path(scratch_, 0, false), [&](int64_t i) { return model_.embed(tokens.narrow(0, i, 1)); });
}

std::vector<double> BlockPruner::allocate() {
  const int64_t blocks = std::ssize(plan_.layers);
  std::vector<double> uniform(blocks, plan_.pattern.sparsity);
  if (!plan_.owl) return uniform;
  const auto path = [&](int64_t depth, compress::CalibratedBlock::Stream /*stream*/ = {}) {
    return depth == 0 ? stream_path(scratch_, 0, false) : scratch_ / fmt::format("allocation-{}.bin", depth % 2);
  };
  std::vector<double> sparsities = compress::owl_sparsities(
      blocks,
      [&](int64_t index) {
        return std::make_shared<DecoderBlock>(model_, index, plan_.block_plan(index), streams_, path);
      },
      plan_.pattern.sparsity, *plan_.owl, sink_);
  for (const int64_t depth : {1, 2}) streams_.remove(path(depth));
  return sparsities;
}

std::map<std::string, at::Tensor> BlockPruner::prune(int64_t index, const std::function<void(double)>& report) {
  Stopwatch clock;
  DecoderBlock block(model_, index, plan_.block_plan(index), streams_,
                     [&](int64_t depth, compress::CalibratedBlock::Stream stream) {
                       return stream_path(scratch_, depth, stream == compress::CalibratedBlock::Stream::kDense);
                     });
  state_.stage_seconds["files"] += clock.lap();
  compress::prune_block(block, plan_, state_, report);
  clock.lap();
  for (const compress::LayerRecord& record : std::span(state_.layers).last(block.layers.size())) {
    if (record.kind.starts_with("experts.")) continue;  // They are too many, and the report has their notes.
    for (const std::string& note : record.notes) emit(sink_, Event::Kind::kWarning, record.name + ": " + note);
  }
  std::map<std::string, at::Tensor> changed;
  for (const compress::BlockLayer& layer : block.layers) {
    const at::Tensor &weight = layer.linear->weight(), &bias = layer.linear->bias();
    changed[model_.stored_name(layer.name + ".weight")] =
        model_.config().transposed ? ops::row_major(weight.t()) : weight;
    if (bias.defined() && plan_.recovery) changed[model_.stored_name(layer.name + ".bias")] = bias;
  }
  state_.stage_seconds["files"] += clock.lap();
  return changed;
}

void BlockPruner::discard_inputs(int64_t index, bool would_resume) {
  for (const bool dense : {false, true}) {
    const fs::path path = stream_path(scratch_, index, dense);
    would_resume ? streams_.release(path) : streams_.remove(path);
  }
}

}  // namespace palmette::language
