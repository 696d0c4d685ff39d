#include "domains/language/chat/chat_codec.h"

#include "core/text.h"
#include "domains/language/chat/tool_records.h"
#include "domains/language/model/packed_batch.h"
#include "domains/language/text/windows.h"

namespace palmette::language {
namespace {

constexpr const char *kAround = "<fake_token_around_image>", *kWhole = "<global-img>";

std::string tile_name(int64_t row, int64_t column) { return fmt::format("<row_{}_col_{}>", row + 1, column + 1); }

constexpr std::array kReasoningKeys = {"reasoning_content", "thinking", "reasoning"};

/// The member of a message from which the template takes its reasoning, or null.
const char* reasoning_key(const ChatTemplate& chat_template) {
  const auto* found = std::ranges::find_if(kReasoningKeys, [&](const char* key) {
    return std::ranges::any_of(std::array{".{} ", ".{})", ".{}|", "'{}'", "\"{}\""}, [&](const char* form) {
      return chat_template.mentions(fmt::format(fmt::runtime(form), key));
    });
  });
  return found != kReasoningKeys.end() ? *found : nullptr;
}

/// Whether a template writes a text only if it comes as a list of parts, as those for images do.
bool needs_parts(const ChatTemplate& chat_template) {
  try {
    return chat_template.render({io::OrderedJson::array({{{"role", "user"}, {"content", "a probe"}}})}, true)
               .text.find("a probe") == std::string::npos;
  } catch (const InputError&) {
    return true;
  }
}

/// Some templates tell the model how to call a tool, and then take its calls for plain text. SmolLM3's and Granite's
/// do.
Dialogue with_calls_in_words(Dialogue dialogue, const ChatTemplate& chat_template) {
  const bool lists = chat_template.mentions("<|tool_call|>");
  if (!lists && !chat_template.mentions("<tool_call>")) return dialogue;
  for (io::OrderedJson& message : dialogue.messages) {
    if (!message.contains("tool_calls") || !message["content"].is_string()) continue;
    io::OrderedJson calls = io::OrderedJson::array();
    for (const io::OrderedJson& call : message["tool_calls"]) calls.push_back(call.at("function"));
    auto& text = message["content"].get_ref<std::string&>();
    if (lists) text += "<|tool_call|>" + text_of_json(calls);
    for (size_t i = 0; i < calls.size() && !lists; ++i)
      text += fmt::format("{}<tool_call>\n{}\n</tool_call>", text.empty() ? "" : "\n", text_of_json(calls[i]));
    message.erase("tool_calls");
  }
  return dialogue;
}

TurnEnds turn_ends_of(const io::Json& tokenizer, const ChatTemplate& chat_template, const std::set<int64_t>& ids,
                      bool in_parts) {
  std::vector<std::string> added;
  std::set<std::string> stops;
  for (const io::Json& token : io::member(tokenizer, "added_tokens")) {
    added.push_back(io::text_of(token, "content"));
    if (ids.contains(token.at("id")) || added.back() == chat_template.special_token("eos_token"))
      stops.insert(added.back());
  }
  return {chat_template, added, stops, in_parts};
}

}  // namespace

std::set<int64_t> end_tokens_of(io::ModelSource& source) {
  for (const char* file : {"generation_config.json", "config.json"}) {
    const auto path = source.find(file);
    const io::Json ids = path ? io::member(io::read_json(*path), "eos_token_id") : io::Json();
    if (ids.is_null()) continue;
    std::set<int64_t> tokens;
    for (const io::Json& id : ids) {
      if (id.is_number_unsigned()) tokens.insert(id.get<int64_t>());
    }
    return tokens;
  }
  return {};
}

ChatCodec::ChatCodec(const io::Json& tokenizer, ChatTemplate chat_template, const std::set<int64_t>& stops,
                     DecoderConfig config, const io::Json& processor_settings)
    : tokenizer_(tokenizer),
      detokenizer_(tokenizer),
      spelling_(tokenizer),
      template_(std::move(chat_template)),
      config_(std::move(config)),
      in_parts_(config_.vision || needs_parts(template_)),
      ends_(turn_ends_of(tokenizer, template_, stops, in_parts_)),
      end_text_(ends_.usual()) {
  if (!end_text_.empty()) end_token_ = tokens_of(end_text_, false).at(0);
  if (!config_.vision) return;
  const VisionConfig& vision = *config_.vision;
  require(tokens_of(std::string(kImageMarker), false) == TokenIds{vision.image_token},
          "the tokenizer's {} is not the config's image_token_id, {}", kImageMarker, vision.image_token);
  processor_ = io::reading("the image processor", [&] { return std::make_shared<ImageProcessor>(processor_settings); });
  side_ = processor_->tile_size() / vision.patch;
  require(side_ > 0 && side_ % vision.shuffle == 0,
          "a tile has {} patches a side, which the shuffle of {} does not divide", side_, vision.shuffle);
}

ChatCodec ChatCodec::load(io::ModelSource& source, const DecoderConfig& config, const std::string& choice) {
  const ChatTemplate chosen = ChatTemplate::chosen(source, choice);
  const io::Json tokenizer = io::read_json(Tokenizer::locate(source));
  const io::Json processor = config.vision ? ImageProcessor::settings_in(source) : io::Json();
  return io::reading(source.name(),
                     [&] { return ChatCodec(tokenizer, chosen, end_tokens_of(source), config, processor); });
}

std::vector<std::string> ChatCodec::image_tokens() {
  constexpr int64_t kNamedSide = 6;
  std::vector<std::string> tokens = {kAround, std::string(kImageMarker), "<end_of_utterance>", kWhole};
  for (int64_t i = 0; i < kNamedSide * kNamedSide; ++i) tokens.push_back(tile_name(i / kNamedSide, i % kNamedSide));
  return tokens;
}

int64_t ChatCodec::tokens_in_tile() const {
  return patches_in_tile() / config_.vision->shuffle / config_.vision->shuffle;
}

std::string ChatCodec::written(const Tiling& tiling) const {
  std::string tile, text;
  for (int64_t i = 0; i < tokens_in_tile(); ++i) tile += kImageMarker;
  for (int64_t row = 0; row < tiling.rows; ++row) {
    for (int64_t column = 0; column < tiling.columns; ++column)
      text.append(kAround).append(tile_name(row, column)).append(tile);
    text += row + 1 < tiling.rows ? "\n" : "\n\n";
  }
  return text + kAround + kWhole + tile + kAround;
}

/// A template writes its own start token.
TokenIds ChatCodec::tokens_of(std::string_view text, bool opens) const {
  const TokenIds ids = tokenizer_.encode(text, opens, false);
  return {ids.begin() + (opens ? std::ssize(tokenizer_.encode("", true, false)) : 0), ids.end()};
}

io::OrderedJson ChatCodec::message_of(const Turn& turn) const {
  const bool is_system = turn.role == "developer" && !template_.mentions("developer");
  io::OrderedJson message = {{"role", is_system ? "system" : turn.role}, {"content", turn.text}};
  if (in_parts_) {
    io::OrderedJson& parts = message["content"] = io::OrderedJson::array();
    for (std::string_view rest = turn.text; parts.empty() || !rest.empty();) {
      const bool is_image = sees() && rest.starts_with(kImageMarker) && (turn.opens_with_image || !parts.empty());
      const size_t length =
          is_image ? kImageMarker.size() : std::min(sees() ? rest.find(kImageMarker) : rest.size(), rest.size());
      parts.push_back(is_image ? io::OrderedJson{{"type", "image"}}
                               : io::OrderedJson{{"type", "text"}, {"text", rest.substr(0, length)}});
      rest.remove_prefix(length);
    }
  }
  const char* key = turn.reasoning.empty() ? nullptr : reasoning_key(template_);
  if (!turn.reasoning.empty()) message[key != nullptr ? key : kReasoningKeys[0]] = turn.reasoning;
  message.update(turn.others);
  return message;
}

Dialogue ChatCodec::dialogue_of(const Conversation& conversation, bool prompts) const {
  Dialogue usual{.variables = conversation.variables};
  for (const Turn& turn : conversation.turns) usual.messages.push_back(message_of(turn));
  if (std::ranges::none_of(conversation.turns, [](const Turn& turn) { return turn.others.contains("tool_calls"); }))
    return usual;
  for (const int form : {0, 1, 2, 3}) {
    Dialogue tried = usual;
    for (io::OrderedJson& message : tried.messages) {
      if (!message.contains("tool_calls")) continue;
      if (form % 2 == 1 && message["content"].is_string() && io::is_blank(message["content"]))
        message["content"] = nullptr;
      for (io::OrderedJson& call : message["tool_calls"]) {
        if (form >= 2) call["function"]["arguments"] = text_of_json(call["function"]["arguments"]);
      }
    }
    try {
      if (!fields_left_out(tried, prompts).contains("tool_calls")) return tried;
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): if no form will do, the usual one's error is shown.
    }
  }
  return with_calls_in_words(usual, template_);
}

