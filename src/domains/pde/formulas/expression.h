// Formulas in coordinates and fields: building, differentiating and evaluating them.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <unordered_map>

#include "ops/fields/jets.h"

namespace palmette::pde {

struct Node;
using Expression = std::shared_ptr<const Node>;
using Expressions = std::vector<Expression>;

/// A variable of a formula, or a derivative of a field.
struct Symbol {
  enum class Kind : uint8_t {
    kCoordinate,
    kField,    ///< A function of the coordinates, which the network gives.
    kUnknown,  ///< A number that is fitted.
    kGiven,    ///< Anything else that is known at each point, and counts as constant.
    kSampled   ///< Like kGiven, but it cannot be differentiated.
  };

  Kind kind;
  int64_t index;
  ops::Derivative derivative{};

  auto operator<=>(const Symbol&) const = default;
};

/// A range of values at each of some places.
struct Intervals {
  at::Tensor low, high;
};

/// A function that formulas can call, with its derivatives.
struct Function {
  std::string_view name;
  size_t arity;
  std::function<at::Tensor(const std::vector<at::Tensor>& arguments)> evaluate;
  /// Returns the derivative by argument i, where `self` is the call. It is empty for a function that is constant piece
  /// by piece.
  std::function<Expression(const Expression& self, size_t i)> partial;
  bool jumps = false;  ///< A derivative by a coordinate would miss that.
  /// Bounds on its values, for one that is not among functions().
  std::function<Intervals(const std::vector<Intervals>& arguments)> enclose;
};

/// A number, a symbol or a call. Nodes are shared, so every walk remembers where it has been.
struct Node {
  at::Tensor number;
  std::optional<Symbol> symbol;
  std::shared_ptr<const Function> function;
  Expressions arguments;
  int depth = 1;
  bool fitted = false;  ///< It depends on a field or an unknown.
};

/// The test a = b holds if they differ by less than this share of |a| + |b| + 0.001.
inline constexpr double kEqualWithin = 1e-9;

/// Lists the functions that formulas can call. Operators are among them, by their signs.
const std::vector<Function>& functions();

Expression number(double value);
Expression symbol(const Symbol& symbol);
/// Builds a call, and folds constants, zeros and ones. Refuses a formula that has grown too deep.
Expression call(std::string_view name, const Expressions& arguments);
Expression call(std::shared_ptr<const Function> function, const Expressions& arguments);
std::optional<double> constant_value(const Expression& e);

/// Calls `descend` once on each part, and goes on to its arguments if that returns true.
void visit_parts(const Expressions& roots, const std::function<bool(const Expression&)>& descend);
std::set<Symbol> symbols_in(const Expression& e);
/// Returns the symbols within a test or a sign, which no partial derivative shows.
std::set<Symbol> symbols_in_jumps(const Expression& e);
/// Returns, for each abs, min and max in them, a formula that changes its sign at the kink. With `jumps_too`, it does
/// so for each test and sign as well.
Expressions switches_in(const Expressions& all, bool jumps_too);

/// Returns the largest parts that depend on nothing fitted, but for numbers.
Expressions given_parts(const Expressions& all);
/// Returns the formula with each part for which `other` gives one replaced by that.
Expression rewritten(const Expression& e, const std::function<Expression(const Expression&)>& other);
Expression substituted(const Expression& e, const std::map<Symbol, Expression>& values);
/// Returns the value of a symbol at which the residual is zero, or null unless it is affine in that symbol.
Expression solved_for(const Expression& residual, const Symbol& wanted);
/// Returns the partial derivative by a symbol, with everything else held.
Expression partial(const Expression& e, const Symbol& by);
/// Returns the total derivative by a coordinate, on which the fields depend. Refuses an order beyond the kernels', and
/// a jump.
Expression differentiated(const Expression& e, int64_t coordinate);

/// Evaluates expressions and caches the results. Values broadcast against each other. A copy starts with what the
/// original has worked out.
class Evaluator {
 public:
  using Lookup = std::function<at::Tensor(const Symbol&)>;

  at::Tensor operator()(const Expression& e, const Lookup& lookup);
  /// Works out, and keeps, only the largest parts that depend on nothing fitted.
  void prepare(const Expressions& all, const Lookup& lookup);

 private:
  std::unordered_map<Expression, at::Tensor> known_;
};

}  // namespace palmette::pde
