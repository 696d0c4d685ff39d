#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "palmette/core/methods.h"

namespace palmette {

/// What a closure returns. It is one of
/// - a scalar: the loss. The closure may have called backward() on it, or not;
/// - any other tensor: residuals r, for the loss |r|^2 / 2;
/// - outputs [samples, ...] and real targets, for the mean over the samples of |output - target|^2 / 2;
/// - logits [samples, classes] and whole labels [samples], for their mean cross-entropy, whose terms are the classes;
/// - only `terms`, for their sum.
struct Evaluation {
  at::Tensor output;
  at::Tensor target;
  /// Optional: gives the derivative of `output` by the parameters, [output's entries, parameters' entries].
  std::function<at::Tensor()> jacobian;
  /// Named scalars, the same at every step. One that this batch lacks is undefined.
  std::vector<std::pair<std::string, at::Tensor>> terms;
};

/// Evaluates a model at its parameters' present values. Within a step it must be the same function at every call.
using Closure = std::function<Evaluation()>;

/// A level below another. Its variables are its parameters' entries, one tensor after another.
struct CoarseLevel {
  /// The level's parameters. Leave it empty to use those of the level above; with a prolongation, the level then has
  /// the same loss on P's range.
  std::vector<at::Tensor> parameters;
  at::Tensor prolongation;  ///< [variables above, variables], dense or sparse, with no negative entry.
  at::Tensor restriction;   ///< By default the transpose, scaled to average.
  double cost = 0;          ///< Of a gradient, in finest ones. By default its share of their variables.
};

struct MinimizerOptions {
  std::string method = "lbfgs";
  Settings settings;               ///< {{"memory", "20"}}, and an inner method's as "smoother.lr" or "base.lr".
  std::vector<std::string> names;  ///< Of the parameters, which tell their layers. By default each is one.
  at::Tensor lower, upper;         ///< One number, or one for each variable. The start is moved within them.
  std::vector<CoarseLevel> levels;
  /// The role of each parameter, for an inner update rule: "hidden", "embedding", "head" or "vector".
  std::vector<std::string> roles;
};

/// Any method of `palmette train`, on the caller's own parameters and loss. Bad input throws InputError.
class Minimizer {
 public:
  /// What a call of step() found.
  struct Step {
    std::optional<double> loss;  ///< Where it started, unless it worked only on a coarse level.
    double gradient_norm = 0;    ///< The latest that it saw, projected if there are bounds.
    bool stalled = false;        ///< It found no lower point.
  };

  Minimizer(std::vector<at::Tensor> parameters, const MinimizerOptions& options);
  Minimizer(const Minimizer&) = delete;
  Minimizer& operator=(const Minimizer&) = delete;
  ~Minimizer();

  /// Takes up to `iterations` iterations or cycles. `closures` has one closure for the finest level, and one for each
  /// coarse level that has a loss of its own. The second closure of ai-sarah is the loss on all the data, and that of
  /// proxy-prox is the proxy. If it throws, the parameters are as they were.
  Step step(const std::vector<Closure>& closures, int64_t iterations = 1, double rate_factor = 1);

  /// Evaluations, work, and the visits that each level admitted and refused.
  [[nodiscard]] std::map<std::string, double> counters() const;
  /// Returns a copy of the state, which is empty before the first step.
  [[nodiscard]] std::map<std::string, at::Tensor> state() const;
  /// Restores a state that state() gave. Before the first step, it takes effect at that step.
  void restore(const std::map<std::string, at::Tensor>& state);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace palmette
