#pragma once

#include <optional>
#include <string>

#include "core/file.h"
#include "io/json.h"
#include "outputs/output.h"

namespace palmette::outputs {

/// OUTPUT.partial: where a job builds its output and keeps what it needs to go on after a stop. It is removed when the
/// job succeeds, or fails before its first checkpoint.
class Workspace {
 public:
  /// `identity` holds all that the result depends on, as "settings" and "hashes". A checkpoint with another is refused,
  /// or with `force` discarded.
  Workspace(fs::path output, io::Json identity, bool force);
  /// Opens a workspace for a job that keeps its own checkpoints in staged(), and replaces the output. With `adopt` it
  /// goes on with what is there, and otherwise it starts afresh.
  Workspace(fs::path output, bool adopt);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  [[nodiscard]] const fs::path& folder() const { return folder_; }
  /// The folder that becomes the output.
  [[nodiscard]] fs::path staged() const { return staged_for(output_); }
  static fs::path staged_for(const fs::path& output) { return work_folder(output) / "output"; }

  /// The last checkpoint's state; null if there is none.
  [[nodiscard]] const io::Json& resumed() const { return resumed_; }

  /// Saves a state to resume from. The files that it relies on must already be on disk.
  void checkpoint(const io::Json& state);
  /// Leaves the folder in place if the job does not finish.
  void keep() { worth_keeping_ = true; }

  /// Removes it in the end, for a job that has taken its output from it.
  void discard() { worth_keeping_ = false; }

  /// An empty folder, for an output that is made from the staged one.
  [[nodiscard]] fs::path fresh_folder(const std::string& name) const;

  /// Moves a finished folder of this workspace into place, in one step.
  void publish(const fs::path& finished);

 private:
  void lock();
  void load(bool force);
  void clear() const;

  fs::path output_;
  fs::path folder_;
  io::Json identity_;
  io::Json resumed_;
  std::optional<File> lock_;
  bool force_;
  bool worth_keeping_ = false;
};

}  // namespace palmette::outputs
