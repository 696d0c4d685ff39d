#include "domains/language/text/windows.h"

#include <ATen/ATen.h>

#include <unordered_set>

#include "core/device.h"
#include "core/progress.h"
#include "core/random.h"
#include "domains/language/model/decoder.h"
#include "domains/language/model/sampling.h"
#include "domains/language/text/corpus.h"
#include "domains/language/text/shared_text.h"
#include "io/sha256.h"
#include "io/tables/records.h"
#include "ops/device.h"
#include "ops/parallel.h"

namespace palmette::language {
namespace {

TextWindows cut(const TextSource& source, const Corpus& corpus, const TokenIds& ids) {
  const int64_t count = std::ssize(ids) / source.length;
  require(count > 0,
          "too little text: {} has {} tokens, and one window takes {}. Give more text or a smaller --window.",
          source.file.path.string(), ids.size(), source.length);
  require_in_vocabulary(ids, source.vocabulary);
  return {.ids = at::tensor(ids).slice(0, 0, count * source.length).view({count, source.length}),
          .sha256 = io::sha256(corpus.text),
          .has_fields = corpus.has_fields};
}

Corpus spelled_corpus(const TextSource& source, std::optional<int64_t> prefix_bytes) {
  Corpus corpus = read_corpus(source.file, prefix_bytes);
  if (auto spelling = source.spelling)
    spelling->add(corpus.text).require_known(source.file.path, source.file.reading.sink);
  return corpus;
}

Corpus scoring_corpus(const TextSource& text, std::optional<int64_t> limit) {
  require(limit.value_or(1) >= 1, "the number of windows to score must be at least 1");
  return spelled_corpus(text, {});
}

Corpus calibration_corpus(const TextSource& text, int64_t count) {
  constexpr int64_t kLeastBytes = int64_t{16} << 20;
  constexpr int64_t kBytesPerToken = 64;
  const int64_t bytes = std::clamp(kBytesPerToken * count * text.length, kLeastBytes, io::kLargestText);
  return spelled_corpus(text, bytes);
}

TextWindows first_windows(TextWindows windows, std::optional<int64_t> limit) {
  windows.ids = windows.ids.slice(0, 0, limit);
  return windows;
}

TextWindows drawn_windows(const TextSource& text, TextWindows windows, int64_t count, uint64_t seed) {
  const int64_t available = windows.ids.size(0);
  require(
      available >= count,
      "too little text: {} gives {} windows of {} tokens, and this run needs {}, the held-out ones included. Give more "
      "text, or lower --samples or --window.",
      text.file.path.string(), available, text.length, count);
  windows.ids = windows.ids.index_select(0, at::tensor(Random(seed).permutation(available)).slice(0, 0, count));
  return windows;
}

/// A start of the text that has more than so many windows of tokens, but not many more; or else all of it.
std::string_view start_with_windows(const TextSource& source, std::string_view text, int64_t windows) {
  const auto tokens = static_cast<double>(windows * source.length);
  for (double bytes = tokens; bytes < static_cast<double>(text.size());) {
    std::string_view start = text.substr(0, static_cast<size_t>(bytes));
    while (!start.empty() && (text[start.size()] & 0xC0) == 0x80) start.remove_suffix(1);  // A character stays whole.
    const auto found = static_cast<double>(source.tokenizer.encode(start).size());
    if (found > tokens) return start;
    bytes = 1.01 * bytes * tokens / std::max(found, 1.0) + 16;
  }
  return text;
}

}  // namespace

void require_in_vocabulary(const TokenIds& ids, int64_t vocabulary) {
  require(std::ranges::max(ids) < vocabulary,
          "the tokenizer gives the token {}, but the model has only {}. They do not belong together.",
          std::ranges::max(ids), vocabulary);
}

TokenIds opening_ids(const TokenIds& ids, const DecoderConfig& config) {
  require(!ids.empty() || config.start_token >= 0, "a text is empty, and the model has no start token to begin with");
  return ids.empty() ? TokenIds{config.start_token} : ids;
}

void require_field_applies(const std::string& field, const ReadOptions& options,
                           std::initializer_list<TextWindows> texts) {
  if (std::ranges::any_of(texts, &TextWindows::has_fields)) return;
  require(field.empty(), "--text-field would have no effect: it needs a text in JSON Lines, JSON, Parquet, CSV or TSV");
  io::Reading{options}.forbid_table_options("only a file that ends in .csv or .tsv is a table");
}

int64_t window_length(const DecoderConfig& config, std::optional<int64_t> wanted) {
  const int64_t length = wanted.value_or(std::min<int64_t>(512, config.context));
  require(length >= 2, "--window is {}; it must be at least 2", length);
  require(length <= config.context, "--window {} is beyond the model's context of {} tokens", length, config.context);
  return length;
}

TextWindows scoring_windows(const TextSource& text, std::optional<int64_t> limit) {
  const Corpus corpus = scoring_corpus(text, limit);
  return first_windows(cut(text, corpus, text.tokenizer.encode(corpus.text)), limit);
}

TextWindows calibration_windows(const TextSource& text, int64_t count, uint64_t seed) {
  const Corpus corpus = calibration_corpus(text, count);
  return drawn_windows(text, cut(text, corpus, text.tokenizer.encode(corpus.text)), count, seed);
}

DisjointWindows disjoint_windows(const TextSource& calibration, int64_t count, uint64_t seed, const TextSource& scoring,
                                 std::optional<int64_t> limit, const EventSink& sink) {
  const Corpus fitted = calibration_corpus(calibration, count), scored = scoring_corpus(scoring, limit);
  const auto drawn = [&](const TokenIds& ids) {
    return drawn_windows(calibration, cut(calibration, fitted, ids), count, seed);
  };
  const TextWindows asked = first_windows(cut(scoring, scored, scoring.tokenizer.encode(scored.text)), limit);
  const std::string unscored = without_shared_text(
      fitted.text, limit ? start_with_windows(scoring, scored.text, asked.ids.size(0)) : scored.text);
  const TokenIds ids = calibration.tokenizer.encode(unscored);
  if (unscored.size() == fitted.text.size()) return {drawn(ids), asked};
  if (std::ssize(ids) >= count * calibration.length) {
    emit(sink, Event::Kind::kNote,
         fmt::format("{} bytes of {} are left out of calibration, since --eval scores them",
                     fitted.text.size() - unscored.size(), calibration.file.path.string()));
    return {drawn(ids), asked};
  }
  const std::string_view start = start_with_windows(calibration, fitted.text, count);
  const TextWindows taken = drawn(calibration.tokenizer.encode(start));
  const std::string unfitted = without_shared_text(scored.text, start);
  const TokenIds rest = scoring.tokenizer.encode(unfitted);
  require(std::ssize(rest) >= scoring.length,
          "--calibration and --eval hold the same text, and there is too little for both. Give another file as --eval, "
          "or lower --samples or --window.");
  emit(sink, Event::Kind::kWarning,
       fmt::format("--calibration and --eval hold the same text. Calibration takes the first {} bytes of {}, so {} "
                   "bytes of {} are not scored.",
                   start.size(), calibration.file.path.string(), scored.text.size() - unfitted.size(),
                   scoring.file.path.string()));
  return {taken, first_windows(cut(scoring, scored, rest), limit)};
}

at::Tensor windows_apart_from(const at::Tensor& fitted, const at::Tensor& windows, const EventSink& sink) {
  const int64_t run = std::min<int64_t>(32, windows.size(1));
  const auto runs_of = [&](const at::Tensor& row) {
    std::vector<std::string_view> runs;
    for (const int64_t* id = row.const_data_ptr<int64_t>(); std::ssize(runs) + run <= row.numel(); ++id)
      runs.emplace_back(reinterpret_cast<const char*>(id), run * sizeof(int64_t));
    return runs;
  };
  std::unordered_set<std::string_view> seen;
  std::ranges::copy(runs_of(fitted), std::inserter(seen, seen.end()));
  std::vector<at::Tensor> apart = windows.unbind();
  const auto is_seen = [&](std::string_view tokens) { return seen.contains(tokens); };
  const size_t shared =
      std::erase_if(apart, [&](const at::Tensor& row) { return std::ranges::any_of(runs_of(row), is_seen); });
  require(!apart.empty(), "every window of --eval shares text with --calibration. Give another file as --eval.");
  if (shared > 0)
    emit(sink, Event::Kind::kWarning,
         fmt::format("{} windows of --eval are not scored, since --calibration holds their text", shared));
  return at::stack(apart);
}

at::Tensor written_windows(const LanguageModel& model, int64_t count, int64_t length, uint64_t seed,
                           int64_t memory_bytes, const EventSink& sink, std::vector<TokenIds> openings) {
  constexpr int64_t kLargestBatch = 72;
  const DecoderConfig& c = model.config();
  Random random(seed);
  at::Tensor windows = at::empty({count, length}, at::kLong);
  const at::Tensor uniforms = at::empty({count, length}, at::kDouble);
  std::generate_n(uniforms.data_ptr<double>(), uniforms.numel(), [&] { return random.uniform(); });
  openings.resize(count);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t start = c.start_token >= 0 ? c.start_token : random.below(c.vocabulary);
    windows[i][0] = openings[i].empty() ? start : openings[i][0];
  }

