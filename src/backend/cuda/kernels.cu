// The kernels on CUDA. This is the thin layer on which they are written; the tests give the same names to the host.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "backend/cuda/kernels.h"

#define PALMETTE_DEVICE __device__ __forceinline__
#define PALMETTE_KERNEL __global__

namespace palmette::gpu {
namespace {

constexpr unsigned kAllLanes = 0xFFFFFFFF;

PALMETTE_DEVICE int thread_index() { return threadIdx.x; }
PALMETTE_DEVICE int thread_count() { return blockDim.x; }
PALMETTE_DEVICE int64_t block_across() { return blockIdx.x; }
PALMETTE_DEVICE int64_t block_down() { return blockIdx.y; }

PALMETTE_DEVICE void sync_block() { __syncthreads(); }
PALMETTE_DEVICE void sync_warp() { __syncwarp(); }
PALMETTE_DEVICE uint32_t vote(bool yes) { return __ballot_sync(kAllLanes, yes); }
PALMETTE_DEVICE void atomic_add(int& sum, int term) { atomicAdd(&sum, term); }

template <class T>
PALMETTE_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

/// The block's shared memory, from a byte on.
template <class T>
PALMETTE_DEVICE T* shared_memory(int64_t offset = 0) {
  extern __shared__ __align__(kAlignment) char memory[];
  return reinterpret_cast<T*>(memory + offset);
}

template <class T>
PALMETTE_DEVICE T& element(const Buffer& buffer, int64_t index) {
  return static_cast<T*>(buffer.data)[index];
}

PALMETTE_DEVICE int count_bits(uint32_t word) { return __popc(word); }
/// The sum plus the products of four pairs of signed bytes.
PALMETTE_DEVICE int dot_of_bytes(uint32_t a, uint32_t b, int sum) {
  return __dp4a(static_cast<int>(a), static_cast<int>(b), sum);
}

PALMETTE_DEVICE uint32_t bits_of(float x) { return __float_as_uint(x); }
PALMETTE_DEVICE float float_of(uint32_t bits) { return __uint_as_float(bits); }
PALMETTE_DEVICE float float_of_half(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
PALMETTE_DEVICE uint16_t half_of(float x) { return __half_as_ushort(__float2half_rn(x)); }
PALMETTE_DEVICE uint16_t bfloat16_of(float x) { return __bfloat16_as_ushort(__float2bfloat16_rn(x)); }
PALMETTE_DEVICE float exponential(float x) { return __expf(x); }

void require_success(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

int64_t shared_bytes(int device) {
  int bytes = 0;
  require_success(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  return bytes;
}

/// The caller has made the device current in torch's copy of the runtime, and this library has its own.
template <class Task, class... Rest>
void launch(void (*kernel)(Task, Rest...), const Queue& queue, const Grid& grid, const Task& task, Rest... rest) {
  constexpr int64_t kUsualSharedBytes = 48 << 10;
  require_success(cudaSetDevice(queue.device));
  if (grid.shared_bytes > kUsualSharedBytes) {
    require_success(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         static_cast<int>(shared_bytes(queue.device))));
  }
  const dim3 blocks(static_cast<unsigned>(grid.across), static_cast<unsigned>(grid.down));
  kernel<<<blocks, grid.threads, grid.shared_bytes, static_cast<cudaStream_t>(queue.stream)>>>(task, rest...);
  require_success(cudaGetLastError());
}

}  // namespace
}  // namespace palmette::gpu

#include "backend/cuda/table-inl.h"
