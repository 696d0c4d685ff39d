#include "domains/pde/search/with_unknowns.h"

#include <ATen/ATen.h>

#include "core/require.h"
#include "domains/pde/series/series.h"
#include "domains/pde/splines/refinements.h"

namespace palmette::pde {

Solution::Values WithUnknowns::at(const std::set<Symbol>& fitted, const at::Tensor& points) const {
  std::set<Symbol> fields = fitted;
  std::erase_if(fields, [](const Symbol& s) { return s.kind == Symbol::Kind::kUnknown; });
  Values all = fields.empty() ? Values() : fields_->at(fields, points);
  for (const Symbol& s : fitted) {
    if (!fields.contains(s)) all[s] = unknowns_[s.index].expand({points.size(1)});
  }
  return all;
}

std::pair<std::string, at::Tensor> WithUnknowns::stored() const {
  const auto [name, numbers] = fields_->stored();
  return {kTensor, at::cat({numbers.new_full({1}, name == SplineSolution::kTensor ? 1 : 0), unknowns_, numbers})};
}

std::vector<std::string> expansion_names() {
  return {SeriesWindows::kTensor, SplineSolution::kTensor, WithUnknowns::kTensor};
}

std::shared_ptr<const Expansion> stored_expansion(const Space& space, const std::string& name,
                                                  const at::Tensor& numbers) {
  const auto read = [&](bool is_a_spline, int64_t unknowns, const at::Tensor& own) -> std::shared_ptr<const Expansion> {
    if (!is_a_spline) return std::make_shared<SeriesWindows>(space, unknowns, own);
    require(unknowns == 0, "the stored spline does not fit the model's settings");
    return std::make_shared<SplineSolution>(Spline::from_stored(own, space.dimensions(), std::ssize(space.fields)));
  };
  const auto unknowns = std::ssize(space.unknowns);
  if (name != WithUnknowns::kTensor) return read(name == SplineSolution::kTensor, unknowns, numbers);
  require(numbers.dim() == 1 && numbers.numel() > 1 + unknowns, "the stored fit does not fit the model's settings");
  return std::make_shared<WithUnknowns>(read(numbers[0].item<bool>(), 0, numbers.slice(0, 1 + unknowns)),
                                        numbers.narrow(0, 1, unknowns));
}

}  // namespace palmette::pde
