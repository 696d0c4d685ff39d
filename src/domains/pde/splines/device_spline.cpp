#include "domains/pde/splines/device_spline.h"

#include <ATen/ATen.h>

#include "ops/device.h"

namespace palmette::pde {
namespace {

/// Knots::values for many points, as [degree + 1, count].
at::Tensor basis_at(const at::Tensor& knots, int degree, int order, const at::Tensor& x, const at::Tensor& cells) {
  const at::Tensor near = knots.take(cells + at::arange(1, 2 * degree + 1, cells.options()).unsqueeze(1));
  at::Tensor all = at::ones_like(x).unsqueeze(0);
  for (int k = 1; k <= degree; ++k) {
    const at::Tensor left = near.narrow(0, degree - k, k), right = near.narrow(0, degree, k),
                     shares = all / (right - left);
    const bool slope = k > degree - order;
    all = at::constant_pad_nd(slope ? shares * -k : shares * (right - x), {0, 0, 0, 1}) +
          at::constant_pad_nd(slope ? shares * k : shares * (x - left), {0, 0, 1, 0});
  }
  return all;
}

}  // namespace

DeviceSpline::DeviceSpline(const Spline& spline) : axes_(spline.axes), coefficients_(spline.coefficients) {
  for (const Knots& axis : axes_) {
    const at::Tensor places = at::arange(-axis.degree, axis.cells() + axis.degree + 1).clamp(0, axis.cells());
    knots_.push_back(at::tensor(axis.breaks, at::kDouble).take(places));
  }
}

at::Tensor DeviceSpline::at(const ops::Derivative& by, const at::Tensor& points) const {
  at::Tensor products = points.new_ones({1, points.size(1)}), places = at::zeros_like(products, at::kLong);
  for (int64_t a = 0; const Knots& axis : axes_) {
    const at::Tensor knots = ops::resident(knots_[a], points.device()), x = points[a];
    const at::Tensor cells =
        (at::bucketize(x, knots, false, /*right=*/true) - axis.degree - 1).clamp(0, axis.cells() - 1);
    products = (products.unsqueeze(1) * basis_at(knots, axis.degree, by[a++], x, cells)).flatten(0, 1);
    places = (places.unsqueeze(1) * axis.size() + cells + at::arange(axis.degree + 1, cells.options()).unsqueeze(1))
                 .flatten(0, 1);
  }
  return (ops::resident(coefficients_, points.device()).take(places) * products).sum(0);
}

}  // namespace palmette::pde
