// A solver that works out a direction of its own, and hands it to an update rule in place of the gradient.
#pragma once

#include "optim/engine/optimizer.h"
#include "optim/solvers/solver.h"

namespace palmette::optim {

class RuleDriver : public Solver {
 public:
  [[nodiscard]] NamedState state() override;
  [[nodiscard]] Metrics counters() const override;
  [[nodiscard]] at::Tensor average() const override;
  [[nodiscard]] bool needs_values() const override { return false; }
  void discount(const at::Tensor& before, const at::Tensor& after) override;

 protected:
  RuleDriver(const std::string& rule, const Options& options, const SolverSetup& setup);
  /// Drives the rule that the option "base" names.
  RuleDriver(const std::string& name, const SolverSetup& setup);

  virtual at::Tensor direction(const Metered& f, const at::Tensor& x) = 0;
  /// Whether the latest direction was only gathered for a later one, so that the rule is not to move.
  [[nodiscard]] virtual bool is_gathering() const { return false; }
  /// Returns each term's value and gradient. Refuses other terms than those of the setup.
  [[nodiscard]] static TermSlopes slopes_of(const std::vector<LossTerm>& terms, const Metered& f, const at::Tensor& x,
                                            const std::optional<std::string>& only = {});

 private:
  StepReport advance(const std::shared_ptr<Metered>& f, const at::Tensor& x, double factor) final;

  Layout layout_;
  at::Tensor weights_;
  GroupOptimizer optimizer_;
  double clip_;
};

inline OptionInfo base_option(const std::string& usual) {
  return text_option("base", "The optimizer that takes the steps.", usual);
}

}  // namespace palmette::optim
