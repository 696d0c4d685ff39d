#include "domains/language/serving/tool_calls.h"

#include "core/text.h"
#include "domains/language/chat/tool_records.h"

namespace palmette::language {
namespace {

constexpr std::string_view kOpeningTag = "<tool_call>", kClosingTag = "</tool_call>";

}  // namespace

bool CallReader::read(std::string_view json) {
  io::OrderedJson all;
  try {
    all = io::parse_ordered(json, "");
  } catch (const InputError&) {
    return false;
  }
  for (const io::OrderedJson& call : all.is_array() ? all : io::OrderedJson::array({all})) {
    if (!call.contains("name") || !call["name"].is_string() || !tools_.contains(call["name"])) return false;
    const io::OrderedJson arguments = call.value("arguments", call.value("parameters", io::OrderedJson::object()));
    calls.push_back({call["name"], arguments.is_string() ? arguments.get<std::string>() : text_of_json(arguments)});
  }
  return !calls.empty();
}

std::string CallReader::add(std::string_view text, bool is_last) {
  if (tools_.empty()) return std::string(text);
  held_ += text;
  const bool is_json = !has_begun_ && trimmed(held_).find_first_of("[{") == 0;
  size_t plain = is_json || (!has_begun_ && trimmed(held_).empty()) ? 0 : held_.size();
  for (size_t at = 0; at < plain; ++at) {
    if (kOpeningTag.starts_with(std::string_view(held_).substr(at, kOpeningTag.size()))) plain = at;
  }
  std::string said = held_.substr(0, plain);
  held_.erase(0, plain);
  has_begun_ |= plain > 0;
  if (!is_last) return said;
  std::string_view rest = trimmed(held_);
  bool are_calls = is_json ? read(std::exchange(rest, "")) : rest.starts_with(kOpeningTag);
  while (are_calls && rest.starts_with(kOpeningTag)) {
    const size_t end = std::min(rest.find(kClosingTag), rest.size());
    are_calls = read(rest.substr(kOpeningTag.size(), end - kOpeningTag.size()));
    rest = trimmed(rest.substr(std::min(end + kClosingTag.size(), rest.size())));
  }
  if (!are_calls) calls.clear();
  return said.append(are_calls ? rest : held_);
}

}  // namespace palmette::language
