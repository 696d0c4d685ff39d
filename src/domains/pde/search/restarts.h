// Looking for values of the unknowns, far from a fit, that fit the measurements as well or better.
#pragma once

#include <deque>

#include "domains/pde/search/forward_model.h"

namespace palmette::pde {

/// Descends from the first guesses, from the fit with two unknowns swapped, and from it with one made far smaller or
/// larger. Two rates in a chain can change places and leave the measurements the same, and no error bar shows that.
class Restarts {
 public:
  enum class Fit : uint8_t {
    kGood,
    kPoor,      ///< Each unknown is also scanned about its first guess, and tried with the other sign.
    kStillPoor  ///< That has failed, so each is scanned for what the fit leaves unexplained.
  };

  /// `slopes` is the Jacobian of the fit's misses. It ends once the model has taken `work`, but not before it has tried
  /// each swap, alias and turn.
  Restarts(ForwardModel& model, const ForwardModel::Trial& fit, const at::Tensor& slopes, const at::Tensor& guesses,
           Fit quality, double work);

  /// Descends from one start. Returns false once it has ended.
  bool step();
  [[nodiscard]] bool has_rivals_left() const { return !swaps_.empty() || !has_tried_aliases_ || has_slips_left(); }
  /// The fits that the measurements cannot tell from the best one. The nearest to the first guesses comes first.
  [[nodiscard]] std::vector<ForwardModel::Trial> best_fits() const;
  [[nodiscard]] bool is_clearly_worse(const ForwardModel::Trial& fit, const ForwardModel::Trial& other) const;

 private:
  [[nodiscard]] bool has_work_left() const;
  [[nodiscard]] bool has_slips_left() const { return !slips_.empty() && most_slips_ > 0; }
  void start_about(const at::Tensor& unknowns);
  /// A sign may make no difference to a fit.
  void start_with_guessed_signs(const at::Tensor& unknowns);
  /// Adds starts at which the swings are about a turn ahead of those of a fit, or behind.
  void start_turns_away(const ForwardModel::Trial& fit, const at::Tensor& slopes);
  /// Descends from the best of many values of one unknown, with the others at their first guesses.
  void scan(int64_t unknown);
  /// Descends from the values of one unknown that change the first fit most nearly as its misses ask.
  void scan_misses(int64_t unknown);
  /// Descends from the values of one unknown that give aliases of a fit with this nyquist_ratio: that which the
  /// measurements resolve, and those about the first guess.
  void try_aliases(const ForwardModel::Trial& fit, double ratio, int64_t unknown);
  ForwardModel::Trial with_others_fitted(ForwardModel::Trial trial, int64_t fixed);
  void keep_better(ForwardModel::Trial& best, const ForwardModel::Trial& trial) const;
  void descend(ForwardModel::Trial trial);
  [[nodiscard]] at::Tensor deviations_of(const ForwardModel::Trial& trial) const;
  /// Twice the negative logarithm of the likelihood.
  [[nodiscard]] double deviance(const ForwardModel::Trial& trial) const;

  ForwardModel& model_;
  at::Tensor guesses_;
  Fit quality_;
  ForwardModel::Trial guessed_;  // Until it has descended from that.
  double guessed_ratio_ = 0;     // Its nyquist_ratio.
  std::deque<at::Tensor> starts_, swaps_, slips_;
  std::vector<ForwardModel::Trial> fits_;
  double least_deviance_, most_work_;
  int64_t most_solutions_, scans_left_, most_slips_ = 60;
  bool has_tried_aliases_ = false;
  double same_fit_ = 0.05;  // A descent that comes so near to a known fit leads to it.
};

}  // namespace palmette::pde
