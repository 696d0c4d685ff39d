#include "domains/language/chat/answer_spans.h"

#include "core/text.h"
#include "domains/language/jinja/strings.h"

namespace palmette::language {
namespace {

constexpr std::string_view kMark = "qzpalmettezq";  // Only letters and digits, which no filter changes.
constexpr size_t kMarkDigits = 8;

/// Turn i has the marks 2 i before its words, and 2 i + 1 after them.
std::string mark(size_t number) { return fmt::format("{}{:0{}}", kMark, number, kMarkDigits); }

/// The texts of a message that are not blank.
std::vector<std::string*> words_in(io::OrderedJson& message) {
  std::vector<std::string*> all;
  if (!message.contains("content")) return all;
  for (io::OrderedJson& part : message["content"]) {
    io::OrderedJson& text = part.contains("text") ? part["text"] : part;
    if (text.is_string() && !jinja::stripped(text.get_ref<std::string&>()).empty())
      all.push_back(text.get_ptr<std::string*>());
  }
  return all;
}

enum class Marks : uint8_t { kBoth, kEnds, kNone };

/// The marks go inside any white space, which a template may trim.
Dialogue marked(Dialogue dialogue, Marks which) {
  for (size_t i = 0; i < dialogue.messages.size() && which != Marks::kNone; ++i) {
    const std::vector<std::string*> words = words_in(dialogue.messages[i]);
    if (words.empty()) continue;
    words.back()->insert(jinja::stripped(*words.back(), jinja::kRight).size(), mark(2 * i + 1));
    if (which == Marks::kBoth)
      words[0]->insert(words[0]->size() - jinja::stripped(*words[0], jinja::kLeft).size(), mark(2 * i));
  }
  return dialogue;
}

/// A text without its marks, and where each of them was.
struct Unmarked {
  explicit Unmarked(std::string_view with_marks) {
    for (size_t at = 0; (at = with_marks.find(kMark)) != std::string::npos;) {
      const auto number = parsed_as<size_t>(with_marks.substr(at + kMark.size(), kMarkDigits));
      text += with_marks.substr(0, number ? at : at + 1);
      if (number) places[*number] = text.size();
      with_marks.remove_prefix(std::min(with_marks.size(), at + (number ? kMark.size() + kMarkDigits : 1)));
    }
    text += with_marks;
  }

