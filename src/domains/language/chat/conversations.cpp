#include "domains/language/chat/conversations.h"

#include <ranges>

#include "core/text.h"
#include "domains/language/chat/tool_records.h"
#include "io/tables/records.h"
#include "io/text/encoding.h"

namespace palmette::language {
namespace {

/// The first of these members that is not null.
const io::Json* first_of(const io::Json& record, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const io::Json* value = io::find_field(record, name); value != nullptr && !value->is_null()) return value;
  }
  return nullptr;
}

std::string string_in(const io::Json* value, const char* what) {
  if (value == nullptr || !value->is_string())
    refuse("{} is {}, not a string", what, value == nullptr ? "missing" : io::excerpt(*value));
  return *value;
}

/// A path or a data URI. Hugging Face data sets store an image's "bytes" beside the "path" that it once had.
std::string image_named(io::RecordFields& fields, const io::Json& value) {
  if (!value.is_object()) return string_in(&value, "an image's path");
  fields.allow({"detail"});
  const io::Json *bytes = fields.take_essential(value, {"bytes"}),
                 *path = fields.take_essential(value, {"path", "url"});
  if (bytes == nullptr || io::is_blank(*bytes)) return string_in(path, "an image's path");
  const std::string text = string_in(bytes, "an image's 'bytes'");
  return text.starts_with("data:") ? text : "data:;base64," + text;
}

void add_part(io::RecordFields& fields, Turn& turn, const io::Json& part) {
  const std::string type = lower_case(string_in(fields.take_essential(part, {"type"}), "a part's 'type'"));
  if (type == "text") {
    turn.text += string_in(fields.take_essential(part, {"text"}), "a part's 'text'");
    return;
  }
  require(type == "image" || type == "image_url", "a part has the type '{:.40}'; only text and image are read", type);
  turn.opens_with_image |= turn.text.empty();
  turn.text += kImageMarker;
  const io::Json* own = fields.take_essential(part, {"image", "image_url", "path", "url"});
  if (own != nullptr && !io::is_blank(*own)) turn.images.push_back(image_named(fields, *own));
  if (const io::Json* index = fields.take(part, {"index"})) turn.image_indices.push_back(*index);
}

void add_content(io::RecordFields& fields, Turn& turn, const io::Json* content, const char* what) {
  if (content == nullptr || !content->is_array()) {
    turn.text = string_in(content, what);
    return;
  }
  for (const io::Json& part : *content) add_part(fields, turn, part);
}

/// Whether the object's field says to learn from it; nothing if it has no such field.
std::optional<bool> wanted_by(io::RecordFields& fields, const io::Json& object, const char* name) {
  const io::Json* mark = fields.take(object, {name});
  if (mark == nullptr || io::is_blank(*mark)) return std::nullopt;
  if (mark->is_boolean()) return mark->get<bool>();
  if (*mark != 0 && *mark != 1)
    refuse("'{}' is {}, and only 0 and 1 are read. {}", name, io::excerpt(*mark), fields.audit().remedy({name}));
  return *mark == 1;
}

