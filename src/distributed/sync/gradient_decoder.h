// The master of gradient coding, for one span: it closes each round as soon as it may, and decodes what is due. A
// thread calls it for each worker.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "core/progress.h"
#include "distributed/sync/coding.h"

namespace palmette::distributed {

class GradientDecoder {
 public:
  /// A closed round: who replied, and the gradient that was decoded.
  struct Closed {
    std::vector<bool> replied;
    at::Tensor sum;  ///< Undefined in the first rounds of a delay.
  };

  /// A worker straggles if it takes over 1 + `patience` times as long as the fastest. With a `clock`, those durations
  /// decide it.
  GradientDecoder(Coding coding, int workers, double patience, std::vector<double> clock);

  /// Submits a worker's results, a row for each of its tasks in that round. Waits for the round's end, and returns all
  /// the rounds that have closed from it on.
  std::vector<Closed> submit(int worker, int64_t round, const at::Tensor& results);
  /// Makes every call of submit throw this.
  void fail(std::exception_ptr error);

 private:
  /// Returns the workers whose results count, if the round can close.
  [[nodiscard]] std::optional<std::vector<bool>> quorum() const;
  void close(const std::vector<bool>& replied);

  Coding coding_;
  double patience_;
  std::vector<double> clock_;
  std::vector<at::Tensor> arrived_;
  std::map<int64_t, std::pair<std::vector<Coding::Task>, std::vector<at::Tensor>>> results_;  // By job.
  std::vector<Closed> closed_;
  Stopwatch round_clock_;
  double deadline_ = INFINITY;
  std::exception_ptr failure_;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace palmette::distributed
