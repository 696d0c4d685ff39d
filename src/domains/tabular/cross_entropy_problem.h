#pragma once

#include "nn/point_network.h"

namespace palmette::tabular {

struct LabelledBatch {
  at::Tensor inputs;  ///< [features, 1, samples]
  at::Tensor labels;
  at::Tensor taught;  ///< As for ops::SoftmaxFactor.

  [[nodiscard]] LabelledBatch narrow(int64_t first, int64_t count) const;
};

/// What all the batches of a set share.
struct LabelledSet {
  std::vector<LossTerm> classes;  ///< With their probabilities.
  std::function<ProblemPtr()> whole;
};

/// A classifier's mean cross-entropy on a batch, times a gain. Its terms are the classes.
class CrossEntropyProblem final : public Problem {
 public:
  /// `image` is the inputs' channels, height and width, or empty. The set must outlive it.
  CrossEntropyProblem(nn::PointNetwork::Pointer network, LabelledBatch batch, std::vector<int64_t> image,
                      const LabelledSet& set, double gain = 1)
      : network_(std::move(network)), batch_(std::move(batch)), image_(std::move(image)), set_(set), gain_(gain) {}

  [[nodiscard]] const Layout& layout() const override { return network_->layout(); }
  [[nodiscard]] double cost() const override { return network_->cost() * static_cast<double>(samples()); }
  [[nodiscard]] Slope slope(const at::Tensor& x) const override;
  [[nodiscard]] at::Tensor gradient(const at::Tensor& x) const override;
  [[nodiscard]] bool replayable() const override { return true; }
  [[nodiscard]] double value(const at::Tensor& x) const override;
  [[nodiscard]] std::vector<LossTerm> loss_terms() const override;
  [[nodiscard]] TermSlopes term_slopes(const at::Tensor& x, const std::optional<std::string>& only) const override;
  [[nodiscard]] ProblemPtr population() const override { return set_.whole(); }
  [[nodiscard]] Form form() const override { return Form::kGaussNewton; }
  [[nodiscard]] int64_t rows() const override { return samples() * network_->architecture().outputs; }
  [[nodiscard]] Linearization linearize(const at::Tensor& x) const override;
  [[nodiscard]] std::optional<Subspace> coarser(const Coarsening& how) const override;
  [[nodiscard]] int64_t samples() const override { return batch_.labels.numel(); }
  [[nodiscard]] ProblemPtr share(const Share& share, double gain) const override;

 private:
  /// A batch whose activations would take much memory, or overflow the cache, runs in so many pieces.
  [[nodiscard]] int64_t piece_count() const;
  [[nodiscard]] CrossEntropyProblem piece(int64_t index, int64_t pieces) const;

  nn::PointNetwork::Pointer network_;
  LabelledBatch batch_;
  std::vector<int64_t> image_;
  const LabelledSet& set_;
  double gain_;
};

}  // namespace palmette::tabular
