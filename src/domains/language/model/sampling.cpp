#include "domains/language/model/sampling.h"

#include <ATen/ATen.h>

#include <numeric>
#include <span>

#include <map>
#include "ops/device.h"
#include "ops/host.h"
#include "ops/packed/panel_matrix.h"
#include "ops/parallel.h"
#include "palmette/core/error.h"

namespace palmette::language {
namespace {

double total_of(std::span<const int32_t> tokens, std::span<const float> weights) {
  return std::transform_reduce(tokens.begin(), tokens.end(), 0.0, std::plus(),
                               [&](int32_t i) -> double { return weights[i]; });
}

/// The tokens that may be drawn, in the vocabulary's order.
std::vector<int32_t> candidates(std::span<const float> weights, const Sampling& sampling) {
  const auto likelier = [&](int32_t a, int32_t b) { return std::pair(-weights[a], a) < std::pair(-weights[b], b); };
  std::vector<int32_t> tokens(weights.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  if (sampling.top_k < std::ssize(tokens)) {
    std::ranges::partial_sort(tokens, tokens.begin() + sampling.top_k, likelier);
    tokens.resize(sampling.top_k);
  }
  if (sampling.top_p < 1) {
    // Halving instead of sorting: those before `low` hold less than is needed, and those before `high` enough.
    double needed = sampling.top_p * total_of(tokens, weights);
    auto low = tokens.begin();
    auto high = tokens.end();
    while (high - low > 1) {
      const auto middle = low + (high - low) / 2;
      std::nth_element(low, middle, high, likelier);
      const double held = total_of({low, middle}, weights);
      if (held < needed) {
        needed -= held;
        low = middle;
      } else {
        high = middle;
      }
    }
    tokens.erase(high, tokens.end());
  }
  if (tokens.size() < weights.size()) std::ranges::sort(tokens);
  return tokens;
}

int64_t sample(std::span<float> logits, const Sampling& sampling, double uniform) {
  const auto likeliest = std::ranges::max_element(logits);
  if (sampling.temperature == 0) return likeliest - logits.begin();
  const float highest = *likeliest;
  const auto sharpness = static_cast<float>(std::min(1 / sampling.temperature, 1e30));
  for (float& logit : logits) logit = std::max((logit - highest) * sharpness, -1e3F);
  ops::exponentiate(logits.data(), std::ssize(logits));
  const std::vector<int32_t> tokens = candidates(logits, sampling);
  double rest = uniform * total_of(tokens, logits);
  for (const int32_t token : tokens) {
    rest -= logits[token];
    if (rest < 0) return token;
  }
  return likeliest - logits.begin();  // Only by rounding.
}

/// The same for all the rows, in tensor operations. A row that is not finite gets -1.
at::Tensor sample_on_device(const at::Tensor& logits, const Sampling& sampling, const at::Tensor& uniforms) {
  const at::Tensor likeliest = logits.argmax(1, true);
  at::Tensor tokens = likeliest;
  if (sampling.temperature > 0) {
    const double sharpness = std::min(1 / sampling.temperature, 1e30);
    at::Tensor weights = (logits - logits.gather(1, likeliest)).mul_(sharpness).exp_().to(at::kDouble);
    if (sampling.top_k < logits.size(1) || sampling.top_p < 1) {
      const auto [sorted, order] = weights.sort(/*stable=*/true, 1, /*descending=*/true);
      sorted.slice(1, sampling.top_k).zero_();
      const at::Tensor before = sorted.cumsum(1) - sorted;
      if (sampling.top_p < 1) sorted.masked_fill_(before >= sampling.top_p * sorted.sum(1, true), 0);
      weights = at::empty_like(weights).scatter_(1, order, sorted);
    }
    const at::Tensor sums = weights.cumsum(1),
                     drawn = ops::upload(uniforms, logits.device()).unsqueeze(1) * sums.slice(1, -1);
    // Sums that are formed in parallel may differ in their last bits, also across a token that has no weight.
    const auto [found, first] = ((sums > drawn) & (weights > 0)).max(1, true);
    tokens = at::where(found, first, likeliest);
  }
  return tokens.squeeze(1).masked_fill(~(at::linalg_vector_norm(logits, INFINITY, 1) < INFINITY), -1);
}

}  // namespace

void Penalties::apply(const at::Tensor& logits, std::span<const int64_t> tokens, size_t prompt) const {
  if (repetition == 1 && presence == 0 && frequency == 0) return;
  std::map<int64_t, double> counts;
  for (size_t i = 0; i < tokens.size(); ++i) counts[tokens[i]] += i < prompt ? 0 : 1;
  counts.erase(counts.begin(), counts.lower_bound(0));  // Those stand for images.
  std::vector<int64_t> ids;
  std::vector<float> amounts;
  for (const auto& [id, count] : counts) {
    ids.push_back(id);
    amounts.push_back(static_cast<float>((count > 0 ? presence : 0) + count * frequency));
  }
  const at::Tensor places = ops::upload(at::tensor(ids, at::kLong), logits.device()),
                   own = logits.index_select(0, places);
  logits.index_copy_(
      0, places,
      at::where(own < 0, own * repetition, own / repetition) - ops::upload(at::tensor(amounts), logits.device()));
}

at::Tensor sample_tokens(const at::Tensor& logits, const Sampling& sampling, const at::Tensor& uniforms) {
  const auto overflow = [&] {
    return RunError(fmt::format("the model's output is not finite: its activations overflow their type{}",
                                logits.is_cpu() ? ""
                                                : ". A GPU decodes in the type of the weights, so store float16 "
                                                  "weights as bfloat16, or take --device cpu."));
  };
  if (!ops::traits_of(logits.device()).main_memory) {
    at::Tensor tokens = sample_on_device(logits, sampling, uniforms).cpu();
    if (tokens.min().item<int64_t>() < 0) throw overflow();
    return tokens;
  }
  const at::Tensor rows = logits.contiguous();
  if (!ops::all_finite(rows)) throw overflow();
  const at::Tensor draws = uniforms.contiguous();
  at::Tensor tokens = at::empty({rows.size(0)}, at::kLong);
  const auto width = static_cast<size_t>(rows.size(1));
  ops::parallel_tasks(rows.size(0), [&](int64_t i) {
    tokens.data_ptr<int64_t>()[i] =
        sample({rows.data_ptr<float>() + i * width, width}, sampling, draws.const_data_ptr<double>()[i]);
  });
  return tokens;
}

}  // namespace palmette::language