/// An answer is learnt if the list that holds it is `trained`, unless its own mark says otherwise.
Turn turn_of(io::RecordFields& fields, const io::Json& message, bool trained) {
  const io::Json* role = fields.take_essential(message, {"role", "from"});
  Turn turn{.role = lower_case(trimmed(string_in(role, "a message's 'role'")))};
  static const std::map<std::string, std::string> kRoles = {{"system", "system"},
                                                            {"developer", "developer"},
                                                            {"user", "user"},
                                                            {"human", "user"},
                                                            {"assistant", "assistant"},
                                                            {"gpt", "assistant"},
                                                            {"function_call", "assistant"},
                                                            {"tool", "tool"},
                                                            {"function", "tool"},
                                                            {"observation", "tool"},
                                                            {"ipython", "tool"}};
  require(kRoles.contains(turn.role),
          "a message has the role '{:.40}'; only system, developer, user, assistant and tool are read", turn.role);
  const bool is_call = std::exchange(turn.role, kRoles.at(turn.role)) == "function_call";
  const io::Json* content = fields.take_essential(message, {"content", "value"});
  const io::Json* calls = is_call ? std::exchange(content, nullptr)
                                  : (turn.answers() ? fields.take(message, {"tool_calls", "function_call"}) : nullptr);
  if (calls != nullptr && !io::is_blank(*calls) && *calls != "[]")
    turn.others["tool_calls"] = tool_calls_in(fields.as_written(*calls));
  if (turn.role == "tool" && content != nullptr && content->is_object()) {
    turn.text = text_of_json(fields.as_written(*content));
  } else if (content != nullptr || turn.others.empty()) {
    add_content(fields, turn, content, "a message's 'content'");
  }
  if (const io::Json* thought =
          turn.answers() ? fields.take(message, {"reasoning_content", "reasoning", "thinking"}) : nullptr)
    turn.reasoning = string_in(thought, "a message's reasoning");
  for (const char* name : {"name", "tool_call_id"}) {
    if (const io::Json* value = turn.role == "tool" ? fields.take(message, {name}) : nullptr)
      turn.others[name] = *value;
  }
  for (const char* name : {"weight", "train", "training", "loss"}) {
    const std::optional<bool> wanted = wanted_by(fields, message, name);
    if (!wanted) continue;
    if (*wanted && !turn.answers())
      refuse("'{}' asks to learn a {} turn, and only the assistant's are learnt. {}", name, turn.role,
             fields.audit().remedy({name}));
    turn.unwanted |= !*wanted && turn.answers();
    trained = *wanted;
  }
  turn.trained = trained && turn.answers() && !turn.unwanted;
  return turn;
}

/// A bare text is a turn of that role, and a lone message is a list of one.
std::vector<Turn> turns_of(io::RecordFields& fields, const io::Json* messages, const char* role, bool trained) {
  if (messages == nullptr) return {};
  if (messages->is_object()) return {turn_of(fields, *messages, trained)};
  if (messages->is_string()) {
    Turn turn{role, *messages};
    turn.trained = trained && turn.answers();
    return {turn};
  }
  if (!messages->is_array()) refuse("{} is not a list of messages", io::excerpt(*messages));
  std::vector<Turn> turns;
  for (const io::Json& message : *messages) turns.push_back(turn_of(fields, message, trained));
  return turns;
}

std::vector<Turn> joined_turns(std::vector<Turn> turns, const std::vector<Turn>& more) {
  turns.insert(turns.end(), more.begin(), more.end());
  return turns;
}

std::string words_of(const Turn& turn) { return std::string(trimmed(replaced(turn.text, kImageMarker, ""))); }

Conversation pair_of(io::RecordFields& fields) {
  const io::Json& record = fields.record();
  const io::Json *chosen = fields.take(record, {"chosen"}), *rejected = fields.take(record, {"rejected"});
  require(chosen != nullptr && rejected != nullptr, "it needs 'chosen' and 'rejected', and has {}",
          io::field_names(record));
  fields.allow({"score_chosen", "score_rejected", "chosen_score", "rejected_score", "chosen_rating", "rejected_rating",
                "chosen-rating", "rejected-rating", "chosen-model", "rejected-model"});
  std::vector<Turn> prompt =
      turns_of(fields, fields.take(record, {"prompt", "messages", "conversations"}), "user", false);
  const std::vector<Turn> own = turns_of(fields, chosen, "assistant", false);
  // Unless they go on from the prompt with an answer, they must repeat it.
  if (!own.empty() && !own[0].answers()) {
    const auto is_repeated = [&](const Turn& turn) {
      return std::ranges::any_of(own, [&](const Turn& copy) {
        return words_of(copy) == words_of(turn) && (turn.images.empty() || copy.images == turn.images);
      });
    };
    require(std::ranges::all_of(prompt, is_repeated), "'chosen' neither answers the prompt nor repeats it");
    prompt.clear();
  }
  std::vector<Turn> better = joined_turns(prompt, own),
                    worse = joined_turns(prompt, turns_of(fields, rejected, "assistant", false));
  const auto agree = [](const Turn& a, const Turn& b) {
    return a.role == b.role && a.text == b.text && a.images == b.images && a.others == b.others;
  };
  require(worse.size() > 1 && worse.size() == better.size() && worse.back().answers() && better.back().answers() &&
              std::equal(worse.begin(), worse.end() - 1, better.begin(), agree),
          "'chosen' and 'rejected' must follow one prompt, and differ only in a last assistant turn");
  require(!better.back().unwanted, "the answer in 'chosen' is marked as not to be learnt");
  for (Turn& turn : better) turn.trained = false;
  worse.back().trained = better.back().trained = true;
  return {.turns = better, .rejected = worse.back()};
}

