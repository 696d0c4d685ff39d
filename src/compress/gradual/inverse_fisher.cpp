#include "compress/gradual/inverse_fisher.h"

#include <ATen/ATen.h>

#include "compress/gradual/sparsifier.h"
#include "core/require.h"
#include "ops/device.h"
#include "ops/parallel.h"
#include "ops/sparse/masks.h"
#include "palmette/core/options.h"

namespace palmette::compress {
namespace {

Tensors places_in(std::span<const at::Tensor> masks) {
  Tensors places;
  for (const at::Tensor& mask : masks) places.push_back(mask.flatten().nonzero().flatten());
  return places;
}

at::Tensor entries_at(std::span<const at::Tensor> tensors, const Tensors& places) {
  Tensors parts;
  for (size_t i = 0; i < places.size(); ++i)
    parts.push_back(tensors[i].defined() ? tensors[i].take(places[i]) : at::zeros_like(places[i], at::kFloat));
  return at::cat(parts);
}

/// The masks lose those of their kept entries where `stay` is false.
void narrow_masks(std::span<const at::Tensor> masks, const Tensors& places, const at::Tensor& stay) {
  for (int64_t i = 0, first = 0; i < std::ssize(masks); first += places[i++].numel())
    masks[i].view({-1}).index_copy_(0, places[i], stay.narrow(0, first, places[i].numel()));
}

const bool kFisher = register_method(
    {.name = "mfac-prune",
     .family = kGradualFamily,
     .summary = "Drops the weights that cost least by the inverse Fisher matrix, and corrects the rest.",
     .paper = "Frantar, Kurtic and Alistarh 2021, arXiv:2107.03356",
     .options = with_target(
         0.1, 0.6,
         {count_option("rounds", 16, "Evenly spaced.", 1, 1e6),
          count_option("gradients", 64, "For each round.", 1, 65536),
          count_option("batch", 32, "Samples in each of those.", 1, 1e7),
          count_option("block", 128, "Neighbouring weights that interact; 0 for all.", 0),
          real_option("damp", 1e-5, "Added to the matrix's diagonal.", 1e-30), memory_option("the gradients")}),
     .fidelity = Fidelity::kInvariant,
     .evidence = "Matches the Optimal Brain Surgeon's step on the dense inverse Fisher matrix. It gets the paper's "
                 "recursion from one Cholesky factor for each block of surviving weights."});

}  // namespace

InverseFisher::InverseFisher(const at::Tensor& gradients, double damp) : damp_(damp) {
  const at::Tensor g = gradients.to(at::kDouble), gram = g.bmm(g.mT());
  gram.diagonal(0, 1, 2).add_(static_cast<double>(g.size(1)) * damp);
  const auto [factor, failed] = at::linalg_cholesky_ex(gram);
  require(!failed.any().item<bool>(), "mfac-prune: the gradients are not finite, or too large for sparse.damp = {}",
          damp);
  whitened_ = at::linalg_solve_triangular(factor, g, /*upper=*/false);
}

at::Tensor InverseFisher::diagonal() const { return (1 - whitened_.square().sum(1)).clamp_min_(1e-14) / damp_; }

at::Tensor InverseFisher::times(const at::Tensor& x) const {
  return (x - whitened_.mT().bmm(whitened_.bmm(x.unsqueeze(2))).squeeze(2)) / damp_;
}

void require_memory_for_gradients(const Options& o, int64_t weights) {
  const int64_t m = o.integer("gradients"),
                block = o.integer("block") > 0 ? std::min(o.integer("block"), weights) : weights;
  o.require_memory(static_cast<double>(m) * static_cast<double>(4 * weights + 24 * block + 16 * m),
                   fmt::format("mfac-prune, with {} gradients of {} weights,", m, weights), "lower sparse.gradients");
}

void prune_by_fisher(const Options& o, std::span<const at::Tensor> weights, std::span<const at::Tensor> masks,
                     int64_t keep, const std::function<Tensors(int64_t)>& sample) {
  const Tensors places = places_in(masks);
  const at::Tensor kept = entries_at(weights, places);
  const int64_t count = kept.numel(), m = o.integer("gradients");
  if (keep >= count) return;
  require_memory_for_gradients(o, count);
  const int64_t block = o.integer("block") > 0 ? std::min(o.integer("block"), count) : count;
  const int64_t blocks = ops::divide_up(count, block);
  const int64_t at_once =
      ops::divide_up(ops::traits_of(kept.device()).queued ? 1 << 26 : 1 << 18, m * std::max(m, block));
  const auto in_blocks = [&](const at::Tensor& x) {
    return at::constant_pad_nd(x, {0, blocks * block - count}).view({blocks, block});
  };
  const at::Tensor gradients = kept.new_empty({blocks, m, block}, at::kFloat);
  for (int64_t i = 0; i < m; ++i) gradients.select(1, i).copy_(in_blocks(entries_at(sample(i), places)));
  // V is made twice over, since all of it would take twice the gradients' memory.
  const auto for_blocks = [&](const auto& use) {
    ops::tasks_on(kept.device(), ops::divide_up(blocks, at_once), [&](int64_t i) {
      const auto own = [&](const at::Tensor& x) { return x.slice(0, i * at_once, (i + 1) * at_once); };
      use(InverseFisher(own(gradients), o.real("damp")), own);
    });
  };
  const at::Tensor w = in_blocks(kept.to(at::kDouble)), diagonal = at::empty_like(w);
  for_blocks([&](const InverseFisher& inverse, const auto& own) { own(diagonal).copy_(inverse.diagonal()); });
  const at::Tensor stay =
      ops::largest_magnitudes((w / diagonal.sqrt()).flatten().narrow(0, 0, count).to(at::kFloat), count, keep);
  const at::Tensor pull = (w / diagonal).masked_fill_(in_blocks(stay), 0);
  for_blocks([&](const InverseFisher& inverse, const auto& own) { own(w).sub_(inverse.times(own(pull))); });
  for (int64_t i = 0, first = 0; i < std::ssize(weights); first += places[i++].numel())
    weights[i].copy_(
        weights[i]
            .flatten()
            .index_copy(0, places[i], w.flatten().narrow(0, first, places[i].numel()).to(weights[i].scalar_type()))
            .view_as(weights[i]));
  narrow_masks(masks, places, stay);
}

}  // namespace palmette::compress
