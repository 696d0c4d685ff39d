#pragma once

#include "domains/language/jinja/value.h"

namespace palmette::jinja {

struct Token {
  enum class Kind : uint8_t {
    kData,     ///< Text outside the tags.
    kOpening,  ///< {{ or {%
    kClosing,
    kName,
    kLiteral,
    kOperator,
    kEnd
  };

  Kind kind;
  std::string text;
  int line = 0;
  Value value;  ///< Of data or a literal.
};

/// Cuts a template into tokens, with Jinja's options trim_blocks and lstrip_blocks. The last one is the end.
std::vector<Token> tokens_of(std::string_view source);

}  // namespace palmette::jinja
