#include "core/device.h"

#include <ATen/Context.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <dlfcn.h>
#include <malloc.h>
#include <sys/resource.h>

#include <fstream>
#include <mutex>
#include <regex>
#include <utility>

#include "core/module.h"
#include "core/require.h"

namespace palmette {
namespace {

std::optional<int64_t> bytes_in(const char* path, std::string_view label) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    if (int64_t kilobytes = 0; word == label && file >> kilobytes) return kilobytes << 10;
  }
  return std::nullopt;
}

/// cuDNN compiles its attention with NVRTC, which opens its built-in functions by their bare name. PyPI's torch has
/// them in a package beside it, where only `import torch` would look.
void load_nvrtc_builtins() {
  Dl_info torch{};
  ::dladdr(reinterpret_cast<const void*>(&at::globalContext), &torch);
  const std::filesystem::path packages = std::filesystem::path(torch.dli_fname).parent_path() / "../../nvidia";
  std::error_code absent;
  for (const auto& file : std::filesystem::recursive_directory_iterator(packages, absent)) {
    if (file.path().filename().string().starts_with("libnvrtc-builtins.so")) ::dlopen(file.path().c_str(), RTLD_LAZY);
  }
}

}  // namespace

c10::Device usable_device(const std::string& name, int local_rank) {
  if (name == "cpu") return c10::kCPU;
  std::smatch parts;
  const bool known =
      name.size() < 20 && std::regex_match(name, parts, std::regex("([a-z]+)(:(0|[1-9][0-9]?))?")) &&
      (parts[1] == "cuda" || load_module("device_" + parts.str(1), "the torch that it was built with") != nullptr);
  require(known, "unknown device '{}'. Use cpu, cuda or cuda:N.", name);
  const c10::Device device(name);
  if (static std::once_flag once; device.is_cuda()) std::call_once(once, load_nvrtc_builtins);
  require(c10::impl::hasDeviceGuardImpl(device.type()),
          "the device '{}' is not available: this torch was built without CUDA", name);
  const int count = static_cast<unsigned char>(c10::impl::getDeviceGuardImpl(device.type())->deviceCount());
  require(count > 0, "the device '{}' is not available: torch finds no GPU, or no driver that is new enough for it",
          name);
  require(device.index() < count, "the device '{}' is not available: there are {}, numbered from 0", name, count);
  at::globalContext().lazyInitDevice(device.type());
  if (device.has_index()) return device;
  if (local_rank < 0) return c10::impl::getDeviceGuardImpl(device.type())->getDevice();
  return {device.type(), static_cast<c10::DeviceIndex>(local_rank % count)};
}

void trim_memory() { ::malloc_trim(0); }

int64_t resident_memory() { return bytes_in("/proc/self/status", "VmRSS:").value_or(0); }

int64_t peak_memory() { return bytes_in("/proc/self/status", "VmHWM:").value_or(0); }

int64_t available_memory() {
  int64_t bytes = bytes_in("/proc/meminfo", "MemAvailable:").value_or(INT64_MAX);
  for (const auto& [resource, used] : {std::pair(RLIMIT_AS, "VmSize:"), {RLIMIT_DATA, "VmData:"}}) {
    if (rlimit limit{}; ::getrlimit(resource, &limit) == 0 && std::cmp_less(limit.rlim_cur, INT64_MAX))
      bytes = std::min(bytes, std::max<int64_t>(0, static_cast<int64_t>(limit.rlim_cur) -
                                                       bytes_in("/proc/self/status", used).value_or(0)));
  }
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // "0::PATH" in version 2, "N:memory:PATH" in version 1.
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos) continue;
    for (std::string group = line.substr(line.find('/')) + "/"; !group.empty();) {
      group.resize(group.rfind('/'));
      std::ifstream file(unified ? "/sys/fs/cgroup" + group + "/memory.max"
                                 : "/sys/fs/cgroup/memory" + group + "/memory.limit_in_bytes");
      if (int64_t limit = 0; file >> limit) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

int64_t available_memory(c10::Device device) {
  if (device.is_cpu()) return available_memory();
  auto* allocator = device.is_meta() ? nullptr : dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()));
  if (allocator == nullptr) return INT64_MAX;
  const auto stats = allocator->getDeviceStats(device.index());
  return static_cast<int64_t>(allocator->getMemoryInfo(device.index()).first) + stats.reserved_bytes[0].current -
         stats.allocated_bytes[0].current;
}

void require_memory(double bytes, c10::Device device, const std::string& demand, const std::string& remedy) {
  const auto available = static_cast<double>(available_memory(device));
  require(bytes <= available, "{} would take {:.4g} GB of memory{}, and {:.3g} GB are free. {}", demand, bytes / 1e9,
          device.is_cpu() ? "" : " on " + device.str(), available / 1e9, remedy);
}

}  // namespace palmette
