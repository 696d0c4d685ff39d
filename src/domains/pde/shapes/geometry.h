// Where an equation holds: a box of coordinates, less or within other shapes, and points spread evenly over it.
#pragma once

#include "domains/pde/formulas/formula.h"

namespace palmette::pde {

/// Some points, with the values given at them. Points are float64 [coordinates, count], on the CPU.
struct PointSet {
  at::Tensor points;
  at::Tensor given;  ///< [values, count], which the given symbols read by their index. On a boundary, the normals.
  at::Tensor ids;    ///< For points from a file, their rows there.

  [[nodiscard]] int64_t size() const { return points.size(1); }
  [[nodiscard]] PointSet slice(int64_t first, int64_t end) const;
  [[nodiscard]] PointSet chosen(const at::Tensor& indices) const;
  /// A coordinate's or a given symbol's values.
  [[nodiscard]] at::Tensor lookup(const Symbol& symbol) const;
  /// Evaluates a formula of the coordinates and the given symbols at each point.
  [[nodiscard]] at::Tensor values(const Expression& formula) const;
};

class Geometry {
 public:
  using Point = std::array<double, ops::kMostCoordinates>;
  /// How points lie. A polynomial fit needs them to crowd towards the ends of each coordinate, as Chebyshev's do.
  enum class Spread : uint8_t { kEven, kChebyshev };

  /// Shapes and the boundary concern only the first `space` coordinates. Time, if there is any, is the last.
  Geometry(std::vector<double> lows, std::vector<double> highs, int64_t space, std::vector<int64_t> periodic);

  /// Gives `scope` box, ball and polygon, and the name `domain`. Shapes combine by +, - and *.
  void offer_shapes(Scope& scope);
  /// Adds the body that closed facets bound, which are [count, d, d]. If they are oriented, it refuses solids that
  /// overlap.
  [[nodiscard]] Expression add_body(const at::Tensor& facets, bool is_oriented);
  /// Returns a formula that is positive on these facets, for `selects`.
  [[nodiscard]] Expression add_place(const at::Tensor& facets);
  void keep_only(const Expression& region);
  /// A formula that is positive on the shape's surface, for `selects`.
  [[nodiscard]] static Expression on_surface_of(const Expression& shape);

  /// Returns a copy that draws its points in this way, with the last coordinate between these ends.
  [[nodiscard]] Geometry narrowed(double start, double end, Spread spread) const;
  [[nodiscard]] bool is_box() const { return shapes_.size() == 1; }
  /// Half of each side of the box.
  [[nodiscard]] std::vector<double> lengths() const;
  /// The box's centre and half sides, as columns [coordinates, 1].
  [[nodiscard]] at::Tensor centre() const;
  [[nodiscard]] at::Tensor half_sides() const;
  /// Which points lie outside the box, by more than a table's rounding.
  [[nodiscard]] at::Tensor is_beyond(const at::Tensor& points) const;
  [[nodiscard]] at::Tensor contains(const at::Tensor& points) const;
  // These three draw evenly spread points, of which every leading part is evenly spread too. They give fewer than asked
  // for if few can be found, or if there are no more.
  [[nodiscard]] PointSet interior(int64_t count, uint64_t seed) const;
  [[nodiscard]] PointSet at_time(double time, int64_t count, uint64_t seed) const;
  /// Returns points of the boundary that lie in `place`, which may be null. `count` is for the whole boundary.
  [[nodiscard]] PointSet boundary(int64_t count, uint64_t seed, const Expression& place) const;
  /// True at those points of the boundary that lie in the place, which may be null.
  [[nodiscard]] at::Tensor selects(const Expression& place, const PointSet& edge) const;
  /// Returns the longest side of the box over the region's thickness at each point of the boundary, to a factor of two.
  /// It is 0 where that ratio is below 8.
  [[nodiscard]] at::Tensor slenderness(const PointSet& edge) const;
  /// Returns the points of a grid with these axes. The last coordinate runs fastest.
  [[nodiscard]] static at::Tensor grid(const std::vector<at::Tensor>& axes);

  std::vector<double> lower, upper;

 private:
  /// A part of a shape's surface. `at` maps numbers in [0, 1) to a point and a unit normal, in either sense.
  struct Patch {
    int64_t shape;
    double measure;
    std::function<std::pair<Point, Point>(const Point&)> at;
  };

  Expression add_box(const std::vector<double>& ends);
  Expression add_ball(const std::vector<double>& numbers);
  Expression add_polygon(const std::vector<double>& corners);
  [[nodiscard]] at::Tensor snapped(const at::Tensor& facets) const;
  Expression add_shape(std::function<bool(const Point&)> inside);
  [[nodiscard]] bool within(const Expression& shape, const Point& p) const;
  /// The coordinate that lies at this share of its points.
  [[nodiscard]] double placed(int64_t axis, double share) const;
  [[nodiscard]] bool inside(const Point& p) const;
  [[nodiscard]] bool on_surface(int64_t shape, const Point& p, const Point& normal) const;
  [[nodiscard]] PointSet surface_points(int64_t first, int64_t count, uint64_t seed) const;

  int64_t space_;
  std::vector<int64_t> periodic_;
  std::vector<std::function<bool(const Point&)>> shapes_;
  std::vector<Patch> patches_;
  Expression region_;
  Spread spread_ = Spread::kEven;
  double hair_ = 0;  // Far below any feature, and far above rounding.
};

}  // namespace palmette::pde
