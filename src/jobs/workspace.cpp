#include "jobs/workspace.h"

#include <sys/stat.h>
#include <unistd.h>

#include "core/text.h"

namespace palmette::jobs {
namespace {

constexpr int kStateVersion = 1;
constexpr const char* kState = "state.json";

fs::path resolved(const fs::path& path) {
  const fs::path full = fs::weakly_canonical(fs::absolute(path));
  return full.has_filename() ? full : full.parent_path();
}

fs::path work_folder(const fs::path& output) { return output.string() + ".partial"; }

bool holds(const fs::path& folder, const fs::path& path) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

bool is_mount_point(const fs::path& folder) {
  struct stat own{};
  struct stat parent{};
  return ::stat(folder.c_str(), &own) == 0 && ::stat(folder.parent_path().c_str(), &parent) == 0 &&
         own.st_dev != parent.st_dev;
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

void require_replaceable(const fs::path& output, bool force) {
  if (!fs::exists(output)) return;
  require(fs::is_directory(output), "the output {} exists and is not a folder", output.string());
  require(!fs::exists(output / kLock) || File(output / kLock, File::Mode::kUpdate).try_lock(),
          "another run is using {}", output.string());
  require(force || fs::is_empty(output),
          "the output folder {} already exists. Choose another, or replace it with --force.", output.string());
}

}  // namespace

fs::path checked_output(const fs::path& output, const std::vector<fs::path>& inputs, bool force) {
  require(!output.empty(), "the output folder has no name");
  fs::path target = resolved(output);
  for (const fs::path& input : inputs) {
    require(input.empty() || !fs::exists(input) || !holds(target, resolved(input)),
            "the output folder {} is or holds the input {}. Choose another.", output.string(), input.string());
    require(input.empty() || !fs::exists(input) || !holds(work_folder(target), resolved(input)),
            "{}.partial, where this run would work, holds the input {}. Choose another output.", output.string(),
            input.string());
  }
  for (const fs::path& precious : {fs::current_path(), fs::path(environment("HOME"))}) {
    require(precious.empty() || !holds(target, resolved(precious)),
            "the output folder {} is or holds the working or home folder. Name a new one.", output.string());
  }
  require(!is_mount_point(target),
          "the output {0} is a mount point, which cannot be replaced. Name a folder in it, such as {0}/model.",
          target.string());
  require_replaceable(target, force);
  fs::path parent = target.parent_path();
  while (!fs::exists(parent)) parent = parent.parent_path();
  require(fs::is_directory(parent) && ::access(parent.c_str(), W_OK) == 0,
          "cannot create {}: {} is not a folder that can be written to", output.string(), parent.string());
  return target;
}

Workspace::Workspace(fs::path output, io::Json identity, bool force)
    : output_(std::move(output)), folder_(work_folder(output_)), identity_(std::move(identity)), force_(force) {
  require(!fs::exists(folder_) || fs::exists(folder_ / kLock) || (fs::is_directory(folder_) && fs::is_empty(folder_)),
          "{} is in the way: this run keeps its work under that name. Move it, or choose another output.",
          folder_.string());
  fs::create_directories(folder_);
  require(lock_.emplace(folder_ / kLock, File::Mode::kUpdate).try_lock(), "another run is writing {}",
          output_.string());
  load(force);
  worth_keeping_ = !resumed_.is_null();
  if (worth_keeping_) return;
  fs::remove(folder_ / kState);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    if (entry.path().filename() != kLock) fs::remove_all(entry);
  }
  fs::create_directory(staged());
}

void Workspace::load(bool force) {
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
  require_replaceable(output_, force_);
  if (fs::exists(output_)) {
    fs::remove_all(folder_ / "replaced");
    fs::rename(output_, folder_ / "replaced");
  }
  fs::rename(finished, output_);
  worth_keeping_ = false;
}

}  // namespace palmette::jobs
