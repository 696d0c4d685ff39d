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
     .options = {real_option("ridge", 1, "Holds the fit back, in units of the inputs over the calibration tokens.",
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

  /// One pass of the rounded stream. It leaves the Gram matrices regularised.
  void gather(const RoundingRecipe& recipe, const std::function<void()>& tick) {
    if (!recipe.chain.needs_gram()) return;
    if (layers_[0].routed || !recipe.aim)
      statistics_ = gather_statistics(block_, layers_, true, tick);
    else
      gather_and_aim(recipe.aim->real("ridge"), tick);
    for (auto& [index, input] : statistics_) input.gram = recipe.regularised(input.gram, input.rows);
  }

  [[nodiscard]] RoundedMatrix round(const BlockLayer& layer, const RoundingRecipe& recipe, const Grid& grid) const {
    const at::Tensor& dense = layer.linear->weight();
    at::Tensor weight = dense, gram;
    if (cross_.defined()) weight = dense + (layer.residual ? cross_ : ops::matmul(dense, cross_));
    if (const auto input = statistics_.find(layer.input); input != statistics_.end()) gram = input->second.gram;
    const at::Tensor kept = recipe.chain.kept_of(dense, weight, gram, grid);
    return recipe.chain.round(weight, LayerInputs(gram, weight.square().mean(0)), grid, kept);
  }

 private:
  /// Runs the dense stream beside the rounded one.
  void gather_and_aim(double ridge, const std::function<void()>& tick) {
    const BlockLayer& first = layers_[0];
    ops::GramSum gram;
    InputStatistics& input = statistics_[first.input];
    const at::Tensor& weight = first.linear->weight();
    cross_ = weight.new_zeros({weight.size(first.residual ? 0 : 1), weight.size(1)});
    gram.add(weight.new_zeros({1, weight.size(1)}));  // No window may reach it.
    for (int64_t window = 0; window < block_.samples; ++window, tick()) {
      auto seen = observed(CalibratedBlock::Stream::kPruned, window),
           wanted = observed(CalibratedBlock::Stream::kDense, window);
      const at::Tensor &x = seen[first.input], &dense = wanted[first.input];
      if (!x.defined()) continue;
      gram.add(x);
      input.rows += x.size(0);
      if (!dense.defined() || dense.sizes() != x.sizes()) continue;
      at::Tensor lack = dense - x;
      if (first.residual)
        lack = ops::matmul(lack, weight.t()).add_(wanted.at(*first.residual)).sub_(seen.at(*first.residual));
      ops::matmul_into(cross_, lack.t(), ops::PackedMatrix(x), {.accumulate = true});
    }
    input.gram = gram.finish();
    if (!(input.gram.diagonal().sum() + cross_.sum()).isfinite().item<bool>())
      throw RunError(fmt::format("the inputs of {} hold NaN or overflow float32", first.name));
    double shift = 0;
    std::vector<std::string> notes;
    ridge *= static_cast<double>(cross_.size(1)) / static_cast<double>(input.rows + 1);
    ops::CholeskySolver(factor_with_damping(with_ridge(input.gram, ridge), shift, notes)).solve(cross_);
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
  at::Tensor cross_;  // The fit's correction: of the weight for a layer with a residual, and otherwise of the inputs.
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
