// The batch grows until its gradient's variance is at most (threshold |g|)^2. The norm test counts all of the variance,
// and the inner-product test only that along g. The augmented test bounds the rest too, by a threshold of its own.
#include <ATen/ATen.h>

#include "optim/solvers/growing_batch.h"
#include "optim/solvers/rule_driver.h"

namespace palmette::optim {
namespace {

class AdAdaGrad final : public RuleDriver {
 public:
  explicit AdAdaGrad(const SolverSetup& setup)
      : RuleDriver("adadagrad", setup), o_(setup.options), batch_("adadagrad", setup, counter("batch")) {
    if (o_.text("test") != "augmented") o_.forbid("orthogonal", "the test is not augmented");
  }

  [[nodiscard]] int64_t batch() const override { return batch_.size(); }

 private:
  at::Tensor direction(const Metered& f, const at::Tensor& x) override {
    const std::string& test = o_.text("test");
    const auto [slope, variance, along] = f.noisy_slope(x, {batch_.shares(), test != "norm"});
    const double threshold = o_.real("threshold");
    // The noise across the gradient, in units in which that threshold holds for it too.
    const double across = test == "augmented" ? (variance - along) * std::pow(threshold / o_.real("orthogonal"), 2) : 0;
    batch_.bound(std::max(test == "norm" ? variance : along, across), threshold, slope.gradient);
    return slope.gradient;
  }

  Options o_;
  GrowingBatch batch_;
};

const bool kAdAdaGrad = register_solver(
    {.name = "adadagrad",
     .summary = "AdaGrad, or any optimizer, on a batch that grows when its gradient gets noisy.",
     .paper = "Lau, Liu and Kolar 2024, arXiv:2402.11215",
     .options = with_growing_batch(
         {base_option("adagrad"),
          real_option("threshold", 0.1, "The noise that is borne, over the gradient's norm.", 1e-6),
          choice_option("test", {"norm", "inner-product", "augmented"},
                        "Which noise counts: all, that along the gradient, or that and the rest apart."),
          real_option("orthogonal", 1, "The augmented test's threshold for the noise across the gradient.", 1e-6)}),
     .fidelity = Fidelity::kInvariant,
     .evidence = "Its next batch matches each test, written out in PyTorch. The variance is taken between shares of "
                 "the batch, and of the whole gradient where the authors' code adds up tensors. With the base "
                 "adagrad-norm it is the paper's AdAdaGradNorm.",
     .class_name = "AdAdaGrad"},
    [](const SolverSetup& setup) { return std::make_unique<AdAdaGrad>(setup); });

}  // namespace
}  // namespace palmette::optim
