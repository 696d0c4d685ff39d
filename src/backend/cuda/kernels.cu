// The kernels on CUDA. This is the thin layer on which they are written; the tests give the same names to the host.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "backend/cuda/kernels.h"

#define PALMETTE_DEVICE __device__ __forceinline__
#define PALMETTE_KERNEL __global__
/// A kernel whose registers leave room for two blocks of so many threads on a processor.
#define PALMETTE_HALF_KERNEL(threads) __global__ __launch_bounds__(threads, 2)
/// An argument that is indexed where it lies.
#define PALMETTE_CONSTANT const __grid_constant__

namespace palmette::gpu {
namespace {

constexpr unsigned kAllLanes = 0xFFFFFFFF;

PALMETTE_DEVICE int thread_index() { return threadIdx.x; }
PALMETTE_DEVICE int thread_count() { return blockDim.x; }
PALMETTE_DEVICE int64_t block_across() { return blockIdx.x; }
PALMETTE_DEVICE int64_t block_down() { return blockIdx.y; }

PALMETTE_DEVICE void sync_block() { __syncthreads(); }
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
  __builtin_assume(__isGlobal(buffer.data));
  return static_cast<T*>(buffer.data)[index];
}

/// Asks for some bytes of a buffer to be brought into the L2 cache. One thread calls it. Before Hopper it does nothing.
PALMETTE_DEVICE void prefetch(const Buffer& buffer, int64_t begin, int64_t bytes) {
#if __CUDA_ARCH__ >= 900
  if (bytes < kAlignment) return;
  asm volatile(
      "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<char*>(buffer.data) + (begin & -kAlignment)),
      "r"(static_cast<int>(bytes & -kAlignment)));
#endif
}

/// From Hopper on, an early kernel may start once all the blocks before it have allowed that. Until it has waited for
/// them, it must write nothing, and read nothing that they write.
PALMETTE_DEVICE void allow_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

PALMETTE_DEVICE void wait_for_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

PALMETTE_DEVICE int count_bits(uint32_t word) { return __popc(word); }
/// x modulo a cycle, if it is less than twice that.
PALMETTE_DEVICE uint32_t wrapped(uint32_t x, uint32_t cycle) { return __viaddmin_u32(x, -cycle, x); }
/// The sum plus the products of four pairs of bytes.
PALMETTE_DEVICE uint32_t dot_of_bytes(uint32_t a, uint32_t b, uint32_t sum) { return __dp4a(a, b, sum); }
/// Four of the eight bytes of two words, whose numbers are the low three bits of the selector's first nibbles.
PALMETTE_DEVICE uint32_t chosen_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

/// A warp's c [16, 8] += a [16, 32] b [32, 8] in signed bytes. Lane 4 g + t has the four bytes from 4 t and then those
/// from 16 + 4 t: of column g of b, and of the rows g and g + 8 of a in turn. Of c it has the columns 2 t and 2 t + 1,
/// of row g and then of row g + 8.
PALMETTE_DEVICE void multiply_bytes(const uint32_t* a, const uint32_t* b, int* c) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

PALMETTE_DEVICE uint32_t bits_of(float x) { return __float_as_uint(x); }
PALMETTE_DEVICE float float_of(uint32_t bits) { return __uint_as_float(bits); }
PALMETTE_DEVICE float float_of_half(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
PALMETTE_DEVICE uint16_t half_of(float x) { return __half_as_ushort(__float2half_rn(x)); }
PALMETTE_DEVICE uint16_t bfloat16_of(float x) { return __bfloat16_as_ushort(__float2bfloat16_rn(x)); }
PALMETTE_DEVICE float exponential(float x) { return __expf(x); }
PALMETTE_DEVICE float reciprocal(float x) { return __fdividef(1, x); }
PALMETTE_DEVICE float inverse_root(float x) { return rsqrtf(x); }

void require_success(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

int attribute_of(int device, cudaDeviceAttr attribute) {
  int value = 0;
  require_success(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

int64_t shared_bytes(int device) { return attribute_of(device, cudaDevAttrMaxSharedMemoryPerBlockOptin); }
int processors(int device) { return attribute_of(device, cudaDevAttrMultiProcessorCount); }

/// Whether a kernel was compiled with its wait, and a graph can hold such a launch.
template <class Kernel>
bool can_start_early(Kernel kernel) {
  cudaFuncAttributes compiled{};
  int driver = 0;
  require_success(cudaFuncGetAttributes(&compiled, kernel));
  require_success(cudaDriverGetVersion(&driver));
  return compiled.ptxVersion >= 90 && std::min(driver, CUDART_VERSION) >= 12030;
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
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = {static_cast<unsigned>(grid.across), static_cast<unsigned>(grid.down)},
                                  .blockDim = {static_cast<unsigned>(grid.threads)},
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(queue.stream),
                                  .attrs = &early,
                                  .numAttrs = grid.early && can_start_early(kernel) ? 1U : 0U};
  require_success(cudaLaunchKernelEx(&config, kernel, task, rest...));
}

}  // namespace
}  // namespace palmette::gpu

#include "backend/cuda/table-inl.h"
