#include "compress/blocks/prune_block.h"

#include <ATen/ATen.h>

#include <cfloat>

#include "compress/blocks/block_statistics.h"
#include "compress/blocks/recovery.h"
#include "compress/blocks/spread.h"
#include "core/require.h"
#include "ops/sparse/masks.h"

namespace palmette::compress {
namespace {

using Stream = CalibratedBlock::Stream;

/// Rounds to the stored type. A kept weight must not round to zero, or the sparsity would not be exact.
at::Tensor rounded(const at::Tensor& weight, at::ScalarType type, const std::string& name) {
  if (type == at::kFloat) return weight;
  constexpr double kSmallestHalf = 0x1p-24;
  const at::Tensor result = weight.to(type).to(at::kFloat);
  if (!result.abs().amax().isfinite().item<bool>()) {
    throw RunError(
        fmt::format("the pruned {} overflows the model's dtype; try more damping or a mask-only method", name));
  }
  return at::where(result == 0, weight.sign() * kSmallestHalf, result);
}

void measure(const LayerProblem& problem, const at::Tensor& pruned, const at::Tensor& inputs, LayerRecord& record) {
  if (!inputs.defined()) {
    record.error = record.wanda_error = NAN;
    return;
  }
  const auto energy = [&](const at::Tensor& weight) {
    return ops::matmul(inputs, weight.t()).square_().sum().item<double>();
  };
  Pattern pattern = problem.pattern;
  if (pattern.scope == Scope::kMatrix) pattern.scope = Scope::kRow;  // As Wanda is published.
  const at::Tensor wanda_mask = pattern.select(wanda_scores(problem.weight, problem.input_norms));
  const double whole = std::max(energy(problem.weight), DBL_MIN);
  record.error = energy(problem.weight - pruned) / whole;
  record.wanda_error = energy(problem.weight.masked_fill(wanda_mask, 0)) / whole;
}

/// The stages of one block.
class BlockRun {
 public:
  BlockRun(CalibratedBlock& block, const PruneRecipe& recipe, PruneState& state,
           const std::function<void(double)>& report)
      : block_(block), recipe_(recipe), state_(state), report_(report), masks_(block.layers.size()) {
    for (const BlockLayer& layer : block.layers) {
      records_.push_back(
          {.name = layer.name, .kind = layer.kind, .block = block.index, .weights = layer.linear->weight().numel()});
    }
  }

  void run() {
    const std::optional<Options>& recovery = recipe_.recovery;
    const bool selected = !block_.layers.empty();
    // Rough costs in passes over the windows, for the progress report.
    const double solving = recipe_.chain.needs_gram() ? 3 : 0.2;
    const double recovering = recovery ? 3.5 * static_cast<double>(recovery->integer("epochs")) : 0;
    total_ = (recovery ? 1 : 0) + (selected ? 1.5 + solving + recovering : 0) + (block_.last ? 0 : 1);

    if (recovery) {
      if (recovery->flag("spread")) dense_moments_ = attention_moments(Stream::kDense);
      forward(Stream::kDense);
    }
    if (selected) solve(1.5, solving);
    if (selected && recovery && block_.recoverable) recover(*recovery, recovering);
    round();
    block_.on_pruned();
    if (!block_.last) forward(Stream::kPruned);
  }

 private:
  void advance(double cost) { report_((done_ += cost) / total_); }

  double charge(const char* stage) {
    const double seconds = clock_.lap();
    state_.stage_seconds[stage] += seconds;
    return seconds;
  }

  void forward(Stream stream) {
    block_.advance(stream, [&] { advance(1 / static_cast<double>(block_.windows())); });
    charge("forward");
  }

  void solve(double statistics_cost, double solving_cost) {
    const BlockStatistics statistics = gather_statistics(block_, block_.layers, recipe_.chain.needs_gram(), [&] {
      advance(statistics_cost / static_cast<double>(block_.windows()));
    });
    charge("statistics");
    Pattern pattern = recipe_.pattern;
    pattern.sparsity = state_.block_sparsities[block_.index];
    const size_t count = block_.layers.size();
    const size_t first = recipe_.removes_channels() ? count - 1 : 0;
    for (size_t i = first; i < count; ++i) {
      const InputStatistics& input = statistics.at(block_.layers[i].input);
      const at::Tensor& weight = block_.layers[i].linear->weight();
      const LayerProblem problem{
          .weight = weight, .gram = input.gram, .input_norms = input.norms, .pattern = pattern, .heartbeat = [this] {
            advance(0);
          }};
      const PrunedLayer pruned = recipe_.chain.solve(problem);
      LayerRecord& record = records_[i];
      record.seconds = charge("solve");
      record.notes = pruned.notes;
      record.rows = input.rows;
      measure(problem, pruned.weight, input.held_out, record);
      weight.copy_(pruned.weight);
      masks_[i] = pruned.mask;
      charge("report");
      advance(solving_cost / static_cast<double>(count - first));
    }
    if (recipe_.removes_channels()) drop_unread_outputs();
  }

