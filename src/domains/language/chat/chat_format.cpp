#include "domains/language/chat/chat_format.h"

#include <fmt/ranges.h>

#include "core/text.h"
#include "domains/language/tokenizer/vocabulary.h"
#include "io/text/encoding.h"

namespace palmette::language {
const std::vector<ChatFormat>& ChatFormat::all() {
  const std::string start = "<|im_start|>", end = "<|im_end|>", said = "<end_of_utterance>",
                    begin = "<|begin_of_text|>";
  static const std::vector<ChatFormat> kFormats = {
      {"smolvlm", start, "", ":", said, "\n", {start, said}, true},
      {"idefics3", begin, "", ":", said, "\n", {begin, said}, true},
      {"chatml", "", start, "\n", end, "\n", {start, end}},
      {"smollm",
       "",
       start,
       "\n",
       end,
       "\n",
       {start, end},
       false,
       "You are a helpful AI assistant named SmolLM, trained by Hugging Face"},
      {"zephyr", "", "<|", "|>\n", "</s>", "\n", {"</s>"}},
      {"llama3",
       begin,
       "<|start_header_id|>",
       "<|end_header_id|>\n\n",
       "<|eot_id|>",
       "",
       {begin, "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"}}};
  return kFormats;
}

std::vector<std::string> ChatFormat::names() {
  std::vector<std::string> found;
  for (const ChatFormat& format : all()) found.push_back(format.name);
  return found;
}

const ChatFormat* ChatFormat::named(const std::string& name) {
  const auto found = std::ranges::find(all(), lower_case(name), &ChatFormat::name);
  return found != all().end() ? &*found : nullptr;
}

ChatFormat ChatFormat::suited_to(const Vocabulary& vocabulary, bool starts) const {
  ChatFormat other = *this;
  if (!vocabulary.has(end) && vocabulary.end_id >= 0)
    std::ranges::replace(other.special_tokens, end, other.end = vocabulary.end_token);
  if (starts && !vocabulary.start_token.empty() && opening != vocabulary.start_token) {
    other.opening = vocabulary.start_token + opening;
    other.special_tokens.push_back(vocabulary.start_token);
  }
  return other;
}

std::string ChatFormat::header(const std::string& role) const {
  std::string shown = role;
  if (inline_roles) shown[0] = static_cast<char>(std::toupper(shown[0]));
  return before_role + shown + after_role;
}

std::string ChatFormat::jinja() const {
  const auto said = [](const std::string& text) { return text.empty() ? "" : "{{ " + io::Json(text).dump() + " }}"; };
  const std::string space = said(inline_roles ? " " : "");
  const std::string system = default_system.empty() ? "" : header("system") + default_system + end + gap;
  return "{% if messages[0].role == 'system' %}" + said(opening) + "{% else %}" + said(opening + system) +
         "{% endif %}{% for m in messages %}" + said(before_role) +
         (inline_roles ? "{{ m.role | capitalize }}" : "{{ m.role }}") + said(after_role) +
         "{% if m.content is string %}" + space + "{{ m.content }}{% else %}{% if m.content[0].type != 'image' %}" +
         space +
         "{% endif %}{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
         "{% endif %}" +
         said(end + gap) + "{% endfor %}{% if add_generation_prompt %}" + said(header("assistant")) + "{% endif %}";
}

}  // namespace palmette::language