  const bool limited = ops::traits_of(model.device()).main_memory;  // The limit is on main memory.
  memory_bytes = std::min(limited ? memory_bytes : INT64_MAX, available_memory(model.device()) / 5 * 4);
  const int64_t weight_bytes =
      std::min(limited ? memory_bytes / 2 : memory_bytes / 8 * 7, Decoder::weight_bytes(model));
  if (weight_bytes < Decoder::weight_bytes(model) && !limited) {
    emit(sink, Event::Kind::kWarning,
         "the model does not fit on the device, so weights are uploaded again for every token that it writes. "
         "It writes least with a --calibration file.");
  } else if (weight_bytes < Decoder::weight_bytes(model)) {
    emit(sink, Event::Kind::kNote,
         fmt::format("to stay within --memory, weights are read again for every token of calibration text. A "
                     "--calibration file or --memory {:.1f} is much faster.",
                     0.05 + 2e-9 * static_cast<double>(Decoder::weight_bytes(model))));
  }
  const int64_t fitting = (memory_bytes - weight_bytes) / Decoder::cache_bytes(c, length);
  const int64_t batch = ops::divide_up(count, ops::divide_up(count, std::clamp<int64_t>(fitting, 1, kLargestBatch)));
  const Decoder decoder(model, weight_bytes);
  Progress progress(sink, "writing calibration text", static_cast<double>(count * (length - 1)));
  for (int64_t first = 0; first < count; first += batch) {
    const at::Tensor ids = windows.slice(0, first, first + batch);
    Sequences sequences = decoder.start(ids.size(0), length);
    for (int64_t t = 1; t < length; ++t) {
      const at::Tensor logits = decoder.step(ids.narrow(1, t - 1, 1), {&sequences});
      const at::Tensor draws = uniforms.slice(0, first, first + batch).select(1, t);
      ids.select(1, t).copy_(sample_tokens(logits, {}, draws));
      for (int64_t i = first; i < first + ids.size(0); ++i) {
        if (t < std::ssize(openings[i])) windows[i][t] = openings[i][t];
      }
      progress.advance(static_cast<double>(ids.size(0)));
    }
  }
  // A model treats its first position specially, whatever token is there. Rotating most windows shows it other tokens
  // than the start token in that place, as windows cut from real text do.
  for (int64_t i = 0; i < count; ++i) {
    if (i % 4 != 0 && openings[i].empty()) windows[i].copy_(windows[i].roll(random.below(length)));
  }
  return windows;
}

}  // namespace palmette::language
