#include "tasks/windows.h"

#include <ATen/ATen.h>

#include "core/progress.h"
#include "core/random.h"
#include "io/corpus.h"
#include "io/records.h"
#include "io/sha256.h"
#include "models/decoder.h"
#include "models/sampling.h"
#include "ops/parallel.h"

namespace palmette::tasks {
namespace {

TextWindows cut(const TextSource& source, const io::CorpusOptions& options) {
  const auto [text, has_fields] = io::read_corpus(source.path, options);
  const io::TokenIds ids = source.tokenizer.encode(text);
  const int64_t count = std::ssize(ids) / source.length;
  require(count > 0,
          "too little text: {} has {} tokens, and one window takes {}. Give more text or a smaller --window.",
          source.path.string(), ids.size(), source.length);
  require_in_vocabulary(ids, source.vocabulary);
  return {.ids = at::tensor(ids).slice(0, 0, count * source.length).view({count, source.length}),
          .sha256 = io::sha256(text),
          .has_fields = has_fields};
}

}  // namespace

void require_in_vocabulary(const io::TokenIds& ids, int64_t vocabulary) {
  require(std::ranges::max(ids) < vocabulary,
          "the tokenizer gives the token {}, but the model has only {}. They do not belong together.",
          std::ranges::max(ids), vocabulary);
}

io::TokenIds opening_ids(const io::TokenIds& ids, const models::DecoderConfig& config) {
  require(!ids.empty() || config.start_token >= 0, "a text is empty, and the model has no start token to begin with");
  return ids.empty() ? io::TokenIds{config.start_token} : ids;
}

void require_field_applies(const std::string& field, std::initializer_list<TextWindows> texts) {
  require(field.empty() || std::ranges::any_of(texts, &TextWindows::has_fields),
          "--text-field would have no effect: it needs a text in JSON Lines, JSON, CSV or TSV");
}

int64_t window_length(const models::DecoderConfig& config, std::optional<int64_t> wanted) {
  const int64_t length = wanted.value_or(std::min<int64_t>(512, config.context));
  require(length >= 2, "--window is {}; it must be at least 2", length);
  require(length <= config.context, "--window {} is beyond the model's context of {} tokens", length, config.context);
  return length;
}

TextWindows scoring_windows(const TextSource& text, std::optional<int64_t> limit) {
  require(limit.value_or(1) >= 1, "the number of windows to score must be at least 1");
  TextWindows windows = cut(text, {.field = text.field});
  windows.ids = windows.ids.slice(0, 0, limit);
  return windows;
}

TextWindows calibration_windows(const TextSource& text, int64_t count, uint64_t seed) {
  constexpr int64_t kLeastBytes = int64_t{16} << 20;
  constexpr int64_t kBytesPerToken = 64;
  const int64_t bytes = std::clamp(kBytesPerToken * count * text.length, kLeastBytes, io::kLargestText);
  TextWindows windows = cut(text, {.field = text.field, .prefix_bytes = bytes});
  const int64_t available = windows.ids.size(0);
  require(
      available >= count,
      "too little text: {} gives {} windows of {} tokens, and this run needs {}, the held-out ones included. Give more "
      "text, or lower --samples or --window.",
      text.path.string(), available, text.length, count);
  windows.ids = windows.ids.index_select(0, at::tensor(Random(seed).permutation(available)).slice(0, 0, count));
  return windows;
}

at::Tensor written_windows(const models::LanguageModel& model, int64_t count, int64_t length, uint64_t seed,
                           int64_t memory_bytes, const EventSink& sink) {
  constexpr int64_t kLargestBatch = 72;
  const models::DecoderConfig& c = model.config();
  Random random(seed);
  at::Tensor windows = at::empty({count, length}, at::kLong);
  const at::Tensor uniforms = at::empty({count, length}, at::kDouble);
  std::generate_n(uniforms.data_ptr<double>(), uniforms.numel(), [&] { return random.uniform(); });
  for (int64_t i = 0; i < count; ++i) windows[i][0] = c.start_token >= 0 ? c.start_token : random.below(c.vocabulary);

  const int64_t weight_bytes = std::min(memory_bytes / 2, models::Decoder::weight_bytes(model));
  if (weight_bytes < models::Decoder::weight_bytes(model)) {
    emit(sink, Event::Kind::kNote,
         fmt::format("to stay within --memory, weights are read again for every token of calibration text. A "
                     "--calibration file or --memory {:.1f} is much faster.",
                     0.05 + 2e-9 * static_cast<double>(models::Decoder::weight_bytes(model))));
  }
  const int64_t fitting = (memory_bytes - weight_bytes) / models::Decoder::cache_bytes(c, length);
  const int64_t batch = ops::divide_up(count, ops::divide_up(count, std::clamp<int64_t>(fitting, 1, kLargestBatch)));
  const models::Decoder decoder(model, weight_bytes);
  Progress progress(sink, "writing calibration text", static_cast<double>(count * (length - 1)));
  for (int64_t first = 0; first < count; first += batch) {
    const at::Tensor ids = windows.slice(0, first, first + batch);
    models::Sequences sequences = decoder.start(ids.size(0), length);
    for (int64_t t = 1; t < length; ++t) {
      const at::Tensor logits = decoder.step(ids.narrow(1, t - 1, 1), {&sequences});
      const at::Tensor draws = uniforms.slice(0, first, first + batch).select(1, t);
      ids.select(1, t).copy_(models::sample_tokens(logits, {}, draws));
      progress.advance(static_cast<double>(ids.size(0)));
    }
  }
  // A model treats its first position specially, whatever token is there. Rotating most windows shows it other tokens
  // than the start token in that place, as windows cut from real text do.
  for (int64_t i = 0; i < count; ++i) {
    if (i % 4 != 0) windows[i].copy_(windows[i].roll(random.below(length)));
  }
  return windows;
}

}  // namespace palmette::tasks
