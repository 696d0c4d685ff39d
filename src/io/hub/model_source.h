#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/file.h"
#include "io/hub/hub.h"
#include "palmette/core/events.h"

namespace palmette::io {

/// A model's files, in a folder or on the hub. Hub files are fetched when first asked for, so that a bad config is
/// refused before its weights are downloaded.
class ModelSource {
 public:
  /// A folder, or else a hub name with an optional "@revision".
  ModelSource(const std::string& name, const EventSink& sink);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const fs::path& folder() const { return folder_; }
  /// The hub's commit, which is empty for a folder.
  [[nodiscard]] std::string commit() const { return hub_ ? hub_->commit() : ""; }

  [[nodiscard]] bool is_offline() const { return hub_ && hub_->is_offline(); }

  /// The file's path, or nothing if the model lacks it. It refuses if only the hub can tell, and cannot be asked.
  std::optional<fs::path> find(const std::string& file);
  /// Returns the file's path, and refuses a file that the model lacks.
  fs::path get(const std::string& file);
  /// Whether the file exists, without fetching it.
  bool has(const std::string& file);
  [[noreturn]] void refuse_missing(const std::string& file) const;

  /// The configs, tokenizer files, chat templates, licences and notices that exist: all that a copy needs besides the
  /// weights. Named chat templates lie in a subfolder.
  std::vector<fs::path> companions();
  /// Where one of the model's files belongs in a copy of its folder. Any subfolder is created.
  [[nodiscard]] fs::path place_in(const fs::path& copy, const fs::path& file) const;

 private:
  std::string name_;
  fs::path folder_;
  std::optional<HubRepository> hub_;
};

}  // namespace palmette::io
