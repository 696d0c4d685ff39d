// The sizes of a problem's fields and residuals, found from its equations, so that units do not matter.
#pragma once

#include "domains/pde/equations/equations.h"

namespace palmette::pde {

/// About which value each field lies, and how far it strays from that. The sizes of the unknowns follow the fields'.
struct Scales {
  std::vector<double> centres, sizes;
  std::vector<double> means;  ///< Of the values that the conditions give each field, or else its likely level.

  [[nodiscard]] size_t place_of(const Symbol& s) const {
    return s.index + (s.kind == Symbol::Kind::kUnknown ? centres.size() : 0);
  }
  /// How large a field, an unknown or a derivative is, if the fields vary over these lengths.
  [[nodiscard]] double size_of(const Symbol& s, const std::vector<double>& lengths) const;
};

/// Returns the sizes at which each field's terms balance the sources and the boundary values. The first site is the
/// interior, if the space has equations. They are guesses: a solution that grows by itself outruns them.
Scales balanced_scales(const Space& space, const Equations::Sites& sites, bool has_interior,
                       const Functions& functions);

/// Returns the scales for a network. Those of about unit size become exactly 0 and 1.
Scales rounded(Scales scales);

/// Returns the site's term, with each residual that is far from the size of a unit problem's brought to that.
TermPtr scaled_term(const Space& space, const Collocation::Site& site, bool interior, const Scales& scales,
                    const Functions& functions);

}  // namespace palmette::pde
