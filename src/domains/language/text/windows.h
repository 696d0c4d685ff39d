// Windows of tokens, [count, length] on the CPU, for scoring and for calibration.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

#include "domains/language/model/language_model.h"
#include "domains/language/text/corpus.h"
#include "domains/language/tokenizer/spelling.h"
#include "domains/language/tokenizer/tokenizer.h"
#include "palmette/core/events.h"

namespace palmette::language {

struct TextWindows {
  at::Tensor ids;
  std::string sha256;  ///< Of the text that was read, as UTF-8 with LF line ends.
  bool has_fields = false;
};

/// Refuses ids beyond the vocabulary. `ids` must not be empty.
void require_in_vocabulary(const TokenIds& ids, int64_t vocabulary);

/// The ids, or the model's start token if there are none.
TokenIds opening_ids(const TokenIds& ids, const DecoderConfig& config);

/// Refuses a field, or a table's options, that none of the texts could have.
void require_field_applies(const std::string& field, const ReadOptions& options,
                           std::initializer_list<TextWindows> texts);

/// The window asked for, checked against the model's context; by default 512, or the context if that is shorter.
int64_t window_length(const DecoderConfig& config, std::optional<int64_t> wanted);

/// A text, and how to cut it into windows.
struct TextSource {
  TextFile file;
  const Tokenizer& tokenizer;
  int64_t vocabulary;
  int64_t length;
  std::optional<Spelling> spelling;  ///< If set, a text that the tokenizer cannot spell is refused.
};

/// The text tokenised once and cut into consecutive windows, without its tail; at most `limit` of them.
TextWindows scoring_windows(const TextSource& text, std::optional<int64_t> limit);

/// Draws `count` windows at random, without repeats, from the start of the file.
TextWindows calibration_windows(const TextSource& text, int64_t count, uint64_t seed);

struct DisjointWindows {
  TextWindows calibration, scoring;
};

/// Returns calibration and scoring windows with no text in common. What is scored is left out of calibration. If that
/// leaves too little, calibration takes the start of its text, and that is not scored.
DisjointWindows disjoint_windows(const TextSource& calibration, int64_t count, uint64_t seed, const TextSource& scoring,
                                 std::optional<int64_t> limit, const EventSink& sink);

/// The scoring windows that share no run of 32 tokens with `fitted`. Both tensors are contiguous.
at::Tensor windows_apart_from(const at::Tensor& fitted, const at::Tensor& windows, const EventSink& sink);

/// Text that the model writes itself, sampled at temperature 1. Weights and caches take about `memory_bytes`,
/// or what is free if that is less. A window that has an opening among `openings` begins with it.
at::Tensor written_windows(const LanguageModel& model, int64_t count, int64_t length, uint64_t seed,
                           int64_t memory_bytes, const EventSink& sink, std::vector<TokenIds> openings = {});

}  // namespace palmette::language
