// The simulated device's tensors, and the CPU tensors that stand in for them within an operation.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace palmette::simulated {

inline constexpr auto kDevice = c10::DeviceType::PrivateUse1;

/// One allocation.
struct Memory {
  Memory(c10::Storage storage, int index);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  c10::Storage host;
  int device;
  int64_t bytes;
  std::shared_ptr<bool> is_graphs;  ///< It was allocated during a capture. A graph also watches this pointer expire.
};

int64_t used_bytes(int device);

/// Gives a device the memory of a CPU storage.
c10::DataPtr adopted(const c10::Storage& host, int device);
c10::Storage storage_around(const c10::Storage& host, int device);
const Memory& memory_of(const c10::Storage& storage);

/// A tensor with the layout of `like` in another storage, on that storage's device.
at::Tensor laid_over(const c10::Storage& storage, const at::Tensor& like);
inline at::Tensor stand_in(const at::Tensor& x) { return laid_over(memory_of(x.storage()).host, x); }

bool is_pinned(const at::Tensor& x);

/// These tell the graph that is being captured, if there is one, and return whether there is.
bool note_allocation(const c10::Storage& host, int device);
bool note_use(const Memory& memory);

/// Spoils the target of a copy that the host has not waited for, until some thread does.
void hold_back(const at::Tensor& downloaded);
void finish_downloads();

/// Counts a wait, which no graph can hold.
void wait_for_device(const std::string& reason);

}  // namespace palmette::simulated
