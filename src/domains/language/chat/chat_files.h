// The files beside a chat model's weights, as transformers reads them.
#pragma once

#include "domains/language/model/network.h"
#include "domains/language/tokenizer/vocabulary.h"
#include "io/hub/model_source.h"

namespace palmette::language {

class ChatFiles {
 public:
  /// Starts from the source's own, if there is one.
  ChatFiles(io::ModelSource* source, Vocabulary words);

  [[nodiscard]] const Vocabulary& vocabulary() const { return vocabulary_; }

  /// Adds a token, unless the tokenizer has it whole already. Returns its id.
  int64_t add_token(const std::string& text, bool special = true);
  /// Writes the template, and makes its end token, if it has one, the tokenizer's. Comes after the tokens were added.
  void use_template(const std::string& text, const std::string& end);
  /// Adds the token to those at which generation stops.
  void stop_at(const std::string& token);
  void use_processor(io::Json settings, int64_t tokens_in_tile);
  void use_config(io::Json config, at::ScalarType type);

  void write(const fs::path& folder) const;
  /// Writes a folder that PEFT loads on top of `base`, the model that the run began with. If tokens were added to that,
  /// it also gets the matrices that have a row for each.
  void write_adapter(const Network& network, const std::string& base, bool added_tokens, const fs::path& folder) const;

 private:
  [[nodiscard]] io::Json parsed(const std::string& name) const;
  /// The member of the source's config.json, or of its decoder's part of that.
  [[nodiscard]] io::Json configured(const std::string& key) const;
  /// The special tokens and limits of the tokenizer, for settings that name no class of a model's own.
  [[nodiscard]] io::Json portable_settings() const;

  std::map<std::string, std::string> files_;
  Vocabulary vocabulary_;
  bool new_tokens_;
};

}  // namespace palmette::language
