#pragma once

#include "core/problem.h"
#include "palmette/multilevel/minimizer.h"

namespace palmette::optim {

/// The tensors' entries, one after another.
at::Tensor gathered(const std::vector<at::Tensor>& tensors);
void scatter(const at::Tensor& x, const std::vector<at::Tensor>& tensors);

/// A closure as a function: each evaluation first writes x into its parameters, and leaves it there.
class ClosureProblem final : public Problem {
 public:
  ClosureProblem(std::vector<at::Tensor> parameters, Layout layout, Closure closure)
      : parameters_(std::move(parameters)), layout_(std::move(layout)), closure_(std::move(closure)) {}

  [[nodiscard]] const Layout& layout() const override { return layout_; }
  [[nodiscard]] Bounds bounds() const override { return limits; }
  [[nodiscard]] double cost() const override { return own_cost > 0 ? own_cost : Problem::cost(); }
  [[nodiscard]] bool concurrent() const override { return false; }
  [[nodiscard]] Slope slope(const at::Tensor& x) const override;
  [[nodiscard]] double value(const at::Tensor& x) const override { return evaluate(x).value; }
  [[nodiscard]] std::vector<LossTerm> loss_terms() const override { return shape().terms; }
  [[nodiscard]] TermSlopes term_slopes(const at::Tensor& x, const std::optional<std::string>& only) const override;
  /// Estimates the gradient's variance, taking the closure's terms for equal shares of the batch.
  [[nodiscard]] NoisySlope noisy_slope(const at::Tensor& x, const NoiseRequest& how) const override;
  [[nodiscard]] ProblemPtr population() const override { return partner; }
  [[nodiscard]] ProblemPtr proxy(const Coarsening& /*how*/) const override { return partner; }
  [[nodiscard]] Form form() const override { return shape().form; }
  [[nodiscard]] int64_t rows() const override { return shape().rows; }
  [[nodiscard]] bool cheap_jacobian() const override { return shape().has_jacobian; }
  [[nodiscard]] Linearization linearize(const at::Tensor& x) const override;
  [[nodiscard]] at::Tensor residuals(const at::Tensor& x) const override { return evaluate(x).residuals; }
  [[nodiscard]] at::Tensor pull(const at::Tensor& x, const at::Tensor& u) const override;
  [[nodiscard]] std::vector<Subspace> given_levels() const override { return levels; }

  Bounds limits;
  double own_cost = 0;
  std::vector<Subspace> levels;
  ProblemPtr partner;  ///< A second loss of the same parameters.
  mutable std::optional<double> first_value;

 private:
  struct Shape {
    Form form;
    int64_t rows;
    bool has_jacobian;
    std::vector<LossTerm> terms;
  };
  struct Found {
    Evaluation given;
    double value;
    at::Tensor residuals;  ///< For a sum of squares, `scale` times the output less any target.
    double scale = 1;
  };

  [[nodiscard]] Found evaluate(const at::Tensor& x) const;
  [[nodiscard]] const Shape& shape() const;
  [[nodiscard]] at::Tensor differentiate(const at::Tensor& output, const at::Tensor& seed) const;

  std::vector<at::Tensor> parameters_;
  Layout layout_;
  Closure closure_;
  mutable std::optional<Shape> shape_;
};

}  // namespace palmette::optim
