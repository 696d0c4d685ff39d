// The kinds of text on which a model is calibrated and judged. The model writes each from a short opening.
#pragma once

#include "domains/language/model/config.h"
#include "domains/language/tokenizer/tokenizer.h"

namespace palmette::language {

struct Opening {
  std::string kind;  ///< "prose", "code" or "chat".
  std::string text;
  TokenIds ids;  ///< If empty, the model begins by itself.
};

class TextMix {
 public:
  /// `chat_template` is that of --template. A model without any gets no conversations.
  TextMix(io::ModelSource& source, const DecoderConfig& config, const std::string& chat_template);

  /// Every leading part of these has the kinds in their shares.
  [[nodiscard]] std::vector<Opening> to_calibrate(int64_t count) const;
  /// These share no opening with those.
  [[nodiscard]] std::vector<Opening> to_judge(int64_t count) const;
  /// A few to show answers to.
  [[nodiscard]] std::vector<Opening> to_show() const;

 private:
  [[nodiscard]] std::vector<Opening> mixed(int64_t count, std::span<const char* const> pattern, size_t first,
                                           size_t choices) const;

  std::map<std::string, std::vector<Opening>> openings_;
};

}  // namespace palmette::language
