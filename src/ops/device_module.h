// A kind of device may have a library, libpalmette_device_KIND.so, with what ATen does not give. Without one, every
// operation takes its twin, nothing is captured, and collectives pass through main memory.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <functional>
#include <memory>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace palmette::gpu {
struct Kernels;
}

namespace palmette::ops {

/// Work that was captured once, and runs again on the same memory in a single launch.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual void replay() = 0;
};

/// The library's entry points.
struct DeviceModule {
  const gpu::Kernels& (*kernels)();
  /// Records what `work` queues on the device. Its results are there only after a replay.
  std::unique_ptr<Graph> (*capture)(c10::Device device, const std::function<void()>& work);
  /// Tells a machine's devices apart, even where a launcher shows each process one, which all of them call 0.
  std::string (*identity)(c10::Device device);
  /// Whether torch's grouped product has a kernel there. Without one it reads where the groups end.
  bool (*groups_products)(c10::Device device);
  /// Makes c10d's collectives for the device's tensors, with a timeout in seconds. It may be null.
  c10::intrusive_ptr<c10d::Backend> (*make_backend)(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                                    double timeout);
};

/// Returns the library of a device, or null.
const DeviceModule* module_of(c10::Device device);

}  // namespace palmette::ops
