#pragma once

#include "io/input.h"
#include "io/text/encoding.h"

namespace palmette::io {

inline constexpr int64_t kLargestText = int64_t{256} << 20;

/// A user's file as text, which a reader takes from the front in whole lines. Both arguments must outlive it.
class TextInput {
 public:
  /// `longest` limits what a reader must hold at once: a line, a row with its quotes, or one JSON value.
  TextInput(Input& input, const Reading& reading, int64_t longest = kLargestText)
      : input_(input), decoder_(input.name(), &reading), longest_(longest) {}

  /// The whole lines that have been read and not yet taken. The last line of the file is whole without its end.
  [[nodiscard]] std::string_view lines() const { return std::string_view(text_).substr(taken_, whole_ - taken_); }
  /// All the text that has been read and not yet taken: the whole lines, and the start of the next.
  [[nodiscard]] std::string_view held() const { return std::string_view(text_).substr(taken_); }
  /// The number of the first line that has not been taken.
  [[nodiscard]] size_t line() const { return line_; }
  [[nodiscard]] bool has_ended() const { return ended_; }

  /// Takes so many bytes, which hold `count` line ends.
  void take(size_t bytes, size_t count) {
    taken_ += bytes;
    line_ += count;
  }
  /// Reads on until there are more lines, which invalidates the views. False if the file has no more.
  bool extend();

 private:
  Input& input_;
  TextDecoder decoder_;
  int64_t longest_;
  std::string text_;
  size_t taken_ = 0, whole_ = 0, line_ = 1;
  bool ended_ = false;
};

}  // namespace palmette::io
