// The guard of every output. No job replaces an input, a live run, or anything that Palmette did not write.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/file.h"

namespace palmette::outputs {

/// An absolute path without links, whether or not it exists.
fs::path resolved(const fs::path& path);

/// OUTPUT.partial, where a Workspace builds a folder.
inline fs::path work_folder(const fs::path& output) { return output.string() + ".partial"; }

/// Refuses an output that is or holds one of the inputs. An input that is a folder also stands for the targets of the
/// links in it.
void require_apart(const fs::path& output, const std::vector<fs::path>& inputs);

/// Refuses a folder in which a job holds the lock.
void require_unused(const fs::path& folder);

/// An output folder as an absolute path without links, once it is known to be apart from the inputs, unused, and
/// possible to write. Nothing is asked of its contents.
fs::path located_folder(const fs::path& output, const std::vector<fs::path>& inputs);

/// Refuses a folder that is not empty, unless `force` is set and Palmette wrote all of it. See foreign_files for
/// `replacement`.
void require_replaceable(const fs::path& folder, bool force, const fs::path& replacement = {});

/// located_folder and require_replaceable, for a job that copies files from its first input. Only training replaces a
/// run.
fs::path checked_output(const fs::path& output, const std::vector<fs::path>& inputs, bool force);

/// Refuses a folder that holds a training run.
void require_no_run(const fs::path& folder);

/// Puts a finished folder in the output's place, with the permissions of what it replaces, which moves to `aside`.
void replace_folder(const fs::path& finished, const fs::path& output, const fs::path& aside);

/// An output that is a single file.
class OutputFile {
 public:
  /// Whether an existing file without a stamp is such an output, by its contents.
  using Recognizer = std::function<bool(const fs::path&)>;

  /// Refuses at once what `write` would refuse. `kind` says what it is, such as "report".
  OutputFile(const fs::path& output, std::string kind, const std::vector<fs::path>& inputs, bool force,
             Recognizer is_such);

  /// Writes the file so that a reader sees the old contents or the new. A link stays, and its target is written.
  void write(std::string_view contents) const;
  /// Moves a finished file of the same file system into its place.
  void take(const fs::path& finished) const;
  void remove() const;

 private:
  void require_free() const;

  std::string name_, kind_;
  fs::path path_;
  bool force_;
  Recognizer is_such_;
};

}  // namespace palmette::outputs
