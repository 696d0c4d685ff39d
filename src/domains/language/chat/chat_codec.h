// Converts between conversations and a model's tokens.
#pragma once

#include <span>

#include "domains/language/chat/answer_spans.h"
#include "domains/language/chat/conversations.h"
#include "domains/language/images/image_processor.h"
#include "domains/language/model/config.h"
#include "domains/language/tokenizer/detokenizer.h"
#include "domains/language/tokenizer/spelling.h"
#include "domains/language/tokenizer/tokenizer.h"

namespace palmette::language {

/// A conversation as tokens.
struct EncodedChat {
  TokenIds ids;               ///< With models::kImageId for each token of an image.
  std::vector<bool> trained;  ///< Whether each token is trained on.
  int64_t prompt = 0;         ///< How many come before the last answer, whether that is given or yet to be written.
  std::set<std::string> roles_left_out;  ///< Of turns whose words the template does not write, and "reasoning".
};

/// The tokens at which a model's settings end a text. As in transformers, generation_config.json overrides config.json.
std::set<int64_t> end_tokens_of(io::ModelSource& source);

class ChatCodec {
 public:
  /// `stops` are the tokens at which the model's settings end a text.
  ChatCodec(const io::Json& tokenizer, ChatTemplate chat_template, const std::set<int64_t>& stops, DecoderConfig config,
            const io::Json& processor_settings);
  /// `choice` is that of --template.
  static ChatCodec load(io::ModelSource& source, const DecoderConfig& config, const std::string& choice);

  /// The tokens that images are written with.
  static std::vector<std::string> image_tokens();

  [[nodiscard]] bool sees() const { return processor_ != nullptr; }
  [[nodiscard]] const ImageProcessor& processor() const { return *processor_; }
  [[nodiscard]] int64_t patches_in_tile() const { return side_ * side_; }
  [[nodiscard]] int64_t tokens_in_tile() const;
  [[nodiscard]] const ChatTemplate& chat_template() const { return template_; }
  /// The token that ends an answer, as its text and as its id. They are empty and -1 if there is none.
  [[nodiscard]] const std::string& end_text() const { return end_text_; }
  [[nodiscard]] int64_t end_token() const { return end_token_; }
  /// Returns a Spelling that has counted no text yet.
  [[nodiscard]] Spelling spelling() const { return spelling_; }

  /// Encodes a conversation. Unless the assistant has the last turn, the tokens end by asking for one.
  [[nodiscard]] EncodedChat encode(const Conversation& conversation, std::span<const Tiling> images) const;
  /// Returns the tokens that ask for the assistant's next turn.
  [[nodiscard]] TokenIds prompt(const Dialogue& dialogue, std::span<const Tiling> images = {}) const;
  /// Returns a conversation in the form that the template takes. Templates differ on whether a call's arguments are an
  /// object or a text, and on whether a turn without words has null.
  [[nodiscard]] Dialogue dialogue_of(const Conversation& conversation, bool prompts) const;
  /// The names of a dialogue's tools, documents, calls or reasoning, if the template has no place for them.
  [[nodiscard]] std::set<std::string> fields_left_out(const Dialogue& dialogue, bool prompts) const;
  /// Returns the tokens' text, without special tokens and outer spaces.
  [[nodiscard]] std::string decode(std::span<const int64_t> ids) const;

 private:
  [[nodiscard]] std::string written(const Tiling& tiling) const;
  [[nodiscard]] TokenIds tokens_of(std::string_view text, bool opens) const;
  /// Writes out each image in place of its marker.
  void expand(Transcript& transcript, std::span<const Tiling> images) const;
  [[nodiscard]] TokenIds checked(TokenIds ids, std::span<const Tiling> images) const;
  [[nodiscard]] io::OrderedJson message_of(const Turn& turn) const;

  Tokenizer tokenizer_;
  Detokenizer detokenizer_;
  Spelling spelling_;
  ChatTemplate template_;
  DecoderConfig config_;
  std::shared_ptr<const ImageProcessor> processor_;
  bool in_parts_;  // A turn's content is a list of parts.
  TurnEnds ends_;
  std::string end_text_;
  int64_t side_ = 0, end_token_ = -1;
};

}  // namespace palmette::language
