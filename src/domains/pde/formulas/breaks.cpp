#include "domains/pde/formulas/breaks.h"

#include <ATen/ATen.h>

#include "domains/pde/formulas/intervals.h"

namespace palmette::pde {
namespace {

constexpr int64_t kMostBreaks = 1000;

/// Bisects each gap between the rising samples in which the formula changes its sign.
at::Tensor roots_among(const Expression& formula, const at::Tensor& samples) {
  const auto is_negative = [&](const at::Tensor& x) {
    return Evaluator()(formula, [&](const Symbol&) { return x; }) < 0;
  };
  const at::Tensor gaps = is_negative(samples).diff().nonzero().flatten();
  return narrowed({samples.index_select(0, gaps), samples.index_select(0, gaps + 1)}, is_negative).high;
}

}  // namespace

Breaks::Breaks(const Expressions& formulas, int64_t axis, double low, double high) : ends{low} {
  constexpr int64_t kSamples = 4097;
  Expressions tests = switches_in(formulas, /*jumps_too=*/true);
  std::erase_if(
      tests, [&](const Expression& e) { return symbols_in(e) != std::set{Symbol{Symbol::Kind::kCoordinate, axis}}; });
  // The two roots of abs(x - a) - w may lie between two samples, but then that of x - a lies between them.
  std::ranges::stable_sort(tests, {}, &Node::depth);
  at::Tensor roots = at::empty({0}, at::kDouble);
  for (const Expression& test : tests) {
    const at::Tensor samples = std::get<0>(at::cat({at::linspace(low, high, kSamples, at::kDouble), roots}).sort());
    roots = std::get<0>(at::_unique(at::cat({roots, roots_among(test, samples)})));
    if (roots.numel() > 4 * kMostBreaks) break;
  }
  const double hair = kHair * (high - low);
  for (const double x : std::span(roots.const_data_ptr<double>(), roots.numel())) {
    if (x > ends.back() + hair && x < high - hair) ends.push_back(x);
  }
  if (std::ssize(ends) > kMostBreaks) ends.resize(1);
  ends.push_back(high);
}

void Breaks::surround(const Spike::Side& side) {
  const auto has = [&](double x, double within) {
    return *std::lower_bound(ends.begin(), ends.end() - 1, x - within) <= x + within;
  };
  const double half = (side.high - side.low) / 2;
  if (has(side.low, half / 100) && has(side.high, half / 100)) return;
  const double first = std::max(half, kHair * (ends.back() - ends.front()));
  for (int i = 0; first * std::pow(3, i) < side.reach; ++i) {
    const double step = first * std::pow(3, i);
    for (const double x : {side.middle() - step, side.middle() + step}) {
      if (x > ends.front() && x < ends.back() && !has(x, step / 3) && std::ssize(ends) < 8 * kMostBreaks)
        ends.insert(std::ranges::upper_bound(ends, x), x);
    }
  }
}

void Breaks::grade_from(double end, double width) {
  thinnest_grade = std::min(thinnest_grade, width);
  surround({.low = end - width, .high = end + width, .reach = (ends.back() - ends.front()) / 8});
}

bool Breaks::are_seen_by(const at::Tensor& values, double from, double to) const {
  if (ends.size() == 2) return true;
  const at::Tensor counts =
      at::bucketize(values.contiguous(), at::tensor(ends, at::kDouble)).bincount({}, std::ssize(ends));
  const double hair = 1e-9 * (to - from);
  for (size_t i = 1; i < ends.size(); ++i) {
    if (ends[i] > from + hair && ends[i - 1] < to - hair && counts.const_data_ptr<int64_t>()[i] == 0) return false;
  }
  return true;
}

double Breaks::end_after(double x) const { return *std::upper_bound(ends.begin(), ends.end() - 1, x); }

double Breaks::narrowest() const { return at::tensor(ends, at::kDouble).diff().min().item<double>(); }

}  // namespace palmette::pde
