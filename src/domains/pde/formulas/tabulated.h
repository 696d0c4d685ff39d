// A function that a table gives, such as a conductivity by place or by temperature.
#pragma once

#include "domains/pde/formulas/formula.h"
#include "domains/pde/splines/spline.h"
#include "io/tables/table.h"

namespace palmette::pde {

struct Tabulated {
  /// Reads the column `name`, or else the only other one, as a function of the columns that are among `candidates`.
  ///
  /// On a grid it is the spline through the values, of that `degree` or else of the one that suits them. Scattered
  /// values get a cubic spline by least squares, which bends as little as it can between them.
  static Tabulated read(const io::Table& table, const std::string& name, const std::vector<std::string>& candidates,
                        std::optional<int> degree);

  /// Returns it as a formula of the scope's coordinates and fields. It keeps its last value where a field leaves the
  /// table, and is NaN where a coordinate leaves its `range`.
  [[nodiscard]] Expression formula(const Scope& scope) const;

  /// An argument's range, widened by about a cell at each end, since a table may give values at the centres of cells.
  [[nodiscard]] std::pair<double, double> range(size_t argument) const;

  std::vector<std::string> arguments;
  Spline spline;
  bool logarithmic = false;  ///< The spline is that of the logarithm of the values.
};

}  // namespace palmette::pde
