// A model's chat template, run as transformers' apply_chat_template runs it.
#pragma once

#include "domains/language/jinja/template.h"
#include "io/hub/model_source.h"

namespace palmette::language {

/// What a template is given.
struct Dialogue {
  io::OrderedJson messages = io::OrderedJson::array();
  io::OrderedJson variables = io::OrderedJson::object();  ///< Such as "tools" and "enable_thinking".
};

class ChatTemplate {
 public:
  /// `origin` names it in messages. It has the special tokens of `source`, which may be null.
  ChatTemplate(std::string text, std::string origin, io::ModelSource* source);
  /// Returns the model's own, if it has one.
  static std::optional<ChatTemplate> of(io::ModelSource& source);
  /// Reads a file of Jinja, or one of JSON that has a "chat_template".
  static ChatTemplate read(const fs::path& file, io::ModelSource* source);
  /// Returns the one that --template chooses: a named format, a file, or if that is empty the model's own.
  static ChatTemplate chosen(io::ModelSource& source, const std::string& choice);

  [[nodiscard]] const std::string& text() const { return text_; }
  /// The text of a special token such as "eos_token", or an empty one.
  [[nodiscard]] std::string special_token(const std::string& name) const { return tokens_.value(name, ""); }
  [[nodiscard]] bool mentions(std::string_view word) const;
  /// From now on it shows this day, written as 2026-12-31, in place of the present.
  void fix_date(const std::string& date);

  /// With `prompts`, the text ends by asking for the assistant's turn.
  [[nodiscard]] jinja::Rendered render(const Dialogue& dialogue, bool prompts) const;

 private:
  /// Takes a text, or a list of named ones.
  static ChatTemplate from_json(const io::Json& given, const std::string& origin, io::ModelSource* source);

  std::string text_, origin_;
  jinja::Template program_;
  std::shared_ptr<const ChatTemplate> for_tools_;  // The template "tool_use", if there is one.
  io::OrderedJson tokens_ = io::OrderedJson::object();
  std::optional<std::tm> date_;
};

/// Today, as fix_date takes it.
std::string today();

}  // namespace palmette::language
