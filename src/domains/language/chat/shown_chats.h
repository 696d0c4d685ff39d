// Conversations for a model on disk, whose ids stand for images as LanguageModel::show has it.
#pragma once

#include "domains/language/chat/chat_data.h"
#include "domains/language/model/language_model.h"

namespace palmette::language {

class ShownChats {
 public:
  /// `choice` is that of --template.
  ShownChats(io::ModelSource& source, const DecoderConfig& config, const std::string& choice);

  /// Returns the prompt for the assistant's next turn. The paths of images start at `base`.
  TokenIds prompt(Conversation conversation, const fs::path& base);
  /// Returns the first `most` conversations of a file, whose answers are to be scored.
  std::vector<Chat> answered(const fs::path& file, int64_t most, int64_t window, const io::Reading& how,
                             const std::vector<std::string>& ignored_fields);
  /// Returns windows of tokens, [count, length]. Each starts with a conversation of the file, and goes on with the next
  /// ones.
  at::Tensor windows(const fs::path& file, int64_t count, int64_t length, uint64_t seed, const io::Reading& how,
                     const std::vector<std::string>& ignored_fields = {});
  /// The images that the conversations have named.
  [[nodiscard]] std::vector<fs::path> image_files() const { return store_ ? store_->files() : std::vector<fs::path>(); }

  [[nodiscard]] const ChatCodec& codec() const { return codec_; }
  /// Returns a hash of the images that the prompts and windows show.
  [[nodiscard]] std::string hash() const;
  /// Returns the embeddings of the images shown; undefined if there are none.
  [[nodiscard]] at::Tensor embeddings(const LanguageModel& model, const EventSink& sink) const;

 private:
  /// Reads and checks conversations until there are `enough`.
  std::vector<Chat> read(const fs::path& file, ChatReader::Needs needs, const io::Reading& how,
                         const std::vector<std::string>& ignored_fields,
                         const std::function<bool(const std::vector<Chat>&)>& enough);
  /// Numbers the images' tokens among the first `length`.
  TokenIds numbered(TokenIds ids, const ImageList& images, size_t length);

  ChatCodec codec_;
  std::unique_ptr<ImageStore> store_;
  ImageList shown_;
  std::map<int64_t, int64_t> first_rows_;
  int64_t rows_ = 0;
};

}  // namespace palmette::language
