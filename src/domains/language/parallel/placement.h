// A rank's place on the mesh: its groups, its schedule, and where the model is cut.
#pragma once

#include "domains/language/parallel/cut_model.h"
#include "domains/language/plan/footprint.h"

namespace palmette::language {

/// A rank's coordinates, process groups, schedule and cuts. All the ranks must construct theirs together.
struct Placement {
  explicit Placement(const CutSetup& setup);

  [[nodiscard]] const distributed::Cuts& own_cuts() const { return cuts[coordinates.replica]; }
  [[nodiscard]] std::vector<int> own_stages() const;
  /// The rank of each replica that has this rank's slice of a layer.
  [[nodiscard]] std::vector<int> holders_of(int layer) const;
  /// Whether it is the one rank of its replica that reports the loss.
  [[nodiscard]] bool reports_loss() const {
    return coordinates.place + 1 == pipeline->size() && coordinates.slice == 0;
  }
  [[nodiscard]] std::string role() const;

  /// Returns recompute plans that keep the rank within train.memory, and that its peers in `same_layers` follow too.
  [[nodiscard]] std::map<int, distributed::RecomputePlan> recompute_plans_within(
      const CutSetup& setup, distributed::ProcessGroup& same_layers) const;

  std::unique_ptr<distributed::RankMesh> mesh;
  distributed::RankMesh::Coordinates coordinates{};
  std::unique_ptr<distributed::ProcessGroup> slices, pipeline, replica;
  distributed::ScheduleShape shape;
  distributed::Schedule schedule;
  int64_t micro_batch = 1;
  int64_t subspace = 0;
  std::vector<distributed::Cuts> cuts;  ///< Of each replica.

 private:
  void choose_cuts(const CutSetup& setup);

  Overhead overhead_;
  ByKind<LayerTime> times_;
};

/// The copies of the weights that a sync policy and its codec keep.
double copies_kept(const Options& parallel);

}  // namespace palmette::language
