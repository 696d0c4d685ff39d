#include "domains/language/chat/chat_template.h"

#include <fmt/chrono.h>
#include <fmt/ranges.h>

#include "core/text.h"
#include "domains/language/chat/chat_format.h"
#include "domains/language/tokenizer/tokenizer.h"
#include "io/text/encoding.h"

namespace palmette::language {
namespace {

std::tm present_time() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  ::localtime_r(&now, &parts);
  return parts;
}

}  // namespace

ChatTemplate::ChatTemplate(std::string text, std::string origin, io::ModelSource* source)
    : text_(std::move(text)),
      origin_(std::move(origin)),
      program_(io::reading(origin_, [&] { return jinja::Template(text_); })) {
  for (const char* file : {"special_tokens_map.json", "tokenizer_config.json"}) {
    const auto path = source != nullptr ? source->find(file) : std::nullopt;
    const io::Json settings = path ? io::read_json(*path) : io::Json::object();
    for (const io::Json* part : {&io::member(settings, "extra_special_tokens"), &settings}) {
      for (const auto& item : part->items()) {
        if (item.key().ends_with("_token") && !token_text(item.value()).empty())
          tokens_[item.key()] = token_text(item.value());
      }
    }
  }
}

ChatTemplate ChatTemplate::from_json(const io::Json& given, const std::string& origin, io::ModelSource* source) {
  if (given.is_string()) return {given, origin, source};
  std::map<std::string, std::string> texts;
  for (const auto& item : given.items()) {
    const io::Json& entry = item.value();
    texts[entry.is_string() ? item.key() : io::text_of(entry, "name")] =
        entry.is_string() ? entry.get<std::string>() : io::text_of(entry, "template");
  }
  require(texts.contains("default"), "{} is neither a text nor a list with one that is called 'default'", origin);
  ChatTemplate usual(texts["default"], origin, source);
  if (texts.contains("tool_use")) usual.for_tools_ = std::make_shared<ChatTemplate>(texts["tool_use"], origin, source);
  return usual;
}

ChatTemplate ChatTemplate::read(const fs::path& file, io::ModelSource* source) {
  const std::string origin = "the chat template in " + file.string();
  if (file.extension() == ".json") return from_json(io::member(io::read_json(file), "chat_template"), origin, source);
  return {io::decode_text(read_file(file, jinja::kLongestSource), file.string()), origin, source};
}

std::optional<ChatTemplate> ChatTemplate::of(io::ModelSource& source) {
  for (const char* file : {"chat_template.jinja", "chat_template.json", "tokenizer_config.json"}) {
    const auto path = source.find(file);
    if (!path || (path->extension() == ".json" && io::member(io::read_json(*path), "chat_template").is_null()))
      continue;
    ChatTemplate found = read(*path, &source);
    if (trimmed(found.text_).empty()) return std::nullopt;
    if (const auto other = source.find("additional_chat_templates/tool_use.jinja"))
      found.for_tools_ = std::make_shared<ChatTemplate>(read(*other, &source));
    return found;
  }
  return std::nullopt;
}

ChatTemplate ChatTemplate::chosen(io::ModelSource& source, const std::string& choice) {
  const std::string choices = fmt::format("a file of Jinja, or one of {}", fmt::join(ChatFormat::names(), ", "));
  if (const ChatFormat* format = ChatFormat::named(choice))
    return {format->suited_to(Vocabulary::read(source)).jinja(), "the chat template " + format->name, &source};
  if (!choice.empty() && lower_case(choice) != "auto") {
    require(fs::exists(choice), "--template is '{}', and must be {}", choice, choices);
    return read(choice, &source);
  }
  const std::optional<ChatTemplate> own = of(source);
  if (!own) refuse("{} has no chat template. Give it one with --template: {}.", source.name(), choices);
  return *own;
}

bool ChatTemplate::mentions(std::string_view word) const {
  return text_.find(word) != std::string::npos || (for_tools_ && for_tools_->mentions(word));
}

void ChatTemplate::fix_date(const std::string& date) {
  std::tm day{};
  const char* end = ::strptime(date.c_str(), "%Y-%m-%d", &day);
  require(end != nullptr && *end == '\0', "'{}' is not a date such as 2026-12-31", date);
  date_ = day;
}

jinja::Rendered ChatTemplate::render(const Dialogue& dialogue, bool prompts) const {
  io::OrderedJson variables = tokens_;
  variables.update({{"tools", nullptr}, {"documents", nullptr}});
  variables.update(dialogue.variables);
  variables["messages"] = dialogue.messages;
  variables["add_generation_prompt"] = prompts;
  const ChatTemplate& used = for_tools_ && !variables["tools"].is_null() ? *for_tools_ : *this;
  return io::reading(used.origin_, [&] { return used.program_.render(variables, date_.value_or(present_time())); });
}

std::string today() { return fmt::format("{:%Y-%m-%d}", present_time()); }

}  // namespace palmette::language
