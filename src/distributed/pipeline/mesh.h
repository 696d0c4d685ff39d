// The keys of [parallel] that cut a model, and the coordinates that they give each rank.
#pragma once

#include "core/registry.h"
#include "distributed/pipeline/partition.h"
#include "distributed/pipeline/schedule.h"

namespace palmette::distributed {

/// Returns all the keys that cut a model, whichever schedule they belong to.
std::vector<OptionInfo> cutting_keys();
/// Returns the options of the schedule that the settings name, and refuses a key of another schedule. If the settings
/// have none of these keys, `earlier` holds.
Options cutting_options(const Settings& settings, const Settings& earlier = {});

/// Reads a key as a list of whole numbers, each at least `least`. The list may be empty.
std::vector<int> counts_in(const Options& options, const std::string& key, int least);
std::vector<double> speeds_in(const Options& cutting, int ranks);

ScheduleTraits schedule_traits(const Options& cutting);
/// Whether any model is cut.
bool cuts_model(const Options& cutting);
int chunks_of(const Options& cutting);
ScheduleShape schedule_shape(const Options& cutting, int ranks, int micro_batches, bool streams);
/// Returns the number of micro-batches for so many samples, each of at most `micro_batch`. If that is 0, there are
/// enough to fill the pipeline, each of at most `usual` samples.
int micro_batches_for(const Options& cutting, int ranks, int64_t samples, int64_t micro_batch, int64_t usual);
/// Returns the cuts that parallel.cuts gives, or none.
Cuts given_cuts(const Options& cutting, int stages, int layers);

/// The sizes of a model that limit how it can be cut.
struct Divisible {
  int layers;
  int64_t heads;      ///< The number of key heads.
  int64_t narrowest;  ///< The fewer of its tokens and of an MLP's channels.

  /// Why so many ranks cannot share each layer; empty if they can.
  [[nodiscard]] std::string fault_of_slices(int slices) const;
};

/// The arrangement of the ranks into replicas, pipeline stages and tensor-parallel slices.
class RankMesh {
 public:
  struct Coordinates {
    int replica, place, slice;  ///< `place` is along the pipeline.
  };

  /// Refuses a mesh that does not fit, with the nearest that do.
  RankMesh(const Options& cutting, int ranks, const Divisible& model);

  [[nodiscard]] int replicas() const { return static_cast<int>(lengths_.size()); }
  /// The ranks along a replica's pipeline.
  [[nodiscard]] int length(int replica) const { return lengths_[replica]; }
  [[nodiscard]] int slices() const { return slices_; }
  /// Whether each replica has a length of its own, with its ranks adjacent. Otherwise the ranks of a stage are
  /// adjacent.
  [[nodiscard]] bool listed() const { return listed_; }

  [[nodiscard]] int rank_at(const Coordinates& coordinates) const;
  [[nodiscard]] Coordinates coordinates_of(int rank) const;

 private:
  std::vector<int> lengths_;
  int slices_;
  bool listed_;
};

}  // namespace palmette::distributed
