// A run's folder for all its ranks, which need not share a disk. The leader has the logs and the checkpoint; every
// other rank writes what only it holds to a part of that checkpoint, in checkpoints/rank-N.
// A run that replaces an earlier output works in a Workspace, so that the earlier one stays until this one is whole.
#pragma once

#include "distributed/sync/sync.h"
#include "outputs/workspace.h"
#include "train/loop/coordinator.h"
#include "train/run/run_folder.h"

namespace palmette::training {

class SharedRunFolder {
 public:
  /// The leader locks the folder.
  SharedRunFolder(Coordinator& coordinator, fs::path output, const std::vector<fs::path>& inputs, bool resume,
                  bool force);

  /// The folder in which the run works.
  [[nodiscard]] const fs::path& path() const { return path_; }

  /// The record of the latest checkpoint that is whole on every rank; null if there is none.
  [[nodiscard]] io::Json find_checkpoint();
  /// Fills the state from that checkpoint, whose files stay open until `begin`.
  void restore(const distributed::RankState& state);

  void begin(io::Json record, int64_t rows);
  /// Runs `use` on the leader. One that follows a lost leader first takes the folder over.
  void on_leader(const std::function<void(RunFolder&)>& use);
  void log(const Metrics& metrics);
  void save(int64_t step, const distributed::RankState& state, const io::Json& progress, int64_t keep);

  /// Puts a finished run that replaces an output in its place.
  void publish();

 private:
  /// Chooses the leader's folder, and returns whether it is in a workspace.
  bool open(const std::vector<fs::path>& inputs, bool resume, bool force);
  [[nodiscard]] fs::path file_of(int rank, int64_t step) const;
  /// Returns a rank's part of the checkpoint that was found. Rank 0's is the checkpoint itself.
  const io::Checkpoint& part(int rank);
  [[nodiscard]] bool leads_for(const distributed::StateTensor& held) const {
    return (held.among != nullptr ? *held.among : coordinator_.group).leads();
  }
  /// Fills the tensor from whichever parts have pieces of it.
  void assemble(const std::string& name, const distributed::StateTensor& held);
  void remove_parts_but(const std::string& kept) const;

  Coordinator& coordinator_;
  fs::path output_, path_;
  bool replaces_ = false;
  std::optional<outputs::Workspace> workspace_;
  std::optional<RunFolder> own_;
  io::Json found_, record_;
  std::map<int, io::Checkpoint> parts_;
  int64_t rows_ = 0;
};

}  // namespace palmette::training
