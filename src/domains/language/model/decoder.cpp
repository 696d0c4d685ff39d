#include "domains/language/model/decoder.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "core/device.h"
#include "core/progress.h"
#include "domains/language/model/mixture.h"
#include "ops/device.h"
#include "ops/parallel.h"

namespace palmette::language {
namespace {

/// Packed weights are read from the file on first use. For an expert that would be in the middle of some answer.
void run_each_layer(const Block& block) {
  for (size_t i = 0; const LinearSpec& layer : linear_specs(*block.config, block.index))
    std::ignore = block.linears[i++](at::zeros({1, layer.inputs}, at::kFloat));
}

/// The bytes that a device needs for the weights that it does not keep: a block, or two slices of the output layer.
/// Refuses a device that lacks them.
int64_t room_to_upload(const LanguageModel& model) {
  const DecoderConfig& c = model.config();
  int64_t bytes = 2 * std::min(LanguageModel::kHeadSlice, c.vocabulary) * c.hidden * int64_t{sizeof(float)};
  for (int64_t i = 0; i < c.layers; ++i) bytes = std::max(bytes, model.block_bytes(i));
  require_memory(static_cast<double>(bytes), model.device(), "running one block at a time", "Take a device with more.");
  return bytes;
}

}  // namespace

Decoder::Decoder(const LanguageModel& model, int64_t resident_bytes, const EventSink& sink)
    : model_(model), ending_(model.load_ending()) {
  if (!ops::traits_of(model.device()).main_memory && resident_bytes < weight_bytes(model))
    upload_bytes_ = room_to_upload(model);
  resident_bytes -= upload_bytes_;
  Progress progress(sink, "loading the weights", static_cast<double>(model.config().layers));
  for (int64_t i = 0; i < model.config().layers && resident_bytes >= model.block_bytes(i); ++i) {
    blocks_.push_back(model.load_block(i, LanguageModel::Use::kDecoding));
    if (model.weights().packed() != nullptr && model.config().mixture && model.device().is_cpu())
      run_each_layer(blocks_.back());
    resident_bytes -= model.block_bytes(i);
    progress.advance();
  }
  token_passes_.resize(model.config().layers);
  std::ranges::transform(blocks_, token_passes_.begin(), token_pass_of);
  if (resident_bytes < model.head_bytes()) return;
  head_ = model.load_head();
  const bool whole =
      std::ssize(blocks_) == model.config().layers && resident_bytes - model.head_bytes() >= model.table_bytes();
  const bool host_routes =
      std::ranges::any_of(blocks_, [](const Block& b) { return b.router.defined() && b.routed.empty(); });
  if (ops::traits_of(model.device()).queued && whole && !host_routes) tables_ = model.load_tables(*head_);
}

int64_t Decoder::weight_bytes(const LanguageModel& model) {
  int64_t bytes = model.head_bytes() + (ops::traits_of(model.device()).queued ? model.table_bytes() : 0);
  for (int64_t i = 0; i < model.config().layers; ++i) bytes += model.block_bytes(i);
  return bytes;
}

int64_t Decoder::free_bytes() const { return available_memory(model_.device()) - upload_bytes_; }

int64_t Decoder::cache_bytes(const DecoderConfig& config, int64_t capacity) {
  return 2 * config.layers * config.key_heads * capacity * config.head_width * int64_t{sizeof(float)};
}

Sequences Decoder::start(int64_t batch, int64_t capacity) const {
  graph_caches_.clear();  // They may be all that keeps a finished batch's memory.
  const DecoderConfig& c = model_.config();
  const auto stores = [&] {
    const at::TensorOptions options = at::device(model_.device()).dtype(model_.decoding_type());
    // The twin of a replayed step reads all of it, and fused attention wants the length of its mask aligned.
    return (tables_
                ? at::zeros({c.layers, batch, c.key_heads, ops::divide_up(capacity, 16) * 16, c.head_width}, options)
                : at::empty({c.layers, batch, c.key_heads, capacity, c.head_width}, options))
        .unbind();
  };
  return {.batch = batch, .keys = stores(), .values = stores()};
}

at::Tensor Decoder::logits_of(const at::Tensor& embedded, std::span<const TokenPositions> placements) const {
  const DecoderConfig& c = model_.config();
  const auto use =
      ops::traits_of(model_.device()).main_memory ? LanguageModel::Use::kAnything : LanguageModel::Use::kOneStep;
  ResidualStream stream{embedded};
  const bool one_token = embedded.numel() == c.hidden && (embedded.is_cpu() || !placements[0].next_of.empty());
  for (int64_t i = 0; i < c.layers; ++i) {
    if (one_token && token_passes_[i]) {
      stream = {token_passes_[i](stream.sum(), placements[0])};
    } else {
      const auto through = [&](const Block& block) -> ResidualStream {
        if (i + 1 < c.layers || embedded.size(1) == 1) return block.forward(stream, placements);
        // Only the last position goes on to the logits.
        return {block.mlp_half(block.attention_half(stream.sum(), placements).slice(1, -1).contiguous())};
      };
      stream = i < std::ssize(blocks_) ? through(blocks_[i]) : through(model_.load_block(i, use));
    }
  }
  const at::Tensor x = ending_(stream.sum().select(1, -1));
  if (head_) return ops::soft_capped((*head_)(x.to(head_->input_type(x))).to(at::kFloat), c.logit_cap);
  std::vector<at::Tensor> logits;
  for (int64_t token = 0; token < c.vocabulary; token += LanguageModel::kHeadSlice) {
    logits.push_back(model_.load_head_slice(token)(x));
  }
  return ops::soft_capped(at::cat(logits, 1), c.logit_cap);
}

at::Tensor Decoder::replayed_step(const at::Tensor& ids, const std::vector<Sequences*>& groups) const {
  std::vector<int64_t> positions;
  std::vector<at::Tensor> caches;
  for (const Sequences* group : groups) {
    positions.insert(positions.end(), group->batch, group->length);
    caches.push_back(group->keys[0]);
  }
  if (!std::ranges::equal(caches, graph_caches_, &at::Tensor::is_same)) graph_.forget();
  graph_caches_ = caches;
  const auto step = [&](const std::vector<at::Tensor>& inputs) -> std::vector<at::Tensor> {
    const TokenPositions place(inputs[0][1], {groups.begin(), groups.end()});
    return {logits_of((*tables_)(inputs[0][0], place.next_positions), {&place, 1})};
  };
  return graph_({at::stack({ids.flatten(), at::tensor(positions)})}, model_.device(), step)[0];
}

at::Tensor Decoder::step(const at::Tensor& ids, const std::vector<Sequences*>& groups) const {
  const c10::NoGradGuard no_grad;
  std::optional<ops::ChangingLengths> changing;
  if (ops::traits_of(model_.device()).queued) changing.emplace();
  at::Tensor logits;
  const std::optional<Mixture>& mixture = model_.config().mixture;
  if (tables_ && ids.size(1) == 1 && (!mixture || routes_each_token(*mixture, ids.size(0))) &&
      ids.min().item<int64_t>() >= 0) {  // Negative ids stand for images.
    logits = replayed_step(ids, groups);
  } else {
    std::vector<TokenPositions> placements;
    std::vector<at::Tensor> embedded;
    for (int64_t first = 0; const Sequences* group : groups) {
      placements.emplace_back(model_.config(), group->batch, ids.size(1), model_.device(), group);
      embedded.push_back(
          model_.embed(ids.narrow(0, std::exchange(first, first + group->batch), group->batch), group->length));
    }
    logits = logits_of(at::cat(embedded), placements);
  }
  for (Sequences* group : groups) group->length += ids.size(1);
  return logits;
}

}  // namespace palmette::language
