// Methods that evaluate the problem themselves, as often as they need to.
#pragma once

#include <functional>

#include "core/problem.h"
#include "core/registry.h"
#include "palmette/core/options.h"
#include "palmette/core/parameter.h"

namespace palmette::optim {

inline constexpr const char* kSolverFamily = "solver";

/// What one step of a solver found.
struct StepReport {
  double gradient_norm = 0;  ///< The latest that the step saw, projected if there are bounds.
  bool stalled = false;      ///< It found no lower point.
  bool provisional = false;  ///< The norm is not this problem's: the step worked on a coarser one, or only gathered.
};

/// Counts evaluations, and answers a repeated request for the latest gradient from memory. For one thread.
class Metered final : public Problem {
 public:
  struct Meters {
    double* gradients;  ///< Products with the Hessian count too.
    double* values;
    double* jacobians;
  };

  Metered(ProblemPtr inner, const Meters& meters) : inner_(std::move(inner)), meters_(meters) {}

  [[nodiscard]] const ProblemPtr& inner() const { return inner_; }

  [[nodiscard]] const Layout& layout() const override { return inner_->layout(); }
  [[nodiscard]] Bounds bounds() const override { return inner_->bounds(); }
  [[nodiscard]] double cost() const override { return inner_->cost(); }
  [[nodiscard]] bool concurrent() const override { return false; }
  [[nodiscard]] Slope slope(const at::Tensor& x) const override;
  [[nodiscard]] double value(const at::Tensor& x) const override;
  [[nodiscard]] at::Tensor gradient(const at::Tensor& x) const override;
  [[nodiscard]] double curvature(const at::Tensor& x, const at::Tensor& gradient, const at::Tensor& s) const override;
  [[nodiscard]] TermSlopes term_slopes(const at::Tensor& x, const std::optional<std::string>& only) const override;
  [[nodiscard]] NoisySlope noisy_slope(const at::Tensor& x, const NoiseRequest& how) const override;
  [[nodiscard]] Form form() const override { return inner_->form(); }
  [[nodiscard]] int64_t rows() const override { return inner_->rows(); }
  [[nodiscard]] bool cheap_jacobian() const override { return inner_->cheap_jacobian(); }
  [[nodiscard]] Linearization linearize(const at::Tensor& x) const override;
  [[nodiscard]] at::Tensor residuals(const at::Tensor& x) const override;
  [[nodiscard]] at::Tensor pull(const at::Tensor& x, const at::Tensor& u) const override;

  /// Makes gradient() ask for the value too, because slope() is likely to follow.
  bool with_values = false;

 private:
  [[nodiscard]] bool remembers(const at::Tensor& x) const { return point_.defined() && point_.equal(x); }

  ProblemPtr inner_;
  Meters meters_;
  mutable at::Tensor point_, gradient_;
  mutable std::optional<double> value_;
};

/// The base of the methods that minimise a Problem of one vector, and hold their state.
class Solver {
 public:
  Solver() = default;
  Solver(const Solver&) = delete;
  Solver& operator=(const Solver&) = delete;
  virtual ~Solver() = default;

  /// Moves x. `factor` is the schedule's share of the rate, for the methods that have one.
  StepReport step(const ProblemPtr& problem, const at::Tensor& x, double factor = 1);
  /// The norm of the projected gradient. A step that follows does not pay for it again.
  double stationarity(const ProblemPtr& problem, const at::Tensor& x);

  [[nodiscard]] virtual NamedState state() { return state_; }
  /// The rest of the state: that of the subdomains which run on this rank.
  [[nodiscard]] virtual NamedState own_state() { return {}; }
  [[nodiscard]] NamedState whole_state();
  /// Evaluations so far, and "work", in gradients of the finest problem.
  [[nodiscard]] virtual Metrics counters() const;
  /// The point to evaluate in place of x, if the method keeps one.
  [[nodiscard]] virtual at::Tensor average() const { return {}; }
  [[nodiscard]] virtual bool needs_values() const { return true; }
  /// The samples that it wants in its next step; 0 if it takes what it is given.
  [[nodiscard]] virtual int64_t batch() const { return 0; }
  /// Something else, such as pruning, has moved x. That is no distance travelled.
  virtual void discount(const at::Tensor& /*before*/, const at::Tensor& /*after*/) {}

  std::string advice;  ///< What its user should know of how it will run.

 protected:
  virtual StepReport advance(const std::shared_ptr<Metered>& f, const at::Tensor& x, double factor) = 0;

  // These add to the state.
  at::Tensor keep(const std::string& name, const at::Tensor& tensor) { return state_[name] = tensor; }
  double& number(const std::string& name, double first = 0);
  /// A number that counters() shows.
  double& counter(const std::string& name, double first = 0);

 private:
  const std::shared_ptr<Metered>& metered(const ProblemPtr& problem);

  NamedState state_;
  std::vector<std::string> shown_;
  Metered::Meters meters_{&counter("gradients"), &counter("values"), &counter("jacobians")};
  std::shared_ptr<Metered> metered_;
};

/// The ranks that run the same solver on the same problem, and can share out its subdomains.
struct Peers {
  int rank = 0, count = 1;
  std::function<void(const std::vector<at::Tensor>&)> share;  ///< Fills tensor r from rank r.
};

/// What a solver is made from.
struct SolverSetup {
  Options options;
  ProblemPtr problem;  ///< Later ones have the same shapes.
  at::Tensor x;        ///< Tells the type and device.
  /// The options of the inner method, which the option "smoother" or "base" names.
  std::optional<Options> inner;
  std::vector<std::shared_ptr<const Transfer>> transfers;  ///< The user's own, to levels of the same loss.
  double clip = 0;                                         ///< For update rules: the largest gradient norm, or 0.
  Peers peers;
  bool rounded = false;  ///< The problem multiplies in bfloat16.
  bool local = false;    ///< Later problems are shares of this one, as under local steps.

  void require_unbounded(const std::string& name) const;
  /// Refuses a problem that multiplies in bfloat16, for a method that takes differences of gradients.
  void require_precise(const std::string& name) const;
  /// Returns the problem's loss terms. Refuses unless there are several, and memory for `copies` copies of their
  /// gradients.
  [[nodiscard]] std::vector<LossTerm> required_terms(const std::string& name, int64_t copies = 1) const;
};

using SolverMaker = std::function<std::unique_ptr<Solver>(const SolverSetup&)>;

/// Registers a solver. Call it from the initialiser of a constant in the method's own source file.
bool register_solver(MethodInfo info, SolverMaker make);

/// Returns the declaration of a solver or an update rule. Refuses any other name, and suggests the nearest one.
const MethodInfo& training_method(const std::string& name);

/// A method may run another, which one of these options names. The other's own are in a section of the same name.
inline constexpr std::array<std::string_view, 2> kInnerKeys = {"smoother", "base"};

/// Whether the setting is in such a section.
bool is_inner_key(const std::string& key);
/// Returns the name of the method's smoother or base, or an empty one if it has none.
std::string inner_name(const Options& options);
std::optional<Options> inner_options(const Options& options, const Settings& settings, const Settings& defaults);

/// Makes a solver. An update rule becomes one that takes one gradient a step, and projects onto any bounds.
std::unique_ptr<Solver> make_solver(const std::string& name, const SolverSetup& setup);

}  // namespace palmette::optim
