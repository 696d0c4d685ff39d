// Reading formulas as users type them. docs/guides/pde.md has the language.
#pragma once

#include "domains/pde/formulas/expression.h"

namespace palmette::pde {

/// What names mean.
struct Scope {
  /// A formula of which a derivative was taken.
  struct Differentiated {
    Expression formula;
    int64_t coordinate;
    std::string origin;
  };

  /// The coordinates' names: those of space, then the parameters, and last time, "t".
  std::vector<std::string> coordinates;
  /// Names of anything else. One that holds a field takes suffixes, as in u_xy.
  std::map<std::string, Expression> names;
  /// Further functions, of numbers. They may refuse.
  std::map<std::string, std::function<Expression(const std::vector<double>&)>> makers;
  /// The outward normal's components, where there is one.
  Expressions normal;
  /// Further names after `on`.
  std::map<std::string, Expression> places;

  int64_t parameters = 0;
  /// The parser adds to it those that have a kink. Copies of a scope share it.
  std::shared_ptr<std::vector<Differentiated>> differentiated = std::make_shared<std::vector<Differentiated>>();

  [[nodiscard]] int64_t space() const;
  /// Splits a suffix such as "xx" or "rtheta" into coordinates and "n", the longest first. Empty if it cannot.
  [[nodiscard]] std::vector<std::string> split(std::string_view suffix) const;
};

/// A statement of the form `left [= right] [on place]`. The parts that are absent are null.
struct Statement {
  Expression left, right, place;

  [[nodiscard]] Expression residual() const { return right ? call("-", {left, right}) : left; }
};

/// Parses a statement. A complaint starts with `origin` and points at its column.
Statement parse_statement(const std::string& text, const Scope& scope, const std::string& origin);
Expression parse_formula(const std::string& text, const Scope& scope, const std::string& origin);
double parse_constant(const std::string& text, const Scope& scope, const std::string& origin);

/// The names in a text, in order, without any check of the rest.
std::vector<std::string> names_in(const std::string& text);

/// Whether a user may give the name a meaning.
bool is_free_name(const std::string& name);

}  // namespace palmette::pde
