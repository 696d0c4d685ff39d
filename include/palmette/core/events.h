#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

namespace palmette {

/// What a job reports while it runs. More kinds may be added.
struct Event {
  enum class Kind : uint8_t { kProgress, kNote, kWarning, kText, kMetrics };

  Kind kind = Kind::kNote;
  std::string text;  ///< The message, the name of an activity in progress, or the next piece of generated text.
  double done = 0;   ///< Progress only: `done` of `total` units of work.
  double total = 0;
  std::map<std::string, double> metrics;  ///< Of a training run, by name. Its progress carries the latest ones.
};

/// Called on the job's own thread. An exception thrown from it stops the job, which keeps what it can resume from.
using EventSink = std::function<void(const Event&)>;

}  // namespace palmette
