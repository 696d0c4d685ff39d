#include "jobs/block_statistics.h"

#include <ATen/ATen.h>

#include "ops/matmul.h"
#include "ops/parallel.h"

namespace palmette::jobs {
namespace {

constexpr int64_t kHeldOutTokens = 2048;

struct Sums {
  bool wanted = false;
  ops::GramSum gram;
  at::Tensor squares;
  std::vector<at::Tensor> held_out;
};

}  // namespace

BlockStatistics gather_statistics(const PrunePlan& plan, const models::Block& block, const io::WindowFile& inputs,
                                  bool with_gram, const std::function<void()>& tick) {
  std::array<Sums, models::kBlockInputs> sums;
  for (const size_t layer : plan.layers[block.index]) sums[plan.specs[layer].input].wanted = true;
  const int64_t stride = ops::divide_up(plan.held_out * plan.window, kHeldOutTokens);
  for (int64_t window = 0; window < plan.windows(); ++window) {
    block.observe(inputs.read(window), [&](models::BlockInput which, const at::Tensor& x) {
      Sums& sum = sums[which];
      if (!sum.wanted) return;
      if (window >= plan.samples) {
        const int64_t first = (stride - (window - plan.samples) * plan.window % stride) % stride;
        sum.held_out.push_back(x.slice(0, first, std::nullopt, stride).clone());
      } else if (with_gram) {
        sum.gram.add(x);
      } else {
        sum.squares = sum.squares.defined() ? sum.squares + x.square().sum(0) : x.square().sum(0);
      }
    });
    tick();
  }
  BlockStatistics statistics;
  for (size_t i = 0; i < sums.size(); ++i) {
    if (!sums[i].wanted) continue;
    InputStatistics& input = statistics[i];
    if (with_gram) input.gram = sums[i].gram.finish();
    input.norms = (with_gram ? input.gram.diagonal() : sums[i].squares).sqrt();
    input.held_out = at::cat(sums[i].held_out);
    if (!input.norms.isfinite().all().item<bool>()) {
      throw RunError(fmt::format("the activations of block {} overflow float32", block.index));
    }
  }
  return statistics;
}

}  // namespace palmette::jobs
