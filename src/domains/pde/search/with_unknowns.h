// A series or a spline, with the values of the unknowns at which it was solved.
#pragma once

#include "domains/pde/equations/solution.h"

namespace palmette::pde {

class WithUnknowns final : public Expansion {
 public:
  static constexpr const char* kTensor = "fitted";

  WithUnknowns(std::shared_ptr<const Expansion> fields, at::Tensor unknowns)
      : fields_(std::move(fields)), unknowns_(std::move(unknowns)) {}

  [[nodiscard]] Values at(const std::set<Symbol>& fitted, const at::Tensor& points) const override;
  /// The vector has 0 for a series or 1 for a spline, the unknowns, and then the vector of the fields.
  [[nodiscard]] std::pair<std::string, at::Tensor> stored() const override;

 private:
  std::shared_ptr<const Expansion> fields_;
  at::Tensor unknowns_;
};

/// The names under which an expansion may be stored.
std::vector<std::string> expansion_names();
/// Reads what an Expansion has stored under this name.
std::shared_ptr<const Expansion> stored_expansion(const Space& space, const std::string& name,
                                                  const at::Tensor& numbers);

}  // namespace palmette::pde
