// The conversation that `generate` is asked to answer.
#pragma once

#include "domains/language/chat/shown_chats.h"
#include "palmette/jobs/generate.h"

namespace palmette::language {

bool is_a_chat(const GenerateOptions& options);

/// Returns the prompt for the options' messages, or else for this text as a user's turn.
TokenIds asked_chat(ShownChats& chats, const GenerateOptions& options, const std::string& text, const EventSink& sink);

}  // namespace palmette::language
