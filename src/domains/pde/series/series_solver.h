#pragma once

#include "domains/pde/series/series_equations.h"

namespace palmette::pde {

/// Solves a problem with series, by Gauss-Newton. It raises the degree along each axis whose coefficients have not
/// decayed, until the residuals are small. A problem of initial values goes a window of time after another, and a
/// window is halved while its series in time has not decayed.
class SeriesSolver {
 public:
  struct Limits {
    double accuracy;             ///< The relative error that would do.
    int64_t weights;             ///< In one window.
    double work;                 ///< Multiplications in all.
    bool follows_decay = false;  ///< Each window is accurate beside its own size, and not beside the largest so far.
  };

  SeriesSolver(const FieldProblem& problem, const Limits& limits);

  /// Makes one large fit, or a few small ones. Returns false once it has ended.
  [[nodiscard]] bool advance();
  /// The solution so far, if any. A march that has not arrived keeps its last values to the end.
  [[nodiscard]] std::shared_ptr<const SeriesWindows> solution() const;
  /// Why it gave up, if that says something about the problem.
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }
  /// Whether it has found several solutions.
  [[nodiscard]] bool has_rivals() const { return has_rivals_; }

  [[nodiscard]] double work() const { return work_; }

 private:
  struct Fit {
    Series series;
    double residual = INFINITY;  ///< Of the equations and conditions.
    double misfit = 0;           ///< Of the measurements.
    Scales scales;
  };

  [[nodiscard]] bool fit_next();
  [[nodiscard]] Fit fitted(Series series);
  /// Whether a window has been halved to almost nothing at a jump of the formulas, which no fit gains by crossing.
  [[nodiscard]] bool is_at_a_jump(const Series& series) const;
  /// Whether the windows have stayed so short that the solution must be crossing a jump back and forth.
  [[nodiscard]] bool sticks() const;
  /// Takes one whole step of Gauss-Newton, which in so short a window crosses the jump harmlessly.
  [[nodiscard]] Fit stepped_across(Series series);
  [[nodiscard]] Scales scales_for(const Series& series) const;
  [[nodiscard]] bool is_good(const Fit& fit) const;
  /// Sets the next trial to higher degrees in space, if the limit allows that.
  [[nodiscard]] bool refine(const Fit& fit);
  /// The fit, or a better one from another start. It looks once when fits can tell solutions apart, and once if they
  /// fail at an ample degree.
  [[nodiscard]] Fit on_the_best_branch(const Fit& fit);
  [[nodiscard]] bool advance_steady(const Fit& fit);
  [[nodiscard]] bool advance_in_time(const Fit& fit);
  [[nodiscard]] bool accept(const Fit& fit);
  void start_window(std::vector<SeriesBasis::Axis> axes, double length);

  const FieldProblem& problem_;
  Limits limits_;
  double tolerance_;  // Of the residuals, as a share of the size of their terms. Errors grow, so it is far smaller.
  bool marches_, linear_, jumps_;
  SeriesWindows done_;
  Series trial_;
  std::optional<Fit> latest_;             // Of the trial before, in this window.
  int halvings_ = 0, idle_halvings_ = 0;  // Of this window; and the latest of them that gained nothing.
  int calm_ = 0, patience_ = 1;           // Windows since the last halving, and how many it takes to try a longer one.
  bool doubled_ = false;
  bool has_compared_ = false, has_retried_ = false, has_rivals_ = false;
  std::vector<double> coarse_tails_;  // Of the latest windows, while those have all been too coarse in space.
  std::vector<double> largest_;       // Each field's size so far.
  // The latest system, which serves for as long as it converges: also in the next window, if that has the same shape.
  std::optional<Linearized> system_;
  std::vector<double> system_shape_;
  at::Tensor signature_;
  double work_ = 0;
  std::string obstacle_;
};

}  // namespace palmette::pde
