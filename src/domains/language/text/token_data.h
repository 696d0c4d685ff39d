// The training and validation tokens that [task] names.
#pragma once

#include <optional>

#include "domains/language/text/overlap.h"
#include "domains/language/text/token_files.h"
#include "domains/language/tokenizer/vocabulary.h"

namespace palmette::language {

/// Inputs and the tokens that follow them, [count, length] on the CPU. Short windows are padded with ops::kNoTarget.
struct Windows {
  at::Tensor ids;
  at::Tensor targets;
  int64_t terms;
};

class TokenData {
 public:
  /// Texts are tokenised into the scratch folder. `model` is the pretrained one, or null.
  TokenData(const Options& task, const TaskSetup& setup, io::ModelSource* model);

  /// The tokenizer's vocabulary, which shards without a tokenizer lack.
  [[nodiscard]] const std::optional<Vocabulary>& vocabulary() const { return vocabulary_; }
  /// One more than the largest token.
  [[nodiscard]] int64_t count_symbols(const EventSink& sink) const;
  /// Checks as many tokens as is quick; the rest are checked when they are read.
  void limit_to(int64_t symbols);

  [[nodiscard]] int64_t training_tokens() const { return training_.size(); }
  [[nodiscard]] int64_t validation_tokens() const { return validation_end_ - validation_begin_; }
  [[nodiscard]] Settings hashes() const;

  /// Returns the windows of these training samples. Each epoch cuts the tokens into windows at a new offset, and takes
  /// them in a new order.
  [[nodiscard]] Windows training(const Samples& samples, int64_t length, uint64_t seed) const;
  /// The number of loss terms in these samples' training windows, found without reading them.
  [[nodiscard]] int64_t training_terms(const Samples& samples, int64_t length, uint64_t seed) const;
  /// Consecutive windows, in which every token but the first is predicted once.
  [[nodiscard]] Windows validation(const Samples& samples, int64_t length) const;

 private:
  [[nodiscard]] const TokenFiles& held_out() const { return files_.back(); }
  /// Chooses the end of the text to hold out, and returns the ranges before it that repeat it.
  std::vector<TokenRange> hold_out_end(const Options& task, const OverlapFinder* finder, const EventSink& sink);
  [[nodiscard]] int64_t start_of(int64_t sample, int64_t length, uint64_t seed) const;
  [[nodiscard]] Windows read(const TokenFiles& files, const std::vector<int64_t>& starts, int64_t length,
                             int64_t end) const;

  std::optional<Vocabulary> vocabulary_;
  std::vector<TokenFiles> files_;                 // For training, and then for validation if that has files of its own.
  TokenFiles training_{std::vector<fs::path>()};  // The first of those, less all that is held out.
  int64_t validation_begin_ = 0;
  int64_t validation_end_ = 0;
  int64_t symbols_ = INT64_MAX;
};

}  // namespace palmette::language
