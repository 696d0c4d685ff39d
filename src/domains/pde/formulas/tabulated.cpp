#include "domains/pde/formulas/tabulated.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "core/require.h"
#include "domains/pde/formulas/intervals.h"
#include "domains/pde/shapes/geometry.h"
#include "domains/pde/splines/device_spline.h"
#include "domains/pde/splines/spline_system.h"
#include "train/task/repeated_rows.h"

namespace palmette::pde {
namespace {

using Nodes = std::vector<std::vector<double>>;

/// Whether values that only rise or only fall get a peak or a dip `between` two of them.
bool has_a_false_hump(const at::Tensor& values, const at::Tensor& between) {
  const at::Tensor steps = values.diff(), middles = values.slice(0, 1) - steps / 2;
  const at::Tensor excess = (between - middles).abs() - steps.abs() / 2;
  return (((steps >= 0).all() | (steps <= 0).all()) & (excess.max() > 0.01 * steps.sum().abs())).item<bool>();
}

/// The grid's last axis runs fastest through the values.
Spline of_degree(int degree, const Nodes& nodes, const at::Tensor& values) {
  std::vector<Knots> axes;
  axes.reserve(nodes.size());
  for (const std::vector<double>& own : nodes) axes.push_back(Knots::through(own, degree, false));
  return Spline::through(nodes, axes, values.reshape({1, -1}).clone());
}

/// Every other node of a grid, from which to foretell the rest.
struct HalfGrid {
  HalfGrid(const Nodes& all, const at::Tensor& all_values) : values(all_values.unsqueeze(0)) {
    std::vector<at::Tensor> lines;
    for (const std::vector<double>& own : all) {
      const at::Tensor picks = at::arange(0, std::ssize(own) + 1, 2).clamp_max_(std::ssize(own) - 1);
      const at::Tensor line = lines.emplace_back(at::tensor(own, at::kDouble)).index_select(0, picks);
      nodes.emplace_back(line.const_data_ptr<double>(), line.const_data_ptr<double>() + line.numel());
      values = values.unflatten(1, {std::ssize(own), -1}).index_select(1, picks).flatten(0, 1);
    }
    whole = Geometry::grid(lines);
  }

  [[nodiscard]] at::Tensor foretold(const Spline& spline) const { return spline.at(values_of_all(1), whole)[0]; }

