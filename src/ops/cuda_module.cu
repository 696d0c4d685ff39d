// The library for CUDA devices: the kernels, torch's CUDA graphs, and NCCL.
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#ifdef USE_C10D_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

#include <array>
#include <map>

#include "backend/cuda/kernels.h"
#include "ops/device_module.h"
#include "palmette/core/error.h"

namespace palmette::ops {
namespace {

/// The default stream cannot be captured. It is always the same other one, since cuBLAS keeps a workspace for each.
c10::cuda::CUDAStream capture_stream(c10::Device device) {
  thread_local std::map<c10::DeviceIndex, c10::cuda::CUDAStream> streams;
  return streams.try_emplace(device.index(), c10::cuda::getStreamFromPool(false, device.index())).first->second;
}

class CudaGraph final : public Graph {
 public:
  CudaGraph(c10::Device device, const std::function<void()>& work) {
    const c10::cuda::CUDAGuard current(device);
    c10::cuda::device_synchronize();
    c10::cuda::CUDACachingAllocator::emptyCache();  // The graph has a pool of its own, and cannot use this memory.
    const c10::cuda::CUDAStreamGuard aside(capture_stream(device));
    graph_.capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);  // Other threads, such as NCCL's, may go on.
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    try {
      graph_.capture_end();
    } catch (const c10::Error& error) {  // Torch's allocators then still believe in the capture, so nothing can go on.
      throw RunError(std::string("a CUDA graph could not be captured; set PALMETTE_GRAPHS=off to do without. ") +
                     error.what_without_backtrace());
    }
    if (failure) std::rethrow_exception(failure);
  }

  void replay() override { graph_.replay(); }

 private:
  at::cuda::CUDAGraph graph_;
};

std::unique_ptr<Graph> capture_graph(c10::Device device, const std::function<void()>& work) {
  return std::make_unique<CudaGraph>(device, work);
}

std::string bus_id(c10::Device device) {
  std::array<char, 32> id{};
  C10_CUDA_CHECK(cudaDeviceGetPCIBusId(id.data(), id.size(), device.index()));
  return id.data();
}

bool groups_products(c10::Device device) {
  int generation = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor, device.index()));
  return generation == 9 || generation == 10;
}

#ifdef USE_C10D_NCCL
c10::intrusive_ptr<c10d::Backend> make_nccl(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                            double timeout) {
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = std::chrono::milliseconds(std::llround(1e3 * timeout));
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, size, options);
}
#else
constexpr decltype(DeviceModule::make_backend) make_nccl = nullptr;
#endif

}  // namespace
}  // namespace palmette::ops

extern "C" const palmette::ops::DeviceModule palmette_device_cuda_module = {
    palmette::gpu::kernels, palmette::ops::capture_graph, palmette::ops::bus_id, palmette::ops::groups_products,
    palmette::ops::make_nccl};