/// Alpaca's input follows its instruction, after an empty line.
Conversation instruction_of(io::RecordFields& fields) {
  const io::Json& record = fields.record();
  fields.allow({"text"});  // It is the other fields in Alpaca's own template.
  std::vector<Turn> turns;
  const auto add = [&](const io::Json* asked, const io::Json* answer) {
    turns.push_back({"user", string_in(asked, "an instruction")});
    if (answer != nullptr)
      turns.push_back({.role = "assistant", .text = string_in(answer, "an answer"), .trained = true});
  };
  if (const io::Json* history = fields.take(record, {"history"}); history != nullptr && !io::is_blank(*history)) {
    for (const io::Json& pair : *history) {
      require(pair.is_array() && pair.size() == 2, "'history' has {}, and not a question with its answer",
              io::excerpt(pair));
      add(&pair[0], &pair[1]);
    }
  }
  const size_t last = turns.size();
  add(fields.take(record, {"instruction"}), fields.take(record, {"output", "response"}));
  if (const io::Json* input = fields.take(record, {"input", "context"}); input != nullptr && !io::is_blank(*input))
    turns[last].text += (turns[last].text.empty() ? "" : "\n\n") + string_in(input, "'input'");
  return {turns};
}

Conversation dialogue_of(io::RecordFields& fields, RecordUse use) {
  const io::Json& record = fields.record();
  const io::Json *messages = fields.find(record, {"messages", "conversations", "conversation"}),
                 *prompt = fields.find(record, {"prompt"});
  if (messages != nullptr && (prompt == nullptr || !io::is_blank(*messages)))
    return {turns_of(fields, fields.take(record, {"messages", "conversations", "conversation"}), "user", true)};
  if (prompt == nullptr && fields.find(record, {"instruction"}) != nullptr) return instruction_of(fields);
  require(prompt != nullptr, "it has no 'messages', 'prompt' or 'instruction', only {}", io::field_names(record));
  const std::vector<Turn> asked = turns_of(fields, fields.take(record, {"prompt"}), "user", false);
  // For a reward, a "response" is one more field that its function gets.
  const io::Json* answer = use == RecordUse::kAnswers ? fields.take(record, {"completion", "response"})
                                                      : fields.take(record, {"completion"});
  return {joined_turns(asked, turns_of(fields, answer, "assistant", true))};
}

/// A system prompt beside the messages is their first turn.
void add_system_turn(io::RecordFields& fields, std::vector<Turn>& turns) {
  for (const char* name : {"system", "system_prompt", "system_message"}) {
    const io::Json* given = fields.find(fields.record(), {name});
    if (given == nullptr || io::is_blank(*given)) continue;
    Turn system{"system"};
    add_content(fields, system, fields.take(fields.record(), {name}), "the system prompt");
    if (turns[0].role != "system") turns.insert(turns.begin(), system);
    if (trimmed(turns[0].text).empty()) turns[0] = system;
    if (trimmed(turns[0].text) != trimmed(system.text))
      refuse("'{}' differs from the system turn that it has already. {}", name, fields.audit().remedy({name}));
  }
}

