#include "domains/language/inference/perplexity.h"

#include <ATen/ATen.h>

#include <numeric>

#include "core/device.h"
#include "domains/language/model/memory_use.h"
#include "ops/nn/layers.h"

namespace palmette::language {
namespace {

/// The loss of predicting each of `targets` from the output layer's inputs. An image's tokens have none.
at::Tensor head_losses(const LanguageModel& model, const at::Tensor& states, const at::Tensor& targets,
                       const std::function<void(double)>& advance) {
  const int64_t vocabulary = model.config().vocabulary, rows = batch_tokens(model);
  const at::Tensor normaliser = at::full({states.size(0)}, -INFINITY, states.options());
  const at::Tensor chosen = at::zeros_like(normaliser);
  for (int64_t token = 0; token < vocabulary; token += LanguageModel::kHeadSlice) {
    const nn::Linear slice = model.load_head_slice(token);
    const int64_t width = std::min(LanguageModel::kHeadSlice, vocabulary - token);
    const at::Tensor columns = (targets - token).clamp_(0, width - 1).unsqueeze(1);
    const at::Tensor inside = (targets >= token) & (targets < token + width);
    for (int64_t row = 0; row < states.size(0); row += rows) {
      const auto part = [&](const at::Tensor& x) { return x.slice(0, row, row + rows); };
      const at::Tensor logits = ops::soft_capped(slice(part(states)), model.config().logit_cap);
      part(chosen).addcmul_(logits.gather(1, part(columns)).squeeze(1), part(inside));
      part(normaliser).copy_(at::logaddexp(part(normaliser), ops::log_sum_exp(logits)));
    }
    advance(static_cast<double>(width * states.size(1)));
  }
  return (normaliser - chosen).masked_fill_(targets < 0, 0).to(at::kCPU, at::kDouble);
}

}  // namespace

std::vector<double> losses(const LanguageModel& model, const std::vector<Continuation>& sequences,
                           const EventSink& sink, const std::string& activity) {
  std::vector<double> sums(sequences.size());
  for_each_group({&model}, sequences, sink, activity, [&](const ScoredGroup& group) {
    const at::Tensor each = head_losses(model, group.states[0], group.targets, group.advance);
    const double* next = each.const_data_ptr<double>();
    for (const size_t i : group.members) {
      sums[i] = std::reduce(next, next + sequences[i].positions());
      next += sequences[i].positions();
      if (!std::isfinite(sums[i])) throw RunError("the model's loss is not finite: its activations overflow float32");
    }
  });
  return sums;
}

double perplexity(const LanguageModel& model, const at::Tensor& windows, const EventSink& sink,
                  const std::string& activity) {
  require_memory(activation_bytes(model.config(), windows.size(1)), model.device(),
                 fmt::format("--window {}", windows.size(1)), "Lower it.");
  const std::vector<double> sums = losses(model, continuations_of(windows), sink, activity);
  return std::exp(std::reduce(sums.begin(), sums.end()) / windows.slice(1, 1).ge(0).sum().item<double>());
}

}  // namespace palmette::language
