#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/file.h"
#include "io/json.h"

namespace palmette::jobs {

/// A job holds this file, in the folder that it works in.
inline constexpr const char* kLock = "palmette.lock";

/// Refuses an output folder that exists (unless it is empty, or `force`), that a run is using, or that is or holds one
/// of the inputs. Returns it as an absolute path.
fs::path checked_output(const fs::path& output, const std::vector<fs::path>& inputs, bool force);

/// OUTPUT.partial: where a job builds its output and keeps what it needs to go on after a stop. It is removed when the
/// job succeeds, or fails before its first checkpoint.
class Workspace {
 public:
  /// `identity` holds all that the result depends on, as "settings" and "hashes". A checkpoint with another is refused,
  /// or with `force` discarded.
  Workspace(fs::path output, io::Json identity, bool force);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  [[nodiscard]] const fs::path& folder() const { return folder_; }
  /// The folder that becomes the output.
  [[nodiscard]] fs::path staged() const { return folder_ / "output"; }

  /// The last checkpoint's state; null if there is none.
  [[nodiscard]] const io::Json& resumed() const { return resumed_; }

  /// The files that `state` relies on must already be on disk.
  void checkpoint(const io::Json& state);

  /// An empty folder, for an output that is made from the staged one.
  [[nodiscard]] fs::path fresh_folder(const std::string& name) const;

  /// Moves one of those folders into place, in one step.
  void publish(const fs::path& finished);

 private:
  void load(bool force);

  fs::path output_;
  fs::path folder_;
  io::Json identity_;
  io::Json resumed_;
  std::optional<File> lock_;
  bool force_;
  bool worth_keeping_ = false;
};

}  // namespace palmette::jobs
