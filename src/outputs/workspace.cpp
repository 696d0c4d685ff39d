#include "outputs/workspace.h"

#include <regex>

#include "outputs/provenance.h"

namespace palmette::outputs {
namespace {

constexpr int kStateVersion = 1;
constexpr const char* kState = "state.json";

/// Whether the folder is empty, or holds a lock and nothing but what a job keeps beside that.
bool is_work_folder(const fs::path& folder) {
  static const std::regex kName(
      R"(palmette\.lock|state\.json(\.\d+\.tmp)?|output|narrow|packed|replaced)"
      R"(|(tokens|judged|grams|(emphases|dense|pruned|allocation|rounded)-\d+)\.bin(\.tmp)?)");
  if (!fs::is_directory(folder)) return false;
  const auto is_known = [](const fs::path& entry) { return std::regex_match(entry.filename().string(), kName); };
  return fs::is_empty(folder) ||
         (fs::exists(folder / kLock) && std::all_of(fs::directory_iterator(folder), {}, is_known));
}

/// Names the first setting that differs. Hashes come last, since a changed setting often changes one too.
/// An option that the saved run's version did not have is no difference.
void require_same(const io::Json& saved, const io::Json& wanted) {
  for (const char* part : {"settings", "hashes"}) {
    const io::Json before = io::member(saved, part).flatten();
    const io::Json now = io::member(wanted, part).flatten();
    io::Json keys = before;
    keys.update(now);
    for (const auto& item : keys.items()) {
      const std::string& key = item.key();
      const bool newer_option = key.starts_with("/options/") && !before.contains(key);
      if (newer_option || io::member(before, key) == io::member(now, key)) continue;
      refuse("its '{}' was {} and is now {}", key.substr(key.find('/') + 1), io::excerpt(io::member(before, key)),
             io::excerpt(io::member(now, key)));
    }
  }
}

}  // namespace

Workspace::Workspace(fs::path output, io::Json identity, bool force)
    : output_(std::move(output)), folder_(work_folder(output_)), identity_(std::move(identity)), force_(force) {
  lock();
  load(force);
  worth_keeping_ = !resumed_.is_null();
  if (!worth_keeping_) clear();
}

Workspace::Workspace(fs::path output, bool adopt)
    : output_(std::move(output)), folder_(work_folder(output_)), force_(true), worth_keeping_(adopt) {
  lock();
  if (!adopt) clear();
}

void Workspace::lock() {
  require(!fs::exists(folder_) || is_work_folder(folder_),
          "{} is in the way: this run keeps its work under that name. Move it, or choose another output.",
          folder_.string());
  // What replaces a private output must not be readable while it is made.
  if (fs::create_directories(folder_) && fs::exists(output_))
    fs::permissions(folder_, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove);
  require(lock_.emplace(folder_ / kLock, File::Mode::kUpdate).try_lock(), "another run is using {}", output_.string());
  if (!fs::exists(output_) && fs::exists(folder_ / "replaced") && fs::exists(staged()))
    fs::rename(folder_ / "replaced", output_);  // A job was killed between the two renames of `publish`.
}

void Workspace::clear() const {
  if (is_run(staged())) require_replaceable(staged(), /*force=*/true);
  fs::remove(folder_ / kState);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    if (entry.path().filename() != kLock) fs::remove_all(entry);
  }
  fs::create_directory(staged());
}

void Workspace::load(bool force) {
  require(force || !is_run(staged()),
          "{} holds an unfinished training run. Go on with `train --resume`, or discard it with --force.",
          folder_.string());
  if (!fs::exists(folder_ / kState) || !fs::exists(staged())) return;
  try {
    const io::Json saved = io::read_json(folder_ / kState);
    require(io::member(saved, "format_version") == kStateVersion, "it was written by a newer Palmette");
    require_same(io::member(saved, "identity"), identity_);
    resumed_ = io::member(saved, "state");
  } catch (const InputError& reason) {
    require(force,
            "{} holds an unfinished run that this one cannot continue: {}. Repeat that command, or start afresh with "
            "--force.",
            folder_.string(), reason.what());
  }
}

Workspace::~Workspace() {
  std::error_code ignored;
  if (!worth_keeping_) fs::remove_all(folder_, ignored);
}

void Workspace::checkpoint(const io::Json& state) {
  write_file_atomically(folder_ / kState,
                        io::to_text({{"format_version", kStateVersion}, {"identity", identity_}, {"state", state}}));
  worth_keeping_ = true;
}

fs::path Workspace::fresh_folder(const std::string& name) const {
  fs::remove_all(folder_ / name);
  fs::create_directory(folder_ / name);
  return folder_ / name;
}

void Workspace::publish(const fs::path& finished) {
  require_unused(output_);
  require_replaceable(output_, force_, finished);
  replace_folder(finished, output_, folder_ / "replaced");
  worth_keeping_ = false;
}

}  // namespace palmette::outputs
