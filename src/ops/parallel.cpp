#include "ops/parallel.h"

#include <ATen/Parallel.h>
#include <omp.h>
#include <torch/csrc/stable/c/shim.h>

#include <c10/core/GradMode.h>
#include <atomic>
#include <vector>

namespace palmette::ops {

namespace {

thread_local int64_t thread_limit = INT64_MAX;

}  // namespace

ThreadLimit::ThreadLimit(int64_t threads) : before_(std::exchange(thread_limit, std::min(threads, thread_limit))) {}
ThreadLimit::~ThreadLimit() { thread_limit = before_; }

int64_t available_threads() {
  return at::in_parallel_region() ? 1 : std::min<int64_t>(thread_limit, at::get_num_threads());
}

void parallel_for(int64_t size, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body) {
  struct Loop {
    c10::function_ref<void(int64_t, int64_t)> body;
    std::atomic_flag failed;
    std::exception_ptr error;  // It cannot pass through a C interface.
  } loop{body};
  const auto piece = [](int64_t begin, int64_t end, void* context) {
    Loop& own = *static_cast<Loop*>(context);
    try {
      own.body(begin, end);
    } catch (...) {
      if (!own.failed.test_and_set()) own.error = std::current_exception();
    }
  };
  TORCH_CHECK(torch_parallel_for(0, size, grain, piece, &loop) == AOTI_TORCH_SUCCESS, "a parallel loop failed");
  if (loop.error) std::rethrow_exception(loop.error);
}

void parallel_tasks(int64_t count, const std::function<void(int64_t)>& task) {
  std::atomic<int64_t> next = 0;
  parallel_for(std::min(count, available_threads()), 1, [&](int64_t, int64_t) {
    // oneDNN plans a convolution for all threads, and with only this one would sum buffers that were never written.
    // OpenMP undoes the setting when the region ends. ATen's first call on a thread would undo it too soon.
    if (omp_in_parallel() != 0 && at::get_num_threads() > 1) omp_set_num_threads(1);
    for (int64_t i = next++; i < count; i = next++) task(i);
  });
}

void parallel_runs(int64_t count, const std::function<void(int64_t)>& task) {
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };
  const int64_t threads = std::min(count, available_threads());
  std::vector<Run> runs(threads);
  for (int64_t i = 0; i < threads; ++i) {
    runs[i].next = count * i / threads;
    runs[i].end = count * (i + 1) / threads;
  }
  parallel_for(threads, 1, [&](int64_t own, int64_t) {
    for (int64_t step = 0; step < threads; ++step) {
      Run& run = runs[(own + step) % threads];
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        if (const int64_t i = run.next++; i < run.end) task(i);
      }
    }
  });
}

void run_side_by_side(int64_t count, const at::Tensor& x, const std::function<void(int64_t)>& task) {
  if (!x.is_cpu() || c10::GradMode::is_enabled() || count < 2 * available_threads()) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  parallel_tasks(count, [&](int64_t i) {
    const c10::NoGradGuard no_grad;
    task(i);
  });
}

void parallel_spans(int64_t size, const std::function<void(int64_t, int64_t)>& body) {
  constexpr int64_t kGrain = 16384;
  parallel_for(size, kGrain, [&](int64_t begin, int64_t end) { body(begin, end - begin); });
}

}  // namespace palmette::ops
