#include "domains/pde/series/series.h"

#include <ATen/ATen.h>

#include <ranges>

#include "core/require.h"

namespace palmette::pde {

Series Series::nearest(const Space& space, const SeriesBasis& basis,
                       const std::function<at::Tensor(const PointSet&)>& values) {
  const Geometry window =
      space.geometry().narrowed(basis.axes().back().low, basis.axes().back().high, Geometry::Spread::kChebyshev);
  const PointSet set = window.interior(3 * basis.size() + 16, 0);
  SeriesBasis::Tables tables(basis, set.points);
  const at::Tensor products = at::zeros({basis.size(), set.size()}, at::kDouble), wanted = values(set);
  basis.add_products(products, {}, at::ones({set.size()}, at::kDouble), tables);
  const at::Tensor gram = products.mm(products.t());
  gram.diagonal().mul_(1 + 1e-9);  // Outside a region, nothing else holds the series.
  const auto fields = std::ssize(space.fields);
  const at::Tensor coefficients = at::linalg_solve(gram, products.mm(wanted.slice(0, 0, fields).t())).t();
  return {basis, fields, at::cat({coefficients.flatten(), wanted.slice(0, fields).select(1, 0)})};
}

Series Series::first_guess(const FieldProblem& problem, const SeriesBasis& basis) {
  if (problem.start != nullptr)
    return nearest(problem.space, basis,
                   [&](const PointSet& set) { return problem.start->values(problem.space.fitted(), set); });
  const auto fields = std::ssize(problem.space.fields);
  const at::Tensor flat = at::zeros({fields * basis.size()}, at::kDouble);
  Series guess(basis, fields, at::cat({flat, at::tensor(problem.space.guesses, at::kDouble)}));
  // From zero, the first step on an eigenvalue problem is one of inverse iteration, which finds the mode nearest the
  // guess.
  const std::vector<double>& start = problem.space.unknowns.empty() ? problem.scales.means : problem.scales.centres;
  guess.coefficients().select(1, 0).copy_(at::tensor(start, at::kDouble));
  return guess;
}

Solution::Values Series::at(const std::set<Symbol>& fitted, const at::Tensor& points) const {
  SeriesBasis::Tables tables(basis, points);
  Values all;
  for (const Symbol& s : fitted) {
    all[s] = s.kind == Symbol::Kind::kUnknown
                 ? weights[fields_ * basis.size() + s.index].expand({points.size(1)})
                 : basis.sums(coefficients().narrow(0, s.index, 1), s.derivative, tables)[0];
  }
  return all;
}

Series Series::moved(const std::vector<SeriesBasis::Axis>& axes,
                     const std::function<double(SeriesBasis::Index&)>& move) const {
  const SeriesBasis other(axes);
  std::map<SeriesBasis::Index, int64_t> places;
  for (const SeriesBasis::Index& index : other.indices()) places.emplace(index, places.size());
  std::vector<int64_t> targets;
  std::vector<double> factors;
  for (SeriesBasis::Index index : basis.indices()) {
    const double factor = move(index);
    factors.push_back(places.contains(index) ? factor : 0);
    targets.push_back(places.contains(index) ? places[index] : 0);
  }
  const at::Tensor all = at::zeros({fields_, other.size()}, at::kDouble)
                             .index_add_(1, at::tensor(targets), coefficients() * at::tensor(factors, at::kDouble));
  return {other, fields_, at::cat({all.flatten(), weights.slice(0, fields_ * basis.size())})};
}

Series Series::at_degrees(const std::vector<SeriesBasis::Axis>& axes) const {
  return moved(axes, [](SeriesBasis::Index&) { return 1.0; });
}

Series Series::held(const std::vector<SeriesBasis::Axis>& axes) const {
  return moved(axes, [](SeriesBasis::Index& index) {
    return std::sqrt(2 * static_cast<double>(std::exchange(index.back(), 0)) + 1);
  });
}

std::vector<double> Series::tails(double share, const Scales& scales) const {
  const at::Tensor sizes = at::tensor(scales.sizes, at::kDouble).narrow(0, 0, fields_);
  const at::Tensor squares = (coefficients() / sizes.unsqueeze(1)).square().sum(0);
  std::vector<double> all(basis.axes().size());
  for (size_t axis = 0; axis < all.size(); ++axis) {
    const auto degree = static_cast<double>(basis.axes()[axis].degree);
    // Two degrees at least, since a symmetry can make every other one vanish.
    const double first = std::max(1.0, std::min(share * degree, degree - 1));
    for (const double* square = squares.const_data_ptr<double>(); const SeriesBasis::Index& index : basis.indices())
      all[axis] += *square++ * (static_cast<double>(index[axis]) >= first ? 1 : 0);
    all[axis] = std::sqrt(all[axis]);
  }
  return all;
}

SeriesWindows::SeriesWindows(const Space& space, int64_t unknowns, const at::Tensor& numbers) {
  const auto check = [](bool fits) { require(fits, "the stored series does not fit the model's settings"); };
  check(numbers.dim() == 1 && numbers.scalar_type() == at::kDouble && numbers.numel() > 0);
  const auto all = numbers.accessor<double, 1>();
  for (int64_t next = 0; next < numbers.numel();) {
    std::vector<SeriesBasis::Axis> axes = even_axes(space, 0);
    check(next + 3 * space.dimensions() < numbers.numel());
    for (SeriesBasis::Axis& axis : axes) {
      check(all[next] < all[next + 1] && all[next + 2] >= 0 && all[next + 2] < static_cast<double>(numbers.numel()));
      axis = {all[next], all[next + 1], axis.periodic, static_cast<int64_t>(all[next + 2])};
      check(!axis.periodic || axis.degree % 2 == 0);
      next += 3;
    }
    const SeriesBasis basis(axes, numbers.numel());
    const int64_t count = std::ssize(space.fields) * basis.size() + unknowns;
    check(next + count <= numbers.numel());
    windows.emplace_back(basis, std::ssize(space.fields), numbers.narrow(0, std::exchange(next, next + count), count));
  }
}

std::pair<std::string, at::Tensor> SeriesWindows::stored() const {
  std::vector<at::Tensor> parts;
  for (const Series& window : windows) {
    for (const SeriesBasis::Axis& axis : window.basis.axes())
      parts.push_back(at::tensor({axis.low, axis.high, static_cast<double>(axis.degree)}, at::kDouble));
    parts.push_back(window.weights);
  }
  return {kTensor, at::cat(parts)};
}

Solution::Values SeriesWindows::at(const std::set<Symbol>& fitted, const at::Tensor& points) const {
  std::vector<double> seams;
  for (const Series& window : windows | std::views::drop(1)) seams.push_back(window.basis.axes().back().low);
  const at::Tensor times = points[-1].contiguous();
  std::map<int64_t, std::vector<int64_t>> members;
  for (int64_t i = 0; i < times.numel(); ++i)
    members[std::ranges::upper_bound(seams, times.const_data_ptr<double>()[i]) - seams.begin()].push_back(i);
  Values all;
  for (const Symbol& s : fitted) all[s] = at::empty_like(times);
  for (const auto& [window, own] : members) {
    const at::Tensor places = at::tensor(own);
    for (const auto& [s, values] : windows[window].at(fitted, points.index_select(1, places)))
      all[s].index_copy_(0, places, values);
  }
  return all;
}

std::vector<SeriesBasis::Axis> even_axes(const Space& space, int64_t products, int64_t time_degree, double start,
                                         double end) {
  const auto at_degree = [&](int64_t degree) {
    std::vector<SeriesBasis::Axis> axes;
    for (int64_t axis = 0; axis < space.dimensions(); ++axis) {
      const bool periodic = std::ranges::count(space.periodic, axis) > 0;
      axes.push_back(
          {space.geometry().lower[axis], space.geometry().upper[axis], periodic, degree + (periodic ? degree % 2 : 0)});
    }
    if (end > start) axes.back() = {start, end, false, time_degree};
    return axes;
  };
  int64_t degree = 2;
  const auto next = [&] { return degree + 1 + degree / 16; };
  while (next() < products && SeriesBasis(at_degree(next())).size() <= products) degree = next();
  return at_degree(degree);
}

}  // namespace palmette::pde
