#include "domains/language/inference/asked_chat.h"

#include <fmt/ranges.h>

#include "core/text.h"
#include "io/text/encoding.h"

namespace palmette::language {
namespace {

/// Returns an object with "messages".
io::OrderedJson given_messages(const GenerateOptions& o, bool is_inline) {
  constexpr int64_t kLargest = 32 << 20;
  const std::string origin = is_inline ? "the text" : o.messages;
  io::OrderedJson given =
      io::parse_ordered(is_inline ? o.messages : io::decode_text(read_file(o.messages, kLargest), origin), origin);
  if (given.is_array()) given = {{"messages", given}};
  require(given.is_object(), "{} holds neither a list of turns nor an object with 'messages'", origin);
  if (o.system) {
    require(!given.contains("system"), "it has a 'system', and --system gives another");
    given["system"] = *o.system;
  }
  return given;
}

/// Returns the messages as they are, if they are in transformers' own form and hold only text.
std::optional<Dialogue> as_given(const io::OrderedJson& given) {
  if (!given.contains("messages") || !given["messages"].is_array() || given["messages"].empty()) return std::nullopt;
  Dialogue dialogue{given["messages"]};
  for (const auto& item : given.items()) {
    if (item.key() == "messages") continue;
    if (item.key() == "chat_template_kwargs" && item.value().is_object()) {
      dialogue.variables.update(item.value());
    } else if ((item.key() == "tools" || item.key() == "documents") && !item.value().is_string()) {
      dialogue.variables[item.key()] = item.value();
    } else {
      return std::nullopt;
    }
  }
  const auto is_plain = [](const io::OrderedJson& message) {
    const std::string role =
        message.is_object() && message.contains("role") && message["role"].is_string() ? message["role"] : "";
    return !role.empty() && role == lower_case(role) && role != "human" && role != "gpt" &&
           !message.contains("function_call") &&
           (message.contains("tool_calls") || (message.contains("content") && message["content"].is_string()));
  };
  return std::ranges::all_of(dialogue.messages, is_plain) ? std::optional(dialogue) : std::nullopt;
}

void warn_of_losses(const ChatCodec& codec, const Dialogue& dialogue, const EventSink& sink) {
  if (!dialogue.messages.empty() && dialogue.messages.back().value("role", "") == "assistant")
    emit(sink, Event::Kind::kWarning,
         "the last message is the assistant's. The model reads it, and then begins another answer.");
  if (const std::set<std::string> lost = codec.fields_left_out(dialogue, true); !lost.empty())
    emit(sink, Event::Kind::kWarning,
         fmt::format("the chat template has no place for '{}', so the model does not see that",
                     fmt::join(lost, "', '")));
  for (const std::string& role : roles_left_out(codec.chat_template(), dialogue))
    emit(sink, Event::Kind::kWarning,
         fmt::format("the chat template leaves out a {} turn, so the model does not see it", role));
}

}  // namespace

bool is_a_chat(const GenerateOptions& o) {
  return o.chat || !o.images.empty() || !o.messages.empty() || o.system || !o.chat_template.empty();
}

TokenIds asked_chat(ShownChats& chats, const GenerateOptions& o, const std::string& text, const EventSink& sink) {
  const ChatCodec& codec = chats.codec();
  if (o.messages.empty()) {
    require(io::valid_utf8_prefix(text) == text.size(), "it is not valid UTF-8");
    Conversation asked{.turns = {{"user", text, codec.sees() && text.starts_with(kImageMarker)}},
                       .images = {o.images.begin(), o.images.end()}};
    if (o.system) asked.turns.insert(asked.turns.begin(), {"system", *o.system});
    if (o.system) warn_of_losses(codec, codec.dialogue_of(asked, true), sink);
    return chats.prompt(asked, {});
  }
  require(o.images.empty(), "--image goes with --prompt. Name the images in the messages.");
  const bool is_inline =
      trimmed(o.messages).find_first_of("[{") == 0 && (o.messages.size() > 255 || !fs::exists(o.messages));
  io::OrderedJson given = given_messages(o, is_inline);
  if (const std::optional<Dialogue> dialogue = codec.sees() ? std::nullopt : as_given(given)) {
    try {
      const TokenIds ids = codec.prompt(*dialogue);
      warn_of_losses(codec, *dialogue, sink);
      return ids;
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the template may take them in another form.
    }
  }
  const io::Json record = given;
  io::FieldAudit audit({}, "");
  io::RecordFields fields(record, audit, [&] { return given; });
  const Conversation conversation = parse_conversation(fields, RecordUse::kPrompts, codec.sees());
  fields.finish();
  warn_of_losses(codec, codec.dialogue_of(conversation, true), sink);
  return chats.prompt(conversation, is_inline ? fs::path() : fs::path(o.messages).parent_path());
}

}  // namespace palmette::language
