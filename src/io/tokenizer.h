#pragma once

#include <array>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "io/bpe.h"
#include "io/json.h"
#include "io/model_source.h"
#include "io/pretokenizer.h"

namespace palmette::io {

/// Tokens that are cut out of the text whole, leftmost and longest first.
class AddedTokens {
 public:
  void add(const std::string& content, const Json& entry);

  /// Appends the tokens found to `ids`, and visits the text between them with its offset.
  void split(std::string_view text, TokenIds& ids, const std::function<void(std::string_view, size_t)>& visit) const;

 private:
  struct Token {
    std::string content;
    int32_t id;
    bool strips_left;
    bool strips_right;
    bool single_word;
  };

  std::array<std::vector<Token>, 256> by_first_byte_;  // Longest first.
};

/// Encodes as the tokenizers library does with the same tokenizer.json, but never truncates or pads.
class Tokenizer {
 public:
  explicit Tokenizer(const Json& file);
  static Tokenizer load(ModelSource& source);

  /// The path of a model's tokenizer.json.
  static fs::path locate(ModelSource& source);

  /// With the special tokens that the tokenizer adds before a text that `opens` a document, and after one that `closes`
  /// it.
  [[nodiscard]] TokenIds encode(std::string_view text, bool opens = true, bool closes = true) const;

 private:
  void add_template(const Json& step);

  Bpe model_;
  Normalizer normalizer_;
  PreTokenizer pre_tokenizer_;
  AddedTokens raw_tokens_;
  AddedTokens normalized_tokens_;
  TokenIds prefix_;
  TokenIds suffix_;
};

}  // namespace palmette::io
