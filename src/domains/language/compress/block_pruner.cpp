#include "domains/language/compress/block_pruner.h"

#include <ATen/ATen.h>

#include "compress/blocks/block_statistics.h"
#include "compress/blocks/prune_block.h"

namespace palmette::language {
namespace {

/// The two streams are the same until the first block.
fs::path stream_path(const fs::path& scratch, int64_t depth, bool dense) {
  return scratch / fmt::format("{}-{}.bin", dense && depth > 0 ? "dense" : "pruned", depth);
}

/// A decoder's block, with its streams.
class DecoderBlock : public compress::CalibratedBlock {
 public:
  /// Names the file of a stream at a depth.
  using Paths = std::function<fs::path(int64_t, Stream)>;

  DecoderBlock(const PrunePlan& plan, const LanguageModel& model, int64_t depth, WindowStreams& streams, Paths paths)
      : streams_(streams), paths_(std::move(paths)), block_(model.load_block(depth)) {
    index = depth;
    samples = plan.samples;
    held_out = plan.held_out;
    last = depth + 1 == std::ssize(plan.layers);
    for (const size_t i : plan.layers[depth]) {
      const LinearSpec& spec = plan.specs[depth][i];
      const std::string name = module_name(model.config(), depth, spec.name);
      const auto type_of = [&](const char* tensor) { return model.weights().dtype(model.stored_name(name + tensor)); };
      layers.push_back({.name = name,
                        .kind = spec.expert < 0 ? spec.name : "experts" + spec.name.substr(spec.name.rfind('.')),
                        .linear = &block_.linears[i],
                        .input = spec.input_number(),
                        .feeds_attention = spec.input == kAttentionIn,
                        .weight_type = type_of(".weight"),
                        .bias_type = spec.biased ? type_of(".bias") : at::kFloat});
    }
  }

  void observe(Stream stream, int64_t window, const std::set<size_t>& inputs, const Observer& observer) override {
    const at::Tensor x = streams_.read(paths_(index, stream), window);
    if (*inputs.rbegin() == kAttentionIn) return observer(kAttentionIn, block_.attention_input(x));
    block_.observe(x, [&](size_t input, const at::Tensor& rows) {
      if (inputs.contains(input)) observer(input, rows);
    });
  }

  void advance(Stream stream, const std::function<void()>& tick) override {
    streams_.write(paths_(index + 1, stream), [&](int64_t window) {
      at::Tensor y = block_.forward(streams_.read(paths_(index, stream), window));
      tick();
      return y;
    });
  }

  at::Tensor output(int64_t window) override {
    return block_.forward(streams_.read(paths_(index, Stream::kPruned), window));
  }
  at::Tensor target(int64_t window) override { return streams_.read(paths_(index + 1, Stream::kDense), window); }

  void train_in(at::ScalarType type) override {
    for (nn::Linear& linear : block_.linears) linear.train_in(type);
  }

 private:
  WindowStreams& streams_;
  Paths paths_;
  Block block_;
};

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
      blocks, [&](int64_t index) { return std::make_shared<DecoderBlock>(plan_, model_, index, streams_, path); },
      plan_.pattern.sparsity, *plan_.owl, sink_);
  for (const int64_t depth : {1, 2}) streams_.remove(path(depth));
  return sparsities;
}

std::map<std::string, at::Tensor> BlockPruner::prune(int64_t index, const std::function<void(double)>& report) {
  Stopwatch clock;
  DecoderBlock block(plan_, model_, index, streams_, [&](int64_t depth, compress::CalibratedBlock::Stream stream) {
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

void BlockPruner::discard_inputs(int64_t index) {
  for (const bool dense : {false, true}) streams_.remove(stream_path(scratch_, index, dense));
}

}  // namespace palmette::language
