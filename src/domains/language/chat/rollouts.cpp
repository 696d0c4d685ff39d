#include "domains/language/chat/rollouts.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <numeric>
#include <set>

#include "core/random.h"
#include "domains/language/inference/prefix_cache.h"
#include "ops/device.h"

namespace palmette::language {
namespace {

/// The ids, with a hash of its embedding for each token of an image.
std::vector<int64_t> ids_by_content(const PackedBatch& prompts, const Network::Batch& batch,
                                    const at::Tensor& embedded) {
  std::vector<int64_t> ids = prompts.ids;
  const at::Tensor rows = embedded[0].index_select(0, batch.image_places).cpu().contiguous();
  const size_t bytes = rows.size(1) * rows.element_size();
  for (const auto* row = static_cast<const char*>(rows.const_data_ptr()); int64_t& id : ids) {
    if (id != kImageId) continue;
    id = static_cast<int64_t>(std::hash<std::string_view>()({std::exchange(row, row + bytes), bytes}) | uint64_t{1}
                                                                                                            << 63);
  }
  return ids;
}

class CachedNetwork {
 public:
  CachedNetwork(const Network& network, int64_t capacity)
      : network_(network), blocks_(network.copies_of_blocks()), head_(network.head(), {}) {
    const DecoderConfig& c = network.config();
    for (std::vector<at::Tensor>* stores : {&cache_.keys, &cache_.values})
      *stores = at::empty({c.layers, 1, c.key_heads, capacity, c.head_width}, network.head().options()).unbind();
  }

  /// At the scored positions. `x` holds the tokens' embeddings, if they are known.
  at::Tensor logits(const PackedBatch& packed, const at::Tensor& slots, at::Tensor x = {}) {
    Network::Batch batch = network_.batch_of(packed);
    batch.place.cache = &cache_;
    batch.place.slots = ops::upload(slots, network_.device());
    if (!x.defined()) x = network_.embed(batch);
    for (const Block& block : blocks_) x = block.mlp_half(attended(block, x, batch));
    return ops::soft_capped(head_(network_.head_input(x)), network_.config().logit_cap);
  }

  /// The logits after each prompt. They are read in waves: one waits if another of its wave will read its next block.
  at::Tensor read(const PackedBatch& prompts, int64_t& reused_tokens) {
    const Network::Batch batch = network_.batch_of(prompts);
    const at::Tensor embedded = network_.embed(batch);
    const std::vector<int64_t> ids = ids_by_content(prompts, batch, embedded);
    std::vector<PrefixCache::Names> names;
    names.reserve(prompts.segments.size());
    for (const ops::Segment& prompt : prompts.segments)
      names.push_back(PrefixCache::names_of(std::span(ids).subspan(prompt.first_key, prompt.keys)));
    PrefixCache prefixes;
    std::vector<at::Tensor> found(names.size());
    std::vector<size_t> waiting(names.size());
    std::iota(waiting.begin(), waiting.end(), 0);
    while (!waiting.empty()) {
      PackedBatch wave;
      std::vector<int64_t> slots;
      std::vector<size_t> members;
      std::set<std::string> coming;
      for (const size_t i : std::exchange(waiting, {})) {
        const int64_t known = prefixes.known(names[i]);
        const bool waits = known < std::ssize(names[i]) && !coming.insert(names[i][known]).second;
        (waits ? waiting : members).push_back(i);
        if (waits) continue;
        ops::Segment prompt = prompts.segments[i];
        const int64_t skipped = prefixes.restore(names[i], cache_, prompt.first_key);
        reused_tokens += skipped;
        for (int64_t position = skipped; position < prompt.keys; ++position) {
          slots.push_back(prompt.first_key + position);
          wave.ids.push_back(prompts.ids[slots.back()]);
          wave.positions.push_back(position);
        }
        prompt.queries -= skipped;
        wave.segments.push_back(prompt);
        wave.scored.push_back(std::ssize(slots) - 1);
      }
      const at::Tensor places = ops::upload(at::tensor(slots), network_.device());
      const at::Tensor last = logits(wave, places, embedded.index_select(1, places));
      std::set<std::string> awaited;
      for (const size_t i : waiting) awaited.insert(names[i].begin(), names[i].end());
      for (int64_t row = 0; const size_t i : members) {
        found[i] = last[row++];
        std::erase_if(names[i], [&](const std::string& name) { return !awaited.contains(name); });
        prefixes.keep(names[i], cache_, prompts.segments[i].first_key);
      }
    }
    return at::stack(found);
  }

 private:
  const Network& network_;
  std::vector<Block> blocks_;
  nn::Linear head_;
  Sequences cache_;
};

struct Answerer {
  size_t answer;
  Random random;
  ops::Segment segment;
};

}  // namespace

Rollouts roll_out(const Network& network, const PackedBatch& prompts, const RolloutPlan& plan) {
  const c10::NoGradGuard no_grad;
  const int64_t length = std::ssize(prompts.ids), copies = std::ssize(plan.seeds) / std::ssize(prompts.segments);
  std::vector<Answerer> writers;
  for (const ops::Segment& prompt : prompts.segments) {
    for (int64_t i = 0; i < copies; ++i) {
      const int64_t own = length + std::ssize(writers) * plan.tokens;
      writers.push_back(
          {writers.size(), Random(plan.seeds[writers.size()]), {1, own, 0, prompt.first_key, prompt.keys}});
    }
  }
  std::vector<std::vector<int64_t>> answers(writers.size());
  int64_t reused_tokens = 0;
  CachedNetwork cached(network, length + std::ssize(writers) * plan.tokens);
  for (at::Tensor logits = cached.read(prompts, reused_tokens).repeat_interleave(copies, 0);;) {
    std::vector<double> uniforms;
    uniforms.reserve(writers.size());
    for (Answerer& writer : writers) uniforms.push_back(writer.random.uniform());
    const at::Tensor drawn = sample_tokens(logits, plan.sampling, at::tensor(uniforms, at::kDouble));
    for (const int64_t* token = drawn.const_data_ptr<int64_t>(); const Answerer& writer : writers)
      answers[writer.answer].push_back(*token++);
    std::erase_if(writers, [&](const Answerer& writer) {
      const std::vector<int64_t>& answer = answers[writer.answer];
      return answer.back() == plan.end_token || std::ssize(answer) == plan.tokens ||
             writer.segment.shared + std::ssize(answer) > network.config().context;
    });
    if (writers.empty()) return {answers, reused_tokens};
    PackedBatch next;
    std::vector<int64_t> slots;
    for (Answerer& writer : writers) {
      next.scored.push_back(std::ssize(next.ids));
      next.ids.push_back(answers[writer.answer].back());
      next.positions.push_back(writer.segment.shared + writer.segment.keys);
      slots.push_back(writer.segment.first_key + writer.segment.keys++);
      next.segments.push_back(writer.segment);
    }
    logits = cached.logits(next, at::tensor(slots));
  }
}

}  // namespace palmette::language
