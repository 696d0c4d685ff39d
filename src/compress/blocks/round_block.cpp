// A layer gets the inputs X~ from the rounded model where the dense one had X. Its output should be X W^T, and if it
// adds to a stream, make up for that stream's error too. With E for what X~ W^T lacks of that, the best weight is
//   W + E^T X~ (X~^T X~ + ridge)^-1,
// and the loss of any other is its distance from this under X~^T X~. So this is the weight that is rounded.
#include "compress/blocks/round_block.h"

#include <ATen/ATen.h>

#include "compress/blocks/block_statistics.h"
#include "compress/layer/damping.h"
#include "core/device.h"
#include "core/require.h"
#include "ops/dense/cholesky.h"

namespace palmette::compress {
namespace {

const bool kAimRegistered = register_method(
    {.name = "aim",
     .family = "recover",
     .summary = "Fits each layer to the dense model's outputs before it is rounded, so that it makes up for the errors "
                "before it. `compress` does it unless --no-recover is given.",
     .paper = "After GPTAQ: Li et al. 2025, arXiv:2504.02692",
     .options = {real_option("ridge", 20, "Holds the fit back, in units of the inputs over the calibration tokens.",
                             1e-3, 1e6)},
     .fidelity = Fidelity::kReconstructed,
     .evidence = "It is one least-squares fit, and also corrects the residual stream. A test checks that it lowers the "
                 "divergence on other text."});

/// Calls `run`, for the dense stream with the `dense` layers in the place of the block's own.
void on_stream(CalibratedBlock& block, std::vector<nn::Linear>& dense, CalibratedBlock::Stream stream,
               const std::function<void()>& run) {
  const auto swap = [&] {
    for (size_t i = 0; i < dense.size() && stream == CalibratedBlock::Stream::kDense; ++i)
      std::swap(*block.layers[i].linear, dense[i]);
  };
  swap();
  run();
  swap();
}

/// The layers of a block that are rounded together, since none changes what another reads.
class Stage {
 public:
  /// `dense` has those of all the block's layers as they were.
  Stage(CalibratedBlock& block, std::span<const BlockLayer> layers, std::vector<nn::Linear>& dense)
      : block_(block), layers_(layers), dense_(dense) {}

  /// One pass of the rounded stream, and for aiming one of the dense stream beside it.
  void gather(const RoundingRecipe& recipe, const std::function<void()>& tick) {
    if (!recipe.chain.needs_gram()) return;
    if (layers_[0].routed)
      statistics_ = gather_statistics(block_, layers_, true, tick);
    else
      gather_shared(recipe.aim.has_value(), tick);
  }

  [[nodiscard]] RoundedMatrix round(const BlockLayer& layer, const RoundingRecipe& recipe, const Grid& grid) const {
    const at::Tensor& dense = layer.linear->weight();
    at::Tensor weight = dense, gram;
    if (const auto found = statistics_.find(layer.input); found != statistics_.end()) {
      const InputStatistics& input = found->second;
      if (recipe.aim && cross_.defined()) weight = aimed(layer, input, recipe.aim->real("ridge"));
      gram = recipe.regularised(input.gram, input.rows);
    }
    const at::Tensor kept = recipe.chain.kept_of(dense, weight, gram, grid);
    // A pruner damps by the mean of the diagonal, which the emphasis would swamp.
    const LayerInputs inputs(emphasised(gram, first_inputs_, layer), weight.square().mean(0));
    const HeadFeedback& heads = layer.emphasis.heads;
    return heads.order.defined() && !kept.defined() ? heads.round(recipe.chain, weight, inputs, grid)
                                                    : recipe.chain.round(weight, inputs, grid, kept);
  }

 private:
  /// Adds to a sum of products with the inputs what the first tokens count for besides, given their other factors.
  [[nodiscard]] at::Tensor emphasised(at::Tensor sum, const std::vector<at::Tensor>& first,
                                      const BlockLayer& layer) const {
    if (first.empty() || !layer.emphasis.first_tokens.defined()) return sum;
    const at::Tensor weighted = (at::stack(first) * layer.emphasis.first_tokens.unsqueeze(1)).flatten(0, 1);
    ops::matmul_into(sum, weighted.t(), ops::PackedMatrix(at::cat(first_inputs_)), {.accumulate = true});
    return sum;
  }

  [[nodiscard]] at::Tensor aimed(const BlockLayer& layer, const InputStatistics& input, double ridge) const {
    const at::Tensor &dense = layer.linear->weight(), cross = emphasised(cross_.clone(), first_lacks_, layer);
    const at::Tensor change = layer.residual ? cross : ops::matmul(dense, cross);
    double shift = 0;
    std::vector<std::string> notes;
    ridge *= static_cast<double>(cross_.size(1)) / static_cast<double>(input.rows + 1);
    const at::Tensor root =
        factor_with_damping(emphasised(with_ridge(input.gram, ridge), first_inputs_, layer), shift, notes);
    ops::CholeskySolver(root).solve(change);
    return change.add_(dense);
  }

