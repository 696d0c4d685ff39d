#include "domains/language/text/corpus.h"

#include <fmt/ranges.h>

#include <ranges>
#include <set>

#include "io/tables/fields.h"
#include "io/tables/records.h"
#include "io/tables/table_reader.h"

namespace palmette::language {
namespace {

/// Gets each text, and returns whether to go on.
using TextVisitor = std::function<bool(std::string_view)>;

/// Takes one field's text from each record or row, and says at the end what it has left out.
class FieldReader {
 public:
  FieldReader(const TextFile& file, io::Input& input, bool prompts, TextVisitor visit)
      : file_(file), input_(input), prompts_(prompts), visit_(std::move(visit)) {
    if (prompts) wanted_.emplace_back("prompt");
    wanted_.emplace_back("text");
    if (!file.field.empty()) wanted_ = {file.field};
  }

  /// False if the file is a plain text, which `text` then holds.
  bool read(std::optional<io::TextInput>& text) {
    const std::string ending = input_.ending();
    const io::RecordVisitor add = [&](const io::Json& record, const std::string& place, const io::AsWritten&) {
      return io::reading(place, [&] { return add_record(record); });
    };
    std::string summary;
    if (input_.is_parquet()) {
      io::for_each_record(input_, file_.reading, add);
    } else if (ending == ".csv" || ending == ".tsv") {
      summary = read_table();
    } else if (io::holds_records(input_, text.emplace(input_, file_.reading))) {
      io::for_each_record(input_, *text, add);
    } else {
      return false;
    }
    if (summary.empty()) summary = counted(count_, "record");
    if (!taken_.empty()) summary += fmt::format("; the text is '{:.80}'", taken_);
    if (empty_ > 0) summary += fmt::format(", which is empty in {} of them", empty_);
    if (!others_.empty())
      summary += fmt::format("; not used: {:.300}", fmt::format("'{}'", fmt::join(others_, "', '")));
    file_.reading.note(input_.name(), summary);
    return true;
  }

 private:
  bool add_text(std::string_view text) {
    ++count_;
    if (!trimmed(text).empty()) return visit_(text);
    ++empty_;
    return true;
  }

  /// Whether a field beside the text may change what that means. A prompt may have its expected answer beside it.
  [[nodiscard]] bool matters(const std::string& name, std::string_view value) const {
    static const std::set<std::string> kAnswers = {"answer", "answers", "completion", "response", "output",
                                                   "label",  "target",  "reference",  "expected", "solution",
                                                   "text",   "chosen",  "rejected"};
    if (prompts_) return !io::is_bookkeeping(name) && !kAnswers.contains(name);
    if (name == "weight") return parsed_as<double>(value) == 0;
    return name == "system" || (name == "label" && value == "false");
  }

  /// Such a field is left out only if the user has named the field to take.
  void leave_out(const std::string& name, std::string_view value) {
    const std::string plain = lower_case(name);
    if (file_.field.empty() && matters(plain, value)) {
      refuse("'{:.80}' would not be used, and may change what the text means. To leave it out, give {}.", name,
             file_.reading.setting("text_field", taken_));
    }
    if (plain == "split" && file_.reading.by_keys) splits_.see(value);
    if (others_.size() < 100) others_.insert(name);
  }

  bool add_record(const io::Json& record) {
    if (record.is_string() && file_.field.empty()) return add_text(record.get_ref<const std::string&>());
    if (!record.is_object()) refuse("expected an object and found {}", io::excerpt(record));
    const io::Json* value = nullptr;
    for (const std::string& name : wanted_) value = value != nullptr ? value : io::find_field(record, name);
    // Once a record has had a prompt, all must.
    if (prompts_ && count_ == 0 && value != nullptr && value == io::find_field(record, "prompt")) wanted_.resize(1);
    if (value == nullptr && file_.field.empty() && record.size() == 1 && wanted_.back() == "text")
      value = &record.front();
    if (value == nullptr) {
      refuse("there is no field '{}', only {}. Name the field with {}.", wanted_[0], io::field_names(record),
             file_.reading.setting("text_field"));
    }
    if (!value->is_string() && !value->is_null()) refuse("the text is {}, not a string", io::excerpt(*value));
    for (const auto& item : record.items()) {
      if (&item.value() == value) taken_ = item.key();
    }
    for (const auto& item : record.items()) {
      const io::Json& other = item.value();
      if (&other == value || io::is_blank(other)) continue;
      leave_out(item.key(), other.is_string() ? other.get_ref<const std::string&>()
                                              : (other.is_structured() ? "" : io::excerpt(other)));
    }
    return add_text(value->is_null() ? std::string_view() : value->get_ref<const std::string&>());
  }

  /// The one column of a table may also have any of these names.
  static bool is_usual_name(const std::string& name) {
    static const std::set<std::string> kNames = {
        "text",    "texts", "prompt",   "prompts",  "sentence", "sentences", "question", "questions", "content",
        "body",    "input", "document", "review",   "message",  "comment",   "line",     "story",     "instruction",
        "article", "query", "tweet",    "abstract", "caption",  "paragraph", "0"};
    return kNames.contains(name);
  }

