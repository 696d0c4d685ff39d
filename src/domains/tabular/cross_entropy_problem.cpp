#include "domains/tabular/cross_entropy_problem.h"

#include <ATen/ATen.h>

#include "core/require.h"
#include "ops/device.h"
#include "ops/nn/softmax_factor.h"

namespace palmette::tabular {

LabelledBatch LabelledBatch::narrow(int64_t first, int64_t count) const {
  return {inputs.narrow(2, first, count).contiguous(), labels.narrow(0, first, count),
          taught.defined() ? taught.narrow(1, first, count) : taught};
}

int64_t CrossEntropyProblem::piece_count() const {
  // On a CPU, a piece that stays in the cache is also twice as fast for each sample.
  constexpr int64_t kMostActivations = int64_t{1} << 26, kCachedActivations = int64_t{1} << 21, kEnoughSamples = 512;
  const int64_t all = samples() * network_->activations();
  const int64_t cached = ops::traits_of(batch_.inputs.device()).main_memory
                             ? std::min(all / kCachedActivations, samples() / kEnoughSamples)
                             : 0;
  return std::min(samples(), std::max(cached, 1 + all / kMostActivations));
}

double CrossEntropyProblem::value(const at::Tensor& x) const {
  if (const int64_t pieces = piece_count(); pieces > 1) {
    double sum = 0;
    for (int64_t i = 0; i < pieces; ++i) sum += piece(i, pieces).value(x);
    return sum;
  }
  return gain_ * ops::SoftmaxFactor(network_->run(x, ops::Jet::of_values(), batch_.inputs, false)->outputs.select(1, 0),
                                    batch_.labels, batch_.taught)
                     .loss();
}

CrossEntropyProblem CrossEntropyProblem::piece(int64_t index, int64_t pieces) const {
  const int64_t first = samples() * index / pieces, count = samples() * (index + 1) / pieces - first;
  return {network_, batch_.narrow(first, count), image_, set_,
          gain_ * static_cast<double>(count) / static_cast<double>(samples())};
}

Slope CrossEntropyProblem::slope(const at::Tensor& x) const {
  if (const int64_t pieces = piece_count(); pieces > 1) {
    Slope sum{0, at::zeros_like(x)};
    for (int64_t i = 0; i < pieces; ++i) {
      const Slope part = piece(i, pieces).slope(x);
      sum.value += part.value;
      sum.gradient += part.gradient;
    }
    return sum;
  }
  const std::unique_ptr<ops::Pass> pass = network_->run(x, ops::Jet::of_values(), batch_.inputs, true);
  const ops::SoftmaxFactor factor(pass->outputs.select(1, 0), batch_.labels, batch_.taught);
  return {gain_ * factor.loss(), pass->gradient(factor.gradient.unsqueeze(1) * gain_)};
}

at::Tensor CrossEntropyProblem::gradient(const at::Tensor& x) const {
  if (const int64_t pieces = piece_count(); pieces > 1) {
    at::Tensor sum = at::zeros_like(x);
    for (int64_t i = 0; i < pieces; ++i) sum += piece(i, pieces).gradient(x);
    return sum;
  }
  const std::unique_ptr<ops::Pass> pass = network_->run(x, ops::Jet::of_values(), batch_.inputs, true);
  const ops::SoftmaxFactor factor(pass->outputs.select(1, 0), batch_.labels, batch_.taught);
  return pass->gradient(factor.gradient.unsqueeze(1) * gain_);
}

std::vector<LossTerm> CrossEntropyProblem::loss_terms() const {
  std::vector<LossTerm> terms = set_.classes;
  const at::Tensor counts = batch_.labels.cpu().bincount({}, std::ssize(terms));
  for (const int64_t* count = counts.const_data_ptr<int64_t>(); LossTerm& term : terms)
    term.weight = term.share = static_cast<double>(*count++) / static_cast<double>(samples());
  return terms;
}

TermSlopes CrossEntropyProblem::term_slopes(const at::Tensor& x, const std::optional<std::string>& only) const {
  TermSlopes all{loss_terms()};
  all.values = at::zeros({std::ssize(all.terms)}, at::kDouble);
  all.gradients = x.new_zeros({std::ssize(all.terms), x.numel()});
  for (int64_t i = 0; i < std::ssize(all.terms); ++i) {
    if (all.terms[i].share == 0 || (only && all.terms[i].name != *only)) continue;
    const at::Tensor own = (batch_.labels == i).nonzero().flatten();
    const LabelledBatch members{batch_.inputs.index_select(2, own), batch_.labels.index_select(0, own),
                                batch_.taught.defined() ? batch_.taught.index_select(1, own) : at::Tensor()};
    const Slope found = CrossEntropyProblem(network_, members, image_, set_, gain_ * all.terms[i].share).slope(x);
    all.values[i].fill_(found.value);
    all.gradients[i].copy_(found.gradient);
  }
  return all;
}

Linearization CrossEntropyProblem::linearize(const at::Tensor& x) const {
  const std::unique_ptr<ops::Pass> pass = network_->run(x, ops::Jet::of_values(), batch_.inputs, true);
  const ops::SoftmaxFactor factor(pass->outputs.select(1, 0), batch_.labels, batch_.taught);
  const at::Tensor transposed = x.new_empty({x.numel(), pass->outputs.size(0), samples()});
  for (int64_t j = 0; j < transposed.size(1); ++j)
    pass->jacobian(factor.column(j).unsqueeze(1) * std::sqrt(gain_), transposed.select(1, j));
  return {gain_ * factor.loss(), factor.residuals().flatten() * std::sqrt(gain_), transposed.flatten(1)};
}

ProblemPtr CrossEntropyProblem::share(const Share& share, double gain) const {
  const auto [first, count] = share.of(samples());
  const int64_t taken = std::max<int64_t>(1, count);  // An empty share is a sample that counts for nothing.
  return std::make_shared<CrossEntropyProblem>(
      network_, batch_.narrow(first, taken), image_, set_,
      gain_ * gain * static_cast<double>(count) / static_cast<double>(samples()));
}

std::optional<Subspace> CrossEntropyProblem::coarser(const Coarsening& how) const {
  const Coarsening kinds = how.among({"samples", "resolution", "depth", "width", "layers"}, {"samples"});
  require(!kinds.has("resolution") || !image_.empty(), "the hierarchy 'resolution' needs images");
  const int64_t all = samples();
  const int64_t count = kinds.has("samples") ? std::min(all, std::max<int64_t>(8, all / how.factor)) : all;
  const bool pools = kinds.has("resolution") && std::min(image_[1], image_[2]) >= 8;
  const auto [network, transfer] = network_->coarser(kinds, pools ? image_ : std::vector<int64_t>());
  if (count == all && !pools && !transfer) return std::nullopt;
  LabelledBatch fewer = batch_.narrow(0, count);
  std::vector<int64_t> image = image_;
  if (pools) {
    const at::Tensor pooled =
        at::avg_pool2d(fewer.inputs.select(1, 0).t().unflatten(1, image_), 2, 2, 0, /*ceil_mode=*/true);
    image = pooled.sizes().slice(1).vec();
    fewer.inputs = pooled.flatten(1).t().unsqueeze(1).contiguous();
  }
  return Subspace{transfer, std::make_shared<CrossEntropyProblem>(network, fewer, image, set_, gain_)};
}

}  // namespace palmette::tabular
