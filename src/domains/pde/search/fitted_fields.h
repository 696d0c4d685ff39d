#pragma once

#include "domains/pde/equations/field_task.h"
#include "domains/pde/series/error_estimate.h"

namespace palmette::pde {

/// The keys of [task] for the task "pde", and those among them that hold tables.
std::vector<OptionInfo> pde_options();
std::vector<std::string> pde_tables();

/// The task "pde" with one network, which solves the equations, perhaps with coefficients fitted to measurements. A
/// series or a spline can take the network's place.
class FittedFields final : public FieldTask {
 public:
  explicit FittedFields(const TaskSetup& setup);

  /// Refuses a problem that is known to have many solutions.
  void require_determined() const;
  [[nodiscard]] std::optional<Verdict> judge(const std::function<void()>& heartbeat) override;

  [[nodiscard]] FieldProblem posed() const { return {space(), equations(), measured_, scales_, noise_, start_.get()}; }
  /// Whether it fits unknowns to a table of measurements.
  [[nodiscard]] bool fits_unknowns() const {
    return !space().unknowns.empty() && !measured_.empty() && !up_to_a_factor_;
  }
  /// The values of the unknowns in the solution.
  [[nodiscard]] std::vector<double> unknowns() const;
  /// Whether the solution is further from the measurements than their noise explains.
  [[nodiscard]] bool misses_measurements() const;
  [[nodiscard]] double accuracy() const { return accuracy_; }
  /// What a search aims for: less than the accuracy if a field, such as 293 ± 5 K, varies little beside its size.
  [[nodiscard]] double aim() const;
  [[nodiscard]] const at::Tensor& weights() const { return weights_; }
  /// Puts an expansion in the network's place: from now on the task validates, draws and stores it. `known` is its
  /// error, if the solver has estimated that.
  void adopt(std::shared_ptr<const Expansion> expansion, std::optional<ErrorEstimate> known = {}) {
    std::tie(expansion_, known_) = std::pair(std::move(expansion), std::move(known));
  }
  [[nodiscard]] const std::shared_ptr<const Expansion>& expansion() const { return expansion_; }
  [[nodiscard]] const std::optional<ErrorEstimate>& known_error() const { return known_; }
  [[nodiscard]] ErrorEstimate estimate(const std::function<void()>& heartbeat) const;
  /// Whether an error is within the accuracy, and not far above it as a share of its field's variation.
  [[nodiscard]] bool accepts(const ErrorEstimate& found) const;
  /// Returns the verdict for an error estimate. `advice` ends the text if the problem is not solved, and nothing else
  /// is known to be the cause.
  [[nodiscard]] Verdict verdict_of(const ErrorEstimate& found, const std::string& advice) const;
  [[nodiscard]] Metrics fresh_terms() const override;

 private:
  [[nodiscard]] at::Tensor values(const Expressions& formulas, const PointSet& set,
                                  const Functions& functions) const override;
  [[nodiscard]] NamedState stored_tensors() const override;
  /// The expansion, or else the network in float64 on the CPU.
  [[nodiscard]] std::shared_ptr<const Solution> solution() const;
  void choose_sizes(const Options& task);
  void add_measurements(const Options& task, PointSet all);
  void normalise_eigenfunction(const Options& task);
  void start_from(const Expressions& guesses);
  [[nodiscard]] bool is_higher_mode() const;
  [[nodiscard]] bool may_have_skipped_a_mode() const;
  /// Why a solution with a low estimate is not to be trusted, or an empty text.
  [[nodiscard]] std::string objection() const;
  /// Why a high estimate comes from measurements that the equations do not describe, or an empty text.
  [[nodiscard]] std::string contradiction(const ErrorEstimate& found) const;
  /// The sentences that give the unknowns, if measurements have fitted any.
  [[nodiscard]] std::string fitted_values(const ErrorEstimate& found) const;
  /// A field's standard deviation as a share of its size, if that is small. Otherwise 1.
  [[nodiscard]] double variation_of(const std::string& name) const;

  double accuracy_ = 0;
  std::optional<double> nearest_eigenvalue_;  // To the first guess, roughly.
  std::vector<double> noise_;
  std::shared_ptr<const Solution> start_;
  std::shared_ptr<const Expansion> expansion_;
  std::optional<ErrorEstimate> known_;
};

}  // namespace palmette::pde
