// What code above ops/ may know of a device. It asks these traits, and never tests which device it has.
#pragma once

#include <ATen/core/Tensor.h>

#include <c10/core/Event.h>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace palmette::ops {

struct DeviceTraits {
  bool main_memory;   ///< Its tensors live in this process's memory, so they count against what is free there.
  bool host_threads;  ///< This process's threads do its work, so small pieces of work gain from running side by side.
  bool queued;  ///< It works through a queue while the host goes on. Reading a result waits for all of that, and few
                ///< large operations beat many small ones.
  int64_t pass_tokens;  ///< About how many tokens a pass needs to keep it busy.
};

DeviceTraits traits_of(c10::Device device);

/// Waits until the device has done all the work that it was given.
void synchronize(c10::Device device);

/// Returns x on the device. Unlike Tensor::to, it does not wait for the device's queue.
at::Tensor upload(const at::Tensor& x, c10::Device device);
at::Tensor upload(const at::Tensor& x, const at::TensorOptions& like);
void upload_into(const at::Tensor& target, const at::Tensor& x);

/// Copies in main memory that a device makes when its queue comes to them, so that the host need not wait. A CPU tensor
/// is its own copy.
class Download {
 public:
  explicit Download(std::vector<at::Tensor> tensors);

  /// Waits for these copies, and not for later work. Any thread may call it, and is then on their device.
  [[nodiscard]] const std::vector<at::Tensor>& get() const;

 private:
  std::vector<at::Tensor> copies_;
  std::optional<c10::Event> done_;
};

/// Returns a device's copy of a CPU tensor that never changes. It is uploaded once, and kept while that tensor lives.
at::Tensor resident(const at::Tensor& constant, c10::Device device);

/// parallel_tasks for work on a device's tensors. Only the CPU's runs on several threads, since a GPU has one queue,
/// and another thread would not use the caller's stream.
void tasks_on(c10::Device device, int64_t count, const std::function<void(int64_t)>& task);

/// The type in which layers pass activations on when they multiply in `product`. The CPU's kernels round for
/// themselves.
at::ScalarType activation_type(const at::Tensor& x, at::ScalarType product);

/// The forms of the CPU's kernels that this processor runs, as a text that differs wherever their speeds would.
std::string kernel_forms();

}  // namespace palmette::ops
