#include "io/questions.h"

#include <charconv>

#include "core/text.h"
#include "io/encoding.h"
#include "io/records.h"

namespace palmette::io {
namespace {

constexpr size_t kMostChoices = 1000;

/// The first of these fields that the record has. The later names are those of public data sets.
const Json& field(const Json& record, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const Json* value = find_field(record, name)) return *value;
  }
  refuse("there is no field '{}', only {}", *names.begin(), field_names(record));
}

std::vector<std::string> texts_of(const Json& list, const char* what) {
  require(list.is_array() && list.size() >= 2 && list.size() <= kMostChoices, "the {} are {}, not a list of 2 to {}",
          what, excerpt(list), kMostChoices);
  std::vector<std::string> texts;
  for (const Json& item : list) {
    require(item.is_number() || (item.is_string() && !trimmed(item.get_ref<const std::string&>()).empty()),
            "one of the {} is {}, not a text", what, excerpt(item));
    texts.push_back(item.is_string() ? item.get<std::string>() : item.dump());
  }
  return texts;
}

/// A number is an index. A text may be a label, a choice, an index or a letter, as long as these readings agree.
int64_t answer_index(const Json& answer, const std::vector<std::string>& choices,
                     const std::vector<std::string>& labels) {
  const int64_t count = std::ssize(choices);
  const auto position = [](const std::vector<std::string>& list, std::string_view text) {
    return std::ranges::find(list, text, trimmed) - list.begin();
  };
  std::vector<int64_t> readings;
  if (answer.is_number() && answer >= 0 && answer < count && answer == answer.get<int64_t>())
    readings.push_back(answer);
  if (answer.is_string()) {
    const std::string_view text = trimmed(answer.get_ref<const std::string&>());
    if (position(labels, text) < std::ssize(labels)) return position(labels, text);
    readings.push_back(position(choices, text));
    int64_t number = -1;
    if (std::from_chars(text.data(), text.data() + text.size(), number).ptr == text.data() + text.size())
      readings.push_back(number);
    if (text.size() == 1 && lower_case(text)[0] <= 'z') readings.push_back(lower_case(text)[0] - 'a');
  }
  std::erase_if(readings, [count](int64_t index) { return index < 0 || index >= count; });
  require(!readings.empty(), "the answer {} is not one of the {} choices, its letter, or its index from 0",
          excerpt(answer), count);
  require(std::ranges::min(readings) == std::ranges::max(readings),
          "the answer {} could be a choice's text or its place. Give its index from 0 as a number, without quotes.",
          excerpt(answer));
  return readings[0];
}

Question question_of(const Json& record) {
  if (!record.is_object()) refuse("expected an object and found {}", excerpt(record));
  const Json& text = field(record, {"question", "query", "prompt", "ctx", "context"});
  require(text.is_string(), "the question is {}, not a text", excerpt(text));
  const Json& choices = field(record, {"choices", "options", "endings"});
  Question question{.text = text,
                    .choices = texts_of(choices.is_object() ? field(choices, {"text"}) : choices, "choices")};
  std::vector<std::string> labels;
  if (const Json* listed = find_field(choices, "label")) labels = texts_of(*listed, "labels");
  require(labels.empty() || labels.size() == question.choices.size(), "there are {} labels for {} choices",
          labels.size(), question.choices.size());
  question.answer = answer_index(field(record, {"answer", "label", "gold", "answerKey"}), question.choices, labels);
  return question;
}

}  // namespace

std::vector<Question> parse_questions(std::string bytes, const std::string& name) {
  std::vector<Question> questions;
  for_each_record(decode_text(std::move(bytes), name), name, false,
                  [&](const Json& record) { questions.push_back(question_of(record)); });
  require(!questions.empty(), "{} holds no questions", name);
  return questions;
}

}  // namespace palmette::io
