// Choosing a device, and checking how much memory is free.
#pragma once

#include <c10/core/DeviceGuard.h>

#include <string>

namespace palmette {

/// Returns the device "cpu", "cuda" or "cuda:N", if this build of torch and this machine have it. "cuda" is the current
/// GPU, except that the ranks of one machine take its GPUs in turn. The tests add a kind of device through its library.
c10::Device usable_device(const std::string& name, int local_rank = -1);

/// The device of a job, which is the current one while this lives.
class CurrentDevice {
 public:
  explicit CurrentDevice(const std::string& name, int local_rank = -1)
      : device(usable_device(name, local_rank)), guard_(device) {}

  const c10::Device device;

 private:
  c10::DeviceGuard guard_;
};

/// The bytes of main memory that are free, or the limit of this process's container or job if that is less.
int64_t available_memory();

/// The bytes that are free on a device. What torch's allocator holds there without using it counts as free.
int64_t available_memory(c10::Device device);

/// Refuses a `demand`, named by its flags, for more memory than the device has free.
void require_memory(double bytes, c10::Device device, const std::string& demand, const std::string& remedy);

/// What this process has in memory, and the most that it has had.
int64_t resident_memory();
int64_t peak_memory();
/// Returns the heap's free pages to the system. Large tensors are mapped afresh, so they could not reuse them.
void trim_memory();

}  // namespace palmette
