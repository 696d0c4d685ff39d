#include "ops/device.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <map>
#include <mutex>

#include "backend/cpu/gemm.h"
#include "backend/cpu/panels.h"
#include "ops/parallel.h"

namespace palmette::ops {

DeviceTraits traits_of(c10::Device device) {
  const bool host = device.is_cpu();
  return {.main_memory = host, .host_threads = host, .queued = !host, .pass_tokens = host ? 2048 : 16384};
}

void synchronize(c10::Device device) {
  if (!device.is_cpu() && !device.is_meta())
    c10::impl::getDeviceGuardImpl(device.type())->synchronizeDevice(device.index());
}

at::Tensor upload(const at::Tensor& x, c10::Device device) {
  if (!x.is_cpu() || device.is_cpu() || device.is_meta()) return x.to(device);
  at::Tensor target = at::empty(x.sizes(), x.options().device(device));
  upload_into(target, x);
  return target;
}

at::Tensor upload(const at::Tensor& x, const at::TensorOptions& like) {
  return upload(x.to(like.dtype()), like.device());
}

void upload_into(const at::Tensor& target, const at::Tensor& x) {
  target.copy_(at::empty(x.sizes(), target.options().device(at::kCPU).pinned_memory(true)).copy_(x),
               /*non_blocking=*/true);
}

Download::Download(std::vector<at::Tensor> tensors) : copies_(std::move(tensors)) {
  std::optional<c10::Device> device;
  for (at::Tensor& x : copies_) {
    if (x.is_cpu()) continue;
    device = x.device();
    x = at::empty(x.sizes(), x.options().device(at::kCPU).pinned_memory(true)).copy_(x.detach(), /*non_blocking=*/true);
  }
  if (device) done_.emplace(device->type()).record(c10::impl::getDeviceGuardImpl(device->type())->getStream(*device));
}

const std::vector<at::Tensor>& Download::get() const {
  if (done_) {
    // Ending the event goes back to the thread's device, and would otherwise open a context on the first one.
    c10::impl::getDeviceGuardImpl(done_->device_type())->setDevice(done_->device());
    done_->synchronize();
  }
  return copies_;
}

at::Tensor resident(const at::Tensor& constant, c10::Device device) {
  if (device.is_cpu()) return constant;
  struct Copy {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> original;  // It also keeps the address unique.
    at::Tensor tensor;
  };
  static std::mutex mutex;
  static auto& copies = *new std::map<std::pair<const void*, std::string>, Copy>();  // At exit the device may be gone.
  const std::scoped_lock lock(mutex);
  const std::pair<const void*, std::string> key(constant.unsafeGetTensorImpl(), device.str());
  if (const auto found = copies.find(key); found != copies.end()) return found->second.tensor;
  std::erase_if(copies, [](const auto& entry) { return entry.second.original.expired(); });
  const c10::InferenceMode plain(false);
  return copies.emplace(key, Copy{decltype(Copy::original)(constant.getIntrusivePtr()), constant.to(device)})
      .first->second.tensor;
}

void tasks_on(c10::Device device, int64_t count, const std::function<void(int64_t)>& task) {
  if (traits_of(device).host_threads) return parallel_tasks(count, task);
  for (int64_t i = 0; i < count; ++i) task(i);
}

at::ScalarType activation_type(const at::Tensor& x, at::ScalarType product) {
  return x.is_cpu() ? x.scalar_type() : product;
}

std::string kernel_forms() {
  return fmt::format("panels of {}{}{}", kernels::packed_strip(), kernels::spreads_bytes_natively() ? ", VBMI2" : "",
                     kernels::bfloat16_products() != kernels::Bfloat16::kNone ? ", bfloat16" : "");
}

}  // namespace palmette::ops
