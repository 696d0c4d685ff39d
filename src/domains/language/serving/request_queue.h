// Where the threads that talk to clients meet the one that runs the model. That one never waits for a client.
#pragma once

#include <condition_variable>
#include <deque>

#include "domains/language/inference/completion_writer.h"
#include "domains/language/serving/loaded_model.h"

namespace palmette::language {

/// The completions of one call, as they are being written.
class Answers {
 public:
  /// What a completion has gained.
  struct Piece {
    size_t index;
    std::string text;
    std::string stop_reason;  ///< It is set in the last one.
    int64_t tokens = 0, reused_tokens = 0;
  };

  /// Waits a little for pieces. Throws a RunError if the model has failed or the server stops.
  [[nodiscard]] std::vector<Piece> take();
  void give(Piece piece);
  void fail(const std::string& reason);

  std::atomic<bool> is_abandoned = false;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Piece> pieces_;
  std::string failure_;
};

class RequestQueue {
 public:
  /// Up to `batch` requests run, and `waiting` more may wait.
  RequestQueue(const LoadedModel& loaded, int64_t batch, int64_t waiting);

  /// Queues the requests of a call. Returns null if there is no room for them all.
  [[nodiscard]] std::shared_ptr<Answers> submit(const std::vector<Request>& requests,
                                                const std::vector<std::string>& stops);
  /// Takes a step for the requests in hand, or waits a little for one.
  void work();
  /// Fails all requests, and those that still come.
  void close();

  [[nodiscard]] const GenerationSpeed& speed() const { return batcher_->speed; }

 private:
  struct Waiting {
    Request request;
    std::shared_ptr<Answers> answers;
    std::shared_ptr<int64_t> reused_tokens;
  };

  std::optional<Waiting> next();
  void fail_running(const std::string& reason);

  const LoadedModel& loaded_;
  int64_t batch_, most_waiting_;
  std::unique_ptr<Batcher> batcher_;
  std::vector<std::weak_ptr<Answers>> running_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Waiting> waiting_;
  std::shared_ptr<bool> places_ = std::make_shared<bool>();  // Each request that waits or runs has a copy.
  bool is_closed_ = false;
};

}  // namespace palmette::language
