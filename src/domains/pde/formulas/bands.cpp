#include "domains/pde/formulas/bands.h"

#include "domains/pde/formulas/breaks.h"

namespace palmette::pde {
namespace {

/// The largest parts of some formulas that have no other symbol, and that are no polynomials or waves of it.
Expressions sharp_parts_in(const Expressions& formulas, const Symbol& only) {
  const auto is_sharp = [](const Expression& part) {
    bool found = false;
    visit_parts({part}, [&](const Expression& e) {
      const std::string_view name = e->function != nullptr ? e->function->name : "+";
      const std::optional<double> second = name == "^" || name == "/" ? constant_value(e->arguments[1]) : std::nullopt;
      found |= !(name == "+" || name == "-" || name == "*" || name == "sin" || name == "cos" ||
                 (second && (name == "/" || (*second > 0 && *second < 16))));
      return !found;
    });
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

}  // namespace

Bands::Bands(const Expressions& formulas, const Symbol& of) : formulas_(sharp_parts_in(formulas, of)) {}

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
