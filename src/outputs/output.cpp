#include "outputs/output.h"

#include <fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/permissions.h"
#include "core/require.h"
#include "core/text.h"
#include "outputs/provenance.h"

namespace palmette::outputs {
namespace {

bool holds(const fs::path& folder, const fs::path& path) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

bool is_mount_point(const fs::path& folder) {
  struct stat own{};
  struct stat parent{};
  return ::stat(folder.c_str(), &own) == 0 && ::stat(folder.parent_path().c_str(), &parent) == 0 &&
         own.st_dev != parent.st_dev;
}

/// The inputs that exist, and the links in those that are folders.
std::vector<fs::path> with_links(const std::vector<fs::path>& inputs) {
  std::vector<fs::path> all;
  std::error_code unreadable;
  for (const fs::path& input : inputs) {
    if (fs::exists(input, unreadable)) all.push_back(input);
    for (const fs::directory_entry& entry : fs::directory_iterator(input, unreadable)) {
      if (entry.is_symlink() && entry.exists(unreadable)) all.push_back(entry);
    }
  }
  return all;
}

void require_creatable(const fs::path& target, const std::string& name) {
  require(!target.empty(), "the output '{}' is no path that can be written to", name);
  fs::path parent = target.parent_path();
  while (!fs::exists(parent)) parent = parent.parent_path();
  require(fs::is_directory(parent) && ::access(parent.c_str(), W_OK) == 0,
          "cannot create {}: {} is not a folder that can be written to", name, parent.string());
}

}  // namespace

fs::path resolved(const fs::path& path) {
  std::error_code no_path;  // A pipe has none.
  fs::path full = fs::weakly_canonical(fs::absolute(path), no_path);
  if (fs::is_symlink(full, no_path)) return resolved(full.parent_path() / fs::read_symlink(full));  // It dangles.
  return full.has_filename() ? full : full.parent_path();
}

void require_apart(const fs::path& output, const std::vector<fs::path>& inputs) {
  const fs::path target = resolved(output);
  for (const fs::path& input : with_links(inputs)) {
    std::error_code absent;
    const fs::path source = resolved(input);
    require(!holds(target, source) && !fs::equivalent(target, input, absent),
            "the output {} is or holds the input {}. Choose another.", output.string(), input.string());
    require(!holds(work_folder(target), source),
            "{}.partial, where this run would work, holds the input {}. Choose another output.", output.string(),
            input.string());
  }
}

void require_unused(const fs::path& folder) {
  require(!fs::exists(folder / kLock) || File(folder / kLock, File::Mode::kUpdate).try_lock(),
          "another run is using {}", folder.string());
}

fs::path located_folder(const fs::path& output, const std::vector<fs::path>& inputs) {
  require(!output.empty(), "the output folder has no name");
  fs::path target = resolved(output);
  require_creatable(target, output);
  require_apart(output, inputs);
  for (const fs::path& precious : {fs::current_path(), fs::path(environment("HOME"))}) {
    require(precious.empty() || !holds(target, resolved(precious)),
            "the output folder {} is or holds the working or home folder. Name a new one.", output.string());
  }
  require(!is_mount_point(target),
          "the output {0} is a mount point, which cannot be replaced. Name a folder in it, such as {0}/model.",
          target.string());
  require(!fs::exists(target) || fs::is_directory(target), "the output {} exists and is not a folder", output.string());
  require_unused(target);
  require_unused(work_folder(target));
  return target;
}

void require_replaceable(const fs::path& folder, bool force, const fs::path& replacement) {
  if (!fs::exists(folder) || fs::is_empty(folder)) return;
  const std::vector<fs::path> foreign = foreign_files(folder, replacement);
  const std::vector<std::string> names(foreign.begin(), foreign.end());
  require(names.empty(),
          "the output folder {} already exists, and holds files that Palmette did not write as part of it, or that "
          "have changed "
          "since, such as {}. Those are never replaced: choose another folder, or move them.",
          folder.string(), fmt::join(names, ", "));
  require(force, "the output folder {} already exists. Choose another, or replace it with --force.", folder.string());
}

fs::path checked_output(const fs::path& output, const std::vector<fs::path>& inputs, bool force) {
  fs::path target = located_folder(output, inputs);
  require_no_run(target);
  require_replaceable(target, force, inputs.empty() ? fs::path() : inputs[0]);
  return target;
}

void require_no_run(const fs::path& folder) {
  require(!is_run(folder), "the output folder {} holds a training run, which only `train` replaces. Choose another.",
          folder.string());
}

void replace_folder(const fs::path& finished, const fs::path& output, const fs::path& aside) {
  stamp_folder(finished);
  if (!fs::exists(output)) return move_into_place(finished, output);
  const std::vector<fs::path> entries(fs::recursive_directory_iterator(finished), {});
  for (const fs::path& entry : entries) inherit_permissions(output / entry.lexically_relative(finished), entry);
  fs::remove_all(aside);
  fs::rename(output, aside);
  try {
    inherit_permissions(aside, finished);
    move_into_place(finished, output);
  } catch (...) {
    fs::rename(aside, output);
    throw;
  }
}

OutputFile::OutputFile(const fs::path& output, std::string kind, const std::vector<fs::path>& inputs, bool force,
                       Recognizer is_such)
    : name_(output), kind_(std::move(kind)), path_(resolved(output)), force_(force), is_such_(std::move(is_such)) {
  require(!fs::is_directory(output) && output.has_filename(), "the output {} is a folder. Name a file in it.", name_);
  require(!fs::exists(output) || fs::is_regular_file(output), "the output {} is a device or a pipe. Name a file.",
          name_);
  require_creatable(path_, name_);
  require_apart(output, inputs);
  require_free();
}

void OutputFile::require_free() const {
  if (!fs::exists(path_)) return;
  const Stamp stamp = fs::is_empty(path_) ? Stamp::kUnchanged : stamp_of(path_, kind_);
  require(stamp != Stamp::kChanged,
          "{} already exists, and has changed since Palmette wrote it. Choose another output, or move it.", name_);
  require(stamp == Stamp::kUnchanged || (stamp == Stamp::kNone && is_such_(path_)),
          "{} already exists, and is no {} of Palmette's, so it is never replaced. Choose another, or move it.", name_,
          kind_);
  require(force_, "{} already exists. Choose another, or replace it with --force.", name_);
}

void OutputFile::write(std::string_view contents) const {
  require_free();
  fs::create_directories(path_.parent_path());
  write_file_atomically(path_, contents);
  stamp_file(path_, kind_);
}

void OutputFile::take(const fs::path& finished) const {
  require_free();

  move_into_place(finished, path_);
  stamp_file(path_, kind_);
}

void OutputFile::remove() const {
  require_free();
  fs::remove(path_);
}

}  // namespace palmette::outputs
