#include "io/meshes/gmsh.h"

#include <ATen/ATen.h>

#include <set>

#include <cstring>
#include "io/meshes/curved_sides.h"
#include "io/meshes/words.h"

namespace palmette::io {
namespace {

using Tag = std::pair<int64_t, int64_t>;  // A dimension and a number.

constexpr size_t kMostGroups = 64;

struct ElementType {
  struct Form {
    int64_t nodes, order;
  };

  std::map<int64_t, Form> forms;  // By Gmsh's number.
  int64_t dimension, corners;
  std::vector<Corners> sides;
  std::string_view edges;  // Pairs of corners, in the order in which their nodes follow the corners.
};

const ElementType& element_type(int64_t number) {
  static const std::array<ElementType, 8> kTypes = {{
      {{{15, {1, 1}}}, 0, 1, {}, ""},
      {{{1, {2, 1}}, {8, {3, 2}}, {26, {4, 3}}, {27, {5, 4}}, {28, {6, 5}}}, 1, 2, {}, "01"},
      {{{2, {3, 1}},
        {9, {6, 2}},
        {20, {9, 3}},
        {21, {10, 3}},
        {22, {12, 4}},
        {23, {15, 4}},
        {24, {15, 5}},
        {25, {21, 5}}},
       2,
       3,
       {{0, 1}, {1, 2}, {2, 0}},
       "01 12 20"},
      {{{3, {4, 1}}, {10, {9, 2}}, {16, {8, 2}}, {36, {16, 3}}, {37, {25, 4}}},
       2,
       4,
       {{0, 1}, {1, 2}, {2, 3}, {3, 0}},
       "01 12 23 30"},
      {{{4, {4, 1}}, {11, {10, 2}}, {29, {20, 3}}, {30, {35, 4}}, {31, {56, 5}}},
       3,
       4,
       {{0, 1, 2}, {0, 1, 3}, {0, 2, 3}, {1, 2, 3}},
       "01 12 20 30 32 31"},
      {{{5, {8, 1}}, {12, {27, 2}}, {17, {20, 2}}, {92, {64, 3}}, {93, {125, 4}}},
       3,
       8,
       {{0, 1, 2, 3}, {4, 5, 6, 7}, {0, 1, 5, 4}, {1, 2, 6, 5}, {2, 3, 7, 6}, {3, 0, 4, 7}},
       "01 03 04 12 15 23 26 37 45 47 56 67"},
      {{{6, {6, 1}}, {13, {18, 2}}, {18, {15, 2}}},
       3,
       6,
       {{0, 1, 2}, {3, 4, 5}, {0, 1, 4, 3}, {1, 2, 5, 4}, {2, 0, 3, 5}},
       "01 02 03 12 14 25 34 35 45"},
      {{{7, {5, 1}}, {14, {14, 2}}, {19, {13, 2}}},
       3,
       5,
       {{0, 1, 2, 3}, {0, 1, 4}, {1, 2, 4}, {2, 3, 4}, {3, 0, 4}},
       "01 03 04 12 14 23 24 34"},
  }};
  const auto* found = std::ranges::find_if(kTypes, [&](const ElementType& t) { return t.forms.contains(number); });
  require(found != kTypes.end(), "it has elements of type {}, which are not read", number);
  return *found;
}

Corners sorted(Corners corners) {
  std::ranges::sort(corners);
  return corners;
}

class GmshFile {
 public:
  explicit GmshFile(std::string_view text) : words_(text) {
    for (std::string_view word; !(word = words_.next()).empty();) {
      if (word == "$MeshFormat") read_format();
      if (word == "$PhysicalNames") read_names();
      if (word == "$Entities") read_entities();
      if (word == "$Nodes") old_ ? read_old_nodes() : read_nodes();
      if (word == "$Elements") old_ ? read_old_elements() : read_elements();
      if (word == "$Nodes" || word == "$Elements") words_.expect(fmt::format("$End{}", word.substr(1)));
    }
  }

