#include "domains/pde/shapes/geometry.h"

#include <ATen/ATen.h>

#include <numbers>
#include <ranges>

#include <ATen/native/Math.h>
#include <fmt/ranges.h>
#include "core/random.h"
#include "core/require.h"
#include "domains/pde/shapes/facets.h"

namespace palmette::pde {
namespace {

using Point = Geometry::Point;

constexpr int64_t kFirstShape = 1'000'000;  // Shapes are given symbols too, beyond any other.
constexpr int64_t kMostShapeParts = 2000;
constexpr int64_t kPatience = 50'000;  // Draws before a set counts as empty.

/// Halton's sequence, turned by a seeded shift.
Point halton(int64_t index, uint64_t seed, size_t dimensions) {
  constexpr std::array<int64_t, ops::kMostCoordinates> kBases = {2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31};
  Random random(seed);
  Point point{};
  for (size_t i = 0; i < dimensions; ++i) {
    double sum = random.uniform(), weight = 1;
    for (int64_t rest = index; rest > 0; rest /= kBases[i])
      sum += static_cast<double>(rest % kBases[i]) * (weight /= static_cast<double>(kBases[i]));
    point[i] = sum - std::floor(sum);
  }
  return point;
}

Point moved(Point p, const Point& direction, double distance) {
  for (size_t i = 0; i < p.size(); ++i) p[i] += distance * direction[i];
  return p;
}

/// Spreads numbers in [0, 1) evenly over the unit sphere.
Point direction_at(const Point& u, int64_t space) {
  if (space <= 3) {
    const double height = space == 3 ? 2 * u[1] - 1 : 0, ring = std::sqrt(1 - height * height);
    const double angle = 2 * std::numbers::pi * u[0];
    return {ring * std::cos(angle), ring * std::sin(angle), height};
  }
  Point gaussian{};
  for (int64_t i = 0; i < space; ++i) gaussian[i] = calc_erfinv(0.999999 * (2 * u[i] - 1));
  return moved({}, gaussian,
               1 / std::sqrt(std::inner_product(gaussian.begin(), gaussian.end(), gaussian.begin(), 0.0)));
}

at::Tensor as_columns(const std::vector<Point>& points, int64_t rows) {
  at::Tensor all = at::empty({std::ssize(points), ops::kMostCoordinates}, at::kDouble);
  std::ranges::copy(points, static_cast<Point*>(all.data_ptr()));
  return all.t().narrow(0, 0, rows).contiguous();
}

void check_shape(const Expression& e, int64_t& parts) {
  require(++parts <= kMostShapeParts, "a shape has more than {} parts", kMostShapeParts);
  const bool combines =
      e->function != nullptr && std::string_view("+ - *").find(e->function->name) != std::string_view::npos;
  require(combines || (e->symbol && e->symbol->index >= kFirstShape),
          "a shape is made of domain, box(...), ball(...), polygon(...) and meshes, joined by + (or), - (less) and * "
          "(and)");
  for (const Expression& argument : e->arguments) check_shape(argument, parts);
}

std::pair<Geometry::Point, Geometry::Point> point_and_normal(const PointSet& edge, int64_t i, int64_t space) {
  const auto points = edge.points.accessor<double, 2>(), normals = edge.given.accessor<double, 2>();
  Geometry::Point p{}, normal{};
  for (int64_t axis = 0; axis < space; ++axis)
    std::tie(p[axis], normal[axis]) = std::pair(points[axis][i], normals[axis][i]);
  return {p, normal};
}

}  // namespace

PointSet PointSet::slice(int64_t first, int64_t end) const {
  return {points.slice(1, first, end), given.defined() ? given.slice(1, first, end) : given,
          ids.defined() ? ids.slice(0, first, end) : ids};
}

PointSet PointSet::chosen(const at::Tensor& indices) const {
  return {points.index_select(1, indices), given.defined() ? given.index_select(1, indices) : given,
          ids.defined() ? ids.index_select(0, indices) : ids};
}

at::Tensor PointSet::lookup(const Symbol& symbol) const {
  return (symbol.kind == Symbol::Kind::kCoordinate ? points : given)[symbol.index];
}

at::Tensor PointSet::values(const Expression& formula) const {
  return Evaluator()(formula, [&](const Symbol& symbol) { return lookup(symbol); }).expand({size()});
}

Geometry::Geometry(std::vector<double> lows, std::vector<double> highs, int64_t space, std::vector<int64_t> periodic)
    : lower(std::move(lows)), upper(std::move(highs)), space_(space), periodic_(std::move(periodic)), hair_(INFINITY) {
  std::vector<double> ends;
  for (int64_t i = 0; i < space_; ++i) {
    ends.insert(ends.end(), {lower[i], upper[i]});
    hair_ = std::min(hair_, 1e-8 * (upper[i] - lower[i]));
  }
  region_ = add_box(ends);
}

Expression Geometry::add_shape(std::function<bool(const Point&)> inside) {
  require(std::ssize(shapes_) < kMostShapeParts, "there are more than {} shapes", kMostShapeParts);
  shapes_.push_back(std::move(inside));
  return symbol({Symbol::Kind::kGiven, kFirstShape + std::ssize(shapes_) - 1});
}

Expression Geometry::add_box(const std::vector<double>& ends) {
  require(std::ssize(ends) == 2 * space_, "a box takes {} numbers here: the two ends of each coordinate in turn",
          2 * space_);
  const int64_t space = space_;
  double volume = 1;
  for (int64_t i = 0; i < space; ++i) {
    require(ends[2 * i] < ends[2 * i + 1], "the box is empty: {} is not below {}", ends[2 * i], ends[2 * i + 1]);
    volume *= ends[2 * i + 1] - ends[2 * i];
  }
  for (int64_t face = 0; face < 2 * space; ++face) {
    const int64_t axis = face / 2;
    patches_.push_back({std::ssize(shapes_), volume / (ends[2 * axis + 1] - ends[2 * axis]), [=](const Point& u) {
                          Point p{}, normal{};
                          for (int64_t i = 0; i < space; ++i)
                            p[i] = i == axis ? ends[face]
                                             : std::lerp(ends[2 * i], ends[2 * i + 1], u[i < axis ? i : i - 1]);
                          normal[axis] = 1;
                          return std::pair(p, normal);
                        }});
  }
  return add_shape([=](const Point& p) {
    for (int64_t i = 0; i < space; ++i) {
      if (p[i] < ends[2 * i] || p[i] > ends[2 * i + 1]) return false;
    }
    return true;
  });
}

Expression Geometry::add_ball(const std::vector<double>& numbers) {
  require(space_ > 0 && std::ssize(numbers) == space_ + 1, "a ball takes {} numbers here: its centre, then its radius",
          space_ + 1);

  const double radius = numbers.back();
  require(radius > 0, "the ball is empty: its radius is {}", radius);
  if (space_ == 1) return add_box({numbers[0] - radius, numbers[0] + radius});
  const int64_t space = space_;
  Point centre{};
  std::copy_n(numbers.begin(), space, centre.begin());
  const double half = static_cast<double>(space) / 2;
  const double area = 2 * std::pow(std::numbers::pi, half) / std::tgamma(half) * std::pow(radius, space - 1);
  patches_.push_back({std::ssize(shapes_), area, [=](const Point& u) {
                        const Point normal = direction_at(u, space);
                        return std::pair(moved(centre, normal, radius), normal);
                      }});
  return add_shape([=](const Point& p) {
    const Point way = moved(p, centre, -1);
    return std::inner_product(way.begin(), way.begin() + space, way.begin(), 0.0) <= radius * radius;
  });
}

/// Corners within the rounding of float32 of the box's sides move onto those.
at::Tensor Geometry::snapped(const at::Tensor& facets) const {
  require(facets.size(2) == space_, "it has {} coordinates, and task.domain has {} of space", facets.size(2), space_);
  at::Tensor all = facets.clone();
  for (int64_t axis = 0; axis < space_; ++axis) {
    const at::Tensor own = all.select(2, axis);
    for (const double end : {lower[axis], upper[axis]})
      own.masked_fill_((own - end).abs() < 1e-6 * (upper[axis] - lower[axis]) + 1e-7 * std::abs(end), end);
  }
  return all;
}

Expression Geometry::add_body(const at::Tensor& facets, bool is_oriented) {
  const auto body = std::make_shared<const Facets>(snapped(facets), 0);
  for (const Facets::Facet& facet : body->all()) {
    Facets::Vector within{};
    for (size_t a = 0; a < 3; ++a)
      within[a] = 0.31 * facet.corners[0][a] + 0.33 * facet.corners[1][a] + 0.36 * facet.corners[2][a] -
                  100 * hair_ * facet.normal[a];
    require(!is_oriented || std::abs(body->winding(within)) <= 1,
            "it has solids that overlap at ({:.6g}). Unite them, or give each a file of its own.",
            fmt::join(within, ", "));
    patches_.push_back({std::ssize(shapes_), facet.measure, [body, &facet, flat = space_ == 2](const Point& u) {
                          const auto& [corners, normal, measure] = facet;
                          Point p{};
                          for (size_t a = 0; a < 3; ++a)
                            p[a] = std::lerp(corners[0][a], std::lerp(corners[1][a], corners[2][a], u[1]),
                                             flat ? u[0] : std::sqrt(u[0]));
                          return std::pair(p, Point{normal[0], normal[1], normal[2]});
                        }});
  }
  return add_shape(
      [body, flat = space_ == 2](const Point& p) { return body->winding({p[0], p[1], flat ? 0 : p[2]}) % 2 != 0; });
}

Expression Geometry::add_place(const at::Tensor& facets) {
  const auto sheet = std::make_shared<const Facets>(snapped(facets), 100 * hair_);
  return add_shape(
      [sheet, flat = space_ == 2](const Point& p) { return sheet->lie_just_behind({p[0], p[1], flat ? 0 : p[2]}); });
}

Expression Geometry::add_polygon(const std::vector<double>& corners) {
  require(space_ == 2, "a polygon needs two coordinates of space");
  require(corners.size() >= 6 && corners.size() % 2 == 0, "a polygon takes x and y of each of three or more corners");
  std::vector<std::array<double, 4>> edges;
  for (size_t i = 0; i < corners.size(); i += 2) {
    const size_t j = (i + 2) % corners.size();
    const Point start = {corners[i], corners[i + 1]}, way = {corners[j] - corners[i], corners[j + 1] - corners[i + 1]};
    const double size = std::hypot(way[0], way[1]);
    edges.push_back({start[0], start[1], corners[j], corners[j + 1]});
    patches_.push_back({std::ssize(shapes_), size, [=](const Point& u) {
                          return std::pair(moved(start, way, u[0]), Point{way[1] / size, -way[0] / size});
                        }});
  }
  return add_shape([edges](const Point& p) {
    return std::ranges::count_if(edges,
                                 [&](const std::array<double, 4>& e) {
                                   return (e[1] > p[1]) != (e[3] > p[1]) &&
                                          p[0] < e[0] + (p[1] - e[1]) * (e[2] - e[0]) / (e[3] - e[1]);
                                 }) %
               2 ==
           1;
  });
}

void Geometry::offer_shapes(Scope& scope) {
  scope.names["domain"] = symbol({Symbol::Kind::kGiven, kFirstShape});
  scope.makers["box"] = [this](const std::vector<double>& numbers) { return add_box(numbers); };
  scope.makers["ball"] = [this](const std::vector<double>& numbers) { return add_ball(numbers); };
  scope.makers["polygon"] = [this](const std::vector<double>& numbers) { return add_polygon(numbers); };
}

void Geometry::keep_only(const Expression& region) {
  int64_t parts = 0;
  check_shape(region, parts);
  region_ = region;
}

Expression Geometry::on_surface_of(const Expression& shape) {
  int64_t parts = 0;
  check_shape(shape, parts);
  Expression any = number(0);
  for (const Symbol& part : symbols_in(shape)) any = call("+", {any, symbol(part)});
  return any;
}

bool Geometry::on_surface(int64_t shape, const Point& p, const Point& normal) const {
  return shapes_[shape](moved(p, normal, -hair_)) != shapes_[shape](moved(p, normal, hair_));
}

at::Tensor Geometry::selects(const Expression& place, const PointSet& edge) const {
  const auto lookup = [&](const Symbol& symbol) {
    if (symbol.index < kFirstShape) return edge.lookup(symbol);
    const at::Tensor found = at::empty({edge.size()}, at::kDouble);
    for (int64_t i = 0; i < edge.size(); ++i) {
      const auto [p, normal] = point_and_normal(edge, i, space_);
      found.data_ptr<double>()[i] = on_surface(symbol.index - kFirstShape, p, normal) ? 1 : 0;
    }
    return found;
  };
  return Evaluator()(place ? place : number(1), lookup).expand({edge.size()}) != 0;
}

bool Geometry::within(const Expression& shape, const Point& p) const {
  if (shape->symbol) return shapes_[shape->symbol->index - kFirstShape](p);
  const bool first = within(shape->arguments[0], p);
  if (shape->function->name == "+") return first || within(shape->arguments[1], p);
  return first && within(shape->arguments[1], p) == (shape->function->name == "*");
}

bool Geometry::inside(const Point& p) const { return shapes_[0](p) && within(region_, p); }

Geometry Geometry::narrowed(double start, double end, Spread spread) const {
  Geometry copy = *this;
  std::tie(copy.lower.back(), copy.upper.back(), copy.spread_) = std::tuple(start, end, spread);
  return copy;
}

double Geometry::placed(int64_t axis, double share) const {
  const bool crowds = spread_ == Spread::kChebyshev && std::ranges::count(periodic_, axis) == 0;
  return std::lerp(lower[axis], upper[axis], crowds ? (1 - std::cos(std::numbers::pi * share)) / 2 : share);
}

std::vector<double> Geometry::lengths() const {
  std::vector<double> all(lower.size());
  std::ranges::transform(lower, upper, all.begin(), [](double low, double high) { return (high - low) / 2; });
  return all;
}

at::Tensor Geometry::centre() const { return at::tensor(lower, at::kDouble).unsqueeze(1) + half_sides(); }

at::Tensor Geometry::half_sides() const { return at::tensor(lengths(), at::kDouble).unsqueeze(1); }

at::Tensor Geometry::is_beyond(const at::Tensor& points) const {
  return ((points - centre()).abs() > 1.002 * half_sides()).any(0);
}

at::Tensor Geometry::contains(const at::Tensor& points) const {
  at::Tensor found = at::zeros({points.size(1)}, at::kBool);
  const auto from = points.accessor<double, 2>();
  for (int64_t i = 0; i < points.size(1); ++i) {
    Point p{};
    for (int64_t corner = 0; corner < 1 << space_ && !found.data_ptr<bool>()[i];
         ++corner) {  // The surface belongs to it, whatever the rounding.
      for (int64_t axis = 0; axis < space_; ++axis)
        p[axis] = from[axis][i] + ((corner >> axis & 1) != 0 ? hair_ : -hair_);
      if (inside(p)) found.data_ptr<bool>()[i] = true;
    }
  }
  return found;
}

PointSet Geometry::interior(int64_t count, uint64_t seed) const {
  std::vector<Point> found;
  for (int64_t i = 0; std::ssize(found) < count && i < kPatience * (1 + std::ssize(found) / 10); ++i) {
    Point p = halton(i, seed, lower.size());
    for (int64_t axis = 0; axis < std::ssize(lower); ++axis) p[axis] = placed(axis, p[axis]);
    if (inside(p)) found.push_back(p);
  }
  return {as_columns(found, std::ssize(lower))};
}

PointSet Geometry::at_time(double time, int64_t count, uint64_t seed) const {
  PointSet set = interior(lower.size() > 1 ? count : 1, seed);
  set.points[-1].fill_(time);
  return set;
}

PointSet Geometry::surface_points(int64_t first, int64_t count, uint64_t seed) const {
  std::vector<double> ends = {0};
  for (const Patch& patch : patches_) ends.push_back(ends.back() + patch.measure);
  std::vector<Point> points, given;
  for (int64_t i = first; i < first + count && !patches_.empty(); ++i) {
    // The first number chooses the patch and a place on it, and the second the last coordinate beyond space.
    const Point u = halton(i, seed, std::min<size_t>(lower.size() + 1, ops::kMostCoordinates));
    const auto which = std::ranges::upper_bound(ends, u[0] * ends.back()) - ends.begin() - 1;
    const Patch& patch = patches_[which];
    Point shares = {(u[0] * ends.back() - ends[which]) / patch.measure};
    std::copy(u.begin() + 2, u.end(), shares.begin() + 1);
    auto [p, normal] = patch.at(shares);
    for (int64_t axis = 0; axis < space_ && patch.shape == 0 && spread_ != Spread::kEven; ++axis) {
      if (normal[axis] == 0) p[axis] = placed(axis, (p[axis] - lower[axis]) / (upper[axis] - lower[axis]));
    }
    // A place such as x = 1 would take this point for one of the next side, although it has the normal of its own.
    const auto is_at_next_side = [&, &place = p, &across = normal](int64_t axis) {
      return across[axis] == 0 && std::min(place[axis] - lower[axis], upper[axis] - place[axis]) <
                                      kEqualWithin * (4 * std::abs(place[axis]) + 2e-3);
    };
    if (patch.shape == 0 && std::ranges::any_of(std::views::iota(int64_t{0}, space_), is_at_next_side)) continue;
    const bool behind = inside(moved(p, normal, -hair_));
    const auto wraps = [&, &place = p](int64_t axis) {
      return axis < space_ && (place[axis] == lower[axis] || place[axis] == upper[axis]);
    };
    if (behind == inside(moved(p, normal, hair_)) || std::ranges::any_of(periodic_, wraps)) continue;
    const auto holds = [&, &place = p, &across = normal](int64_t shape) { return on_surface(shape, place, across); };
    if (std::ranges::any_of(std::views::iota(int64_t{0}, patch.shape), holds)) continue;  // That one samples it.
    for (int64_t axis = space_; axis < std::ssize(lower); ++axis)
      p[axis] = placed(axis, u[axis + 1 == std::ssize(lower) ? 1 : axis + 1]);
    points.push_back(p);
    given.push_back(moved({}, normal, behind ? 1 : -1));
  }
  return {as_columns(points, std::ssize(lower)), as_columns(given, std::max<int64_t>(space_, 3))};
}

PointSet Geometry::boundary(int64_t count, uint64_t seed, const Expression& place) const {
  const int64_t batch = std::max<int64_t>(count, 256), least = std::min<int64_t>(count, 32);
  PointSet all = surface_points(0, 0, seed);
  int64_t anywhere = 0;
  for (int64_t i = 0; i < kPatience + 100 * count && (anywhere < count || all.size() < least); i += batch) {
    PointSet more = surface_points(i, batch, seed);
    anywhere += more.size();
    if (place) more = more.chosen(selects(place, more).nonzero().flatten());
    all = {at::cat({all.points, more.points}, 1), at::cat({all.given, more.given}, 1)};
  }
  if (lower.size() > 1 || all.size() == 0)
    return all.slice(0, std::max(least, all.size() * count / std::max(anywhere, count)));
  const at::Tensor ends = std::get<0>(at::unique_dim(at::cat({all.points, all.given}), 1));
  return {ends.slice(0, 0, 1), ends.slice(0, 1)};
}

at::Tensor Geometry::slenderness(const PointSet& edge) const {
  const std::vector<double> halves = lengths();
  const double longest = 2 * *std::max_element(halves.begin(), halves.begin() + space_);
  std::vector<double> all(edge.size());
  for (int64_t i = 0; i < edge.size(); ++i) {
    const auto [p, normal] = point_and_normal(edge, i, space_);
    for (int ratio = 1 << 14; ratio >= 8 && all[i] == 0; ratio /= 2)
      all[i] = inside(moved(p, normal, -longest / ratio)) ? 0 : ratio;
  }
  return at::tensor(all, at::kDouble);
}

at::Tensor Geometry::grid(const std::vector<at::Tensor>& axes) {
  return at::stack(at::meshgrid(axes, "ij")).flatten(1);
}

}  // namespace palmette::pde
