// The texts that `prune` and `compress` are given, and what identifies their inputs.
#pragma once

#include "domains/language/chat/shown_chats.h"
#include "domains/language/text/windows.h"

namespace palmette::language {

/// The options that both jobs have under these names.
struct TextOptions {
  template <class Options>
  static TextOptions of(const Options& o) {
    return {o.calibration, o.eval, o.text_field, o.chat_template, o.ignore_fields, o.eval_windows, o.reading, o.seed};
  }

  fs::path calibration, eval;
  std::string text_field, chat_template;
  std::vector<std::string> ignore_fields;
  std::optional<int64_t> eval_windows;
  ReadOptions reading;
  uint64_t seed;
};

struct GivenTexts {
  /// Of the calibration text.
  [[nodiscard]] std::string hash() const;

  TextWindows calibration;  ///< Either has no ids if its file was not given.
  TextWindows eval;
  std::unique_ptr<ShownChats> chats;  ///< If the calibration is of conversations.
  at::Tensor images;
};

/// Reads so many calibration windows of `window` tokens, and those to score.
GivenTexts read_texts(const TextOptions& options, int64_t windows, int64_t window, io::ModelSource& source,
                      const DecoderConfig& config, const EventSink& sink);

/// The bytes that --memory allows.
int64_t memory_bytes_of(std::optional<double> gigabytes);

/// Refuses more windows than the free memory can hold.
void require_memory_for_windows(int64_t samples, int64_t held_out, int64_t window);

std::string hash_of(const at::Tensor& tokens);

/// Changes when the model's files do, without reading the weights.
std::string stamp_of(io::ModelSource& source, const io::Weights& weights);

}  // namespace palmette::language
