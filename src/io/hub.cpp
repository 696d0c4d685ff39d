#include "io/hub.h"

#include <algorithm>
#include <charconv>
#include <regex>
#include <thread>

#include "core/progress.h"
#include "core/require.h"
#include "io/hub_settings.h"
#include "io/sha256.h"

namespace palmette::io {
namespace {

constexpr int kRetries = 5;
constexpr int kRetriesWithoutReply = 2;  // With no network at all, say so soon.

bool is_hex(const std::string& text, size_t length) {
  return text.size() == length && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

int64_t number_or(const std::string& text, int64_t fallback) {
  std::from_chars(text.data(), text.data() + text.size(), fallback);
  return fallback;
}

bool is_transient(const HttpResponse& response) {
  return !response.failure.empty() || response.status == 408 || response.status == 429 || response.status >= 500;
}

std::string reason(const HttpResponse& response) {
  return response.failure.empty() ? fmt::format("HTTP status {}", response.status) : response.failure;
}

void back_off(int attempt, const HttpResponse& response) {
  const int64_t asked = std::clamp<int64_t>(number_or(response.header("retry-after"), 0), 0, 30) * 1000;
  std::this_thread::sleep_for(std::chrono::milliseconds(std::max(asked, int64_t{200} << attempt)));
}

void try_to_write(const fs::path& path, const std::string& contents) {
  std::error_code read_only;  // A cache that cannot be written still serves what it has.
  fs::create_directories(path.parent_path(), read_only);
  try {
    write_file_atomically(path, contents);
  } catch (const RunError&) {
    return;
  }
}

}  // namespace

bool HubRepository::is_valid_name(const std::string& name) {
  static const std::regex kName(R"((\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?)");
  return name.size() < 300 && name.find("..") == std::string::npos && name.find("--") == std::string::npos &&
         std::regex_match(name, kName);
}

HubRepository::HubRepository(const std::string& name, EventSink sink)
    : id_(name.substr(0, name.find('@'))),
      sink_(std::move(sink)),
      endpoint_(hub_settings::endpoint()),
      folder_(hub_settings::cache() / ("models--" + std::regex_replace(id_, std::regex("/"), "--"))),
      offline_(hub_settings::offline()) {
  const std::string revision = id_ == name ? "main" : name.substr(id_.size() + 1);
  if (is_hex(revision, 40)) {
    commit_ = revision;
  } else {
    resolve(revision);
  }
}

void HubRepository::resolve(const std::string& revision) {
  const fs::path reference = folder_ / "refs" / revision;
  const std::string cached = fs::exists(reference) ? read_file(reference, 4096) : "";
  if (offline_) {
    require(is_hex(cached, 40),
            "'{}' is neither a folder nor in the hub cache, and HF_HUB_OFFLINE forbids downloading it", id_);
    commit_ = cached;
    return;
  }
  std::string url = url_of(revision, "config.json");
  const HttpResponse response = head(url);
  commit_ = response.header("x-repo-commit");
  require(response.header("x-error-code") != "RevisionNotFound", "{} has no revision '{}'", id_, revision);
  if (!is_transient(response) && (response.status < 400 || response.status == 404) && is_hex(commit_, 40)) {
    if (commit_ != cached) try_to_write(reference, commit_);
    return;
  }
  if (is_hex(cached, 40)) {
    commit_ = cached;
    fall_back_to_cache(response);
    return;
  }
  refuse_if_denied(response);
  require(response.status != 404, "there is no folder '{}', and no such model on the hub", id_);
  refuse("{} answered without a commit for {}. Check HF_ENDPOINT and any proxy.", endpoint_, id_);
}

void HubRepository::fall_back_to_cache(const HttpResponse& response) {
  emit(sink_, Event::Kind::kWarning,
       fmt::format("using the cached copy of {}: {} gave: {}", id_, endpoint_, reason(response)));
  offline_ = true;
}

std::string HubRepository::url_of(const std::string& revision, const std::string& file) const {
  return fmt::format("{}/{}/resolve/{}/{}", endpoint_, id_, escape(revision), escape(file));
}

std::string HubRepository::token_for(const std::string& url) const {
  return origin_of(url) == origin_of(endpoint_) ? hub_settings::token() : "";
}

/// Follows redirects within the hub. One that leaves it carries the metadata, and `url` becomes its target.
HttpResponse HubRepository::head(std::string& url) const {
  constexpr int kMostRedirects = 20;
  for (int redirects = 0, attempt = 0;;) {
    HttpResponse response = send({.url = url, .token = token_for(url), .timeout = hub_settings::metadata_timeout()});
    if (is_transient(response) && attempt < (response.status == 0 ? kRetriesWithoutReply : kRetries)) {
      back_off(attempt++, response);
      continue;
    }
    if (response.redirect.empty()) return response;
    url = response.redirect;
    const std::string target = origin_of(url);
    if (target != origin_of(endpoint_) && target != "https://huggingface.co:443" && target != "https://hf.co:443")
      return response;
    require(++redirects <= kMostRedirects, "{} redirects more than {} times", endpoint_, kMostRedirects);
  }
}

void HubRepository::refuse_if_denied(const HttpResponse& response) const {
  const std::string code = response.header("x-error-code");
  require(code != "GatedRepo", "{} is gated. Accept its terms at {}/{} and set HF_TOKEN to a token of that account.",
          id_, endpoint_, id_);
  require(code != "RevisionNotFound", "{} has no revision '{}'", id_, commit_);
  require(code != "RepoNotFound" && response.status != 401 && response.status != 403,
          "there is no folder '{}', and the hub has no such model or denies access ({}). If it is private or gated, "
          "set HF_TOKEN.",
          id_, reason(response));
  require(!is_transient(response) && (response.status < 400 || response.status == 404),
          "cannot reach {} to download {}: {}. Check the network and any proxy, or give a local folder.", endpoint_,
          id_, reason(response));
}

std::optional<HubRepository::Remote> HubRepository::describe(const std::string& file) {
  if (offline_ || known_absent(file)) return std::nullopt;
  Remote remote{.url = url_of(commit_, file)};
  const HttpResponse response = head(remote.url);
  if (is_transient(response) && fs::exists(snapshot())) {
    fall_back_to_cache(response);
    return std::nullopt;
  }
  refuse_if_denied(response);
  if (response.status == 404) {
    if (response.header("x-error-code") == "EntryNotFound") try_to_write(absence_marker(file), "");
    return std::nullopt;
  }
  remote.etag = response.header(response.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag");
  remote.etag = std::regex_replace(remote.etag.substr(0, 100), std::regex("^W/|\""), "");
  remote.size = number_or(response.header("x-linked-size"),
                          response.redirect.empty() ? number_or(response.header("content-length"), -1) : -1);
  require((is_hex(remote.etag, 40) || is_hex(remote.etag, 64)) && remote.size >= 0,
          "{} answered without a usable ETag and size for {} of {}. Check HF_ENDPOINT and any proxy.", endpoint_, file,
          id_);
  return remote;
}

void HubRepository::download(const std::string& file, const Remote& remote, const fs::path& blob) const {
  const File partial(blob.string() + ".incomplete", File::Mode::kUpdate);
  if (partial.size() > remote.size) partial.truncate();
  int64_t received = partial.size();
  require_space(blob.parent_path(), remote.size - received, file);
  const bool shown = hub_settings::progress_bars() && remote.size > (1 << 20);
  Progress progress(shown ? sink_ : nullptr, fmt::format("downloading {} ({} MB)", file, remote.size / 1000000),
                    static_cast<double>(remote.size), static_cast<double>(received));
  int64_t furthest = received;
  for (int attempt = 0; received < remote.size; ++attempt) {
    bool first_piece = true;
    const auto receive = [&](int64_t status, std::string_view data) {
      if (std::exchange(first_piece, false) && status != 206) received = 0;  // The server ignored the range.
      if (received + std::ssize(data) > remote.size)
        throw RunError(fmt::format("{} is longer than the hub said", file));
      partial.write(received, data.data(), std::ssize(data));
      received += std::ssize(data);
    };
    const HttpResponse response = send({.url = remote.url,
                                        .token = token_for(remote.url),
                                        .timeout = hub_settings::download_timeout(),
                                        .offset = received,
                                        .receive = receive,
                                        .heartbeat = [&] { progress.set(static_cast<double>(received)); }});
    if (received == remote.size) break;
    if (received > furthest) attempt = 0;
    furthest = std::max(furthest, received);
    if (attempt == kRetries || (response.status >= 400 && !is_transient(response))) {
      throw RunError(fmt::format("the download of {} stopped at byte {} of {}: {}. Run again to go on from there.",
                                 file, received, remote.size, reason(response)));
    }
    back_off(attempt, response);
  }
  progress.set(static_cast<double>(received));
  if (remote.etag.size() == 64 && sha256(partial) != remote.etag) {
    fs::remove(partial.path());
    throw RunError(
        fmt::format("{} arrived damaged: its SHA-256 is not the hub's. Run again to download it afresh.", file));
  }
  partial.sync();
  fs::rename(partial.path(), blob);
}

void HubRepository::fetch(const std::string& file) {
  const fs::path link = snapshot() / file;
  if (fs::exists(link)) return;
  const auto remote = describe(file);
  if (!remote) return;
  const fs::path blob = folder_ / "blobs" / remote->etag;
  const fs::path locks = folder_.parent_path() / ".locks" / folder_.filename();
  for (const fs::path& folder : {blob.parent_path(), snapshot(), locks}) fs::create_directories(folder);

  const File lock(locks / (remote->etag + ".lock"), File::Mode::kUpdate);
  std::error_code error;
  fs::permissions(lock.path(), fs::perms::group_write, fs::perm_options::add, error);  // Caches are shared in groups.
  while (!lock.try_lock()) {
    const Progress waiting(sink_, "waiting for another download of " + file, 1);
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
  }
  if (fs::exists(link)) return;
  if (!fs::exists(blob)) download(file, *remote, blob);
  fs::remove(link);  // It may dangle.
  fs::create_symlink(fs::path("../../blobs") / remote->etag, link, error);
  if (error) fs::rename(blob, link);  // A file system without links.
}

}  // namespace palmette::io