  [[nodiscard]] Surface surface() const {
    const auto offset = [&](const auto& node, int axis) {
      return std::abs(node.second[axis] - nodes_.points.begin()->second[axis]);
    };
    double extent = 0;
    for (const auto& node : nodes_.points) extent = std::max({extent, offset(node, 0), offset(node, 1)});
    const auto is_raised = [&](const auto& node) { return offset(node, 2) > 1e-12 * extent; };
    const int64_t space = std::ranges::any_of(nodes_.points, is_raised) ? 3 : 2;
    std::map<Corners, Corners> outer;  // The sides that only one element has.
    for (const auto& [key, element] : elements_[space]) {
      for (Corners side : element.type->sides) {
        for (int64_t& corner : side) corner = element.corners[corner];
        if (!outer.emplace(sorted(side), side).second) outer.erase(sorted(side));
      }
    }
    std::map<std::string, std::vector<Corners>> groups;
    for (const auto& [key, element] : elements_[space - 1]) {
      if (elements_[space].empty()) outer.emplace(key, element.corners);
      for (const int64_t group : outer.contains(key) ? element.groups : std::set<int64_t>()) {
        const auto named = names_.find({space - 1, group});
        groups[named != names_.end() ? named->second : fmt::format("group{}", group)].push_back(outer.at(key));
      }
    }
    require(!outer.empty(), "it has no elements that enclose anything");
    std::vector<Corners> all;
    all.reserve(outer.size());
    for (const auto& [key, side] : outer) all.push_back(side);
    size_t count = all.size();
    for (const auto& [name, sides] : groups) count += sides.size();
    const int64_t parts = nodes_.parts_for(all, extent, count);
    Surface found{nodes_.facets_of(all, space, parts)};
    for (const auto& [name, sides] : groups) found.groups[name] = nodes_.facets_of(sides, space, parts);
    return found;
  }

 private:
  struct Element {
    const ElementType* type;
    Corners corners;
    std::set<int64_t> groups;
  };

  /// A number of a section, which a binary file stores as a `Stored`.
  template <class Stored>
  Stored read() {
    if (!binary_) return words_.number<Stored>();
    Stored value{};
    std::ranges::copy(words_.bytes(sizeof value), reinterpret_cast<char*>(&value));
    require(std::isfinite(value), "it holds NaN or infinity");
    return value;
  }

  int64_t read_id() { return old_ ? read<int32_t>() : read<int64_t>(); }
  int64_t read_count() { return words_.checked_count(read_id()); }

  template <class Stored>
  void skip(int64_t count) {
    for (; count > 0; --count) binary_ ? words_.bytes(sizeof(Stored)) : words_.next();
  }

  /// Binary numbers begin on the next line.
  void begin_numbers() {
    if (binary_ && words_.bytes(1) == "\r") words_.bytes(1);
  }

  void read_format() {
    const std::string_view version = words_.next();
    old_ = version.starts_with('2');
    binary_ = words_.number<int>() != 0;
    const bool has_usual_sizes = words_.number<int>() == sizeof(double);
    begin_numbers();
    require((old_ || version == "4.1") && (!binary_ || (has_usual_sizes && read<int32_t>() == 1)),
            "it is of another version than 2 or 4.1, or from another kind of processor. Convert it with `gmsh FILE "
            "-save -format msh41 -o NEW`.");
  }

  void read_names() {
    for (int64_t i = words_.count(); i > 0; --i) {
      const Tag tag{words_.number<int64_t>(), words_.number<int64_t>()};
      names_[tag] = replaced(words_.rest_of_line(), "\"", "");
    }
  }

