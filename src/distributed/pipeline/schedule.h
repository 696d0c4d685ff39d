// A schedule is a list of actions for each rank of a pipeline. What is sent, and to whom, follows from the lists.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace palmette::distributed {

/// One item of a rank's schedule, such as the forward pass of a micro-batch through a stage.
struct Action {
  enum class Kind : uint8_t {
    kForward,
    kBackward,  ///< The input gradient and the weight gradient at once.
    kInputGradient,
    kWeightGradient,
    kClose,  ///< The rank has finished a batch.
    kUpdate  ///< Under 2bw: the weights move by the gradient of a batch that was closed earlier.
  };

  Kind kind;
  int stage;
  int micro;             ///< The micro-batch, counted on through the batches.
  bool reduces = false;  ///< Each layer's gradients leave for the other replicas as it ends them.

  [[nodiscard]] bool computes() const { return kind <= Kind::kWeightGradient; }
  [[nodiscard]] bool reads_weights() const { return kind <= Kind::kInputGradient; }
  [[nodiscard]] bool ends_weights() const { return kind == Kind::kBackward || kind == Kind::kWeightGradient; }
  bool operator==(const Action&) const = default;
};

using Actions = std::vector<Action>;

/// The actions of a pipeline, as one list for each rank.
struct Schedule {
  int stages = 1;
  int micro_batches = 1;  ///< In a batch.
  std::vector<Actions> lists;
};

/// Which rank takes each micro-batch through each stage.
class Routes {
 public:
  explicit Routes(const Schedule& schedule);
  [[nodiscard]] int rank_of(int stage, int micro) const { return ranks_[stage][micro % micro_batches_]; }
  [[nodiscard]] int stages() const { return static_cast<int>(ranks_.size()); }
  [[nodiscard]] int micro_batches() const { return micro_batches_; }

 private:
  int micro_batches_;
  std::vector<std::vector<int>> ranks_;
};

/// What sets a named schedule apart from 1F1B. Code asks these, and never compares a schedule's name.
struct ScheduleTraits {
  bool forwards_first = false;  ///< All the forward passes of a batch come before its backward passes.
  bool splits = false;          ///< Weight gradients run apart from input gradients, where the rank would wait.
  bool sharded = false;         ///< Stages are sharded, and each is fetched once for a unit of micro-batches.
  bool whole_rounds = false;    ///< The micro-batches must be a multiple of the ranks.
  bool delayed = false;         ///< It does not drain between steps, so each gradient is one step late.
  bool elastic = false;         ///< Ranks are peers that change their stages, and may be lost.
  bool listed = false;          ///< The user gives the lists of actions.
};

ScheduleTraits traits_of_schedule(const std::string& name);

/// A schedule's name and sizes. Stage s is on rank s % ranks.
struct ScheduleShape {
  std::string name;
  int ranks = 1;
  int chunks = 1;  ///< Stages on each rank.
  int micro_batches = 1;
  int unit = 0;          ///< Under zeropp, the micro-batches that pass through a stage together; 0 for twice the ranks.
  bool streams = false;  ///< Gradients leave after each micro-batch or unit, and not just once.
  int batches = 1;       ///< Under 2bw, before the pipeline is drained.
  std::vector<std::string> order;  ///< The user's own lists, in place of the name.

  [[nodiscard]] int full_unit() const { return unit > 0 ? unit : 2 * ranks; }
  [[nodiscard]] ScheduleTraits traits() const { return traits_of_schedule(name); }
  /// Whether it may do weight gradients apart.
  [[nodiscard]] bool splits() const { return traits().splits || !order.empty(); }
  auto operator<=>(const ScheduleShape&) const = default;
};

/// Why the named schedule cannot take this shape; empty if it can.
std::string misfit(const ScheduleShape& shape);
/// Builds the schedule. Refuses a shape that does not fit, and user's lists that are incomplete or would deadlock.
Schedule make_schedule(const ScheduleShape& shape);
/// Builds a schedule of forward passes alone, for evaluation.
Schedule forward_schedule(int ranks, int chunks, int micro_batches);

/// `ahead` forward passes of these, then one of each kind in turn, then the backward passes that are left.
Actions alternating(const Actions& forwards, const Actions& backwards, int ahead);

/// A rank's actions under 2bw, for one batch and for the drain. A batch runs from its first forward pass up to the next
/// batch's, and the drain ends the run after `batches` batches.
Actions delayed_batch(const ScheduleShape& shape, int rank, int batch);
Actions delayed_drain(const ScheduleShape& shape, int rank, int batches);

/// The first stage whose weights these actions read, other than that of the first action.
std::optional<int> next_stage(std::span<const Action> actions);

/// Returns an action's name, such as "F3", or "2F3" with its stage.
std::string action_name(const Action& action, bool with_stage);
/// Parses a rank's list from such names. A name without a stage means the rank's first stage.
Actions parse_actions(const std::string& text, int rank);

}  // namespace palmette::distributed
