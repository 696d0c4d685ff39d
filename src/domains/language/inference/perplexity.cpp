#include "domains/language/inference/perplexity.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <numeric>

#include "core/progress.h"
#include "domains/language/model/memory_use.h"
#include "ops/device.h"
#include "ops/nn/layers.h"
#include "ops/parallel.h"

namespace palmette::language {
namespace {

/// The activations that share one reading of the weights. On a GPU they and two copies may take most of its memory.
int64_t group_floats(at::Device device) {
  return ops::traits_of(device).main_memory ? int64_t{16} << 20
                                            : available_memory(device) / (5 * int64_t{sizeof(float)});
}

/// On the CPU, few enough for a block's intermediates to stay in cache. A GPU's, or its logits, may take a quarter of
/// its memory.
int64_t batch_tokens(const LanguageModel& model) {
  const ops::DeviceTraits traits = ops::traits_of(model.device());
  if (traits.main_memory) return traits.pass_tokens / 2;
  const auto logits = static_cast<double>(std::min(LanguageModel::kHeadSlice, model.config().vocabulary));
  const double each = std::max(2 * activation_bytes(model.config(), 1), 3 * sizeof(float) * logits);
  return std::clamp<int64_t>(available_memory(model.device()) / 4 / std::llround(each), 1, traits.pass_tokens / 2);
}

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

/// Indices of sequences, the longest first. The others are padded at the end, which no earlier position sees.
using Batch = std::vector<size_t>;

int64_t inputs_of(const Continuation& sequence) { return std::ssize(sequence.ids) - 1; }

/// Sequences of like lengths share a batch, and batches a group.
std::vector<std::vector<Batch>> grouped(const std::vector<Continuation>& sequences, const LanguageModel& model) {
  const int64_t most_floats = group_floats(model.device()), most_tokens = batch_tokens(model);
  Batch order(sequences.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return std::pair(-inputs_of(sequences[i]), i); });
  std::vector<std::vector<Batch>> groups;
  int64_t floats = most_floats;
  for (auto first = order.begin(); first != order.end();) {
    const int64_t length = inputs_of(sequences[*first]);
    const int64_t count = std::min(std::max<int64_t>(1, most_tokens / length), order.end() - first);
    if (floats >= most_floats) {
      groups.emplace_back();
      floats = 0;
    }
    groups.back().emplace_back(first, first + count);
    floats += count * length * model.config().hidden;
    first += count;
  }
  return groups;
}

at::Tensor padded_inputs(const std::vector<Continuation>& sequences, const Batch& batch) {
  const int64_t length = inputs_of(sequences[batch[0]]);
  at::Tensor ids = at::zeros({std::ssize(batch), length}, at::kLong);
  for (int64_t i = 0; i < std::ssize(batch); ++i) {
    const Continuation& sequence = sequences[batch[i]];
    std::copy_n(sequence.ids.begin(), inputs_of(sequence), ids.data_ptr<int64_t>() + i * length);
  }
  return ids;
}

/// The output layer's inputs at the scored positions, in the group's order. `advance` gets weights times tokens.
at::Tensor scored_states(const LanguageModel& model, const std::vector<Continuation>& sequences,
                         const std::vector<Batch>& group, const std::function<void(double)>& advance) {
  const int64_t weights = active_block_weights(model.config());
  std::vector<at::Tensor> streams;
  streams.reserve(group.size());
  for (const Batch& batch : group) streams.push_back(model.embed(padded_inputs(sequences, batch)));
  for (int64_t i = 0; i < model.config().layers; ++i) {
    const Block block = model.load_block(i);
    for (size_t b = 0; b < group.size(); ++b) {
      streams[b].copy_(block.forward(streams[b]));
      for (const size_t s : group[b]) advance(static_cast<double>(weights * inputs_of(sequences[s])));
    }
  }
  std::vector<at::Tensor> states;
  for (size_t b = 0; b < group.size(); ++b) {
    for (int64_t row = 0; row < std::ssize(group[b]); ++row) {
      const Continuation& sequence = sequences[group[b][row]];
      states.push_back(streams[b][row].slice(0, sequence.first_scored - 1, inputs_of(sequence)));
    }
  }
  return model.load_ending()(at::cat(states));
}

}  // namespace

std::vector<double> losses(const LanguageModel& model, const std::vector<Continuation>& sequences,
                           const EventSink& sink, const std::string& activity) {
  const c10::NoGradGuard no_grad;
  const DecoderConfig& c = model.config();
  const auto scored = [&](size_t i) { return std::ssize(sequences[i].ids) - sequences[i].first_scored; };
  const int64_t weights = active_block_weights(c);
  double work = 0;
  for (size_t i = 0; i < sequences.size(); ++i) {
    work += static_cast<double>(weights * c.layers * inputs_of(sequences[i]) +
                                c.vocabulary * c.embedding_width * scored(i));
  }
  const int64_t longest = inputs_of(std::ranges::max(sequences, {}, inputs_of));
  require_memory(activation_bytes(c, longest) + 4 * static_cast<double>(block_weights(c)), model.device(),
                 fmt::format("scoring a text of {} tokens", longest + 1), "Shorten it.");
  Progress progress(sink, activity, work);

  std::vector<double> sums(sequences.size());
  for (const std::vector<Batch>& group : grouped(sequences, model)) {
    const at::Tensor states = scored_states(model, sequences, group, [&](double done) { progress.advance(done); });
    Batch members;
    for (const Batch& batch : group) members.insert(members.end(), batch.begin(), batch.end());
    TokenIds targets;
    for (const size_t i : members) {
      const auto& [ids, first, marked] = sequences[i];
      for (int64_t k = first; k < std::ssize(ids); ++k) targets.push_back(marked.empty() || marked[k] ? ids[k] : -1);
    }
    const at::Tensor each = head_losses(model, states, at::tensor(targets).to(model.device()), [&](double weights) {
      progress.advance(weights * static_cast<double>(states.size(0)));
    });
    const double* next = each.const_data_ptr<double>();
    for (const size_t i : members) {
      sums[i] = std::reduce(next, next + scored(i));
      next += scored(i);
      if (!std::isfinite(sums[i])) throw RunError("the model's loss is not finite: its activations overflow float32");
    }
  }
  return sums;
}

double perplexity(const LanguageModel& model, const at::Tensor& windows, const EventSink& sink,
                  const std::string& activity) {
  require_memory(activation_bytes(model.config(), windows.size(1)), model.device(),
                 fmt::format("--window {}", windows.size(1)), "Lower it.");
  std::vector<Continuation> sequences;
  for (const at::Tensor& window : windows.contiguous().unbind()) {
    sequences.push_back({.ids = {window.const_data_ptr<int64_t>(), window.const_data_ptr<int64_t>() + window.numel()}});
  }
  const std::vector<double> sums = losses(model, sequences, sink, activity);
  return std::exp(std::reduce(sums.begin(), sums.end()) / windows.slice(1, 1).ge(0).sum().item<double>());
}

}  // namespace palmette::language
