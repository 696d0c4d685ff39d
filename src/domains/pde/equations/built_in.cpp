#include "domains/pde/equations/built_in.h"

#include <ATen/ATen.h>

#include "core/require.h"

namespace palmette::pde {
namespace {

/// A face of the box on which a field's value is given.
struct GivenFace {
  int64_t axis;
  bool upper;
  Expression value;
  PointSet set;
};

Expression value_in(const Statement& condition, const Symbol& field) {
  Expression value = solved_for(condition.residual(), field);
  return value && !value->fitted ? value : nullptr;
}

std::vector<GivenFace> given_faces(const Space& space, const Options& task, const Symbol& field) {
  const Geometry& geometry = space.geometry();
  const PointSet edge = geometry.boundary(1024, 0, nullptr);
  std::vector<GivenFace> all;
  for (const std::string& text : items_of(task, "boundary")) {
    const Statement condition = parse_statement(text, space.boundary_scope(), "task.boundary");
    const Expression value = value_in(condition, field);
    for (int64_t side = 0; value && side < 2 * space.scope.space(); ++side) {
      const PointSet own = edge.chosen((edge.given[side / 2] == 2 * (side % 2) - 1).nonzero().flatten());
      if (own.size() > 0 && geometry.selects(condition.place, own).all().item<bool>())
        all.push_back({side / 2, side % 2 == 1, value, own});
    }
  }
  for (const std::string& text : items_of(task, "initial")) {
    if (const Expression value = value_in(parse_statement(text, space.scope, "task.initial"), field))
      all.push_back({space.dimensions() - 1, false, value, geometry.at_time(geometry.lower.back(), 256, 0)});
  }
  return all;
}

/// Whether the formula has finite derivatives of the second order, without kinks, and joins up along periodic axes.
bool is_smooth(const Expression& e, const Space& space) {
  const PointSet some = space.geometry().interior(64, 0);
  if (!switches_in({e}, /*jumps_too=*/false).empty() || !symbols_in_jumps(e).empty()) return false;
  if (std::ranges::any_of(symbols_in(e), [](const Symbol& s) { return s.kind != Symbol::Kind::kCoordinate; }))
    return false;
  for (int64_t a = 0; a < space.dimensions(); ++a) {
    const PointSet low{some.points.clone()}, high{some.points.clone()};
    low.points[a].fill_(space.geometry().lower[a]);
    high.points[a].fill_(space.geometry().upper[a]);
    Expression own = e;
    for (int order = 0; order <= 2; own = partial(own, {Symbol::Kind::kCoordinate, a}), ++order) {
      const at::Tensor gap = low.values(own) - high.values(own);
      const bool joins = (gap.abs().max() <= 1e-9 * some.values(own).abs().max()).item<bool>();
      if (!gap.isfinite().all().item<bool>() || (!joins && std::ranges::count(space.periodic, a) > 0)) return false;
    }
  }
  return true;
}

Expression form_of(const Space& space, const std::vector<GivenFace>& faces, const Symbol& field) {
  const Geometry& geometry = space.geometry();
  Expression patch = number(0), distance = number(1);
  for (const GivenFace& face : faces) {
    const Symbol axis{Symbol::Kind::kCoordinate, face.axis};
    const double here = (face.upper ? geometry.upper : geometry.lower)[face.axis];
    const double there = (face.upper ? geometry.lower : geometry.upper)[face.axis];
    const Expression away = call("/", {call("-", {symbol(axis), number(here)}), number(there - here)});
    const bool has_twin = std::ranges::count(faces, face.axis, &GivenFace::axis) > 1;
    const Expression rest = substituted(call("-", {face.value, patch}), {{axis, number(here)}});
    patch = call("+", {patch, has_twin ? call("*", {call("-", {number(1), away}), rest}) : rest});
    distance = call("*", {distance, has_twin ? call("*", {number(2), away}) : away});
  }
  if (faces.empty() || !is_smooth(patch, space)) return nullptr;
  const at::Tensor size = geometry.interior(64, 0).values(patch).abs().max();
  const auto holds = [&](const GivenFace& face) {
    return (face.set.values(call("-", {patch, face.value})).abs().max() <= 1e-9 * size).item<bool>();
  };
  return std::ranges::all_of(faces, holds) ? call("+", {patch, call("*", {distance, symbol(field)})}) : nullptr;
}

}  // namespace

Expressions built_in_forms(const Space& space, const Options& task) {
  constexpr int64_t kMostAxes = 4;  // The patch doubles with each face.
  Expressions all(space.fields.size());
  if (!space.geometry().is_box() || space.dimensions() > kMostAxes || !members_of(task, "tables").empty()) return all;
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    const Symbol field{Symbol::Kind::kField, i};
    all[i] = form_of(space, given_faces(space, task, field), field);
  }
  return all;
}

}  // namespace palmette::pde
