// The device's allocators, and what else torch asks of a kind of device.
#include "simulated/memory.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>

#include <mutex>
#include <thread>
#include "simulated/simulated.h"

namespace palmette::simulated {
namespace {

thread_local int current_index = 0;
std::array<std::atomic<int64_t>, 2> bytes_in_use;

std::mutex downloads_mutex;
std::vector<std::pair<at::Tensor, std::string>> downloads;

int64_t capacity() {
  static const char* const kGiven = std::getenv("PALMETTE_SIMULATED_MEMORY");
  return kGiven != nullptr ? std::stoll(kGiven) : int64_t{8} << 30;
}

c10::Storage host_storage(size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), true};
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override { return adopted(host_storage(bytes), current_index); }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "no lazy copies");
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*device*/) override { return {}; }
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
  void resetPeakStats(c10::DeviceIndex /*device*/) override {}
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    return {std::max<int64_t>(0, capacity() - bytes_in_use.at(device)), capacity()};
  }
} device_allocator;

void free_pinned(void* data) { std::free(data); }

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* const data = std::malloc(bytes);
    return {data, data, free_pinned, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} pinned_allocator;

/// Each device has one stream, and all its work is done at once.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  [[nodiscard]] c10::DeviceType type() const override { return kDevice; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  [[nodiscard]] c10::Device getDevice() const override {
    return {kDevice, static_cast<c10::DeviceIndex>(current_index)};
  }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < deviceCount(), "there is no device ", device);
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_index = static_cast<unsigned char>(device.index());
  }
  [[nodiscard]] c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  [[nodiscard]] void* getStreamNativeHandle(c10::Stream /*stream*/) const override { return nullptr; }
  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new std::thread::id(std::this_thread::get_id());
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<std::thread::id*>(event);
  }
  /// Only the thread that fills the queue is held up by waiting.
  void synchronizeEvent(void* event) const override {
    *static_cast<std::thread::id*>(event) == std::this_thread::get_id() ? wait_for_device("an event")
                                                                        : finish_downloads();
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
  void synchronizeStream(const c10::Stream& /*stream*/) const override { wait_for_device("synchronizing"); }
  void synchronizeDevice(c10::DeviceIndex /*device*/) const override { wait_for_device("synchronizing"); }
} guard;

struct Hooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
} hooks;

const bool kRegistered = [] {
  c10::register_privateuse1_backend("simulated");
  c10::SetAllocator(kDevice, &device_allocator);
  const c10::impl::DeviceGuardImplRegistrar registrar(kDevice, &guard);
  at::RegisterPrivateUse1HooksInterface(&hooks);
  return true;
}();

int64_t* mapped_counters() {
  static std::array<int64_t, kCounters> own;
  const char* path = std::getenv("PALMETTE_SIMULATED_COUNTS");
  if (path == nullptr) return own.data();
  const int file = ::open(path, O_RDWR | O_CLOEXEC);
  TORCH_CHECK(file >= 0 && ::ftruncate(file, sizeof own) == 0, "cannot open ", path);
  return static_cast<int64_t*>(::mmap(nullptr, sizeof own, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
}

}  // namespace

void count(Counter counter, int64_t amount) {
  static int64_t* const kShared = mapped_counters();
  std::atomic_ref(kShared[counter]) += amount;
}

int current_device() { return current_index; }

Memory::Memory(c10::Storage storage, int index)
    : host(std::move(storage)),
      device(index),
      bytes(static_cast<int64_t>(host.nbytes())),
      is_graphs(std::make_shared<bool>(note_allocation(host, index))) {
  TORCH_CHECK_WITH(OutOfMemoryError, bytes_in_use.at(device) + bytes <= capacity(),
                   "the simulated device is out of memory");
  bytes_in_use.at(device) += bytes;
}

int64_t used_bytes(int device) { return bytes_in_use.at(device); }

Memory::~Memory() { bytes_in_use[device] -= bytes; }

c10::DataPtr adopted(const c10::Storage& host, int device) {
  const uintptr_t address = host.nbytes() > 0 ? reinterpret_cast<uintptr_t>(host.data()) | tag_of(device) : 0;
  return {std::bit_cast<void*>(address),
          new Memory(host, device),
          [](void* memory) { delete static_cast<Memory*>(memory); },
          {kDevice, static_cast<c10::DeviceIndex>(device)}};
}

c10::Storage storage_around(const c10::Storage& host, int device) {
  return {c10::Storage::use_byte_size_t(), host.nbytes(), adopted(host, device), &device_allocator, true};
}

const Memory& memory_of(const c10::Storage& storage) {
  return *static_cast<const Memory*>(storage.data_ptr().get_context());
}

at::Tensor laid_over(const c10::Storage& storage, const at::Tensor& like) {
  const c10::DispatchKeySet keys(storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::PrivateUse1);
  at::Tensor x = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys, like.dtype());
  x.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  x._set_conj(like.is_conj());
  x._set_neg(like.is_neg());
  return x;
}

void hold_back(const at::Tensor& downloaded) {
  const std::scoped_lock lock(downloads_mutex);
  downloads.emplace_back(downloaded, std::string(static_cast<const char*>(downloaded.data_ptr()), downloaded.nbytes()));
  std::memset(downloaded.data_ptr(), 0xFF, downloaded.nbytes());
}

void finish_downloads() {
  const std::scoped_lock lock(downloads_mutex);
  for (const auto& [target, bytes] : std::exchange(downloads, {}))
    std::ranges::copy(bytes, static_cast<char*>(target.data_ptr()));
}

bool is_pinned(const at::Tensor& x) { return x.storage().data_ptr().get_deleter() == free_pinned; }

}  // namespace palmette::simulated