/// A record is marked as a bad example by a "label" of false, as in TRL's unpaired preferences, or by a "weight" of 0.
/// Any other label could be a class, so it stays unused.
bool is_marked_bad(io::RecordFields& fields) {
  const io::Json& record = fields.record();
  const io::Json* label = fields.find(record, {"label"});
  const bool labelled_bad = label != nullptr && label->is_boolean() && wanted_by(fields, record, "label") == false;
  return wanted_by(fields, record, "weight") == false || labelled_bad;
}

std::vector<std::string> images_in(io::RecordFields& fields, const std::vector<Turn>& turns) {
  std::vector<std::string> listed, within;
  if (const io::Json* given = fields.take(fields.record(), {"images", "image"});
      given != nullptr && !io::is_blank(*given)) {
    if (!given->is_array()) listed.push_back(image_named(fields, *given));
    for (size_t i = 0; given->is_array() && i < given->size(); ++i) listed.push_back(image_named(fields, (*given)[i]));
  }
  for (int64_t place = 0; const Turn& turn : turns) {
    within.insert(within.end(), turn.images.begin(), turn.images.end());
    for (const io::Json& index : turn.image_indices) {
      if (index != place++)
        refuse("an image part has the 'index' {}, and images are shown in their order from 0. {}", io::excerpt(index),
               fields.audit().remedy({"index"}));
    }
  }
  require(listed.empty() || within.empty() || within == listed,
          "it names some images in 'images' and others in its messages");
  return listed.empty() ? within : listed;
}

size_t markers_in(const Turn& turn) {
  size_t count = 0;
  for (size_t at = 0; (at = turn.text.find(kImageMarker, at)) != std::string::npos; ++at) ++count;
  require(count == 0 || !turn.answers(), "an assistant turn has an image marker");
  return count;
}

}  // namespace

void place_images(std::vector<Turn>& turns, size_t images) {
  size_t markers = 0;
  for (const Turn& turn : turns) markers += markers_in(turn);
  const auto first = std::ranges::find(turns, "user", &Turn::role);
  require(markers == images || (markers == 0 && first != turns.end()), "it has {} image marker{} and {} image{}",
          markers, markers == 1 ? "" : "s", images, images == 1 ? "" : "s");
  for (; markers < images; ++markers) {
    first->text.insert(0, kImageMarker);
    first->opens_with_image = true;
  }
}

Conversation parse_conversation(io::RecordFields& fields, RecordUse use, bool sees) {
  Conversation read = use == RecordUse::kPairs ? pair_of(fields) : dialogue_of(fields, use);
  require(!read.turns.empty(), "it has no turns");
  add_system_turn(fields, read.turns);
  read.variables = template_variables_in(fields);
  const bool bad = use == RecordUse::kAnswers && is_marked_bad(fields);
  for (Turn& turn : read.turns) {
    turn.unwanted |= bad && turn.answers();
    turn.trained &= !bad;
    fields.repeats(words_of(turn));
    fields.repeats(trimmed(turn.text));
  }
  read.images = images_in(fields, read.turns);
  require(sees || (read.images.empty() && std::ranges::none_of(read.turns, &Turn::opens_with_image)),
          "it has images, and the model reads only text. Give it an encoder with model.vision.");
  if (sees) place_images(read.turns, read.images.size());
  if (sees && read.rejected) markers_in(*read.rejected);
  return read;
}

bool holds_conversations(const fs::path& path, const io::Reading& reading) {
  if (!fs::is_regular_file(path)) return false;  // A pipe can be read only once.
  try {
    bool found = false;
    const auto look = [&](const io::Json& record, const std::string&, const io::AsWritten&) {
      const io::Json* messages = first_of(record, {"messages", "conversations", "conversation"});
      const bool answered =
          (first_of(record, {"prompt"}) != nullptr &&
           first_of(record, {"completion", "response", "images", "image"}) != nullptr) ||
          (first_of(record, {"instruction"}) != nullptr && first_of(record, {"output", "response"}) != nullptr);
      found = (answered || (messages != nullptr && messages->is_array())) && first_of(record, {"text"}) == nullptr;
      return false;
    };
    io::Input input(path);
    io::for_each_record(input, reading, look);
    return found;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace palmette::language
