// The CUDA kernels on the host: the thin layer of backend/cuda/kernels.cu, with a block's threads as fibres. It checks
// the device, bounds and alignment of every access to a buffer, that none writes past the shared memory, and that every
// thread comes to every barrier.
#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.

#include <c10/util/BFloat16.h>
#include <c10/util/Exception.h>
#include <c10/util/Half.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <csetjmp>
#include <cstdio>
#include <cstring>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "backend/cuda/kernels.h"
#include "simulated/simulated.h"

#define PALMETTE_DEVICE inline
#define PALMETTE_KERNEL
#define PALMETTE_HALF_KERNEL(threads)
#define PALMETTE_CONSTANT const

namespace palmette::gpu {
namespace {

constexpr int kMostThreads = 1024;

/// An exception cannot leave a fibre, so a fault ends the process as one on a GPU ends its context.
void require_of_kernel(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "a kernel %s\n", fault);
  std::abort();
}

/// The threads of one block. A fibre runs until its thread waits, and takes on another thread when that one ends.
class Block {
 public:
  void run(int on_device, const Grid& shape, int64_t x, int64_t y, const std::function<void()>& kernel) {
    std::tie(device, threads, across, down, kernel_) = std::tuple(on_device, shape.threads, x, y, &kernel);
    const auto chunks = static_cast<size_t>((shape.shared_bytes + kAlignment - 1) / kAlignment);
    shared.assign(chunks + 8, kUnwritten);
    started_ = ended_ = 0;
    barriers_ = {};
    for (size_t used = 0; started_ < threads; ++used) {
      if (used == fibres_.size()) add_fibre();
      resume(*fibres_[used]);
    }
    while (ended_ < threads) {
      bool moved = false;
      for (Fibre* fibre : std::exchange(waiting_, {})) {
        const bool free = fibre->barrier->round != fibre->round;
        free ? resume(*fibre) : waiting_.push_back(fibre);
        moved |= free;
      }
      require_of_kernel(moved, "has threads that wait for one that never comes");
    }
    require_of_kernel(std::ranges::all_of(std::span(shared).subspan(chunks),
                                          [](const Chunk& c) { return c.words == kUnwritten.words; }),
                      "writes past its shared memory");
  }

  void sync_block() { wait(barriers_.back(), threads); }
  void sync_warp() { wait(barriers_.at(thread / kWarp), kWarp); }

  /// Returns the words that the warp's lanes have given. They last until the exchange after the next.
  const uint32_t* exchanged(uint32_t word) {
    uint32_t* const words = &words_.at(barriers_.at(thread / kWarp).round % 2).at(thread - thread % kWarp);
    words[thread % kWarp] = word;
    sync_warp();
    return words;
  }

  struct alignas(kAlignment) Chunk {
    std::array<uint32_t, 4> words;
  };

  static constexpr Chunk kUnwritten{{~0U, ~0U, ~0U, ~0U}};  // NaN

  int device = 0, thread = 0, threads = 0;
  int64_t across = 0, down = 0;
  std::vector<Chunk> shared;

 private:
  struct Barrier {
    int arrived = 0, round = 0;
  };

  struct Fibre {
    std::jmp_buf place{};
    std::array<char, 32 << 10> stack;
    const Barrier* barrier = nullptr;
    int round = 0;
  };

  // A fibre starts through setcontext, but then switches by _longjmp, which makes no system call.
  // NOLINTBEGIN(modernize-avoid-setjmp-longjmp, bugprone-setjmp-longjmp)
  [[gnu::noinline]] static void jump(std::jmp_buf from, std::jmp_buf to) {
    if (_setjmp(from) == 0) _longjmp(to, 1);
  }

  [[gnu::noinline]] void add_fibre() {
    current_ = fibres_.emplace_back(std::make_unique<Fibre>()).get();
    ucontext_t start{};
    ::getcontext(&start);
    start.uc_stack = {.ss_sp = current_->stack.data(), .ss_size = current_->stack.size()};
    ::makecontext(&start, take_threads, 0);
    if (_setjmp(scheduler_) == 0) ::setcontext(&start);
  }
  // NOLINTEND(modernize-avoid-setjmp-longjmp, bugprone-setjmp-longjmp)

  static void take_threads();

  void resume(Fibre& fibre) {
    current_ = &fibre;
    jump(scheduler_, fibre.place);
  }

  void wait(Barrier& barrier, int members) {
    if (++barrier.arrived == members) {
      barrier = {0, barrier.round + 1};
      return;
    }
    const int own = thread;
    std::tie(current_->barrier, current_->round) = std::pair(&barrier, barrier.round);
    waiting_.push_back(current_);
    jump(current_->place, scheduler_);
    thread = own;
  }

