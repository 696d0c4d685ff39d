// Conversations as tokens, all checked before any is used.
#pragma once

#include "domains/language/chat/chat_codec.h"
#include "domains/language/chat/rewards.h"
#include "domains/language/images/image_store.h"

namespace palmette::language {

/// One sample: an encoded conversation with its images and what its loss needs.
struct Chat : EncodedChat {
  TokenIds rejected;  ///< What follows the prompt in the worse answer of a pair.
  ImageList images;
  int64_t tiles = 0;
  std::string facts, question;  ///< For a reward, and for showing its answer.
  /// Hashes of what it teaches or is scored on: the whole conversation, both sides of a pair, or the prompt.
  std::vector<size_t> wholes;
  std::vector<size_t> beginnings;  ///< Hashes of the conversation up to each earlier answer.
  bool has_unwanted = false;       ///< Whether its record marks an answer as not to be learnt.

  [[nodiscard]] int64_t terms() const { return std::ranges::count(trained, true); }
};

using Chats = std::vector<const Chat*>;

ImageList images_of(const Chats& chats);

/// Reads and checks records, and collects the good ones as Chats.
class ChatReader {
 public:
  /// What each record must satisfy.
  struct Needs {
    RecordUse use = RecordUse::kAnswers;
    bool answers = true;  ///< Whether each must have an answer to learn from.
    int64_t window = INT64_MAX;
    int64_t new_tokens = 0;  ///< The tokens that must fit after the prompt.
    const Reward* reward = nullptr;
    bool scored = false;  ///< Whether the reward will score these, so that each must have what it needs.
    const char* window_name = "task.window";
  };

  /// `images` is null for a model that reads only text.
  ChatReader(const ChatCodec& codec, ImageStore* images, const Needs& needs, io::FieldAudit& audit,
             const EventSink& sink);

  /// Reads a file's records, until `enough` accepts the good ones so far.
  void read(const fs::path& file, const io::Reading& how,
            const std::function<bool(const std::vector<Chat>&)>& enough = {});
  void add(const io::Json& record, const std::string& place, const fs::path& base, const io::AsWritten& written = {});
  /// The good ones so far.
  std::vector<Chat> take();

  /// How many were left out because their records mark every answer as not to be learnt.
  [[nodiscard]] int64_t unwanted() const { return unwanted_; }
  /// Warns of turns that the template has left out of the good ones.
  void warn_of_lost_turns(const std::string& origin, const EventSink& sink) const;
  /// The count of unknown characters in all the turns so far.
  [[nodiscard]] const Spelling& spelling() const { return spelling_; }
  [[nodiscard]] int64_t faults() const { return faults_; }
  /// Returns the first few faults, a line each.
  [[nodiscard]] std::string fault_lines() const;

 private:
  struct Waiting {
    std::string place, fault;
    Conversation conversation;
    Chat chat;
  };

  void identify(Waiting& item) const;
  void encode(Waiting& item) const;
  void flush();

  const ChatCodec& codec_;
  ImageStore* images_;
  Needs needs_;
  io::FieldAudit& audit_;
  Spelling spelling_;
  io::SplitCheck splits_;
  Progress progress_;
  std::vector<Waiting> waiting_;  // For their images to be checked together.
  std::vector<Chat> chats_;
  std::vector<std::string> first_faults_;
  std::map<std::string, int64_t> lost_turns_;  // The conversations with one, by its role.
  int64_t faults_ = 0, unwanted_ = 0;
};

/// Returns a hash that changes with the chats' tokens, images and facts, and not with where their files are.
std::string fingerprint(const std::vector<Chat>& chats, const ImageStore* images);

}  // namespace palmette::language
