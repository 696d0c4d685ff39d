#include "domains/language/serving/request_queue.h"

namespace palmette::language {
namespace {

constexpr std::chrono::milliseconds kNap(100);

}  // namespace

std::vector<Answers::Piece> Answers::take() {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kNap, [&] { return !pieces_.empty() || !failure_.empty(); });
  if (pieces_.empty() && !failure_.empty()) throw RunError(failure_);
  return std::exchange(pieces_, {});
}

void Answers::give(Piece piece) {
  const std::scoped_lock lock(mutex_);
  pieces_.push_back(std::move(piece));
  changed_.notify_one();
}

void Answers::fail(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  failure_ = reason;
  is_abandoned = true;
  changed_.notify_one();
}

RequestQueue::RequestQueue(const LoadedModel& loaded, int64_t batch, int64_t waiting)
    : loaded_(loaded),
      batch_(batch),
      most_waiting_(waiting),
      batcher_(std::make_unique<Batcher>(loaded.decoder, batch, loaded.prefixes.get())) {}

std::shared_ptr<Answers> RequestQueue::submit(const std::vector<Request>& requests,
                                              const std::vector<std::string>& stops) {
  auto answers = std::make_shared<Answers>();
  const std::scoped_lock lock(mutex_);
  std::erase_if(waiting_, [](const Waiting& w) { return w.request.is_abandoned(); });
  if (is_closed_ || places_.use_count() - 1 + std::ssize(requests) > batch_ + most_waiting_) return nullptr;
  for (size_t i = 0; i < requests.size(); ++i) {
    Waiting& added = waiting_.emplace_back(requests[i], answers, std::make_shared<int64_t>());
    added.request.is_abandoned = [answers, place = places_] { return answers->is_abandoned.load(); };
    added.request.take = [this, i, answers, reused = added.reused_tokens, most = added.request.tokens,
                          writer = CompletionWriter(loaded_.detokenizer, added.request.prompt, stops)](
                             int64_t token) mutable {
      const int64_t count = std::ssize(writer.completion.ids) + 1;
      const std::string text = writer.add(token, loaded_.ends_at(token) ? "token" : (count == most ? "length" : ""));
      answers->give({i, text, writer.completion.stop_reason, count, *reused});
      return writer.completion.stop_reason.empty();
    };
  }
  changed_.notify_one();
  return answers;
}

std::optional<RequestQueue::Waiting> RequestQueue::next() {
  std::unique_lock lock(mutex_);
  if (batcher_->is_idle()) changed_.wait_for(lock, kNap, [&] { return !waiting_.empty(); });
  if (waiting_.empty() || !batcher_->admits(waiting_.front().request)) return std::nullopt;
  Waiting first = std::move(waiting_.front());
  waiting_.pop_front();
  return first;
}

// Prompts get about one chunk between two tokens of the others, so that a long one does not hold them up.
void RequestQueue::work() {
  constexpr int64_t kChunk = 256;
  std::erase_if(running_, [](const std::weak_ptr<Answers>& answers) { return answers.expired(); });
  try {
    for (int64_t left = kChunk; left > 0 && !batcher_->read(left);) {
      std::optional<Waiting> added = next();
      if (!added) break;
      const int64_t before = speed().reused_tokens, length = std::ssize(added->request.prompt);
      running_.push_back(added->answers);
      batcher_->add(std::move(added->request), Batcher::Keeps::kAll);
      *added->reused_tokens = speed().reused_tokens - before;
      batcher_->read(kChunk);
      left -= length - *added->reused_tokens;
    }
    batcher_->decode();
  } catch (const std::exception& error) {  // The caches may be half written, so all that run end. The server goes on.
    fail_running(error.what());
    const GenerationSpeed so_far = speed();
    batcher_ = std::make_unique<Batcher>(loaded_.decoder, batch_, loaded_.prefixes.get());
    batcher_->speed = so_far;
  }
}

void RequestQueue::fail_running(const std::string& reason) {
  for (const std::weak_ptr<Answers>& each : running_) {
    if (const std::shared_ptr<Answers> answers = each.lock()) answers->fail(reason);
  }
}

void RequestQueue::close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  for (const Waiting& each : waiting_) running_.push_back(each.answers);
  fail_running("the server is stopping");
}

}  // namespace palmette::language
