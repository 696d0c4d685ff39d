// The limits within which a template runs, so that none can hang or exhaust its host.
#pragma once

#include <cstddef>
#include <cstdint>

namespace palmette::jinja {

inline constexpr size_t kLongestSource = 1 << 20;
inline constexpr size_t kLargestValue = 1 << 26;  ///< In bytes, also of the output.
inline constexpr int kDeepestSyntax = 200, kDeepestValue = 100, kDeepestEvaluation = 600;

/// The work that this thread's rendering may still do, in bytes touched. It is counted and not timed, so a template
/// passes or fails alike on every machine.
class Budget {
 public:
  static constexpr int64_t kUsual = int64_t{1} << 30;  ///< About a second.
  static constexpr size_t kStep = 64;                  ///< What an operation or a value counts as.

  explicit Budget(int64_t work);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  /// Refuses to go beyond the budget. Outside any, it does nothing.
  static void spend(size_t work = kStep);
  /// Refuses a value of so many bytes.
  static void require_size(size_t bytes);

 private:
  int64_t outer_;
};

/// Counts a level of recursion while it lives.
class Nesting {
 public:
  Nesting(int& depth, int most);
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

}  // namespace palmette::jinja
