#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace palmette::io {

/// A Unicode regular expression as tokenizer.json writes them. Subjects must be valid UTF-8.
class Regex {
 public:
  explicit Regex(const std::string& pattern, bool literal = false);

  /// Visits each match and each stretch between matches, in order, leaving out empty ones.
  void split(std::string_view text, const std::function<void(std::string_view)>& visit) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace palmette::io
