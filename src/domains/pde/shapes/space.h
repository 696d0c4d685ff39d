// What the keys domain, parameters, region, shapes, meshes, periodic, constants, tables, fields and unknowns of [task]
// say.
#pragma once

#include "core/registry.h"
#include "domains/pde/shapes/attachments.h"
#include "domains/pde/shapes/geometry.h"
#include "io/tables/table.h"

namespace palmette::pde {

/// The members of a table such as task.constants, by their own names.
std::map<std::string, std::string> members_of(const Options& task, const std::string& table);
/// A list's items that are not blank.
std::vector<std::string> items_of(const Options& options, const std::string& name);

/// A PDE's coordinates, region, fields and unknowns, and the names that its formulas may use.
class Space {
 public:
  /// `first` has any other names. Keys that `task` lacks count as empty. An operator's task.input defines v.
  explicit Space(const Options& task, Scope first = {}, const Attachments& attached = {});
  Space(const Space&) = delete;
  Space& operator=(const Space&) = delete;
  ~Space() = default;

  [[nodiscard]] const Geometry& geometry() const { return *geometry_; }
  [[nodiscard]] int64_t dimensions() const { return std::ssize(scope.coordinates); }
  [[nodiscard]] bool has_time() const { return scope.coordinates.back() == "t"; }
  /// The fields, and then the unknowns.
  [[nodiscard]] Expressions fitted() const;
  /// Returns the scope of boundary conditions, which adds the normal, and the shapes as places.
  [[nodiscard]] Scope boundary_scope() const;
  /// Parses items such as "u = sin(x)", or a bare formula if there is one field. A field that has none gets null.
  /// With `of_given`, a formula may name its own field, which stands for that field's given values.
  [[nodiscard]] Expressions formulas_by_field(const std::vector<std::string>& items, const std::string& origin,
                                              bool of_given = false) const;
  /// Returns a table's points, as [coordinates, count], which must lie in the domain. A table without a header has
  /// `width` columns. The names of this space's coordinates and fields become the table's reserved names, which match
  /// only in their own letter case.
  [[nodiscard]] at::Tensor points_in(io::Table& table, int64_t width) const;
  /// Describes a point, as in "x = 0.5, t = 1".
  [[nodiscard]] std::string describe(const at::Tensor& point) const;

  Scope scope;
  std::vector<std::string> fields, unknowns;
  std::vector<double> guesses;  ///< Of the unknowns.
  std::vector<int64_t> periodic;

 private:
  void declare(const std::string& name, const Expression& meaning, const std::string& origin);
  void read_geometry(const Options& task, const Attachments& attached);

  std::unique_ptr<Geometry> geometry_;
  std::map<std::string, Expression> places_;
};

}  // namespace palmette::pde
