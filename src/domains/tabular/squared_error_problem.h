#pragma once

#include "nn/point_network.h"

namespace palmette::tabular {

/// A network's mean squared error on a batch, times a gain.
class SquaredErrorProblem final : public Problem {
 public:
  /// `inputs` are [features, 1, samples], and `targets` [outputs, 1, samples]. `whole` gives the loss on all the data.
  SquaredErrorProblem(nn::PointNetwork::Pointer network, at::Tensor inputs, at::Tensor targets,
                      std::function<ProblemPtr()> whole, double gain = 1)
      : network_(std::move(network)),
        inputs_(std::move(inputs)),
        targets_(std::move(targets)),
        whole_(std::move(whole)),
        gain_(gain) {}

  [[nodiscard]] const Layout& layout() const override { return network_->layout(); }
  [[nodiscard]] double cost() const override { return network_->cost() * static_cast<double>(samples()); }
  [[nodiscard]] Slope slope(const at::Tensor& x) const override;
  [[nodiscard]] at::Tensor gradient(const at::Tensor& x) const override;
  [[nodiscard]] bool replayable() const override { return true; }
  [[nodiscard]] double value(const at::Tensor& x) const override { return unread_value(x).item<double>(); }
  /// Returns the loss as a float64 scalar on the device, without waiting for it.
  [[nodiscard]] at::Tensor unread_value(const at::Tensor& x) const;
  [[nodiscard]] ProblemPtr population() const override { return whole_(); }
  [[nodiscard]] Form form() const override { return Form::kLeastSquares; }
  [[nodiscard]] int64_t rows() const override { return targets_.numel(); }
  [[nodiscard]] Linearization linearize(const at::Tensor& x) const override;
  [[nodiscard]] at::Tensor residuals(const at::Tensor& x) const override;
  [[nodiscard]] at::Tensor pull(const at::Tensor& x, const at::Tensor& u) const override;
  [[nodiscard]] std::optional<Subspace> coarser(const Coarsening& how) const override;
  [[nodiscard]] int64_t samples() const override { return targets_.size(2); }
  [[nodiscard]] ProblemPtr share(const Share& share, double gain) const override;

 private:
  /// The factor of each squared difference in the loss.
  [[nodiscard]] double weight() const { return gain_ / static_cast<double>(rows()); }
  /// The factor of each difference in the residuals r, so that the loss is |r|^2 / 2.
  [[nodiscard]] double factor() const { return std::sqrt(2 * weight()); }
  /// The samples that run at once, so that their activations take little memory.
  [[nodiscard]] int64_t piece_size() const {
    return std::max<int64_t>(1, (int64_t{1} << 24) / network_->activations());
  }
  /// Returns the gradient, and adds the loss to `value` unless that is null.
  [[nodiscard]] at::Tensor gradient_and_value(const at::Tensor& x, double* value) const;
  [[nodiscard]] ProblemPtr part_of(nn::PointNetwork::Pointer network, int64_t first, int64_t count, double gain) const;

  nn::PointNetwork::Pointer network_;
  at::Tensor inputs_, targets_;
  std::function<ProblemPtr()> whole_;
  double gain_;
};

}  // namespace palmette::tabular
