#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/file.h"
#include "io/hub.h"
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
  /// Empty for a folder.
  [[nodiscard]] std::string commit() const { return hub_ ? hub_->commit() : ""; }

  std::optional<fs::path> find(const std::string& file);
  /// As find, but the file must exist.
  fs::path get(const std::string& file);
  /// Whether the file exists, without fetching it.
  bool has(const std::string& file);
  [[noreturn]] void refuse_missing(const std::string& file) const;

  /// The configs, tokenizer files and licence that exist: all that a copy needs besides the weights.
  std::vector<fs::path> companions();

 private:
  std::string name_;
  fs::path folder_;
  EventSink sink_;
  std::optional<HubRepository> hub_;
};

}  // namespace palmette::io
