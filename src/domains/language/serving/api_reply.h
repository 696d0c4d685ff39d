// The reply to a call of OpenAI's completions or chat completions.
#pragma once

#include "domains/language/serving/api_request.h"
#include "domains/language/serving/http/http_server.h"
#include "domains/language/serving/request_queue.h"

namespace palmette::language {

/// An error as that API writes it.
HttpReply error_reply(int status, const std::string& text);

/// Waits for the answers, or returns their stream. They are abandoned once the reply has ended, or its client has gone.
HttpReply answer_reply(const ApiRequest& request, const std::shared_ptr<Answers>& answers,
                       const std::function<bool()>& is_closed);

}  // namespace palmette::language
