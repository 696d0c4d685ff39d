#pragma once

#include <optional>
#include <string>

#include "core/file.h"
#include "io/http.h"
#include "palmette/core/events.h"

namespace palmette::io {

/// One commit of a model on the Hugging Face hub, kept in the cache that huggingface_hub uses.
class HubRepository {
 public:
  /// "owner/name" or "name", then optionally "@revision".
  static bool is_valid_name(const std::string& name);

  /// Finds the revision's commit: from the hub, or from the cache if the hub is offline or out of reach.
  HubRepository(const std::string& name, EventSink sink);

  [[nodiscard]] const std::string& commit() const { return commit_; }
  [[nodiscard]] bool offline() const { return offline_; }
  [[nodiscard]] fs::path snapshot() const { return folder_ / "snapshots" / commit_; }

  /// Puts the file, which is at the repository's top level, into snapshot() if the commit has it.
  void fetch(const std::string& file);

  bool has(const std::string& file) { return describe(file).has_value(); }

  /// Whether the cache records that the commit lacks the file.
  [[nodiscard]] bool known_absent(const std::string& file) const { return fs::exists(absence_marker(file)); }

 private:
  struct Remote {
    std::string url;
    std::string etag;
    int64_t size;
  };

  void resolve(const std::string& revision);
  void fall_back_to_cache(const HttpResponse& response);
  [[nodiscard]] fs::path absence_marker(const std::string& file) const {
    return folder_ / ".no_exist" / commit_ / file;
  }
  [[nodiscard]] HttpResponse head(std::string& url) const;
  void refuse_if_denied(const HttpResponse& response) const;
  std::optional<Remote> describe(const std::string& file);
  void download(const std::string& file, const Remote& remote, const fs::path& blob) const;
  [[nodiscard]] std::string token_for(const std::string& url) const;
  [[nodiscard]] std::string url_of(const std::string& revision, const std::string& file) const;

  std::string id_;
  EventSink sink_;
  std::string endpoint_;
  fs::path folder_;
  std::string commit_;
  bool offline_;
};

}  // namespace palmette::io
