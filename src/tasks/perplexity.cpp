#include "tasks/perplexity.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "core/progress.h"
#include "ops/layers.h"
#include "ops/parallel.h"

namespace palmette::tasks {
namespace {

using models::LanguageModel;

constexpr int64_t kGroupFloats = int64_t{16} << 20;  // Activations that share one reading of the weights.
constexpr int64_t kBatchTokens = 1024;               // Small enough for a block's intermediates to stay in cache.

/// The summed loss of predicting `targets` from the output layer's inputs.
double head_loss(const LanguageModel& model, const at::Tensor& states, const at::Tensor& targets,
                 const std::function<void(double)>& advance) {
  const int64_t vocabulary = model.config().vocabulary;
  const at::Tensor normaliser = at::full({states.size(0)}, -INFINITY, states.options());
  const at::Tensor chosen = at::zeros_like(normaliser);
  for (int64_t token = 0; token < vocabulary; token += LanguageModel::kHeadSlice) {
    const models::Linear slice = model.load_head_slice(token);
    const int64_t width = std::min(LanguageModel::kHeadSlice, vocabulary - token);
    const at::Tensor columns = (targets - token).clamp_(0, width - 1).unsqueeze(1);
    const at::Tensor inside = (targets >= token) & (targets < token + width);
    for (int64_t row = 0; row < states.size(0); row += kBatchTokens) {
      const auto part = [row](const at::Tensor& x) { return x.slice(0, row, row + kBatchTokens); };
      const at::Tensor logits = slice(part(states));
      part(chosen).addcmul_(logits.gather(1, part(columns)).squeeze(1), part(inside));
      part(normaliser).copy_(at::logaddexp(part(normaliser), ops::log_sum_exp(logits)));
    }
    advance(static_cast<double>(width * states.size(1)));
  }
  return (normaliser - chosen).sum(at::kDouble).item<double>();
}

}  // namespace

double perplexity(const LanguageModel& model, const at::Tensor& windows, const EventSink& sink,
                  const std::string& activity) {
  const c10::NoGradGuard no_grad;
  const models::DecoderConfig& c = model.config();
  const int64_t count = windows.size(0);
  const int64_t length = windows.size(1);
  const auto block_work = static_cast<double>(block_weights(c));  // Work is counted in weights times windows.
  const double work =
      block_work * static_cast<double>(c.layers) + static_cast<double>(c.vocabulary * c.embedding_width);
  Progress progress(sink, activity, work * static_cast<double>(count));

  double loss = 0;
  for (const at::Tensor& group : windows.split(ops::divide_up(kGroupFloats, length * c.hidden))) {
    const at::Tensor x = model.embed(group);
    for (int64_t i = 0; i < c.layers; ++i) {
      const models::Block block = model.load_block(i);
      for (const at::Tensor& batch : x.split(ops::divide_up(kBatchTokens, length))) {
        batch.copy_(block.forward(batch));
        progress.advance(block_work * static_cast<double>(batch.size(0)));
      }
    }
    loss += head_loss(model, model.finish(x.slice(1, 0, -1)), group.slice(1, 1).flatten().to(model.device()),
                      [&](double weights) { progress.advance(weights * static_cast<double>(group.size(0))); });
  }
  if (!std::isfinite(loss)) throw RunError("the model's loss is not finite: its activations overflow float32");
  return std::exp(loss / static_cast<double>(count * (length - 1)));
}

}  // namespace palmette::tasks