std::set<std::string> ChatCodec::fields_left_out(const Dialogue& dialogue, bool prompts) const {
  std::set<std::string> names;
  std::string text;
  const auto note_if_same = [&](const char* name, const Dialogue& other) {
    if (text.empty()) text = template_.render(dialogue, prompts).text;
    try {
      if (template_.render(other, prompts).text == text) names.insert(name);
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): so the template needs that field.
    }
  };
  for (const char* name : {"tools", "documents"}) {
    if (!dialogue.variables.contains(name) || dialogue.variables[name].empty()) continue;
    Dialogue without = dialogue;
    without.variables.erase(name);
    note_if_same(name, without);
  }
  Dialogue renamed = dialogue;
  for (io::OrderedJson& message : renamed.messages) {
    if (message.contains(kReasoningKeys[0]) && reasoning_key(template_) == nullptr) names.insert(kReasoningKeys[0]);
    if (!message.contains("tool_calls")) continue;
    for (io::OrderedJson& call : message["tool_calls"]) {
      if (call.is_object())
        (call.contains("function") && call["function"].is_object() ? call["function"] : call)["name"] = "another";
    }
  }
  if (renamed.messages != dialogue.messages) note_if_same("tool_calls", renamed);
  return names;
}

void ChatCodec::expand(Transcript& transcript, std::span<const Tiling> images) const {
  for (size_t at = 0; const Tiling& tiling : images) {
    at = transcript.text.find(kImageMarker, at);
    require(at != std::string::npos, "the chat template does not write {} for each image", kImageMarker);
    const std::string expanded = written(tiling);
    transcript.text.replace(at, kImageMarker.size(), expanded);
    for (jinja::Span& answer : transcript.answers) {
      for (size_t* place : {&answer.first, &answer.end})
        *place += *place > at ? expanded.size() - kImageMarker.size() : 0;
    }
    at += expanded.size();
  }
}

