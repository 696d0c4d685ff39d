#include "domains/language/parallel/placement.h"

#include <ATen/ATen.h>

#include "distributed/sync/presets.h"
#include "ops/parallel.h"

namespace palmette::language {
namespace {

using distributed::Cuts;
using distributed::ProcessGroup;
using distributed::RankMesh;
using distributed::RecomputePlan;

int stages_of(const Options& cutting, int length) { return length > 1 ? length * distributed::chunks_of(cutting) : 1; }

int64_t subspace_of(const Options& cutting, const RankMesh& mesh, int replica) {
  const std::vector<int> sizes = distributed::counts_in(cutting, "subspace", 0);
  require(sizes.size() <= 1 || std::ssize(sizes) == mesh.replicas(), "parallel.subspace has {} numbers for {} replicas",
          sizes.size(), mesh.replicas());
  if (sizes.size() <= 1) return sizes.empty() || mesh.length(replica) == 1 ? 0 : sizes[0];
  require(sizes[replica] == 0 || mesh.length(replica) > 1,
          "parallel.subspace is {} for replica {}, which has one stage", sizes[replica], replica);
  return sizes[replica];
}

/// Those of the run that is resumed, if they suit the mesh. Other cuts would change its bits, or lose a rank's own
/// state.
std::vector<Cuts> earlier_cuts(const CutSetup& setup, const RankMesh& mesh) {
  std::vector<Cuts> cuts = setup.earlier_cuts();
  if (cuts.empty()) return {};
  cuts.resize(mesh.replicas(), Cuts(cuts[0]));
  for (int replica = 0; replica < mesh.replicas(); ++replica) {
    const Cuts& own = cuts[replica];
    if (std::ssize(own) != stages_of(setup.plan.cutting, mesh.length(replica)) + 1 ||
        own.back() != setup.workload.layers() || (!mesh.listed() && own != cuts[0]))
      return {};
  }
  return cuts;
}

RecomputePlan leaders(ProcessGroup& group, const RecomputePlan& recompute_plan) {
  io::Json moves = io::Json::array();
  for (const distributed::Move& move : recompute_plan.moves) moves.push_back({move.kind, move.layer});
  RecomputePlan agreed{.turn = recompute_plan.turn};
  for (const io::Json& move : io::Json::parse(group.broadcast(moves.dump())))
    agreed.moves.push_back({move[0], move[1]});
  return agreed;
}

}  // namespace

double copies_kept(const Options& parallel) {
  const auto is_on = [&](const char* key) {
    const auto found = parallel.values().find(key);
    return found != parallel.values().end() && found->second != OptionValue(0.0) && found->second != OptionValue(false)
               ? 1
               : 0;
  };
  // A round has an anchor, and at its end a change and their mean. Error feedback has an old residual and a new one.
  return (distributed::sync_traits(parallel).every_step ? 0 : 3) + is_on("outer_momentum") + is_on("delay") +
         3 * is_on("penalty") + 2 * is_on("feedback");
}

Placement::Placement(const CutSetup& setup) : overhead_(Overhead::here(setup.device)) {
  ProcessGroup& everyone = setup.group;
  everyone.together([&] {
    const RankMesh& grid = *(mesh = std::make_unique<RankMesh>(setup.mesh()));
    coordinates = grid.coordinates_of(everyone.rank());
    const int length = grid.length(coordinates.replica);
    std::vector<int> across, along, all;
    for (int place = 0; place < length; ++place) {
      for (int slice = 0; slice < grid.slices(); ++slice) {
        const int rank = all.emplace_back(grid.rank_at({coordinates.replica, place, slice}));
        if (place == coordinates.place) across.push_back(rank);
        if (slice == coordinates.slice) along.push_back(rank);
      }
    }
    slices = std::make_unique<ProcessGroup>(everyone, across);
    pipeline = std::make_unique<ProcessGroup>(everyone, along);
    replica = std::make_unique<ProcessGroup>(everyone, all);
    shape = distributed::schedule_shape(setup.plan.cutting, length, setup.micro_batches(length, grid.replicas()),
                                        setup.plan.shard() >= 2);
    require(distributed::misfit(shape).empty(), "{}. Change train.batch or train.micro_batch, or take 1f1b.",
            distributed::misfit(shape));
    schedule = distributed::make_schedule(shape);
    micro_batch = ops::divide_up(setup.plan.train.integer("batch"), int64_t{grid.replicas()} * shape.micro_batches);
    subspace = subspace_of(setup.plan.cutting, grid, coordinates.replica);
    cuts = earlier_cuts(setup, grid);
    if (!cuts.empty() && setup.plan.cutting.text("cuts").empty()) return;
    cuts.clear();
    for (int r = 0; r < grid.replicas(); ++r) {
      const int stages = stages_of(setup.plan.cutting, grid.length(r)), layers = setup.workload.layers();
      cuts.push_back(stages == 1 ? Cuts{0, layers} : distributed::given_cuts(setup.plan.cutting, stages, layers));
    }
  });
  choose_cuts(setup);
}

void Placement::choose_cuts(const CutSetup& setup) {
  const RankMesh& grid = *mesh;
  if (std::ranges::none_of(cuts, &Cuts::empty) && setup.plan.memory().empty()) return;
  // One size for all, so that the ranks' times compare.
  const auto all = setup.times(grid.slices(), setup.group.all_gather(at::tensor(micro_batch)).min().item<int64_t>());
  times_ = all[setup.group.rank()];
  for (int r = 0; r < grid.replicas(); ++r) {
    if (r > 0 && !grid.listed()) cuts[r] = cuts[0];
    if (!cuts[r].empty()) continue;
    // A place is as slow as the slowest of its ranks.
    std::vector seconds(grid.length(r), std::vector<double>(setup.workload.layers()));
    for (int rank = 0; rank < setup.group.size(); ++rank) {
      const RankMesh::Coordinates other = grid.coordinates_of(rank);
      if (grid.listed() && other.replica != r) continue;
      const std::vector<double> own = setup.workload.seconds_by_layer(all[rank], setup.plan.train.flag("recompute"));
      std::ranges::transform(seconds[other.place], own, seconds[other.place].begin(), std::ranges::max);
    }
    cuts[r] = distributed::balanced_cuts(seconds, stages_of(setup.plan.cutting, grid.length(r)));
  }
}

std::vector<int> Placement::own_stages() const {
  std::vector<int> stages;
  for (int stage = coordinates.place; stage < schedule.stages; stage += shape.ranks) stages.push_back(stage);
  return stages;
}

std::vector<int> Placement::holders_of(int layer) const {
  const RankMesh& grid = *mesh;
  std::vector<int> ranks(grid.replicas());
  for (int r = 0; r < grid.replicas(); ++r)
    ranks[r] = grid.rank_at({r, distributed::stage_of_layer(cuts[r], layer) % grid.length(r), coordinates.slice});
  return ranks;
}

std::string Placement::role() const {
  return fmt::format("replica {}, stage {}, slice {}", coordinates.replica, fmt::join(own_stages(), " and "),
                     coordinates.slice);
}

std::map<int, RecomputePlan> Placement::recompute_plans_within(const CutSetup& setup, ProcessGroup& same_layers) const {
  const std::vector<double> limits = setup.plan.memory();
  const double limit = limits[std::min<size_t>(coordinates.place, limits.size() - 1)];
  const Arrangement arrangement{shape,
                                own_cuts(),
                                slices->size(),
                                static_cast<int>(cuts.size()),
                                static_cast<int>(setup.plan.shard()),
                                micro_batch,
                                copies_kept(setup.plan.parallel),
                                setup.plan.shard_ranks()};
  const Memory resting = resting_memory(setup.workload, arrangement, coordinates.place);
  // Under 2bw the first batch ends with the pipeline as full as it ever is.
  const StageActivations stages(setup.workload, arrangement, coordinates.place, distributed::most_in_flight(schedule),
                                times_);
  const std::vector<double> budgets = stages.budgets(overhead_.room(resting, limit));
  const double fixed = resting.total() + overhead_.bytes(resting);
  std::map<int, RecomputePlan> recompute_plans;
  setup.group.together([&] {
    for (size_t i = 0; i < budgets.size(); ++i) {
      const Chain& chain = stages.chains[i];
      const bool solves = slices->leads() && same_layers.leads();
      const std::optional<RecomputePlan> found =
          solves ? fastest_recompute_plan(chain, budgets[i]) : RecomputePlan{.turn = chain.layers.size()};
      if (!found)
        refuse(
            "train.memory is {:.3g} GB, and with everything recomputed a rank needs {:.3g}, of which {:.3g} are not "
            "activations. Lower train.micro_batch, or ask `palmette plan` for a layout.",
            1e-9 * limit, 1e-9 * (fixed + (1 + overhead_.slack) * stages.least()), 1e-9 * fixed);
      recompute_plans[own_stages()[i]] = *found;
    }
  });
  for (auto& [stage, recompute_plan] : recompute_plans)
    recompute_plan = leaders(same_layers, leaders(*slices, recompute_plan));
  return recompute_plans;
}

}  // namespace palmette::language