  [[nodiscard]] size_t column_in(const io::TableReader& table) const {
    for (const std::string& name : wanted_) {
      if (const auto found = io::reading(input_.name(), [&] { return io::find_column(table.names(), name); }))
        return *found;
    }
    const bool indexed = table.width() == 2 && !table.names().empty() && table.names()[0].empty();
    if (file_.field.empty() && (table.width() == 1 || indexed)) return table.width() - 1;
    if (const size_t number = parsed_as<size_t>(file_.field).value_or(0); number >= 1 && number <= table.width()) {
      require(table.knows_header(), "{}: its first row may be a header or data. Give {} or {}.", input_.name(),
              file_.reading.setting("header", "1"), file_.reading.setting("header", "none"));
      return number - 1;
    }
    refuse(
        "{} has no column '{}'; {}. Give {} the column's name, or its number from 1. If each line is one text, give "
        "{}.",
        input_.name(), wanted_[0],
        table.names().empty() ? "it has no header"
                              : fmt::format("its header is {:.200}", fmt::to_string(table.names())),
        file_.reading.setting("text_field"), file_.reading.setting("separator", "none"));
  }

  std::string read_table() {
    const auto is_name = [&](std::string_view cell, bool alone) {
      const std::string name = lower_case(cell);
      const auto is_wanted = [&](const std::string& wanted) { return name == lower_case(wanted); };
      return (std::ranges::any_of(wanted_, is_wanted) && !io::numeral_in(cell)) || (alone && is_usual_name(name));
    };
    io::TableReader table(input_, {io::Content::kTexts, is_name}, file_.reading);
    const size_t column = column_in(table);
    if (!table.names().empty()) taken_ = table.names()[column];
    for (const io::Cells* row = nullptr; (row = table.next()) != nullptr;) {
      try {
        for (size_t i = 0; i < table.names().size(); ++i) {
          if (i != column && !table.names()[i].empty() && !trimmed((*row)[i]).empty())
            leave_out(table.names()[i], trimmed((*row)[i]));
        }
      } catch (const InputError& error) {
        refuse("{}: {}", table.place(), error.what());
      }
      if (!add_text((*row)[column])) break;
    }
    return table.summary();
  }

  const TextFile& file_;
  io::Input& input_;
  bool prompts_;
  TextVisitor visit_;
  std::vector<std::string> wanted_;
  std::string taken_;
  std::set<std::string> others_;
  io::SplitCheck splits_;
  size_t count_ = 0, empty_ = 0;
};

void require_within_limit(size_t bytes, const io::Input& input) {
  if (std::cmp_greater(bytes, io::kLargestText))
    refuse("{} holds more than the limit of {} MiB of text. Use a part of it.", input.name(), io::kLargestText >> 20);
}

}  // namespace

Corpus read_corpus(const TextFile& file, std::optional<int64_t> prefix_bytes) {
  io::Input input(file.path, {.prefix = prefix_bytes.value_or(INT64_MAX)});
  Corpus corpus;
  const auto add = [&](std::string_view text) {
    corpus.text.append(corpus.text.empty() ? "" : "\n\n").append(text);
    if (!prefix_bytes) require_within_limit(corpus.text.size(), input);
    return !input.is_parquet() || std::ssize(corpus.text) <= prefix_bytes.value_or(INT64_MAX);
  };
  std::optional<io::TextInput> plain;
  corpus.has_fields = FieldReader(file, input, false, add).read(plain);
  if (!corpus.has_fields && plain) {
    do {
      corpus.text += plain->lines();
      plain->take(plain->lines().size(), std::ranges::count(plain->lines(), '\n'));
      if (!prefix_bytes) require_within_limit(corpus.text.size(), input);
    } while (plain->extend());
    corpus.text += plain->held();
  }
  require(!trimmed(corpus.text).empty(), "{} holds no text", input.name());
  return corpus;
}

bool stream_corpus(const TextFile& file, const std::function<void(const Passage&)>& visit, size_t piece_bytes) {
  io::Input input(file.path, {.piece = piece_bytes});
  const auto add = [&](std::string_view text) {
    visit({text});
    return true;
  };
  std::optional<io::TextInput> plain;
  if (FieldReader(file, input, false, add).read(plain) || !plain) return true;
  for (bool opens = true, more = true; more; opens = false) {
    const std::string lines(plain->lines());
    plain->take(lines.size(), std::ranges::count(lines, '\n'));
    more = plain->extend();
    visit({lines, opens, !more});
  }
  return false;
}

std::vector<std::string> read_prompts(const TextFile& file) {
  io::Input input(file.path);
  std::vector<std::string> prompts;
  size_t bytes = 0;
  const auto add = [&](std::string_view text) {
    require_within_limit(bytes += text.size() + 1, input);
    if (!trimmed(text).empty()) prompts.emplace_back(text);
    return true;
  };
  if (std::optional<io::TextInput> plain; !FieldReader(file, input, true, add).read(plain) && plain) {
    require(file.field.empty(), "--text-field would have no effect: it needs prompts in records or a table");
    file.reading.forbid_table_options("only a file that ends in .csv or .tsv is a table");
    do {
      for (const auto line : std::views::split(plain->lines(), '\n')) add({line.begin(), line.end()});
      plain->take(plain->lines().size(), std::ranges::count(plain->lines(), '\n'));
    } while (plain->extend());
    file.reading.note(input.name(), counted(prompts.size(), "line") + " of plain text, each a prompt");
  }
  require(!prompts.empty(), "{} holds no prompts", input.name());
  return prompts;
}

}  // namespace palmette::language
