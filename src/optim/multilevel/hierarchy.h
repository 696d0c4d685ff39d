// What the multilevel methods share: the levels, their smoothers and counts, and the start from the coarsest.
#pragma once

#include "optim/multilevel/secant_steps.h"
#include "optim/solvers/growing_batch.h"

namespace palmette::optim {

/// Returns the options `own`, followed by those that Multilevel reads.
std::vector<OptionInfo> with_levels(std::vector<OptionInfo> own, int64_t levels);

/// The base of the solvers that cycle over a hierarchy of coarser problems.
class Multilevel : public Solver {
 public:
  [[nodiscard]] NamedState state() override;
  [[nodiscard]] Metrics counters() const override;
  [[nodiscard]] bool needs_values() const override {
    return levels_.back().secants || (levels_[0].smoother && levels_[0].smoother->needs_values());
  }
  [[nodiscard]] int64_t batch() const override { return batch_ ? batch_->size() : 0; }

 protected:
  enum class Move : uint8_t { kSmooth, kRecurse, kSchwarz };

  /// One level of the hierarchy. Level 0 is the finest.
  struct Level {
    std::shared_ptr<const Transfer> transfer;  ///< To the level above; null for the identity.
    ProblemPtr plain;                          ///< Null if it is the level above, on the range of P.
    ProblemPtr metered;
    std::shared_ptr<Solver> smoother;      ///< Levels with the same variables share one.
    at::Tensor x, weights;                 ///< Of a coarse level, only for the start.
    std::shared_ptr<SecantSteps> secants;  ///< If it has pairs, they take the steps of a visit.
    at::Tensor weight_scales;
    double* evaluations = nullptr;
    double* admitted = nullptr;  ///< Visits from the level above.
    double* refused = nullptr;
    double share = 0;  ///< The cost of one of its gradients, in finest ones.

    [[nodiscard]] at::Tensor prolong(const at::Tensor& y) const;
    [[nodiscard]] at::Tensor restrict(const at::Tensor& fine) const;
    /// R w for AdaGrad's weights. Where R sums n entries, P^T g is their mean and P gives each an n-th of the step, so
    /// dividing by n^2 makes a coarse step as long as a fine one, once w is large beside g.
    [[nodiscard]] at::Tensor restrict_weights(const at::Tensor& fine) const {
      return restrict(fine).mul_(weight_scales);
    }
    /// P^T g.
    [[nodiscard]] at::Tensor pull(const at::Tensor& gradient) const;
    /// The level's problem without any correction, when the level above is minimising f and stands at `fine`.
    [[nodiscard]] ProblemPtr model(const ProblemPtr& f, const at::Tensor& fine, const at::Tensor& start) const;
  };

  /// A method without the option `levels` has one level. `first_weight` fills each level's weights.
  Multilevel(const SolverSetup& setup, double first_weight);

  /// One cycle on a level that has none above it. Returns the last norm of a gradient that it saw.
  virtual double cycle(size_t level, const ProblemPtr& f, const at::Tensor& x, const at::Tensor& weights) = 0;

  /// What one visit to the level does.
  [[nodiscard]] std::vector<Move> moves(size_t level, bool top) const;
  /// The step that a smoother takes from x.
  [[nodiscard]] at::Tensor smoothed(Solver& smoother, const ProblemPtr& f, const at::Tensor& x) const;
  /// A visit's step, shortened until it lowers f if the method has values anyway: secant steps, or a smoother that uses
  /// values, may solve a coarse model far beyond where it holds.
  [[nodiscard]] at::Tensor guarded(const Problem& f, const at::Tensor& x, const at::Tensor& step,
                                   SecantSteps* below) const;
  /// Makes a level's smoother, or returns null if the method takes its own steps.
  [[nodiscard]] std::shared_ptr<Solver> make_smoother(const ProblemPtr& f, const at::Tensor& x) const;

  const SolverSetup setup_;
  std::vector<Level> levels_;
  double factor_ = 1;  ///< Of the step in hand.

 private:
  StepReport advance(const std::shared_ptr<Metered>& f, const at::Tensor& x, double factor) final;
  /// One cycle, on the finest level unless the start is still on a coarser one.
  StepReport cycle_on_top(const ProblemPtr& f, const at::Tensor& x);
  [[nodiscard]] std::optional<Subspace> level_at(size_t level, const Problem& finest);
  /// Adds a level below the last, whose problem is `above`. Returns the new one's.
  ProblemPtr add_level(const Subspace& next, ProblemPtr above);
  void attach(const ProblemPtr& finest);
  [[nodiscard]] ProblemPtr start_problem(size_t level, const ProblemPtr& finest) const;

  Coarsening coarsening_;
  int64_t start_cycles_ = 0;
  std::optional<GrowingBatch> batch_;
  double* further_work_ = nullptr;  // What larger batches have cost beyond as many of the first.
  double& cycles_ = number("cycles");
  double& other_evaluations_ = number("other_evaluations");
};

}  // namespace palmette::optim
