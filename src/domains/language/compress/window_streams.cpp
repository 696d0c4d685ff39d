#include "domains/language/compress/window_streams.h"

#include "core/device.h"
#include "ops/device.h"

namespace palmette::language {

WindowStreams::WindowStreams(int64_t windows, std::vector<int64_t> shape, at::Device device)
    : windows_(windows), shape_(std::move(shape)), device_(device) {}

io::WindowFile WindowStreams::open(const fs::path& path, File::Mode mode) const {
  return {File(path, mode), shape_, at::device(device_).dtype(at::kFloat)};
}

at::Tensor WindowStreams::room() const {
  const int64_t floats = c10::multiply_integers(shape_), bytes = windows_ * floats * int64_t{sizeof(float)};
  // Four streams then leave more than half of the memory to the solvers.
  if (ops::traits_of(device_).main_memory || bytes > available_memory(device_) / 8) return {};
  return at::empty({windows_, floats}, at::device(device_).dtype(at::kFloat)).unflatten(1, shape_);
}

at::Tensor WindowStreams::read(const fs::path& path, int64_t window) {
  if (!resident_.contains(path)) {  // An earlier run wrote it.
    const at::Tensor& all = resident_[path] = room();
    for (int64_t i = 0; all.defined() && i < windows_; ++i) all[i].copy_(open(path, File::Mode::kRead).read(i));
  }
  const at::Tensor& all = resident_[path];
  return all.defined() ? all[window] : open(path, File::Mode::kRead).read(window);
}

void WindowStreams::write(const fs::path& path, const std::function<at::Tensor(int64_t)>& make) {
  remove(path);
  if (const at::Tensor all = resident_[path] = room(); all.defined()) {
    for (int64_t i = 0; i < windows_; ++i) all[i].copy_(make(i));
    unsaved_.insert(path);
  } else {
    write_file(path, make);
  }
}

void WindowStreams::write_file(const fs::path& path, const std::function<at::Tensor(int64_t)>& make) const {
  const io::WindowFile file = open(path, File::Mode::kReplace);
  for (int64_t i = 0; i < windows_; ++i) file.write(i, make(i));
  file.sync();
}

void WindowStreams::save() {
  for (const fs::path& path : std::exchange(unsaved_, {}))
    write_file(path, [here = resident_.at(path).cpu()](int64_t i) { return here[i]; });
}

void WindowStreams::release(const fs::path& path) {
  resident_.erase(path);
  unsaved_.erase(path);
}

void WindowStreams::remove(const fs::path& path) {
  release(path);
  fs::remove(path);
}

}  // namespace palmette::language
