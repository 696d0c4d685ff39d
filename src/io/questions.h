#pragma once

#include <string>
#include <vector>

namespace palmette::io {

struct Question {
  std::string text;
  std::vector<std::string> choices;
  int64_t answer = 0;  ///< An index into `choices`.
};

/// Multiple-choice questions from the bytes of a JSON Lines or JSON file. docs/inputs.md lists the fields.
std::vector<Question> parse_questions(std::string bytes, const std::string& name);

}  // namespace palmette::io
