#include "domains/pde/formulas/bands.h"

#include "domains/pde/formulas/breaks.h"

namespace palmette::pde {
namespace {

/// Whether a call is anything but a polynomial or a wave of its arguments.
bool is_sharp_call(const Expression& e) {
  const std::string_view name = e->function != nullptr ? e->function->name : "+";
  const std::optional<double> second = name == "^" || name == "/" ? constant_value(e->arguments[1]) : std::nullopt;
  return name != "+" && name != "-" && name != "*" && name != "sin" && name != "cos" &&
         !(second && (name == "/" || (*second > 0 && *second < 16)));
}

/// Whether a call may turn from one level to another, as a test, a tanh or a table does.
bool is_step(const Expression& e) {
  if (!is_sharp_call(e)) return false;
  const std::string_view name = e->function->name;
  return name != "/" && name != "^" && name != "sqrt" && name != "log";
}

/// The largest parts of some formulas that have no other symbol, and that have such a call.
Expressions sharp_parts_in(const Expressions& formulas, const Symbol& only) {
  const auto is_sharp = [](const Expression& part) {
    bool found = false;
    visit_parts({part}, [&](const Expression& e) { return !(found |= is_sharp_call(e)); });
    return found;
  };
  Expressions all;
  visit_parts(formulas, [&](const Expression& e) {
    const std::set<Symbol> own = symbols_in(e);
    if (own == std::set{only} && is_sharp(e))
      all.push_back(substituted(e, {{only, symbol({Symbol::Kind::kCoordinate, 0})}}));
    return own.size() > 1 && own.contains(only);
  });
  return all;
}

/// The parts through which every path from a formula to a symbol passes, from the innermost to the formula itself.
const Expressions& dominators_of(const Expression& e, std::map<Expression, Expressions>& known) {
  if (known.contains(e)) return known.at(e);
  std::optional<Expressions> common;
  for (const Expression& argument : e->arguments) {
    if (constant_value(argument)) continue;
    const Expressions& own = dominators_of(argument, known);
    if (!common) common = own;
    std::erase_if(*common, [&](const Expression& part) { return std::ranges::count(own, part) == 0; });
  }
  Expressions& all = known[e] = common.value_or(Expressions());
  all.push_back(e);
  return all;
}

/// A formula without the terms that have no step, and how many steps it has. It is null if there are none.
std::pair<Expression, int> steps_of(const Expression& e, std::map<Expression, std::pair<Expression, int>>& known) {
  if (e->function == nullptr) return {};
  if (known.contains(e)) return known.at(e);
  const std::string_view name = e->function->name;
  if (is_step(e)) return {e, 1};
  Expressions arguments = e->arguments;
  int count = 0;
  for (Expression& argument : arguments) {
    const auto [own, steps] = steps_of(argument, known);
    count = std::min(count + steps, 2);
    if (own || name == "+" || name == "-") argument = own ? own : number(0);
  }
  return known[e] = {count > 0 ? call(e->function, arguments) : nullptr, count};
}

}  // namespace

Expressions sharp_couplings_in(const Expressions& formulas) {
  Expressions all;
  visit_parts(formulas, [&](const Expression& e) {
    if (!e->fitted || !is_sharp_call(e)) return e->fitted;
    const bool couples = symbols_in(e->function->name == "/" ? e->arguments[1] : e).size() > 1;
    if (couples) all.push_back(e);
    return !couples;
  });
  std::map<Expression, std::pair<Expression, int>> known;
  for (const Expression& formula : formulas) {
    const auto [steps, count] = steps_of(formula, known);
    if (count < 2 || symbols_in(steps).size() < 2) continue;
    std::set<Symbol> stepping;
    bool moves = false, has_a_table = false;
    visit_parts({steps}, [&](const Expression& e) {
      if (!is_sharp_call(e)) return true;
      if (is_step(e)) stepping.merge(symbols_in(e));
      moves |= e->fitted;
      has_a_table |= e->function->name == "table";
      return true;
    });
    // Steps of the coordinates alone are among the spikes of the data. Those of a table of one field make its bands.
    if (moves && !(has_a_table && stepping.size() == 1)) all.push_back(steps);
  }
  return all;
}

std::vector<Bands> bands_in(const Expressions& formulas) {
  std::vector<Bands> all;
  std::set<Symbol> symbols;
  for (const Expression& formula : formulas) symbols.merge(symbols_in(formula));
  for (const Symbol& s : symbols) {
    if (Expressions parts = sharp_parts_in(formulas, s); s.kind == Symbol::Kind::kField && !parts.empty())
      all.emplace_back(symbol(s), std::move(parts));
  }
  std::map<Expression, Expressions> known;
  for (Expression coupling : sharp_couplings_in(formulas)) {
    if (coupling->function->name == "/") coupling = call("/", {number(1), coupling->arguments[1]});
    const Expression inner = dominators_of(coupling, known).front(), first = symbol({Symbol::Kind::kCoordinate, 0});
    if (inner == coupling) continue;
    all.emplace_back(inner, Expressions{rewritten(
                                coupling, [&](const Expression& part) { return part == inner ? first : nullptr; })});
  }
  return all;
}

std::vector<std::pair<double, double>> Bands::within(double low, double high) {
  // A wild solution's range is too coarse for those that follow.
  if (low_ == high_ || high_ - low_ > 1e4 * (std::abs(low) + std::abs(high))) {
    search(low, high);
  } else if (low < low_ || high > high_) {
    search(std::min(low, low_), std::max(high, high_));
  }
  const double hair = 1e-9 * (high - low);
  std::vector<std::pair<double, double>> all = found_;
  std::erase_if(all, [&](const auto& band) { return band.second <= low + hair || band.first >= high - hair; });
  return all;
}

void Bands::search(double low, double high) {
  const double width = high - low;
  std::tie(low_, high_) = std::pair(low - width, high + width);
  found_.clear();
  const std::vector<double> ends = Breaks(formulas_, 0, low_ - width, high_ + width).ends;
  for (size_t i = 2; i + 1 < ends.size(); ++i) found_.emplace_back(ends[i - 1], ends[i]);
  // A band is a spike only beside a range that is some thousand times as wide.
  for (const double margin : {0.0, 64 * width}) {
    for (const Expression& formula : formulas_) {
      for (const Spike& spike : spikes_of(formula, {low_ - margin}, {high_ + margin}))
        found_.emplace_back(spike.sides[0].low, spike.sides[0].high);
    }
  }
}

}  // namespace palmette::pde