  /// The layers that feed the MLP's last lose the channels that it no longer reads, and share its error.
  void drop_unread_outputs() {
    for (size_t i = 0; i + 1 < block_.layers.size(); ++i) {
      const at::Tensor& weight = block_.layers[i].linear->weight();
      const int64_t parts = weight.size(0) / masks_.back().size(1);  // One layer may hold both the gate and the values.
      masks_[i] = masks_.back().any(0).repeat({parts}).unsqueeze(1).expand_as(weight).contiguous();
      if (ops::is_pruned(weight, ops::kBeyondChance)) masks_[i] = masks_[i] & (weight != 0);
      weight.masked_fill_(~masks_[i], 0);
      records_[i].error = records_.back().error;
      records_[i].wanda_error = records_.back().wanda_error;
    }
  }

  /// Of the outputs of the query, key and value layers that have a bias.
  std::map<const nn::Linear*, Moments> attention_moments(Stream stream) {
    constexpr int64_t kTokens = 4096;
    const auto restored = [](const BlockLayer& layer) {
      return layer.feeds_attention && layer.linear->bias().defined();
    };
    std::set<size_t> inputs;
    for (const BlockLayer& layer : block_.layers) {
      if (restored(layer)) inputs.insert(layer.input);
    }
    std::map<const nn::Linear*, Moments> moments;
    int64_t tokens = 0;
    for (int64_t window = 0; !inputs.empty() && window < block_.samples && tokens < kTokens * std::ssize(inputs);
         ++window) {
      block_.observe(stream, window, inputs, [&](size_t input, const at::Tensor& x) {
        tokens += x.size(0);
        for (const BlockLayer& layer : block_.layers) {
          if (layer.input == input && restored(layer)) moments[layer.linear].add((*layer.linear)(x));
        }
      });
    }
    return moments;
  }

  void recover(const Options& options, double cost) {
    RecoveryProblem problem{.output = [this](int64_t i) { return block_.output(i); },
                            .target = [this](int64_t i) { return block_.target(i); },
                            .windows = block_.samples,
                            .held_out = block_.held_out,
                            .normalised = block_.normalised,
                            .seed = recipe_.seed + block_.index,
                            .on_progress = [&](double share) { report_((done_ + share * cost) / total_); }};
    for (size_t i = 0; i < block_.layers.size(); ++i) {
      const std::string& name = block_.layers[i].name;
      nn::Linear& linear = *block_.layers[i].linear;
      linear.train_only(masks_[i]);
      problem.parameters.push_back({.name = name + ".weight", .value = linear.weight(), .mask = masks_[i]});
      if (linear.bias().defined()) problem.parameters.push_back({.name = name + ".bias", .value = linear.bias()});
    }
    block_.train_in(recipe_.recovery_type(masks_[0].device()));
    const RecoverySummary summary = recover_block(problem, options);
    state_.recovery.push_back({.block = block_.index,
                               .loss_before = summary.loss_before,
                               .loss_after = summary.loss_after,
                               .kept = summary.kept});
    if (!dense_moments_.empty() && summary.kept) {
      for (const auto& [linear, moments] : attention_moments(Stream::kPruned)) {
        if (dense_moments_.contains(linear))
          restore_spread(linear->weight(), linear->bias(), moments, dense_moments_.at(linear));
      }
    }
    advance(cost);
    charge("recovery");
  }

  /// Leaves the block as it will be stored, so that later blocks are calibrated on the real thing.
  void round() {
    for (size_t i = 0; i < block_.layers.size(); ++i) {
      const BlockLayer& layer = block_.layers[i];
      const at::Tensor &weight = layer.linear->weight(), &bias = layer.linear->bias();
      weight.copy_(rounded(weight, layer.weight_type, layer.name + ".weight"));
      if (bias.defined() && recipe_.recovery) bias.copy_(rounded(bias, layer.bias_type, layer.name + ".bias"));
      records_[i].zeros = weight.numel() - weight.count_nonzero().item<int64_t>();
      state_.layers.push_back(records_[i]);
    }
    charge("files");
  }

  CalibratedBlock& block_;
  const PruneRecipe& recipe_;
  PruneState& state_;
  const std::function<void(double)>& report_;
  Stopwatch clock_;
  std::map<const nn::Linear*, Moments> dense_moments_;
  std::vector<at::Tensor> masks_;
  std::vector<LayerRecord> records_;
  double done_ = 0;
  double total_ = 1;
};

}  // namespace

void prune_block(CalibratedBlock& block, const PruneRecipe& recipe, PruneState& state,
                 const std::function<void(double)>& report) {
  BlockRun(block, recipe, state, report).run();
}

}  // namespace palmette::compress
