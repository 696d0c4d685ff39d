#include "distributed/comm/summed_problem.h"

#include <ATen/ATen.h>

namespace palmette::distributed {
namespace {

class Summed final : public Problem {
 public:
  Summed(ProcessGroup& group, ProblemPtr whole)
      : group_(group),
        whole_(std::move(whole)),
        own_(whole_->share({group.rank(), group.rank() + 1, group.size()}, 1)),
        joins_rows_(whole_->rows() < size_of(whole_->layout())) {}

  [[nodiscard]] const Layout& layout() const override { return whole_->layout(); }
  [[nodiscard]] Bounds bounds() const override { return whole_->bounds(); }
  [[nodiscard]] double cost() const override { return whole_->cost(); }
  [[nodiscard]] bool concurrent() const override { return false; }
  [[nodiscard]] Metrics terms(const at::Tensor& x) const override { return whole_->terms(x); }
  [[nodiscard]] int64_t samples() const override { return whole_->samples(); }
  [[nodiscard]] Form form() const override { return whole_->form(); }
  [[nodiscard]] int64_t rows() const override { return whole_->rows(); }
  [[nodiscard]] bool cheap_jacobian() const override { return whole_->cheap_jacobian(); }

  [[nodiscard]] double value(const at::Tensor& x) const override { return total(own_->value(x)); }
  [[nodiscard]] at::Tensor gradient(const at::Tensor& x) const override { return total(own_->gradient(x)); }

  [[nodiscard]] Slope slope(const at::Tensor& x) const override {
    const Slope own = own_->slope(x);
    return {total(own.value), total(own.gradient)};
  }

  [[nodiscard]] std::vector<LossTerm> loss_terms() const override { return whole_->loss_terms(); }

  [[nodiscard]] TermSlopes term_slopes(const at::Tensor& x, const std::optional<std::string>& only) const override {
    const TermSlopes own = own_->term_slopes(x, only);
    TermSlopes all{loss_terms()};
    all.values = at::zeros({std::ssize(all.terms)}, at::kDouble);
    all.gradients = x.new_zeros({std::ssize(all.terms), x.numel()});
    for (int64_t i = 0; const LossTerm& term : own.terms) {  // A share may lack some.
      const int64_t row = std::ranges::find(all.terms, term.name, &LossTerm::name) - all.terms.begin();
      all.values[row].copy_(own.values[i]);
      all.gradients[row].copy_(own.gradients[i++]);
    }
    group_.all_reduce(all.values);
    group_.all_reduce(all.gradients);
    return all;
  }

  /// The ranks' own gradients are the shares, so the variance costs one more number.
  [[nodiscard]] NoisySlope noisy_slope(const at::Tensor& x, const NoiseRequest& how) const override {
    const Slope own = own_->slope(x);
    const int64_t all = samples(), count = Share{group_.rank(), group_.rank() + 1, group_.size()}.of(all).second;
    const double scale = count > 0 ? static_cast<double>(all) / static_cast<double>(count) : 0;
    const double squares = total(scale * dot_product(own.gradient, own.gradient));
    const Slope mean{total(own.value), total(own.gradient.clone())};
    const double along = how.along ? total(scale * square_along(own.gradient, mean.gradient)) : 0;
    const int64_t shares = std::min<int64_t>(all, group_.size());
    return {mean, variance_of_mean(squares, mean.gradient, shares), variance_of_mean(along, mean.gradient, shares)};
  }

  [[nodiscard]] ProblemPtr population() const override {
    const ProblemPtr all = whole_->population();
    return all ? summed_over(group_, all) : nullptr;
  }

  [[nodiscard]] at::Tensor residuals(const at::Tensor& x) const override { return all_rows(own_->residuals(x)); }

  [[nodiscard]] at::Tensor pull(const at::Tensor& x, const at::Tensor& u) const override {
    return total(own_->pull(x, joins_rows_ ? u.split_with_sizes(row_counts())[group_.rank()] : u));
  }

  [[nodiscard]] Linearization linearize(const at::Tensor& x) const override {
    const Linearization own = own_->linearize(x);
    Linearization found{total(own.value), all_rows(own.residuals), all_rows(own.transposed.t()).t()};
    if (!joins_rows_) found.total = [&group = group_](const at::Tensor& sum) { group.all_reduce(sum); };
    return found;
  }

  [[nodiscard]] std::optional<Subspace> coarser(const Coarsening& how) const override {
    std::optional<Subspace> level = whole_->coarser(how);
    if (level && level->problem) level->problem = summed_over(group_, level->problem);
    return level;
  }

 private:
  [[nodiscard]] double total(double own) const { return total(at::tensor(own, at::kDouble)).item<double>(); }

  [[nodiscard]] at::Tensor total(const at::Tensor& own) const {
    group_.all_reduce(own);
    return own;
  }

  [[nodiscard]] const std::vector<int64_t>& row_counts() const {
    if (!row_counts_.empty()) return row_counts_;
    const at::Tensor counts = group_.all_gather(at::tensor(own_->rows()));
    return row_counts_ = {counts.const_data_ptr<int64_t>(), counts.const_data_ptr<int64_t>() + group_.size()};
  }

  [[nodiscard]] at::Tensor all_rows(const at::Tensor& own) const {
    if (!joins_rows_) return own;
    std::vector<int64_t> shape = own.sizes().vec();
    shape[0] = c10::sum_integers(row_counts());
    at::Tensor all = own.new_empty(shape);
    const Tensors parts = all.split_with_sizes(row_counts());
    parts[group_.rank()].copy_(own);
    group_.all_gather_into(parts);
    return all;
  }

  ProcessGroup& group_;
  ProblemPtr whole_, own_;
  bool joins_rows_;  // With fewer rows than variables, Gauss-Newton works on J J^T, which needs them all.
  mutable std::vector<int64_t> row_counts_;
};

}  // namespace

ProblemPtr summed_over(ProcessGroup& group, ProblemPtr whole) {
  return group.size() == 1 ? whole : std::make_shared<Summed>(group, std::move(whole));
}

}  // namespace palmette::distributed