  const std::function<void()>* kernel_ = nullptr;
  int started_ = 0, ended_ = 0;
  std::vector<std::unique_ptr<Fibre>> fibres_;
  std::vector<Fibre*> waiting_;
  Fibre* current_ = nullptr;
  std::jmp_buf scheduler_{};
  std::array<Barrier, kMostThreads / kWarp + 1> barriers_;  // Each warp's, and then the block's.
  std::array<std::array<uint32_t, kMostThreads>, 2> words_{};
} block;

std::mutex block_mutex;

void Block::take_threads() {
  while (true) {
    jump(block.current_->place, block.scheduler_);
    for (; block.started_ < block.threads; ++block.ended_) {
      block.thread = block.started_++;
      (*block.kernel_)();
    }
  }
}

int thread_index() { return block.thread; }
int thread_count() { return block.threads; }
int64_t block_across() { return block.across; }
int64_t block_down() { return block.down; }

void sync_block() { block.sync_block(); }
void atomic_add(int& sum, int term) { sum += term; }

uint32_t vote(bool yes) {
  const uint32_t* words = block.exchanged(yes ? 1 : 0);
  uint32_t votes = 0;
  for (int lane = 0; lane < kWarp; ++lane) votes |= words[lane] << lane;
  return votes;
}

template <class T>
T shuffle(T value, int lane) {
  require_of_kernel(lane >= 0 && lane < kWarp, "reads from no lane");
  return std::bit_cast<T>(block.exchanged(std::bit_cast<uint32_t>(value))[lane]);
}

template <class T>
T* shared_memory(int64_t offset = 0) {
  return reinterpret_cast<T*>(reinterpret_cast<char*>(block.shared.data()) + offset);
}

template <class T>
T& element(const Buffer& buffer, int64_t index) {
  const auto address = reinterpret_cast<uintptr_t>(buffer.data);
  require_of_kernel((address & simulated::kTagBits) == simulated::tag_of(block.device),
                    "reads another device's memory");
  require_of_kernel(index >= 0 && (index + 1) * int64_t{sizeof(T)} <= buffer.bytes, "goes beyond a buffer");
  require_of_kernel(address % alignof(T) == 0, "reads memory that is not aligned");
  return std::bit_cast<T*>(address & ~simulated::kTagBits)[index];
}

int count_bits(uint32_t word) { return std::popcount(word); }
uint32_t wrapped(uint32_t x, uint32_t cycle) { return x < cycle ? x : x - cycle; }
uint32_t dot_of_bytes(uint32_t a, uint32_t b, uint32_t sum) {
  for (int i = 0; i < 4; ++i) sum += (a >> 8 * i & 0xFF) * (b >> 8 * i & 0xFF);
  return sum;
}

uint32_t chosen_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= ((uint64_t{high} << kWarp | low) >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return word;
}

void multiply_bytes(const uint32_t* a, const uint32_t* b, int* c) {
  const int g = block.thread % kWarp / 4, t = block.thread % 4;
  for (int part = 0; part < 4; ++part) {
    std::array<int8_t, 16> row{};
    std::memcpy(row.data(), block.exchanged(a[part]) + 4 * g, sizeof(row));
    const auto* columns = reinterpret_cast<const int8_t*>(block.exchanged(b[part / 2]) + 8 * t);
    for (int i = 0; i < 32; ++i) c[part % 2 * 2 + i / 16] += row[i % 16] * columns[i];
  }
}

void prefetch(const Buffer& buffer, int64_t begin, int64_t bytes) {
  require_of_kernel(bytes <= 0 || (begin >= 0 && begin + bytes <= buffer.bytes), "fetches beyond a buffer");
}

void allow_next() {}
void wait_for_previous() {}

uint32_t bits_of(float x) { return std::bit_cast<uint32_t>(x); }
float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }
float float_of_half(uint16_t bits) { return c10::Half(bits, c10::Half::from_bits()); }
uint16_t half_of(float x) { return c10::Half(x).x; }
uint16_t bfloat16_of(float x) { return c10::BFloat16(x).x; }
float exponential(float x) { return std::exp(x); }
float reciprocal(float x) { return 1 / x; }
float inverse_root(float x) { return 1 / std::sqrt(x); }

/// As little as any GPU has that the kernels are built for.
int64_t shared_bytes(int /*device*/) { return 99 << 10; }
int processors(int /*device*/) { return 3; }

template <class Task, class... Rest>
void launch(void (*kernel)(Task, Rest...), const Queue& queue, const Grid& grid, const Task& task, Rest... rest) {
  TORCH_CHECK(queue.device == simulated::current_device(), "a kernel was launched on a device that is not current");
  TORCH_CHECK(grid.across >= 1 && grid.down >= 1 && grid.down <= 65535 && grid.threads % kWarp == 0 &&
                  grid.threads <= kMostThreads && grid.shared_bytes <= shared_bytes(0),
              "CUDA refuses such a launch");
  const auto run = [=, device = queue.device] {
    const std::scoped_lock lock(block_mutex);
    const std::function<void()> thread = [&] { kernel(task, rest...); };
    for (int64_t y = grid.down - 1; y >= 0; --y) {  // Backwards, since no order is promised.
      for (int64_t x = grid.across - 1; x >= 0; --x) block.run(device, grid, x, y, thread);
    }
  };
  if (std::getenv("PALMETTE_SIMULATED_BROKEN") != nullptr) return;
  run();
  simulated::count(simulated::kOwnKernels);
  simulated::launched(queue.device, run);
}

}  // namespace
}  // namespace palmette::gpu

#include "backend/cuda/table-inl.h"
