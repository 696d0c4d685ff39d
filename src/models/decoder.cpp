#include "models/decoder.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "ops/parallel.h"

namespace palmette::models {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

int64_t slice_bytes(const DecoderConfig& c) { return LanguageModel::kHeadSlice * c.embedding_width * kFloatBytes; }

}  // namespace

Decoder::Decoder(const LanguageModel& model, int64_t resident_bytes) : model_(model) {
  const DecoderConfig& c = model.config();
  for (int64_t i = 0; i < c.layers && resident_bytes >= block_weights(c) * kFloatBytes; ++i) {
    for (Linear& linear : blocks_.emplace_back(model.load_block(i)).linears) linear.freeze();
    resident_bytes -= block_weights(c) * kFloatBytes;
  }
  for (int64_t token = 0; token < c.vocabulary && resident_bytes >= slice_bytes(c);
       token += LanguageModel::kHeadSlice) {
    head_slices_.emplace_back(model.load_head_slice(token)).freeze();
    resident_bytes -= slice_bytes(c);
  }
}

int64_t Decoder::weight_bytes(const DecoderConfig& config) {
  return config.layers * block_weights(config) * kFloatBytes +
         ops::divide_up(config.vocabulary, LanguageModel::kHeadSlice) * slice_bytes(config);
}

int64_t Decoder::cache_bytes(const DecoderConfig& config, int64_t capacity) {
  return 2 * config.layers * config.key_heads * capacity * config.head_width * kFloatBytes;
}

void Decoder::reset(int64_t batch, int64_t capacity) {
  const DecoderConfig& c = model_.config();
  const auto store = [&] {
    return at::empty({batch, c.key_heads, capacity, c.head_width}, at::device(model_.device()).dtype(at::kFloat));
  };
  caches_.clear();
  for (int64_t i = 0; i < c.layers; ++i) caches_.push_back({.keys = store(), .values = store()});
}

at::Tensor Decoder::step(const at::Tensor& ids) {
  const c10::NoGradGuard no_grad;
  at::Tensor x = model_.embed(ids, caches_.at(0).length);
  for (int64_t i = 0; i < model_.config().layers; ++i) {
    x = i < std::ssize(blocks_) ? blocks_[i].forward(x, &caches_[i]) : model_.load_block(i).forward(x, &caches_[i]);
  }
  x = model_.finish(x.select(1, -1));
  std::vector<at::Tensor> logits;
  for (int64_t token = 0; token < model_.config().vocabulary; token += LanguageModel::kHeadSlice) {
    logits.push_back(logits.size() < head_slices_.size() ? head_slices_[logits.size()](x)
                                                         : model_.load_head_slice(token)(x));
  }
  return at::cat(logits, 1);
}

at::Tensor sample_tokens(const at::Tensor& logits, const at::Tensor& uniforms) {
  const at::Tensor cumulative = logits.softmax(1).cumsum_(1);
  const at::Tensor levels = uniforms.to(cumulative.options()).unsqueeze(1) * cumulative.slice(1, -1);
  return at::searchsorted(cumulative, levels, false, /*right=*/true).clamp_max_(logits.size(1) - 1).squeeze(1).cpu();
}

}  // namespace palmette::models
