// The tree of a template.
#pragma once

#include "domains/language/jinja/value.h"

namespace palmette::jinja {

/// An expression or a statement. The comment of each kind lists its parts.
struct Node {
  enum class Kind : uint8_t {
    kLiteral,
    kName,
    kList,
    kTuple,
    kDict,       ///< Keys and values in turn.
    kAttribute,  ///< The object. `value` is the attribute's name.
    kItem,       ///< The object and the key.
    kSlice,      ///< The object, the start, the stop and the step.
    kCall,       ///< The function, and then its arguments.
    kFilter,     ///< The value, and then the arguments.
    kTest,       ///< As for a filter.
    kKeyword,    ///< An argument's value. Its name may also be * or **.
    kNot,
    kAnd,
    kOr,
    kBinary,      ///< Two operands of the sign `name`.
    kComparison,  ///< An operand, and then a keyword for each sign with its right operand.
    kChoice,      ///< The condition, the value if it holds, and the value if not.

    kBody,        ///< Statements.
    kOutput,      ///< An expression.
    kIf,          ///< Conditions and bodies in turn.
    kFor,         ///< The target, the items, the condition, the body, and the body for no items.
    kSet,         ///< The target and the value.
    kCapture,     ///< A body, whose text is the value of this expression.
    kMacro,       ///< The body, and then a keyword for each parameter with its default. Its value is a function.
    kScope,       ///< Statements whose variables are their own.
    kGeneration,  ///< A body that the assistant writes.
    kBreak,
    kContinue
  };

  Kind kind;
  int line = 0;
  std::string name;
  Value value;
  std::vector<Node> parts;
  int depth = 1;
};

/// Returns the body of a template. An error names the line.
Node parse_template(std::string_view source);

}  // namespace palmette::jinja