  Nodes nodes;
  at::Tensor values, whole;
};

/// The cubic spline, or the linear one if that would overshoot, or bend where the values do not show a curve.
Spline on_grid(const Nodes& nodes, const at::Tensor& values) {
  std::vector<at::Tensor> middles;
  for (const std::vector<double>& own : nodes) {
    const at::Tensor line = at::tensor(own, at::kDouble);
    middles.push_back((line.slice(0, 1) + line.slice(0, 0, -1)) / 2);
  }
  Spline cubic = of_degree(3, nodes, values), linear = of_degree(1, nodes, values);
  const auto [least, most] = at::aminmax(values);
  const at::Tensor between = cubic.at(values_of_all(1), Geometry::grid(middles)), slack = 0.05 * (most - least);
  const at::Tensor floor = at::where(least > 0, (least - slack).maximum(least / 2), least - slack);
  const bool overshoots = ((between < floor) | (between > most + slack)).any().item<bool>();
  if (overshoots || (nodes.size() == 1 && has_a_false_hump(values.flatten(), between[0]))) return linear;
  const at::Tensor bend = (between - linear.at(values_of_all(1), Geometry::grid(middles))).square().mean().sqrt();
  if ((bend <= 0.02 * (most - least)).item<bool>()) return cubic;
  const HalfGrid half(nodes, values.flatten());
  const auto miss = [&](int degree) {
    return (half.foretold(of_degree(degree, half.nodes, half.values)) - values.flatten()).norm().item<double>();
  };
  return 2 * miss(3) < miss(1) ? cubic : linear;
}

/// Whether values that span a wide range, as a viscosity or a rate of reaction does, are best interpolated by their
/// logarithms. Those must foretell every other node from the rest twice as well.
bool suits_logarithms(const Nodes& nodes, const at::Tensor& values) {
  if (!((values.min() > 0) & (values.max() > 3 * values.min())).item<bool>()) return false;
  const HalfGrid half(nodes, values);
  const at::Tensor plain_miss = (half.foretold(on_grid(half.nodes, half.values)) - values).norm();
  const at::Tensor miss = (half.foretold(on_grid(half.nodes, half.values.log())).exp() - values).norm();
  return ((plain_miss > 1e-9 * values.norm()) & (2 * miss < plain_miss)).item<bool>();
}

Spline scattered(const at::Tensor& points, const at::Tensor& values, const std::string& origin) {
  constexpr double kStiffness = 0.003;
  const int64_t count = points.size(0);
  require(count <= 3, "{}: a table of four arguments must fill a grid", origin);
  const double side = std::pow(values.numel(), 1 / static_cast<double>(count));
  const int64_t cells = std::min<int64_t>(std::llround(side) + 1, count == 2 ? 200 : 28);
  std::vector<Knots> axes;
  std::vector<at::Tensor> lines;
  for (const at::Tensor& own : points.unbind()) {
    axes.push_back({even_breaks(own.min().item<double>(), own.max().item<double>(), cells), 3});
    lines.push_back(at::tensor(gauss_rule(axes.back(), 2).first, at::kDouble));
  }
  SplineRows bending{Geometry::grid(lines), 0};
  for (int64_t a = 0; a < count; ++a) {
    for (int64_t b = 0; b <= a; ++b) {
      ops::Derivative by{};
      ++by[a];
      ++by[b];
      const at::Tensor weight = at::full({1}, kStiffness * axes[a].width(0) * axes[b].width(0), at::kDouble);
      bending.parts.push_back({bending.conditions++, {0, by}, weight.expand({bending.points.size(1)})});
    }
  }
  const SplineRows fit{points, 1, {{0, {}, at::ones_like(values)}}};
  const at::Tensor wanted =
      at::constant_pad_nd(values - values.mean(), {0, bending.conditions * bending.points.size(1)});
  const std::optional<ops::FrontalLeastSquares> system = spline_system(axes, 1, {fit, bending}, 1e-12);
  if (!system) refuse("{}: its points do not determine a function", origin);
  return {axes, (system->solve(wanted) + values.mean()).unsqueeze(0)};
}

std::pair<double, double> range_of(const Knots& axis) {
  const double span = axis.breaks.back() - axis.breaks.front();
  const double slack = span * std::min(0.25, 1.01 / static_cast<double>(axis.size() - 1));
  return {axis.breaks.front() - slack, axis.breaks.back() + slack};
}

/// Within each box, a spline lies between the coefficients of its products that are not zero there.
Intervals coefficient_bounds(const Spline& spline, const std::vector<Intervals>& arguments) {
  std::vector<at::Tensor> ends;
  for (const auto& [low, high] : arguments) ends.insert(ends.end(), {low, high});
  const at::Tensor boxes = at::stack(at::broadcast_tensors(ends)).view({std::ssize(ends), -1});
  const auto end = boxes.accessor<double, 2>();
  const at::Tensor coefficients = spline.coefficients.contiguous();
  std::vector<double> least(boxes.size(1), HUGE_VAL), most(boxes.size(1), -HUGE_VAL);
  for (int64_t box = 0; box < boxes.size(1); ++box) {
    const std::function<void(int64_t, int64_t)> visit = [&](int64_t a, int64_t place) {
      const Knots& axis = spline.axes[a];
      for (int64_t i = axis.cell_of(end[2 * a][box]), last = axis.cell_of(end[2 * a + 1][box]) + axis.degree; i <= last;
           ++i) {
        if (a + 1 < std::ssize(spline.axes)) {
          visit(a + 1, place * axis.size() + i);
          continue;
        }
        const double value = coefficients.const_data_ptr<double>()[place * axis.size() + i];
        std::tie(least[box], most[box]) = std::pair(std::min(least[box], value), std::max(most[box], value));
      }
    };
    visit(0, 0);
  }
  return {at::tensor(least, at::kDouble), at::tensor(most, at::kDouble)};
}

Expression derivative_of(const std::shared_ptr<const Spline>& spline, const ops::Derivative& by,
                         const Expressions& arguments) {
  bool jumps = false;
  for (size_t a = 0; a < arguments.size(); ++a) {
    if (by[a] > spline->axes[a].degree) return number(0);
    jumps |= by[a] == spline->axes[a].degree;
  }
  const auto evaluate = [=, on_device = DeviceSpline(*spline)](const std::vector<at::Tensor>& values) {
    const auto host = std::ranges::find_if_not(values, &at::Tensor::is_cpu);
    const at::Tensor like = host != values.end() ? *host : values[0];
    std::vector<at::Tensor> all;
    all.reserve(values.size());
    for (size_t a = 0; const at::Tensor& value : values) {
      const auto [low, high] = range_of(spline->axes[a++]);
      const at::Tensor x =
          value.device() == like.device() ? value.to(at::kDouble) : like.new_full({}, value.item(), at::kDouble);
      all.push_back(x.masked_fill((x < low) | (x > high), NAN));
    }
    all = at::broadcast_tensors(all);
    const at::Tensor points = at::stack(all).view({std::ssize(all), -1});
    const std::array wanted = {Spline::Wanted{0, by}};
    return (like.is_cpu() ? spline->at(wanted, points) : on_device.at(by, points))
        .view_as(all[0])
        .to(like.scalar_type());
  };
  const auto slope = [=](const Expression& self, size_t i) {
    ops::Derivative next = by;
    ++next[i];
    return derivative_of(spline, next, self->arguments);
  };
  // Within one cell, its values at the corners and the centre tell more. A derivative has only those.
  const auto enclose = [=](const std::vector<Intervals>& ranges) {
    at::Tensor is_small = at::ones({}, at::kBool);
    const auto [least, most] = range_at_corners(evaluate, ranges);
    if (ops::order_of(by) > 0) return Intervals{least, most};
    for (size_t a = 0; const auto& [low, high] : ranges) {
      const at::Tensor breaks = at::tensor(spline->axes[a++].breaks, at::kDouble);
      is_small = is_small & (at::bucketize(low.contiguous(), breaks) == at::bucketize(high.contiguous(), breaks));
    }
    const Intervals wide = coefficient_bounds(*spline, ranges);
    return Intervals{at::where(is_small, least, wide.low), at::where(is_small, most, wide.high)};
  };
  return call(std::make_shared<Function>("table", arguments.size(), evaluate, slope, jumps, enclose), arguments);
}

}  // namespace

Tabulated Tabulated::read(const io::Table& table, const std::string& name, const std::vector<std::string>& candidates,
                          std::optional<int> degree) {
  Tabulated found;
  std::vector<at::Tensor> columns, ranks;
  Nodes nodes;
  double grid = 1;
  for (int64_t i = 0; i < std::ssize(candidates); ++i) {
    const std::optional<int64_t> column = table.is_unnamed() ? std::optional(i) : table.find(candidates[i]);
    if (!column || (table.is_unnamed() && i + 1 >= table.width())) continue;
    const auto [distinct, rank, counts] = at::_unique2(table.column(*column), /*sorted=*/true, /*return_inverse=*/true);
    if (distinct.numel() == 1) continue;
    found.arguments.push_back(candidates[i]);
    columns.push_back(table.column(*column));
    ranks.push_back(rank);
    nodes.emplace_back(distinct.const_data_ptr<double>(), distinct.const_data_ptr<double>() + distinct.numel());
    grid *= static_cast<double>(distinct.numel());
  }
  std::optional<int64_t> own = table.is_unnamed() ? std::nullopt : table.find(name);
  for (int64_t i = 0; i < table.width() && !own && std::ssize(table.used) + 1 == table.width(); ++i) {
    if (!table.used.contains(i)) own = i;
  }
  require(own && !columns.empty() && std::ssize(columns) <= Spline::kMostAxes,
          "{} needs a column '{}', and one to four columns that vary among {}. Its columns are {:.200}", table.origin,
          name, fmt::join(candidates, ", "), fmt::to_string(fmt::join(table.names, ", ")));
  const at::Tensor values = table.column(own.value_or(0)), points = at::stack(columns);
  const at::Tensor firsts = training::first_copies(points.t().contiguous());
  if (const at::Tensor clash = (values != values.index_select(0, firsts)).nonzero(); clash.numel() > 0)
    refuse("{} gives another value at the point of {}. For a jump, join two tables with where(test, a, b).",
           table.place(clash[0].item<int64_t>()), table.place(firsts[clash[0][0]].item<int64_t>()));
  const at::Tensor kept = (firsts == at::arange(firsts.numel())).nonzero().flatten(), places = at::zeros_like(firsts);
  if (grid == static_cast<double>(kept.numel())) {
    for (size_t a = 0; a < nodes.size(); ++a) places.mul_(std::ssize(nodes[a])).add_(ranks[a]);
    const at::Tensor ordered = values.index_select(0, kept).index_select(0, places.index_select(0, kept).argsort());
    found.logarithmic = !degree && suits_logarithms(nodes, ordered);
    found.spline =
        degree ? of_degree(*degree, nodes, ordered) : on_grid(nodes, found.logarithmic ? ordered.log() : ordered);
  } else {
    require(degree != 1, "{}: its rows fill no grid, which task.interpolation = \"linear\" needs", table.origin);
    found.spline = scattered(points, values, table.origin);
  }
  const auto misfit = (found.spline.at(values_of_all(1), points)[0] - values).abs().max().item<double>();
  table.reading.note(table.origin,
                     fmt::format("{}({}) is a {} spline{}", name, fmt::join(found.arguments, ", "),
                                 found.spline.axes[0].degree == 1 ? "linear" : "cubic",
                                 grid == static_cast<double>(kept.numel())
                                     ? (found.logarithmic ? " through the logarithms on its grid" : " through its grid")
                                     : fmt::format(", which misses its scattered values by at most {:.2g}", misfit)));
  table.note_unused();
  return found;
}

std::pair<double, double> Tabulated::range(size_t argument) const { return range_of(spline.axes[argument]); }

Expression Tabulated::formula(const Scope& scope) const {
  Expressions all;
  for (size_t a = 0; a < arguments.size(); ++a) {
    const Expression own = parse_formula(arguments[a], scope, "a table's argument");
    const std::vector<double>& breaks = spline.axes[a].breaks;
    all.push_back(own->fitted ? call("max", {call("min", {own, number(breaks.back())}), number(breaks.front())}) : own);
  }
  const Expression value = derivative_of(std::make_shared<Spline>(spline), {}, all);
  return logarithmic ? call("exp", {value}) : value;
}

}  // namespace palmette::pde
