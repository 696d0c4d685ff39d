// The training loop.
#pragma once

#include "core/progress.h"
#include "io/json.h"
#include "train/loop/coordinator.h"
#include "train/steppers/stepper.h"

namespace palmette::training {

/// All that a run remembers besides its tensors.
struct TrainState {
  int64_t step = 0;
  int64_t span = 1;  ///< The steps between the last two synchronisation points.
  int64_t samples = 0;
  int64_t tokens = 0;
  double seconds = 0;
  int64_t warm_tokens = 0;  ///< What the warm-up took.
  double warm_seconds = 0;
  int64_t rows = 0;  ///< The lines of metrics written.
  int64_t logged_step = 0;
  int64_t logged_tokens = 0;
  double logged_seconds = 0;
  double unlogged_loss = 0;  ///< Summed over the tokens since then.
  double loss = 0;
  double rate = 0;
  double gradient_norm = 0;
  int64_t validated_step = -1;
  double validation_loss = 0;
  int64_t best_step = 0;  ///< That of the lowest validation loss after the start; 0 if there is none yet.
  double best_loss = 0;
  double met_tolerance = 0;
  bool stalled = false, solved = false;
  Metrics logged;  ///< The rest of the latest lines.
  Metrics ranks;   ///< Each rank's time and bytes.
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(TrainState, step, samples, tokens, seconds, warm_tokens, warm_seconds,
                                                rows, logged_step, logged_tokens, logged_seconds, unlogged_loss, loss,
                                                rate, gradient_norm, validated_step, validation_loss, met_tolerance,
                                                stalled, logged, span, ranks, best_step, best_loss, solved)

/// Thrown on all ranks when the run diverges.
struct Diverged : RunError, distributed::Agreed {
  using RunError::RunError;
};

/// The objective's buffers as a checkpoint holds them. Each rank keeps its own.
distributed::RankState buffers_of(const Objective& objective);

/// Takes steps until the budget is spent, and logs, validates and saves on the way.
class Trainer {
 public:
  using Save = std::function<void(const TrainState&, const distributed::RankState&)>;

  Trainer(const Objective& objective, const TrainPlan& plan, Stepper& stepper, Coordinator& coordinator);

  TrainState state;
  /// Called, while the parameters hold the values to evaluate, when the run goes on from its best step so far.
  std::function<void()> keep_best;

  /// Trains, and returns the reason for stopping. Whatever the sink throws is passed on once the state is saved.
  std::string run(const EventSink& sink, const Save& save);

 private:
  /// The share of the budget that so much takes.
  [[nodiscard]] double share(int64_t steps, int64_t tokens, double seconds) const;
  [[nodiscard]] double spent() const { return share(state.step, state.tokens, state.seconds); }
  [[nodiscard]] std::string stop_reason() const;
  [[nodiscard]] bool due(const char* interval) const;
  /// Predicts the pace of a later step from the run's mean step so far, so that every rank finds the same.
  [[nodiscard]] Stepper::Pace pace(int64_t steps_later) const;
  [[nodiscard]] int64_t steps_left() const;
  void take_step(Progress& progress);
  /// Reads the results that the steps have left on the device. All the ranks call it together.
  void catch_up();
  void report(const EventSink& sink, Metrics metrics);
  void log(const EventSink& sink, Progress& progress);
  void validate(const EventSink& sink, Progress& progress);
  [[nodiscard]] bool leaves_best() const;
  /// Ranks with different processors round differently, so their copies of the state can drift apart.
  void keep_replicas_equal(const distributed::RankState& all);
  void checkpoint(const Save& save);
  [[noreturn]] void diverge(int64_t step, const std::string& what);

  const Objective& objective_;
  const TrainPlan& plan_;
  Stepper& stepper_;
  Coordinator& coordinator_;

  std::map<int64_t, at::Tensor> unread_;  // Of the latest spans, by their last steps.
  int64_t saved_step_ = 0;
  bool warned_of_drift_ = false;
  bool worth_saving_ = true;  // False while the state is half changed, or once it is known to be bad.
};

}  // namespace palmette::training
