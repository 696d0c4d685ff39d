#include "domains/pde/formulas/expression.h"

#include <ATen/ATen.h>

#include <numbers>
#include <unordered_set>

#include "core/require.h"

namespace palmette::pde {
namespace {

constexpr int kDeepest = 2000;

using Values = const std::vector<at::Tensor>&;
using Self = const Expression&;

Expression operator+(Self a, Self b) { return call("+", {a, b}); }
Expression operator-(Self a, Self b) { return call("-", {a, b}); }
Expression operator*(Self a, Self b) { return call("*", {a, b}); }
Expression operator/(Self a, Self b) { return call("/", {a, b}); }
Expression operator-(Self a) { return number(-1) * a; }
Self first(Self e) { return e->arguments[0]; }
Self second(Self e) { return e->arguments[1]; }

Expression arc_slope(Self e) { return number(1) / call("sqrt", {number(1) - first(e) * first(e)}); }

at::Tensor as_number(const at::Tensor& truth, Values v) { return truth.to(at::result_type(v[0], v[1])); }

at::Tensor nearly_equal(Values v) {
  const double tolerance = at::result_type(v[0], v[1]) == at::kDouble ? kEqualWithin : 1e-6;
  return as_number((v[0] - v[1]).abs() <= (v[0].abs() + v[1].abs() + 1e-3) * tolerance, v);
}

at::Tensor power(Values v) { return v[1].dim() == 0 && v[1].is_cpu() ? v[0].pow(v[1].item()) : v[0].pow(v[1]); }

/// By the chain rule, from the derivatives of the symbols.
Expression derive(Self root, bool across_jumps, const std::function<Expression(const Symbol&)>& of_symbol) {
  std::unordered_map<const Node*, Expression> done;
  const std::function<Expression(Self)> walk = [&](Self e) {
    if (const auto found = done.find(e.get()); found != done.end()) return found->second;
    Expression sum = e->symbol ? of_symbol(*e->symbol) : number(0);
    Expressions inner;
    for (Self argument : e->arguments) inner.push_back(walk(argument));
    for (size_t i = 0; i < inner.size(); ++i) {
      if (constant_value(inner[i]) == 0) continue;
      require(across_jumps || !e->function->jumps,
              "this differentiates a test, a sign or a table's slope, and would miss the jump there. Give the flux a "
              "field of its own, "
              "as in q = k*u_x and q_x = 0.");
      // A product with zero would keep the NaN of the branch that is not taken.
      if (e->function->name == "where") sum = call("where", {first(e), inner[1], inner[2]});
      if (e->function->partial) sum = sum + e->function->partial(e, i) * inner[i];
    }
    require(done.size() < 100'000, "the formula's derivative has more than 100000 parts");
    return done[e.get()] = sum;
  };
  return walk(root);
}

/// CUDA's `where` would wait to upload a constant.
at::Tensor chosen(Values v) {
  const auto elsewhere = std::ranges::find_if_not(v, &at::Tensor::is_cpu);
  const auto placed = [&](const at::Tensor& x) {
    return elsewhere != v.end() && x.is_cpu() ? at::full({}, x.item(), x.options().device(elsewhere->device())) : x;
  };
  return at::where(placed(v[0]) != 0, placed(v[1]), placed(v[2]));
}

}  // namespace

const std::vector<Function>& functions() {
  static const std::vector<Function> kAll = {
      {"+", 2, [](Values v) { return v[0] + v[1]; }, [](Self, size_t) { return number(1); }},
      {"-", 2, [](Values v) { return v[0] - v[1]; }, [](Self, size_t i) { return number(i == 0 ? 1 : -1); }},
      {"*", 2, [](Values v) { return v[0] * v[1]; }, [](Self e, size_t i) { return e->arguments[1 - i]; }},
      {"/", 2, [](Values v) { return v[0] / v[1]; },
       [](Self e, size_t i) { return (i == 0 ? number(1) : -e) / second(e); }},
      {"^", 2, power,
       [](Self e, size_t i) {
         return i == 0 ? second(e) * call("^", {first(e), second(e) - number(1)}) : e * call("log", {first(e)});
       }},
      {"<", 2, [](Values v) { return as_number(v[0] < v[1], v); }, nullptr, true},
      {"<=", 2, [](Values v) { return as_number(v[0] <= v[1], v).maximum(nearly_equal(v)); }, nullptr, true},
      {"=", 2, nearly_equal, nullptr, true},
      // The same as <, for the slopes on either side of a kink.
      {"<<", 2, [](Values v) { return as_number(v[0] < v[1], v); }, nullptr},
      {"sin", 1, [](Values v) { return v[0].sin(); }, [](Self e, size_t) { return call("cos", e->arguments); }},
      {"cos", 1, [](Values v) { return v[0].cos(); }, [](Self e, size_t) { return -call("sin", e->arguments); }},
      {"tan", 1, [](Values v) { return v[0].tan(); }, [](Self e, size_t) { return number(1) + e * e; }},
      {"sinh", 1, [](Values v) { return v[0].sinh(); }, [](Self e, size_t) { return call("cosh", e->arguments); }},
      {"cosh", 1, [](Values v) { return v[0].cosh(); }, [](Self e, size_t) { return call("sinh", e->arguments); }},
      {"tanh", 1, [](Values v) { return v[0].tanh(); }, [](Self e, size_t) { return number(1) - e * e; }},
      {"asin", 1, [](Values v) { return v[0].asin(); }, [](Self e, size_t) { return arc_slope(e); }},
      {"acos", 1, [](Values v) { return v[0].acos(); }, [](Self e, size_t) { return -arc_slope(e); }},
      {"atan", 1, [](Values v) { return v[0].atan(); },
       [](Self e, size_t) { return number(1) / (number(1) + first(e) * first(e)); }},
      {"atan2", 2, [](Values v) { return v[0].atan2(v[1]); },
       [](Self e, size_t i) {
         return (i == 0 ? second(e) : -first(e)) / (first(e) * first(e) + second(e) * second(e));
       }},
      {"exp", 1, [](Values v) { return v[0].exp(); }, [](Self e, size_t) { return e; }},
      {"log", 1, [](Values v) { return v[0].log(); }, [](Self e, size_t) { return number(1) / first(e); }},
      {"sqrt", 1, [](Values v) { return v[0].sqrt(); }, [](Self e, size_t) { return number(0.5) / e; }},
      {"erf", 1, [](Values v) { return v[0].erf(); },
       [](Self e, size_t) { return number(2 * std::numbers::inv_sqrtpi) * call("exp", {-(first(e) * first(e))}); }},
      {"abs", 1, [](Values v) { return v[0].abs(); },
       [](Self e, size_t) { return number(1) - number(2) * call("<<", {first(e), number(0)}); }},
      {"sign", 1, [](Values v) { return v[0].sign(); }, nullptr, true},
      {"min", 2, [](Values v) { return at::minimum(v[0], v[1]); },
       [](Self e, size_t i) { return i == 0 ? call("<<", e->arguments) : number(1) - call("<<", e->arguments); }},
      {"max", 2, [](Values v) { return at::maximum(v[0], v[1]); },
       [](Self e, size_t i) { return i == 1 ? call("<<", e->arguments) : number(1) - call("<<", e->arguments); }},
      {"where", 3, chosen, nullptr}};
  return kAll;
}

Expression number(double value) { return std::make_shared<Node>(Node{at::scalar_tensor(value, at::kDouble)}); }

Expression symbol(const Symbol& symbol) {
  const bool fitted = symbol.kind == Symbol::Kind::kField || symbol.kind == Symbol::Kind::kUnknown;
  return std::make_shared<Node>(Node{.symbol = symbol, .fitted = fitted});
}

std::optional<double> constant_value(const Expression& e) {
  return e->number.defined() ? std::optional(*e->number.const_data_ptr<double>()) : std::nullopt;
}

Expression call(std::string_view name, const Expressions& arguments) {
  const Function* const own = &*std::ranges::find(functions(), name, &Function::name);
  return call(std::shared_ptr<const Function>(std::shared_ptr<void>(), own), arguments);
}

Expression call(std::shared_ptr<const Function> function, const Expressions& arguments) {
  const std::string_view name = function->name;
  Node node{.function = std::move(function), .arguments = arguments};
  std::vector<at::Tensor> constants;
  for (Self argument : arguments) {
    node.depth = std::max(node.depth, argument->depth + 1);
    node.fitted |= argument->fitted;
    if (argument->number.defined()) constants.push_back(argument->number);
  }
  require(node.depth <= kDeepest, "the formula is more than {} operations deep", kDeepest);
  if (constants.size() == arguments.size()) return number(node.function->evaluate(constants).item<double>());
  const std::optional<double> a = constant_value(arguments[0]), b = constant_value(arguments.back());
  if ((name == "*" && (a == 0 || b == 0)) || (name == "/" && a == 0)) return number(0);
  if ((name == "+" && a == 0) || (name == "*" && a == 1)) return arguments[1];
  if (((name == "+" || name == "-") && b == 0) || ((name == "*" || name == "/" || name == "^") && b == 1))
    return arguments[0];
  return name == "^" && b == 0 ? number(1) : std::make_shared<Node>(std::move(node));
}

void visit_parts(const Expressions& roots, const std::function<bool(Self)>& descend) {
  std::unordered_set<const Node*> seen;
  for (Expressions open = roots; !open.empty();) {
    const Expression e = open.back();
    open.pop_back();
    if (seen.insert(e.get()).second && descend(e)) open.insert(open.end(), e->arguments.begin(), e->arguments.end());
  }
}

std::set<Symbol> symbols_in(const Expression& e) {
  std::set<Symbol> found;
  visit_parts({e}, [&](Self part) {
    if (part->symbol) found.insert(*part->symbol);
    return true;
  });
  return found;
}

std::set<Symbol> symbols_in_jumps(const Expression& e) {
  std::set<Symbol> found;
  visit_parts({e}, [&](Self node) {
    if (node->function == nullptr) return false;
    if (node->function->name == "where") found.merge(symbols_in(first(node)));
    if (node->function->partial) return true;
    found.merge(symbols_in(node));
    return false;
  });
  return found;
}

Expressions switches_in(const Expressions& all, bool jumps_too) {
  Expressions found;
  visit_parts(all, [&](Self node) {
    if (node->function == nullptr || (node->function->jumps && !jumps_too)) return true;
    const std::string_view name = node->function->name;
    if (name == "abs" || name == "sign") found.push_back(first(node));
    if (name == "min" || name == "max" || name == "=" || name.starts_with('<'))
      found.push_back(first(node) - second(node));
    return true;
  });
  return found;
}

Expressions given_parts(const Expressions& all) {
  Expressions found;
  visit_parts(all, [&](Self e) {
    if (!e->fitted && !e->number.defined()) found.push_back(e);
    return e->fitted;
  });
  return found;
}

Expression rewritten(const Expression& e, const std::function<Expression(Self)>& other) {
  std::unordered_map<const Node*, Expression> done;
  const std::function<Expression(Self)> walk = [&](Self part) {
    if (Expression given = other(part)) return given;
    if (const auto found = done.find(part.get()); found != done.end()) return found->second;
    Expressions inner;
    for (Self argument : part->arguments) inner.push_back(walk(argument));
    return done[part.get()] = inner == part->arguments ? part : call(part->function, inner);
  };
  return walk(e);
}

Expression substituted(const Expression& e, const std::map<Symbol, Expression>& values) {
  return rewritten(e, [&](Self part) {
    return part->symbol && values.contains(*part->symbol) ? values.at(*part->symbol) : nullptr;
  });
}

Expression solved_for(const Expression& residual, const Symbol& wanted) {
  const Expression slope = partial(residual, wanted);
  if (constant_value(slope) == 0 || symbols_in(slope).contains(wanted) || symbols_in_jumps(residual).contains(wanted))
    return nullptr;
  return substituted(residual, {{wanted, number(0)}}) / -slope;
}

Expression partial(const Expression& e, const Symbol& by) {
  return derive(e, true, [&](const Symbol& s) { return number(s == by ? 1 : 0); });
}

Expression differentiated(const Expression& e, int64_t coordinate) {
  return derive(e, false, [&](Symbol s) {
    require(s.kind != Symbol::Kind::kSampled, "a function that comes from a file cannot be differentiated");
    if (s.kind != Symbol::Kind::kField) return number(s == Symbol{Symbol::Kind::kCoordinate, coordinate} ? 1 : 0);
    ++s.derivative.at(coordinate);
    require(ops::order_of(s.derivative) <= ops::kMostOrder,
            "derivatives go up to order {}. Give a lower one a field of its own.", ops::kMostOrder);
    return symbol(s);
  });
}

at::Tensor Evaluator::operator()(const Expression& e, const Lookup& lookup) {
  if (e->number.defined()) return e->number;
  if (const auto found = known_.find(e); found != known_.end()) return found->second;
  std::vector<at::Tensor> values;
  values.reserve(e->arguments.size());
  for (Self argument : e->arguments) values.push_back((*this)(argument, lookup));
  return known_[e] = e->symbol ? lookup(*e->symbol) : e->function->evaluate(values);
}

void Evaluator::prepare(const Expressions& all, const Lookup& lookup) {
  Evaluator everything;
  for (Self e : given_parts(all)) known_[e] = everything(e, lookup);
}

}  // namespace palmette::pde
