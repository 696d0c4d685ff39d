#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <functional>

namespace palmette::ops {

/// Whether the kernels apply. Everything else takes the ATen twin.
inline bool is_cpu_float(const at::Tensor& x) { return x.is_cpu() && x.scalar_type() == at::kFloat; }

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// The threads that a loop started here would get: one, inside another parallel loop.
int64_t available_threads();

/// Limits the threads of the loops that this thread starts, while the object lives.
class ThreadLimit {
 public:
  explicit ThreadLimit(int64_t threads);
  ThreadLimit(const ThreadLimit&) = delete;
  ThreadLimit& operator=(const ThreadLimit&) = delete;
  ~ThreadLimit();

 private:
  int64_t before_;
};

/// Calls body(begin, end) on one piece of [0, size) for each thread, of at least `grain` entries. Unlike
/// at::parallel_for, which is inline, it starts the threads of the OpenMP that torch was built with, whatever compiles
/// this code.
void parallel_for(int64_t size, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body);

/// Calls task(i) for i in [0, count) on ATen's threads, each taking the next i when it is free.
void parallel_tasks(int64_t count, const std::function<void(int64_t)>& task);

/// Calls task(i) for i in [0, count). Each thread goes through a run of its own before it helps with the others.
void parallel_runs(int64_t count, const std::function<void(int64_t)>& task);

/// Calls task(i) for i in [0, count), where each runs a few small operations on tensors like x. On the CPU and without
/// gradients, each thread takes whole tasks if there are enough. Otherwise they run in order.
void run_side_by_side(int64_t count, const at::Tensor& x, const std::function<void(int64_t)>& task);

/// Calls body(begin, size) on pieces of [0, size) that are large enough to be worth a thread.
void parallel_spans(int64_t size, const std::function<void(int64_t, int64_t)>& body);

}  // namespace palmette::ops
