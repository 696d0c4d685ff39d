// The calls of tools in what a model writes.
#pragma once

#include <set>

#include "io/json.h"

namespace palmette::language {

/// Reads an answer as it comes, and holds back what may turn out to be calls. It knows JSON between the tags
/// <tool_call>, as Qwen and SmolLM3 write it, and an answer that is one call or a list of them in JSON, as Llama,
/// Mistral and Granite do. Anything else, and a call of a tool that was not offered, stays text.
class CallReader {
 public:
  struct Call {
    std::string name, arguments;  ///< The second is JSON.
  };

  explicit CallReader(std::set<std::string> tools) : tools_(std::move(tools)) {}

  /// Returns the text that is no call. With `is_last`, it reads the calls.
  [[nodiscard]] std::string add(std::string_view text, bool is_last);

  std::vector<Call> calls;

 private:
  /// Returns false unless this is one call or a list of them.
  bool read(std::string_view json);

  std::set<std::string> tools_;
  std::string held_;
  bool has_begun_ = false;
};

}  // namespace palmette::language
