#include "domains/pde/splines/spline.h"

#include <ATen/ATen.h>

#include "core/require.h"
#include "ops/parallel.h"

namespace palmette::pde {
namespace {

double knot_at(const Knots& axis, int64_t i) {
  const int64_t cells = axis.cells();
  if (!axis.periodic || (i >= 0 && i <= cells)) return axis.breaks[std::clamp<int64_t>(i, 0, cells)];
  const int64_t within = (i % cells + cells) % cells, turns = (i - within) / cells;
  return axis.breaks[within] + static_cast<double>(turns) * (axis.breaks.back() - axis.breaks.front());
}

/// Turns values [before, nodes, after] into coefficients. The matrix is banded and totally positive, so its elimination
/// needs no pivots (de Boor and Pinkus 1977).
void interpolate(const Knots& axis, const std::vector<double>& nodes, const at::Tensor& values) {
  const int64_t count = values.size(1), after = values.size(2), reach = axis.degree;
  std::vector<double> band(count * (2 * reach + 1));
  const auto entry = [&](int64_t i, int64_t j) -> double& { return band[i * (2 * reach + 1) + j - i + reach]; };
  for (int64_t i = 0; i < count; ++i) {
    const int64_t cell = axis.cell_of(nodes[i]);
    const Knots::Values own = axis.values(nodes[i], cell, 0);
    for (int64_t j = 0; j <= reach; ++j) entry(i, cell + j) = own[j];
  }
  for (int64_t k = 0; k < count; ++k) {
    for (int64_t i = k + 1; i < std::min(count, k + reach + 1); ++i) {
      entry(i, k) /= entry(k, k);
      for (int64_t j = k + 1; j < std::min(count, k + reach + 1); ++j) entry(i, j) -= entry(i, k) * entry(k, j);
    }
  }
  ops::parallel_for(values.size(0), 1, [&](int64_t first, int64_t end) {
    for (int64_t line = first; line < end; ++line) {
      double* const x = values.data_ptr<double>() + line * count * after;
      const auto eliminate = [&](int64_t i, int64_t from, int64_t to) {
        for (int64_t j = from; j < to; ++j) {
          const double factor = entry(i, j);
          for (int64_t k = 0; k < after && factor != 0; ++k) x[i * after + k] -= factor * x[j * after + k];
        }
      };
      for (int64_t i = 0; i < count; ++i) eliminate(i, std::max<int64_t>(0, i - reach), i);
      for (int64_t i = count - 1; i >= 0; --i) {
        eliminate(i, i + 1, std::min(count, i + reach + 1));
        for (int64_t k = 0; k < after; ++k) x[i * after + k] /= entry(i, i);
      }
    }
  });
}

/// The same on a periodic axis, whose matrix is circulant.
void interpolate_periodic(const Knots& axis, const at::Tensor& values) {
  const Knots::Values own = axis.values(axis.breaks[0], 0, 0);
  const at::Tensor kernel = at::tensor(at::ArrayRef<double>(own.data(), axis.degree), at::kDouble);
  const at::Tensor response = at::fft_rfft(kernel, axis.cells()).conj().unsqueeze(1);
  for (const at::Tensor& part : values.split(1 + (1 << 20) / values[0].numel()))
    part.copy_(at::fft_irfft(at::fft_rfft(part, {}, 1) / response, axis.cells(), 1));
}

}  // namespace

Knots Knots::through(std::vector<double> nodes, int most, bool periodic) {
  const int degree = (std::min(most, static_cast<int>(std::min<size_t>(nodes.size() - 1, 99))) - 1) / 2 * 2 + 1;
  if (!periodic) {  // The not-a-knot condition.
    nodes.erase(nodes.end() - 1 - degree / 2, nodes.end() - 1);
    nodes.erase(nodes.begin() + 1, nodes.begin() + 1 + degree / 2);
  }
  return {nodes, degree, periodic};
}

at::Tensor Knots::widths() const { return at::tensor(breaks, at::kDouble).diff(); }

double Knots::wrapped(double x) const {
  const double period = breaks.back() - breaks.front();
  return periodic ? x - period * std::floor((x - breaks.front()) / period) : x;
}

int64_t Knots::cell_of(double x) const {
  return std::upper_bound(breaks.begin() + 1, breaks.end() - 1, x) - breaks.begin() - 1;
}

// The recurrence of Cox and de Boor, whose last steps are those of the derivative.
Knots::Values Knots::values(double x, int64_t cell, int order) const {
  if (order > degree) return {};
  std::array<double, size_t{2} * kHighestDegree> near{};
  for (int i = 0; i < 2 * degree; ++i) near[i] = knot_at(*this, cell + 1 - degree + i);
  Values all = {1};
  for (int k = 1; k <= degree; ++k) {
    double carried = 0;
    for (int j = 0; j < k; ++j) {
      const double left = near[degree + j - k], right = near[degree + j], share = all[j] / (right - left);
      const bool slope = k > degree - order;
      all[j] = carried + share * (slope ? -k : right - x);
      carried = share * (slope ? k : x - left);
    }
    all[k] = carried;
  }
  return all;
}

void LocalProducts::move_to(const at::TensorAccessor<double, 2>& points, int64_t column) {
  bool moved = false;
  for (int64_t a = 0; a < std::ssize(axes_); ++a) {
    const double x = axes_[a].wrapped(points[a][column]);
    if (cells_[a] >= 0 && x == point_[a]) continue;
    const int64_t cell = axes_[a].cell_of(point_[a] = x);
    moved |= std::exchange(cells_[a], cell) != cell;
    has_[a] = 0;
  }
  if (!moved) return;
  places_ = {0};
  for (size_t a = 0; a < axes_.size(); ++a) {
    const int64_t side = axes_[a].degree + 1, before = std::ssize(places_), size = axes_[a].size();
    places_.resize(before * side);
    for (int64_t i = before - 1; i >= 0; --i) {
      for (int64_t j = side - 1; j >= 0; --j)
        places_[i * side + j] = places_[i] * size + cells_[a] + j - (cells_[a] + j < size ? 0 : size);
    }
  }
}

const std::vector<double>& LocalProducts::values(const ops::Derivative& by) {
  values_.resize(places_.size());
  values_[0] = 1;
  for (int64_t a = 0, before = 1; a < std::ssize(axes_); before *= axes_[a++].degree + 1) {
    Knots::Values& own = known_[a][by[a]];
    if ((has_[a] >> by[a] & 1) == 0) own = axes_[a].values(point_[a], cells_[a], by[a]);
    has_[a] |= 1U << by[a];
    const int64_t side = axes_[a].degree + 1;
    for (int64_t i = before - 1; i >= 0; --i) {
      const double factor = values_[i];
      for (int64_t j = 0; j < side; ++j) values_[i * side + j] = factor * own[j];
    }
  }
  return values_;
}

Spline Spline::through(const std::vector<std::vector<double>>& nodes, std::vector<Knots> axes, at::Tensor values) {
  values = values.contiguous();
  int64_t before = values.size(0);
  for (size_t a = 0; a < axes.size(); before *= axes[a++].size()) {
    const at::Tensor lines = values.view({before, axes[a].size(), -1});
    axes[a].periodic ? interpolate_periodic(axes[a], lines) : interpolate(axes[a], nodes[a], lines);
  }
  return {std::move(axes), values.flatten(1)};
}

Spline Spline::from_stored(const at::Tensor& numbers, int64_t axes, int64_t functions) {
  const auto check = [](bool fits) { require(fits, "the stored spline does not fit the model's settings"); };
  check(numbers.dim() == 1 && numbers.scalar_type() == at::kDouble && axes >= 1 && axes <= kMostAxes);
  const at::Tensor plain = numbers.contiguous();
  std::span rest(plain.const_data_ptr<double>(), plain.numel());
  Spline spline;
  auto count = static_cast<double>(functions);
  while (std::ssize(spline.axes) < axes) {
    check(rest.size() > 4 && rest[0] >= 1 && rest[0] <= Knots::kHighestDegree && rest[2] >= 1 &&
          rest[2] < static_cast<double>(rest.size() - 4));
    const auto breaks = rest.subspan(3, static_cast<size_t>(rest[2]) + 1);
    const Knots& axis =
        spline.axes.emplace_back(Knots{{breaks.begin(), breaks.end()}, static_cast<int>(rest[0]), rest[1] != 0});
    check(std::ranges::adjacent_find(breaks, std::not_fn(std::less_equal())) == breaks.end() &&
          axis.size() > axis.degree && axis.width(0) > 0 && axis.width(axis.cells() - 1) > 0);
    count *= static_cast<double>(axis.size());
    rest = rest.subspan(3 + breaks.size());
  }
  check(count == static_cast<double>(rest.size()));
  spline.coefficients = plain.slice(0, plain.numel() - std::ssize(rest)).view({functions, -1});
  return spline;
}

at::Tensor Spline::at(std::span<const Wanted> wanted, const at::Tensor& points) const {
  at::Tensor all = at::empty({std::ssize(wanted), points.size(1)}, at::kDouble);
  const auto from = points.accessor<double, 2>(), own = coefficients.accessor<double, 2>();
  auto into = all.accessor<double, 2>();
  ops::parallel_for(points.size(1), 512, [&](int64_t first, int64_t end) {
    LocalProducts products(axes);
    for (int64_t i = first; i < end; ++i) {
      products.move_to(from, i);
      for (int64_t w = 0; w < std::ssize(wanted); ++w) {
        const double* const row = own[wanted[w].function].data();
        const std::vector<double>& values = products.values(wanted[w].by);
        into[w][i] = std::transform_reduce(values.begin(), values.end(), products.places().begin(), 0.0, std::plus(),
                                           [&](double value, int64_t place) { return value * row[place]; });
      }
    }
  });
  return all;
}

at::Tensor Spline::stored() const {
  std::vector<double> head;
  for (const Knots& axis : axes) {
    head.insert(head.end(), {1.0 * axis.degree, axis.periodic ? 1.0 : 0.0, static_cast<double>(axis.cells())});
    head.insert(head.end(), axis.breaks.begin(), axis.breaks.end());
  }
  return at::cat({at::tensor(head, at::kDouble), coefficients.flatten()});
}

std::vector<Spline::Wanted> values_of_all(int64_t functions) {
  std::vector<Spline::Wanted> all(functions);
  for (int64_t i = 0; i < functions; ++i) all[i].function = i;
  return all;
}

int64_t products_of(const std::vector<Knots>& axes) {
  int64_t count = 1;
  for (const Knots& axis : axes) count *= axis.size();
  return count;
}

std::vector<double> even_breaks(double low, double high, int64_t cells) {
  std::vector<double> all(cells + 1);
  for (int64_t i = 0; i <= cells; ++i)
    all[i] = std::lerp(low, high, static_cast<double>(i) / static_cast<double>(cells));
  return all;
}

}  // namespace palmette::pde
