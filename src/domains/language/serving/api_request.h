// The body of a call to OpenAI's completions or chat completions.
#pragma once

#include "domains/language/serving/loaded_model.h"

namespace palmette::language {

struct ApiRequest {
  /// Refuses what it cannot honour, by the field's name. A prompt and its answer may have `context` tokens together.
  ApiRequest(std::string_view body, bool chat, const LoadedModel& loaded, int64_t context, int64_t most_choices);

  bool is_chat;
  std::string model;
  std::vector<Request> choices;
  int64_t prompt_tokens = 0;
  std::vector<std::string> stops;
  std::set<std::string> tools;  ///< The names of those that it may call.
  bool streams = false, streams_usage = false;
};

}  // namespace palmette::language
