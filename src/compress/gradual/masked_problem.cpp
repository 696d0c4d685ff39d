#include "compress/gradual/masked_problem.h"

#include <ATen/ATen.h>

namespace palmette::compress {
namespace {

class Masked final : public Problem {
 public:
  Masked(ProblemPtr f, at::Tensor mask) : f_(std::move(f)), mask_(std::move(mask)) {}

  [[nodiscard]] const Layout& layout() const override { return f_->layout(); }
  [[nodiscard]] double cost() const override { return f_->cost(); }
  [[nodiscard]] bool concurrent() const override { return f_->concurrent(); }
  [[nodiscard]] double value(const at::Tensor& x) const override { return f_->value(x * mask_); }
  [[nodiscard]] std::vector<LossTerm> loss_terms() const override { return f_->loss_terms(); }
  [[nodiscard]] ProblemPtr population() const override { return masked(f_->population(), mask_); }
  [[nodiscard]] Form form() const override { return std::min(f_->form(), Form::kGaussNewton); }
  [[nodiscard]] int64_t rows() const override { return f_->rows(); }
  [[nodiscard]] int64_t samples() const override { return f_->samples(); }
  [[nodiscard]] ProblemPtr share(const Share& share, double gain) const override {
    return masked(f_->share(share, gain), mask_);
  }

  [[nodiscard]] Slope slope(const at::Tensor& x) const override {
    const Slope found = f_->slope(x * mask_);
    return {found.value, found.gradient * mask_};
  }

  [[nodiscard]] TermSlopes term_slopes(const at::Tensor& x, const std::optional<std::string>& only) const override {
    TermSlopes found = f_->term_slopes(x * mask_, only);
    found.gradients.mul_(mask_);
    return found;
  }

  [[nodiscard]] Linearization linearize(const at::Tensor& x) const override {
    Linearization found = f_->linearize(x * mask_);
    found.transposed.mul_(mask_.unsqueeze(1));
    return found;
  }

  /// A level with other variables is dense. What its correction puts outside the mask has no effect.
  [[nodiscard]] std::optional<Subspace> coarser(const Coarsening& how) const override {
    std::optional<Subspace> level = f_->coarser(how);
    if (level && !level->transfer) level->problem = masked(level->problem, mask_);
    return level;
  }

 private:
  ProblemPtr f_;
  at::Tensor mask_;
};

}  // namespace

ProblemPtr masked(ProblemPtr f, at::Tensor mask) {
  return f ? std::make_shared<Masked>(std::move(f), std::move(mask)) : nullptr;
}

}  // namespace palmette::compress