  /// For layers that all read one input.
  void gather_shared(bool aims, const std::function<void()>& tick) {
    const BlockLayer& first = layers_[0];
    const auto keep_first = [&](std::vector<at::Tensor>& all, const at::Tensor& rows) {
      if (first.emphasis.first_tokens.defined()) all.push_back(rows.slice(0, 0, Emphasis::kFirstTokens).clone());
    };
    ops::GramSum gram;
    InputStatistics& input = statistics_[first.input];
    const at::Tensor& weight = first.linear->weight();
    if (aims) cross_ = weight.new_zeros({weight.size(first.residual ? 0 : 1), weight.size(1)});
    gram.add(weight.new_zeros({1, weight.size(1)}));  // No window may reach it.
    for (int64_t window = 0; window < block_.samples; ++window, tick()) {
      auto seen = observed(CalibratedBlock::Stream::kPruned, window);
      const at::Tensor& x = seen[first.input];
      if (!x.defined()) continue;
      gram.add(x);
      input.rows += x.size(0);
      keep_first(first_inputs_, x);
      if (!aims) continue;
      auto wanted = observed(CalibratedBlock::Stream::kDense, window);
      const at::Tensor& dense = wanted[first.input];
      if (!dense.defined() || dense.sizes() != x.sizes()) continue;
      at::Tensor lack = dense - x;
      if (first.residual)
        lack = ops::matmul(lack, weight.t()).add_(wanted.at(*first.residual)).sub_(seen.at(*first.residual));
      ops::matmul_into(cross_, lack.t(), ops::PackedMatrix(x), {.accumulate = true});
      keep_first(first_lacks_, lack);
    }
    input.gram = gram.finish();
    const at::Tensor sum = input.gram.diagonal().sum();
    if (!(aims ? sum + cross_.sum() : sum).isfinite().item<bool>())
      throw RunError(fmt::format("the inputs of {} hold NaN or overflow float32", first.name));
  }

  std::map<size_t, at::Tensor> observed(CalibratedBlock::Stream stream, int64_t window) {
    std::map<size_t, at::Tensor> all;
    on_stream(block_, dense_, stream, [&] {
      block_.observe(stream, window, {layers_[0].input, layers_[0].residual.value_or(layers_[0].input)},
                     [&](size_t input, const at::Tensor& rows) {
                       if (rows.numel() > 0)
                         all[input] = all.contains(input) ? at::cat({all[input], rows}) : rows.clone();
                     });
    });
    return all;
  }

  CalibratedBlock& block_;
  std::span<const BlockLayer> layers_;
  std::vector<nn::Linear>& dense_;
  BlockStatistics statistics_;
  at::Tensor cross_;  // E^T X~ for a layer with a residual, and otherwise that with what the inputs lack in E's place.
  std::vector<at::Tensor> first_inputs_, first_lacks_;  // The first rows of each window.
};

}  // namespace

RoundingRecipe::RoundingRecipe(RoundingChain methods, const Settings& settings, std::optional<bool> recover)
    : chain(std::move(methods)) {
  require(chain.needs_gram() || !recover.value_or(false), "--recover needs a method that looks at the inputs");
  if (recover.value_or(chain.needs_gram())) aim.emplace("aim", settings);
  require_settings_apply(settings, active_methods());
}

std::vector<std::string> RoundingRecipe::active_methods() const {
  std::vector<std::string> names = chain.names();
  if (aim) names.emplace_back("aim");
  return names;
}

at::Tensor RoundingRecipe::regularised(const at::Tensor& gram, int64_t rows) const {
  const double scarcity = static_cast<double>(gram.size(0)) / static_cast<double>(std::max<int64_t>(rows, 1));
  return with_ridge(gram, chain.ridge() * std::min(1 + 20 * scarcity, 100.0));
}

std::vector<RoundedMatrix> round_block(CalibratedBlock& block, const RoundingRecipe& recipe,
                                       std::span<const Grid> grids, const std::function<void(double)>& report) {
  const std::span<const BlockLayer> layers = block.layers;
  std::vector<std::span<const BlockLayer>> stages;
  for (size_t begin = 0, end = 0; begin < layers.size(); begin = end) {
    while (end < layers.size() &&
           (layers[begin].routed ? layers[end].routed : layers[end].input == layers[begin].input))
      ++end;
    stages.push_back(layers.subspan(begin, end - begin));
  }
  double done = 0;
  const auto tick = [&] { report(++done / static_cast<double>((std::ssize(stages) + 2) * block.windows())); };
  std::vector<nn::Linear> dense;
  for (const BlockLayer& layer : layers) dense.push_back(*layer.linear);
  std::vector<RoundedMatrix> rounded;
  for (const std::span<const BlockLayer> own : stages) {
    Stage stage(block, own, dense);
    stage.gather(recipe, tick);
    trim_memory();
    for (const BlockLayer& layer : own) {
      const Grid& grid = grids[rounded.size()];
      const at::Tensor weight =
          rounded.emplace_back(stage.round(layer, recipe, grid)).weight(grid, layer.linear->weight().size(1));
      if (!weight.sum().isfinite().item<bool>())
        throw RunError(fmt::format("the rounded {} is not finite", layer.name));
      *layer.linear = nn::Linear(weight, layer.linear->bias());
      report(done / static_cast<double>((std::ssize(stages) + 2) * block.windows()));
    }
  }
  const bool streams = recipe.chain.needs_gram() && !block.last;
  constexpr auto kDense = CalibratedBlock::Stream::kDense;
  if (streams && recipe.aim) on_stream(block, dense, kDense, [&] { block.advance(kDense, tick); });
  block.on_pruned();
  if (streams) block.advance(CalibratedBlock::Stream::kPruned, tick);
  return rounded;
}

}  // namespace palmette::compress
