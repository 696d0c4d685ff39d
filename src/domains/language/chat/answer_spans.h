// Finds what the assistant says in the text that any chat template writes.
#pragma once

#include <set>

#include "domains/language/chat/chat_template.h"

namespace palmette::language {

/// The tokens with which a turn may end.
class TurnEnds {
 public:
  /// `added` are the tokens that the tokenizer takes whole, and `stops` those at which the model's settings end a text.
  TurnEnds(const ChatTemplate& chat_template, std::vector<std::string> added, std::set<std::string> stops,
           bool in_parts);

  /// The token that the template puts after an answer. It is empty if there is none.
  [[nodiscard]] const std::string& usual() const { return usual_; }
  /// Returns where an answer ends within the text from its last words to those of the next turn. `alone` is that text
  /// when no turn follows.
  [[nodiscard]] size_t end_in(std::string_view between, std::string_view alone) const;
  /// The length of the added token with which a text ends, or 0.
  [[nodiscard]] size_t last_token_in(std::string_view text) const;

 private:
  std::vector<std::string> added_;  // The longest first.
  std::set<std::string> stops_;
  std::string usual_;
};

struct Transcript {
  std::string text;
  /// For each of the assistant's turns, from the end of the prompt that would ask for it to the end of its closing
  /// token.
  std::vector<jinja::Span> answers;
  std::set<std::string> roles_left_out;  ///< Of turns whose words the template does not write.
};

/// The roles of the turns whose words a prompt for this dialogue leaves out.
std::set<std::string> roles_left_out(const ChatTemplate& chat_template, const Dialogue& dialogue);

/// Writes a dialogue, and unless the assistant has the last turn asks for one.
///
/// A template may write earlier turns differently once others follow, so prefixes of the text do not tell where an
/// answer is. The dialogue is therefore also written with marks around each turn's words. From the mark before an
/// answer, the prompt for it and the whole text are compared. Tags `generation` take precedence.
Transcript transcribe(const ChatTemplate& chat_template, const Dialogue& dialogue, const TurnEnds& ends);

}  // namespace palmette::language
