#include "domains/language/inference/questions.h"

#include <charconv>

#include "core/text.h"
#include "io/tables/records.h"
#include "io/text/encoding.h"

namespace palmette::language {
namespace {

constexpr size_t kMostChoices = 1000;

/// Refuses an object that lacks the member.
const io::Json& present(const io::Json* member, const char* name, const io::Json& object) {
  if (member == nullptr) refuse("there is no field '{}' that holds anything, among {}", name, io::field_names(object));
  return *member;
}

std::vector<std::string> texts_of(const io::Json& list, const char* what) {
  require(list.is_array() && list.size() >= 2 && list.size() <= kMostChoices, "the {} are {}, not a list of 2 to {}",
          what, io::excerpt(list), kMostChoices);
  std::vector<std::string> texts;
  for (const io::Json& item : list) {
    require(item.is_number() || (item.is_string() && !trimmed(item.get_ref<const std::string&>()).empty()),
            "one of the {} is {}, not a text", what, io::excerpt(item));
    texts.push_back(item.is_string() ? item.get<std::string>() : item.dump());
  }
  return texts;
}

/// A number is an index. A text may be a label, a choice, an index or a letter, as long as these readings agree.
int64_t answer_index(const io::Json& answer, const std::vector<std::string>& choices,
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
          io::excerpt(answer), count);
  require(std::ranges::min(readings) == std::ranges::max(readings),
          "the answer {} could be a choice's text or its place. Give its index from 0 as a number, without quotes.",
          io::excerpt(answer));
  return readings[0];
}

/// The question, on the line after its passage. The later names of each are those of public data sets.
std::string asked_text(io::RecordFields& fields) {
  const io::Json& record = fields.record();
  const io::Json& asked = present(
      fields.take(record, {"question", "query", "prompt", "question_stem", "ctx", "context"}), "question", record);
  require(asked.is_string(), "the question is {}, not a text", io::excerpt(asked));
  std::string text = asked;
  fields.repeats(trimmed(text));
  bool has_passage = false;
  for (const char* name : {"context", "passage", "article", "paragraph", "story", "ctx"}) {
    const io::Json* field = fields.find(record, {name});
    if (field == nullptr || field == &asked || !field->is_string() || io::is_blank(*field)) continue;
    const std::string passage = *field;
    if (text.starts_with(trimmed(passage))) {
      fields.repeats(trimmed(passage));
    } else if (!std::exchange(has_passage, true)) {  // A second one is refused, since their order is not known.
      fields.take(record, {name});
      text.insert(0, passage.ends_with('\n') || text.empty() ? passage : passage + '\n');
    }
  }
  return text;
}

Question question_of(const io::Json& record, io::FieldAudit& audit) {
  io::RecordFields fields(record, audit);
  // HellaSwag has the halves and the topic of its context. An explanation is of the answer, so the model must not see
  // it.
  fields.allow({"ctx_a", "ctx_b", "activity_label", "question_concept", "explanation", "rationale", "cot_content"});
  Question question{.text = asked_text(fields)};
  const io::Json& choices = present(fields.take(record, {"choices", "options", "endings"}), "choices", record);
  question.choices = texts_of(
      choices.is_object() ? present(fields.take_essential(choices, {"text"}), "text", choices) : choices, "choices");
  std::vector<std::string> labels;
  if (const io::Json* listed = fields.take_essential(choices, {"label"})) labels = texts_of(*listed, "labels");
  require(labels.empty() || labels.size() == question.choices.size(), "there are {} labels for {} choices",
          labels.size(), question.choices.size());
  const char* answered = nullptr;
  for (const char* name : {"answer", "label", "gold", "answerKey", "answer_index", "answer_idx"}) {
    const io::Json* answer = fields.find(record, {name});
    if (answer == nullptr || io::is_blank(*answer)) continue;
    fields.take(record, {name});
    try {
      const int64_t index = answer_index(*answer, question.choices, labels);
      require(answered == nullptr || index == question.answer, "the answer {} is another choice", io::excerpt(*answer));
      question.answer = index;
    } catch (const InputError& error) {
      if (answered == nullptr) throw;
      refuse("'{}' does not agree with '{}': {}. {}", name, answered, error.what(), audit.remedy({name}));
    }
    answered = name;
  }
  require(answered != nullptr, "there is no field 'answer' that holds anything, among {}", io::field_names(record));
  fields.finish();
  return question;
}

}  // namespace

std::vector<Question> read_questions(const fs::path& path, const io::Reading& how, io::FieldAudit& audit) {
  how.forbid_table_options("questions are records");
  std::vector<Question> questions;
  io::Input input(path);
  size_t bytes = 0;
  io::for_each_record(input, how, [&](const io::Json& record, const std::string& place, const io::AsWritten&) {
    const Question& added = questions.emplace_back(io::reading(place, [&] { return question_of(record, audit); }));
    for (const std::string& choice : added.choices) bytes += added.text.size() + choice.size() + 32;
    require(std::cmp_less_equal(bytes, 4 * io::kLargestText),
            "{} holds more than the limit of 1 GiB of questions, with each counted once for each choice", input.name());
    return true;
  });
  require(!questions.empty(), "{} holds no questions", input.name());
  return questions;
}

}  // namespace palmette::language
