#include "domains/language/inference/scoring.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <numeric>

#include "core/progress.h"
#include "domains/language/model/memory_use.h"
#include "ops/device.h"

namespace palmette::language {
namespace {

/// The activations that share one reading of the weights. On a GPU they and two copies may take most of its memory.
int64_t group_floats(at::Device device) {
  return ops::traits_of(device).main_memory ? int64_t{16} << 20
                                            : available_memory(device) / (5 * int64_t{sizeof(float)});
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

// On the CPU, few enough for a block's intermediates to stay in cache. A GPU's, or its logits, may take a quarter of
// its memory.
int64_t batch_tokens(const LanguageModel& model) {
  const ops::DeviceTraits traits = ops::traits_of(model.device());
  if (traits.main_memory) return traits.pass_tokens / 2;
  const auto logits = static_cast<double>(std::min(LanguageModel::kHeadSlice, model.config().vocabulary));
  const double each = std::max(2 * activation_bytes(model.config(), 1), 3 * sizeof(float) * logits);
  return std::clamp<int64_t>(available_memory(model.device()) / 4 / std::llround(each), 1, traits.pass_tokens / 2);
}

std::vector<Continuation> continuations_of(const at::Tensor& windows) {
  std::vector<Continuation> sequences;
  for (const at::Tensor& window : windows.contiguous().unbind())
    sequences.push_back({.ids = {window.const_data_ptr<int64_t>(), window.const_data_ptr<int64_t>() + window.numel()}});
  return sequences;
}

void for_each_group(const std::vector<const LanguageModel*>& models, const std::vector<Continuation>& sequences,
                    const EventSink& sink, const std::string& activity,
                    const std::function<void(const ScoredGroup&)>& visit) {
  const c10::NoGradGuard no_grad;
  const int64_t longest = inputs_of(std::ranges::max(sequences, {}, inputs_of));
  double work = 0;
  for (const LanguageModel* model : models) {
    const DecoderConfig& c = model->config();
    const int64_t weights = active_block_weights(c);
    for (const Continuation& sequence : sequences)
      work += static_cast<double>(weights * c.layers * inputs_of(sequence) +
                                  c.vocabulary * c.embedding_width * sequence.positions());
    require_memory(activation_bytes(c, longest) + 4 * static_cast<double>(block_weights(c)), model->device(),
                   fmt::format("scoring a text of {} tokens", longest + 1), "Shorten it.");
  }
  Progress progress(sink, activity, work);
  const LanguageModel& widest =
      *std::ranges::max(models, {}, [](const LanguageModel* model) { return model->config().hidden; });
  for (const std::vector<Batch>& batches : grouped(sequences, widest)) {
    ScoredGroup group;
    for (const LanguageModel* model : models)
      group.states.push_back(scored_states(*model, sequences, batches, [&](double done) { progress.advance(done); }));
    for (const Batch& batch : batches) group.members.insert(group.members.end(), batch.begin(), batch.end());
    TokenIds targets;
    for (const size_t i : group.members) {
      const auto& [ids, first, marked] = sequences[i];
      for (int64_t k = first; k < std::ssize(ids); ++k) targets.push_back(marked.empty() || marked[k] ? ids[k] : -1);
    }
    group.targets = at::tensor(targets).to(widest.device());
    group.advance = [&](double weights) { progress.advance(weights * static_cast<double>(targets.size())); };
    visit(group);
  }
}

}  // namespace palmette::language
