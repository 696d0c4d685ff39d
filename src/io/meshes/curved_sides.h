// The sides of a mesh's elements as flat facets, which follow the curved edges of elements of a higher order.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <map>
#include <unordered_map>
#include <vector>

namespace palmette::io {

using Corners = std::vector<int64_t>;

struct MeshNodes {
  using Point = std::array<double, 3>;

  /// Notes the nodes within an edge, which are evenly spaced in its parameter.
  void add_edge(int64_t from, int64_t to, Corners inner);
  /// Into how many parts each edge of these sides must be cut, for them to be within 1e-5 of `extent` of their curves.
  /// It is at most what gives about 200,000 facets for `count` sides.
  [[nodiscard]] int64_t parts_for(const std::vector<Corners>& sides, double extent, size_t count) const;
  /// Returns [facets, space, space] for sides of two to four corners. Neighbours agree on their edge to the bit.
  [[nodiscard]] at::Tensor facets_of(const std::vector<Corners>& sides, int64_t space, int64_t parts) const;

  std::unordered_map<int64_t, Point> points;

 private:
  [[nodiscard]] Point on_edge(int64_t from, int64_t to, int64_t step, int64_t steps) const;
  [[nodiscard]] Point bulge(int64_t from, int64_t to, int64_t step, int64_t steps) const;
  [[nodiscard]] Point on_side(const Corners& side, int64_t i, int64_t j, int64_t parts) const;

  std::map<std::pair<int64_t, int64_t>, Corners> edges_;  // From the lower corner to the higher.
};

}  // namespace palmette::io
