#pragma once

#include "domains/language/tokenizer/detokenizer.h"
#include "domains/language/tokenizer/tokenizer.h"
#include "palmette/jobs/generate.h"

namespace palmette::language {

/// Turns a request's tokens into its completion.
class CompletionWriter {
 public:
  CompletionWriter(const Detokenizer& detokenizer, const TokenIds& prompt, std::vector<std::string> stops);

  /// `ending` is the reason if this token is the last. Returns the text that can no longer be cut by a stop.
  std::string add(int64_t token, const std::string& ending);

  Completion completion;

 private:
  Detokenizer::Stream stream_;
  std::vector<std::string> stops_;
  size_t settled_ = 0;
};

}  // namespace palmette::language
