#include "compress/blocks/block_statistics.h"

#include <ATen/ATen.h>

#include "compress/blocks/owl.h"
#include "compress/layer/solver.h"
#include "core/require.h"
#include "ops/dense/matmul.h"
#include "ops/parallel.h"

namespace palmette::compress {
namespace {

/// Every so many rows of a stream whose length is known only roughly.
class EvenSample {
 public:
  void add(const at::Tensor& x, int64_t expected_calls) {
    constexpr int64_t kRows = 2048;
    if (seen_ == 0) stride_ = ops::divide_up(expected_calls * x.size(0), kRows);
    parts_.push_back(x.slice(0, (stride_ - seen_ % stride_) % stride_, std::nullopt, stride_).clone());
    seen_ += x.size(0);
    for (; seen_ > 2 * kRows * stride_; stride_ *= 2) parts_ = {rows().slice(0, 0, std::nullopt, 2)};
  }

  [[nodiscard]] at::Tensor rows() const { return parts_.empty() ? at::Tensor() : at::cat(parts_); }

 private:
  std::vector<at::Tensor> parts_;
  int64_t seen_ = 0;
  int64_t stride_ = 1;
};

class InputSums {
 public:
  explicit InputSums(bool with_gram) : with_gram_(with_gram) {}

  void add(const at::Tensor& x) {
    constexpr int64_t kEnoughRows = 256;  // With fewer, a product would wait on reading the Gram matrix.
    rows_ += x.size(0);
    if (!with_gram_) {
      squares_ = squares_.defined() ? squares_ + x.square().sum(0) : x.square().sum(0);
    } else if (x.size(0) >= kEnoughRows) {
      gram_.add(x);
    } else {
      waiting_.push_back(x.clone());
      waiting_rows_ += x.size(0);
      if (waiting_rows_ >= kEnoughRows) add_waiting();
    }
  }

  InputStatistics finish(const at::Tensor& weight) {
    InputStatistics input{.rows = rows_, .held_out = held_out.rows()};
    add_waiting();
    if (rows_ == 0) squares_ = at::ones({weight.size(1)}, weight.options());
    if (with_gram_) input.gram = rows_ == 0 ? squares_.diag() : gram_.finish();
    input.norms = (with_gram_ ? input.gram.diagonal() : squares_).sqrt();
    return input;
  }

  EvenSample held_out;

 private:
  void add_waiting() {
    if (std::exchange(waiting_rows_, 0) > 0) gram_.add(at::cat(std::exchange(waiting_, {})));
  }

  bool with_gram_;
  int64_t rows_ = 0;
  ops::GramSum gram_;
  at::Tensor squares_;
  std::vector<at::Tensor> waiting_;
  int64_t waiting_rows_ = 0;
};

}  // namespace

BlockStatistics gather_statistics(CalibratedBlock& block, std::span<const BlockLayer> layers, bool with_gram,
                                  const std::function<void()>& tick) {
  std::set<size_t> inputs;
  std::map<size_t, InputSums> sums;
  for (const BlockLayer& layer : layers) {
    inputs.insert(layer.input);
    sums.emplace(layer.input, with_gram);
  }
  for (int64_t window = 0; window < block.windows(); ++window) {
    const auto add = [&](size_t input, const at::Tensor& x) {
      if (x.numel() == 0) return;
      window < block.samples ? sums.at(input).add(x) : sums.at(input).held_out.add(x, block.held_out);
    };
    if (!inputs.empty()) block.observe(CalibratedBlock::Stream::kPruned, window, inputs, add);
    tick();
  }
  BlockStatistics statistics;
  for (const BlockLayer& layer : layers) {
    if (statistics.contains(layer.input)) continue;
    const InputStatistics& input = statistics[layer.input] = sums.at(layer.input).finish(layer.linear->weight());
    if (!input.norms.isfinite().all().item<bool>())
      throw RunError(fmt::format("the inputs of {} hold NaN or overflow float32", layer.name));
  }
  return statistics;
}

std::vector<double> owl_sparsities(int64_t blocks, const std::function<std::shared_ptr<CalibratedBlock>(int64_t)>& open,
                                   double sparsity, const Options& options, const EventSink& sink) {
  Progress progress(sink, "allocating sparsity", static_cast<double>(blocks));
  std::vector<double> shares(blocks);
  std::vector<int64_t> sizes(blocks);
  for (int64_t index = 0; index < blocks; ++index) {
    const std::shared_ptr<CalibratedBlock> block = open(index);
    const auto tick = [&] { progress.advance(0.499 / static_cast<double>(block->windows())); };
    const BlockStatistics statistics = gather_statistics(*block, block->layers, false, tick);
    std::vector<at::Tensor> scores;
    for (const BlockLayer& layer : block->layers) {
      scores.push_back(wanda_scores(layer.linear->weight(), statistics.at(layer.input).norms));
      sizes[index] += scores.back().numel();
    }
    shares[index] = outlier_share(scores, options);
    if (!block->last) block->advance(CalibratedBlock::Stream::kPruned, tick);
    progress.set(static_cast<double>(index + 1));
  }
  return allocate_by_outliers(shares, sizes, sparsity, options);
}

}  // namespace palmette::compress