  std::string text;
  std::map<size_t, size_t> places;
};

size_t common_length(std::string_view a, std::string_view b) {
  size_t length = std::ranges::mismatch(a, b).in1 - a.begin();
  while (length > 0 && length < a.size() && (a[length] & 0xC0) == 0x80) --length;
  return length;
}

/// Where two texts have the latest of the marks below `limit` that both have: in the first, and in the second.
std::pair<size_t, size_t> last_common_mark(const Unmarked& a, const Unmarked& b, size_t limit) {
  std::pair<size_t, size_t> latest;
  for (const auto& [number, place] : a.places) {
    if (number < limit && b.places.contains(number)) latest = std::max(latest, {place, b.places.at(number)});
  }
  return latest;
}

/// The roles of the messages with words whose closing marks the text lacks.
std::set<std::string> roles_missing(const Unmarked& whole, Dialogue shown) {
  std::set<std::string> roles;
  for (size_t i = 0; i < shown.messages.size(); ++i) {
    if (!whole.places.contains(2 * i + 1) && !words_in(shown.messages[i]).empty())
      roles.insert(shown.messages[i].value("role", ""));
  }
  return roles;
}

}  // namespace

TurnEnds::TurnEnds(const ChatTemplate& chat_template, std::vector<std::string> added, std::set<std::string> stops,
                   bool in_parts)
    : added_(std::move(added)), stops_(std::move(stops)) {
  std::erase_if(added_, [](const std::string& token) { return jinja::stripped(token).empty(); });
  std::ranges::stable_sort(added_, std::greater(), &std::string::size);
  Dialogue probe;
  for (const char* role : {"user", "assistant"}) {
    const io::OrderedJson parts = io::OrderedJson::array({{{"type", "text"}, {"text", role}}});
    probe.messages.push_back({{"role", role}, {"content", in_parts ? parts : io::OrderedJson(role)}});
  }
  const Unmarked written(chat_template.render(marked(probe, Marks::kEnds), false).text);
  const std::string after = written.places.contains(3) ? written.text.substr(written.places.at(3)) : "";
  std::string_view rest = jinja::stripped(after, jinja::kRight);
  // Of the tokens at the very end, the first is the turn's. Those after it end the whole text.
  for (size_t length = 0; (length = last_token_in(rest)) > 0;
       rest = jinja::stripped(rest.substr(0, rest.size() - length), jinja::kRight))
    stops_.insert(usual_ = rest.substr(rest.size() - length));
}

size_t TurnEnds::last_token_in(std::string_view text) const {
  const auto found = std::ranges::find_if(added_, [&](const std::string& token) { return text.ends_with(token); });
  return found != added_.end() ? found->size() : 0;
}

size_t TurnEnds::end_in(std::string_view between, std::string_view alone) const {
  alone = jinja::stripped(alone, jinja::kRight);
  const size_t shared = common_length(between, alone);
  const auto stop_at_end = [&](std::string_view text) {
    const size_t length = last_token_in(text);
    return stops_.contains(std::string(text.substr(text.size() - length))) ? length : 0;
  };
  std::string_view answer = between.substr(0, shared);
  if (shared < alone.size() ||
      last_token_in(answer) == 0) {  // It is written differently, or the next turn's role ends it.
    size_t end = 0;
    for (const std::string& stop : stops_) {
      if (const size_t place = between.rfind(stop); place != std::string::npos)
        end = std::max(end, place + stop.size());
    }
    const auto opens = [&](const std::string& token) {
      return jinja::stripped(between, jinja::kLeft).starts_with(token);
    };
    if (const auto first = std::ranges::find_if(added_, opens); end == 0 && !alone.empty() && first != added_.end())
      end = between.find(*first) + first->size();
    answer = between.substr(0, end > 0 ? end : shared);
  }
  for (size_t length = 0; (length = stop_at_end(answer)) > 0;) {
    const std::string_view before = jinja::stripped(answer.substr(0, answer.size() - length), jinja::kRight);
    if (stop_at_end(before) == 0) break;
    answer = before;
  }
  return answer.size();
}

std::set<std::string> roles_left_out(const ChatTemplate& chat_template, const Dialogue& dialogue) {
  const Dialogue shown = marked(dialogue, Marks::kEnds);
  const Unmarked whole(chat_template.render(shown, true).text);
  // If the template looks at the words, the marks tell nothing.
  if (whole.text != chat_template.render(dialogue, true).text) return {};
  std::set<std::string> roles = roles_missing(whole, shown);
  roles.erase("assistant");  // Many leave out what it says beside a call.
  return roles;
}

Transcript transcribe(const ChatTemplate& chat_template, const Dialogue& dialogue, const TurnEnds& ends) {
  const auto answers = [&](size_t i) { return dialogue.messages[i].at("role") == "assistant"; };
  const size_t count = dialogue.messages.size();
  const jinja::Rendered plain = chat_template.render(dialogue, !answers(count - 1));
  Dialogue shown;
  Unmarked whole("");
  for (const Marks which :
       {Marks::kBoth, Marks::kEnds, Marks::kNone}) {  // A template may look at how the words begin or end.
    whole = Unmarked(chat_template.render(shown = marked(dialogue, which), !answers(count - 1)).text);
    if (whole.text == plain.text) break;
  }
  require(whole.text == plain.text, "it holds the word {}, which marks turns", kMark);
  Transcript found{plain.text};
  if (!whole.places.empty()) found.roles_left_out = roles_missing(whole, shown);
  const std::string_view text = plain.text;
  Dialogue so_far{.variables = shown.variables};
  for (size_t i = 0; i < count; ++i) {
    const Unmarked asked(answers(i) && i > 0 ? chat_template.render(so_far, true).text : "");
    so_far.messages.push_back(shown.messages[i]);
    if (!answers(i)) continue;
    const auto [anchor, in_asked] = last_common_mark(whole, asked, 2 * i);
    size_t first = anchor + common_length(text.substr(anchor), std::string_view(asked.text).substr(in_asked)),
           limit = text.size();
    if (const auto own = whole.places.find(2 * i); own != whole.places.end())
      first = i > 0 ? std::min(first, own->second) : own->second;
    const size_t least = found.answers.empty() ? 0 : found.answers.back().end;
    require(first >= least || anchor > 0, "the chat template does not show where its answer {} begins",
            found.answers.size() + 1);
    first = std::max(first, least);
    for (const auto& [number, place] : whole.places)
      limit = number > 2 * i + 1 && place >= first ? std::min(limit, place) : limit;
    const Unmarked alone = i + 1 == count ? whole : Unmarked(chat_template.render(so_far, false).text);
    auto [last, in_alone] = last_common_mark(whole, alone, 2 * i + 2);
    last = std::min(last, limit);
    const size_t skipped = std::max(first, last) - last;  // An answer without words has only the mark before it.
    const std::string_view after = std::string_view(alone.text).substr(std::min(in_alone + skipped, alone.text.size()));
    jinja::Span& answer = found.answers.emplace_back(
        first, last + skipped + ends.end_in(text.substr(last + skipped, limit - last - skipped), after));
    for (const jinja::Span& tagged : plain.generated) {
      if (tagged.first >= least && tagged.first < answer.end && tagged.end > first) answer = tagged;
    }
  }
  return found;
}

}  // namespace palmette::language
