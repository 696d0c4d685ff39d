#include "io/meshes/curved_sides.h"

#include <ATen/ATen.h>

namespace palmette::io {
namespace {

void add(MeshNodes::Point& sum, double factor, const MeshNodes::Point& term) {
  for (size_t a = 0; a < sum.size(); ++a) sum[a] += factor * term[a];
}

double ratio(int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

}  // namespace

void MeshNodes::add_edge(int64_t from, int64_t to, Corners inner) {
  if (from > to) std::ranges::reverse(inner);
  edges_.emplace(std::minmax(from, to), std::move(inner));
}

// Lagrange's polynomial through the edge's nodes.
MeshNodes::Point MeshNodes::on_edge(int64_t from, int64_t to, int64_t step, int64_t steps) const {
  if (step == 0 || step == steps) return points.at(step == 0 ? from : to);
  if (from > to) return on_edge(to, from, steps - step, steps);
  const auto inner = edges_.find({from, to});
  Corners nodes = inner != edges_.end() ? inner->second : Corners();
  nodes.insert(nodes.begin(), from);
  nodes.push_back(to);
  const int64_t order = std::ssize(nodes) - 1;
  Point sum{};
  for (int64_t k = 0; k <= order; ++k) {
    double weight = 1;
    for (int64_t m = 0; m <= order; ++m) weight *= m == k ? 1 : ratio(step * order - m * steps, (k - m) * steps);
    add(sum, weight, points.at(nodes[k]));
  }
  return sum;
}

MeshNodes::Point MeshNodes::bulge(int64_t from, int64_t to, int64_t step, int64_t steps) const {
  Point offset = on_edge(from, to, step, steps);
  add(offset, -ratio(steps - step, steps), points.at(from));
  add(offset, -ratio(step, steps), points.at(to));
  return offset;
}

// Within a side, the bulges of its edges are blended: as by Coons for four corners, and by Szabo and Babuska for three.
MeshNodes::Point MeshNodes::on_side(const Corners& side, int64_t i, int64_t j, int64_t parts) const {
  if (j == 0) return on_edge(side[0], side[1], i, parts);
  if (i == 0) return on_edge(side[0], side.back(), j, parts);
  Point sum{};
  if (side.size() == 4) {
    if (i == parts) return on_edge(side[1], side[2], j, parts);
    if (j == parts) return on_edge(side[3], side[2], i, parts);
    add(sum, ratio(parts - j, parts), on_edge(side[0], side[1], i, parts));
    add(sum, ratio(j, parts), on_edge(side[3], side[2], i, parts));
    add(sum, ratio(parts - i, parts), bulge(side[0], side[3], j, parts));
    add(sum, ratio(i, parts), bulge(side[1], side[2], j, parts));
    return sum;
  }
  if (i + j == parts) return on_edge(side[1], side[2], j, parts);
  const std::array shares = {parts - i - j, i, j};
  for (size_t a = 0; a < 3; ++a) {
    const size_t b = (a + 1) % 3;
    const int64_t step = parts + shares[b] - shares[a];
    add(sum, ratio(shares[a], parts), points.at(side[a]));
    add(sum, ratio(4 * shares[a] * shares[b], step * (2 * parts - step)), bulge(side[a], side[b], step, 2 * parts));
  }
  return sum;
}

int64_t MeshNodes::parts_for(const std::vector<Corners>& sides, double extent, size_t count) const {
  double largest = 0;
  for (size_t s = 0; s < sides.size() && !edges_.empty(); ++s) {
    for (size_t a = 0; a < sides[s].size(); ++a) {
      for (const int64_t quarter : {1, 2, 3}) {
        const auto [x, y, z] = bulge(sides[s][a], sides[s][(a + 1) % sides[s].size()], quarter, 4);
        largest = std::max(largest, std::hypot(x, y, z));
      }
    }
  }
  const double each = 2e5 / static_cast<double>(count);
  const double most = std::min(64.0, sides[0].size() == 2 ? each : std::sqrt(each));
  return std::max<int64_t>(1, std::llround(std::min(most, std::ceil(std::sqrt(largest / (1e-5 * extent))))));
}

at::Tensor MeshNodes::facets_of(const std::vector<Corners>& sides, int64_t space, int64_t parts) const {
  std::vector<double> all;
  for (const Corners& side : sides) {
    const auto facet = [&](std::initializer_list<std::pair<int64_t, int64_t>> places) {
      for (const auto& [i, j] : places)
        std::ranges::copy_n(on_side(side, i, j, parts).begin(), space, std::back_inserter(all));
    };
    for (int64_t i = 0; i < parts; ++i) {
      if (side.size() == 2) facet({{i, 0}, {i + 1, 0}});
      for (int64_t j = 0; j < parts - i && side.size() == 3; ++j) {
        facet({{i, j}, {i + 1, j}, {i, j + 1}});
        if (i + j + 1 < parts) facet({{i + 1, j}, {i + 1, j + 1}, {i, j + 1}});
      }
      for (int64_t j = 0; j < parts && side.size() == 4; ++j) {
        facet({{i, j}, {i + 1, j}, {i + 1, j + 1}});
        facet({{i, j}, {i + 1, j + 1}, {i, j + 1}});
      }
    }
  }
  return at::tensor(all, at::kDouble).view({-1, space, space});
}

}  // namespace palmette::io
