#include "domains/pde/formulas/intervals.h"

#include <ATen/ATen.h>

#include <numbers>

namespace palmette::pde {
namespace {

/// The values of argument i among which a function has its least and its greatest, whatever its other arguments are:
/// the ends, and the nearest values to each place at which the function turns or has a pole.
std::vector<at::Tensor> extreme_arguments(std::string_view name, size_t i, const std::vector<Intervals>& arguments) {
  constexpr double kTiny = 1e-300, kQuarter = std::numbers::pi / 2;
  const auto& [low, high] = arguments[i];
  if (low.is_same(high)) return {low};
  std::vector<at::Tensor> all = {low, high};
  const auto add = [&](const at::Tensor& x) { all.push_back(x.maximum(low).minimum(high)); };
  const auto add_numbers = [&](std::initializer_list<double> numbers) {
    for (const double x : numbers) add(at::scalar_tensor(x, at::kDouble));
  };
  if (name == "abs" || name == "cosh" || name == "sqrt" || name == "log" || (name == "where" && i == 0))
    add_numbers({0});
  if (name == "atan2" || (name == "/" && i == 1) || (name == "^" && i == 0)) add_numbers({-kTiny, kTiny});
  if (name == "asin" || name == "acos") add_numbers({-1, 1});
  if (name == "=" && i == 0) add(arguments[1].low);
  if (name == "=" && i == 1) add(arguments[0].low);
  if (name == "sin" || name == "cos") {
    for (int turn = 0; turn < 4; ++turn) add(((low / kQuarter).ceil() + turn) * kQuarter);
  }
  if (name == "tan") {
    for (const double hair : {-1e-12, 1e-12}) add((((low / kQuarter - 1) / 2).ceil() * 2 + 1 + hair) * kQuarter);
  }
  return all;
}

Intervals over_extremes(const Function& function, const std::vector<Intervals>& arguments) {
  std::vector<std::vector<at::Tensor>> choices = {{}};
  for (size_t i = 0; i < arguments.size(); ++i) {
    std::vector<std::vector<at::Tensor>> longer;
    for (const at::Tensor& x : extreme_arguments(function.name, i, arguments)) {
      for (const std::vector<at::Tensor>& earlier : choices) longer.emplace_back(earlier).push_back(x);
    }
    choices = std::move(longer);
  }
  Intervals found;
  for (const std::vector<at::Tensor>& choice : choices) {
    const at::Tensor value = function.evaluate(choice);
    found = found.low.defined() ? Intervals{at::fmin(found.low, value), at::fmax(found.high, value)}
                                : Intervals{value, value};
  }
  return found;
}

}  // namespace

Intervals enclosure(const Expression& formula, const Intervals& boxes) {
  std::unordered_map<const Node*, Intervals> done;
  const std::function<Intervals(const Expression&)> walk = [&](const Expression& e) -> Intervals {
    if (e->number.defined()) return {e->number, e->number};
    if (e->symbol) return {boxes.low[e->symbol->index], boxes.high[e->symbol->index]};
    if (const auto found = done.find(e.get()); found != done.end()) return found->second;
    std::vector<Intervals> arguments;
    for (const Expression& argument : e->arguments) arguments.push_back(walk(argument));
    const Function& function = *e->function;
    return done[e.get()] = function.enclose ? function.enclose(arguments) : over_extremes(function, arguments);
  };
  return walk(formula);
}

Intervals range_at_corners(const decltype(Function::evaluate)& evaluate, const std::vector<Intervals>& sides) {
  std::vector<at::Tensor> values, point(sides.size());
  for (size_t corner = 0; corner < size_t{1} << sides.size(); ++corner) {
    for (size_t a = 0; a < sides.size(); ++a) point[a] = (corner >> a & 1) != 0 ? sides[a].high : sides[a].low;
    values.push_back(evaluate(point));
  }
  std::ranges::transform(sides, point.begin(), [](const Intervals& side) { return (side.low + side.high) / 2; });
  values.push_back(evaluate(point));
  const auto [least, most] = at::aminmax(at::stack(values), 0);
  return {least, most};
}

Intervals narrowed(Intervals brackets, const std::function<at::Tensor(const at::Tensor&)>& test, int times) {
  const at::Tensor first = test(brackets.low);
  for (int turn = 0; turn < times && first.numel() > 0; ++turn) {
    const at::Tensor middle = (brackets.low + brackets.high) / 2, same = test(middle) == first;
    brackets = {at::where(same, middle, brackets.low), at::where(same, brackets.high, middle)};
  }
  return brackets;
}

}  // namespace palmette::pde