TokenIds ChatCodec::checked(TokenIds ids, std::span<const Tiling> images) const {
  require_in_vocabulary(ids, config_.vocabulary);
  if (sees()) std::ranges::replace(ids, config_.vision->image_token, kImageId);
  int64_t wanted = 0;
  for (const Tiling& tiling : images) wanted += tiling.tiles() * tokens_in_tile();
  require(std::ranges::count(ids, kImageId) == wanted, "its text holds an image's token");
  return ids;
}

TokenIds ChatCodec::prompt(const Dialogue& dialogue, std::span<const Tiling> images) const {
  Transcript transcript{template_.render(dialogue, true).text};
  expand(transcript, images);
  return checked(tokens_of(transcript.text, true), images);
}

EncodedChat ChatCodec::encode(const Conversation& conversation, std::span<const Tiling> images) const {
  const bool prompts = !conversation.turns.back().answers();
  const Dialogue dialogue = dialogue_of(conversation, prompts);
  Transcript transcript = transcribe(template_, dialogue, ends_);
  expand(transcript, images);
  const std::string_view text =
      std::string_view(transcript.text).substr(0, prompts ? SIZE_MAX : transcript.answers.back().end);
  EncodedChat chat{.ids = tokens_of(text, true), .roles_left_out = transcript.roles_left_out};
  for (const Turn& turn : conversation.turns) {
    // It may also stand in the answer, between <think> and </think>.
    const size_t end = turn.answers() ? turn.text.find("</think>") : std::string::npos;
    const std::string inside = end != std::string::npos ? replaced(turn.text.substr(0, end), "<think>", "") : "";
    if (text.find(trimmed(turn.reasoning.empty() ? inside : turn.reasoning)) == std::string::npos)
      chat.roles_left_out.insert("reasoning");
  }
  // No merge reaches across an added token, so counting can start again at the one that ends an answer.
  size_t counted_bytes = 0;
  int64_t counted_ids = 0;
  const auto ids_before = [&](size_t place) {
    const TokenIds part = tokens_of(text.substr(counted_bytes, place - counted_bytes), counted_bytes == 0);
    return counted_ids + (std::ranges::mismatch(part, std::span(chat.ids).subspan(counted_ids)).in1 - part.begin());
  };
  for (auto answer = transcript.answers.begin(); const Turn& turn : conversation.turns) {
    if (!turn.answers()) continue;
    const auto [first, end] = *answer++;
    chat.trained.resize(chat.prompt = std::max(ids_before(first), std::ssize(chat.trained)), false);
    chat.trained.resize(std::max(ids_before(end), chat.prompt), turn.trained);
    if (const size_t closing = ends_.last_token_in(text.substr(first, end - first));
        closing > 0 && !chat.trained.empty())
      std::tie(counted_bytes, counted_ids) = std::pair(end - closing, std::ssize(chat.trained) - 1);
  }
  chat.trained.resize(chat.ids.size(), false);
  if (prompts) chat.prompt = std::ssize(chat.ids);
  chat.ids = checked(std::move(chat.ids), images);
  return chat;
}

std::string ChatCodec::decode(std::span<const int64_t> ids) const {
  Detokenizer::Stream stream(detokenizer_);
  std::string text;
  for (const int64_t id : ids) text += id == end_token_ ? "" : stream.push(id);
  return std::string(trimmed(text + stream.finish()));
}

}  // namespace palmette::language