  void read_entities() {
    begin_numbers();
    const std::array counts = {read_count(), read_count(), read_count(), read_count()};
    for (int64_t dimension = 0; dimension < 4; ++dimension) {
      for (int64_t i = 0; i < counts[dimension]; ++i) {
        std::set<int64_t>& groups = entities_[{dimension, read<int32_t>()}];
        skip<double>(dimension == 0 ? 3 : 6);
        for (int64_t j = read_count(); j > 0; --j) groups.insert(std::abs(int64_t{read<int32_t>()}));
        require(groups.size() <= kMostGroups, "a part of it is in over {} physical groups", kMostGroups);
        if (dimension > 0) skip<int32_t>(read_count());
      }
    }
  }

  void read_node(int64_t number) { nodes_.points[number] = {read<double>(), read<double>(), read<double>()}; }

  void read_old_nodes() {
    int64_t count = words_.count();
    for (begin_numbers(); count > 0; --count) read_node(read_id());
  }

  /// Reads the header of MSH 4.1's nodes or elements, and returns the number of their blocks.
  int64_t read_blocks() {
    begin_numbers();
    const int64_t blocks = read_count();
    skip<int64_t>(3);
    return blocks;
  }

  void read_nodes() {
    for (int64_t blocks = read_blocks(); blocks > 0; --blocks) {
      const int32_t dimension = std::clamp(read<int32_t>(), 0, 3);
      skip<int32_t>(1);
      const bool is_parametric = read<int32_t>() != 0;
      Corners numbers(read_count());
      for (int64_t& number : numbers) number = read_id();
      for (const int64_t number : numbers) {
        read_node(number);
        skip<double>(is_parametric ? dimension : 0);
      }
    }
  }

  /// MSH 2 repeats an element for each of its groups.
  void read_element(int64_t number, const std::set<int64_t>& groups) {
    const ElementType& type = element_type(number);
    const auto [count, order] = type.forms.at(number);
    Corners corners(count);
    for (int64_t& corner : corners) {
      corner = read_id();
      if (!nodes_.points.contains(corner)) words_.fail("a node", fmt::to_string(corner));
    }
    auto inner = corners.begin() + type.corners;
    for (size_t i = 0; i < type.edges.size() && order > 1; i += 3, inner += order - 1)
      nodes_.add_edge(corners[type.edges[i] - '0'], corners[type.edges[i + 1] - '0'], {inner, inner + order - 1});
    corners.resize(type.corners);
    Element& element = elements_[type.dimension].emplace(sorted(corners), Element{&type, corners, {}}).first->second;
    element.groups.insert(groups.begin(), groups.end());
    element.groups.erase(0);
    require(element.groups.size() <= kMostGroups, "a part of it is in over {} physical groups", kMostGroups);
  }

  /// As text, each element has its own type and count of tags. In binary, a run of them shares those.
  void read_old_elements() {
    int64_t left = words_.count();
    for (begin_numbers(); left > 0;) {
      skip<int32_t>(binary_ ? 0 : 1);
      const int64_t type = read_id(), run = binary_ ? read_count() : 1;
      Corners tags(read_count());
      for (int64_t i = 0; i < run; ++i, --left) {
        skip<int32_t>(binary_ ? 1 : 0);
        for (int64_t& tag : tags) tag = read_id();
        read_element(type, {tags.empty() ? 0 : tags[0]});
      }
      require(run > 0, "it has an empty run of elements");
    }
  }

  void read_elements() {
    for (int64_t blocks = read_blocks(); blocks > 0; --blocks) {
      const Tag entity{read<int32_t>(), read<int32_t>()};
      const int64_t type = read<int32_t>();
      for (int64_t i = read_count(); i > 0; --i) {
        skip<int64_t>(1);
        read_element(type, entities_[entity]);
      }
    }
  }

  Words words_;
  bool old_ = false, binary_ = false;
  std::map<Tag, std::string> names_;
  std::map<Tag, std::set<int64_t>> entities_;  // The groups of each.
  MeshNodes nodes_;
  std::array<std::map<Corners, Element>, 4> elements_;  // By dimension, and by their sorted corners.
};

}  // namespace

Surface gmsh_surface(std::string_view text) { return GmshFile(text).surface(); }

}  // namespace palmette::io
