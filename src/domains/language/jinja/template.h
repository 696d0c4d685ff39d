// The part of Jinja that chat templates use, as transformers sets it up. A template can reach no file, and can change
// none of its arguments. Those are only ever data, so no text in them is run.
#pragma once

#include <ctime>

#include "domains/language/jinja/syntax.h"

namespace palmette::jinja {

/// A part of a text, in bytes.
struct Span {
  size_t first, end;
};

struct Rendered {
  std::string text;
  std::vector<Span> generated;  ///< What the tags `generation` enclose.
};

class Template {
 public:
  explicit Template(std::string_view source);

  /// `variables` is an object, and `now` is what strftime_now shows. Large variables add to the `work` that is allowed.
  /// An error names the line.
  [[nodiscard]] Rendered render(const io::OrderedJson& variables, const std::tm& now,
                                int64_t work = Budget::kUsual) const;

 private:
  std::shared_ptr<const Node> body_;
};

}  // namespace palmette::jinja
