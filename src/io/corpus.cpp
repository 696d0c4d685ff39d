#include "io/corpus.h"

#include <fmt/ranges.h>

#include <ranges>

#include "core/text.h"
#include "io/csv.h"
#include "io/encoding.h"
#include "io/records.h"

namespace palmette::io {
namespace {

Json text_field(const Json& record, const std::string& field) {
  if (record.is_string() && field.empty()) return record;
  if (!record.is_object()) refuse("expected an object and found {}", excerpt(record));
  const std::string wanted = field.empty() ? "text" : field;
  if (const Json* value = find_field(record, wanted)) return *value;
  if (field.empty() && record.size() == 1) return record.front();
  refuse("there is no field '{}', only {}. Name the field with --text-field.", wanted, field_names(record));
}

/// In lower case, and without ".gz".
std::string format_of(const std::string& name) {
  const fs::path path = lower_case(name);
  return (path.extension() == ".gz" ? path.stem() : path).extension();
}

void require_text_format(const std::string& name) {
  for (const char* binary : {".parquet", ".arrow", ".zip", ".zst", ".xz", ".bz2", ".xlsx", ".docx", ".pdf"}) {
    require(format_of(name) != binary, "{}: {} files are not read. Export the text as plain text, JSON Lines or CSV.",
            name, binary);
  }
}

std::string decoded(std::string bytes, const std::string& name, bool partial) {
  require_text_format(name);
  return decode_text(std::move(bytes), name, partial);
}

bool is_table(const std::string& name) { return format_of(name) == ".csv" || format_of(name) == ".tsv"; }

bool holds_records(std::string_view text, const std::string& name) {
  const std::string extension = format_of(name);
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".json" || starts_with_record(text);
}

std::vector<std::string> record_fields(std::string_view text, const std::string& name, const std::string& field,
                                       bool partial, size_t first_line) {
  std::vector<std::string> texts;
  const auto add = [&](const Json& record) {
    const Json value = text_field(record, field);
    if (value.is_null()) return;
    if (!value.is_string()) refuse("the text is {}, not a string", excerpt(value));
    if (!trimmed(value.get_ref<const std::string&>()).empty()) texts.push_back(value);
  };
  for_each_record(text, name, partial, add, first_line);
  return texts;
}

/// The field of each record or row, less the empty ones; nothing for plain text.
std::optional<std::vector<std::string>> fields_of(std::string_view text, const std::string& name,
                                                  const std::string& field, bool partial) {
  if (is_table(name)) return read_column(text, format_of(name) == ".tsv" ? '\t' : ',', field, name, partial);
  if (!holds_records(text, name)) return std::nullopt;
  return record_fields(text, name, field, partial, 1);
}

/// "prompt" if the header or the first record has it; otherwise empty, so that the rules for any text apply.
std::string usual_prompt_field(std::string_view text, const std::string& name) {
  if (is_table(name)) {
    try {
      fields_of(text, name, "prompt", false);
      return "prompt";
    } catch (const MissingColumn&) {
      return "";
    }
  }
  std::optional<bool> found;
  if (holds_records(text, name)) {
    for_each_record(text, name, false,
                    [&](const Json& record) { found = found.value_or(find_field(record, "prompt") != nullptr); });
  }
  return found.value_or(false) ? "prompt" : "";
}

}  // namespace

Corpus parse_corpus(std::string bytes, const std::string& name, const std::string& field, bool partial) {
  std::string text = decoded(std::move(bytes), name, partial);
  const auto fields = fields_of(text, name, field, partial);
  if (!fields) return {.text = std::move(text)};
  return {.text = fmt::to_string(fmt::join(*fields, "\n\n")), .has_fields = true};
}

std::vector<std::string> parse_prompts(std::string bytes, const std::string& name, const std::string& field) {
  const std::string text = decoded(std::move(bytes), name, false);
  auto prompts = fields_of(text, name, field.empty() ? usual_prompt_field(text, name) : field, false);
  if (!prompts) {
    require(field.empty(), "--text-field would have no effect: it needs prompts in JSON Lines, JSON, CSV or TSV");
    prompts.emplace();
    for (const auto range : std::views::split(text, '\n')) {
      const std::string_view line(range.begin(), range.end());
      if (!trimmed(line).empty()) prompts->emplace_back(line);
    }
  }
  require(!prompts->empty(), "{} holds no prompts", name);
  return *prompts;
}

bool stream_corpus(const fs::path& path, const std::string& field, const std::function<void(const Passage&)>& visit,
                   int piece_bytes) {
  const std::string name = path.string();
  require_text_format(name);
  LineDecoder decoder(name);
  std::optional<bool> records;
  bool held_whole = is_table(name);
  std::string held;
  for_each_piece(path, piece_bytes, [&](std::string_view piece) {
    const bool last = std::ssize(piece) < piece_bytes;
    held += decoder.decode(piece, last);
    require(std::cmp_less_equal(held.size() + decoder.pending_bytes(), kLargestText),
            "{}: a line, a table or one JSON value may hold at most {} MiB. Save it as JSON Lines.", name,
            kLargestText >> 20);
    const bool opens = !records;
    if (opens && !last && trimmed(held).empty()) return true;
    if (opens) records = is_table(name) || holds_records(held, name);
    held_whole |= opens && *records && is_one_value(held);
    if (held_whole && !last) return true;
    if (!*records) {
      visit({held, opens, last});
    } else {
      for (const std::string& text : opens || held_whole
                                         ? fields_of(held, name, field, false).value_or(std::vector<std::string>())
                                         : record_fields(held, name, field, false, decoder.first_line()))
        visit({text});
    }
    held.clear();
    return true;
  });
  return records.value_or(false);
}

Corpus read_corpus(const fs::path& path, const CorpusOptions& options) {
  std::string bytes = options.prefix_bytes ? read_bytes(path, *options.prefix_bytes) : read_all_bytes(path);
  const bool partial = std::ssize(bytes) > options.prefix_bytes.value_or(kLargestText);
  Corpus corpus = parse_corpus(std::move(bytes), path.string(), options.field, partial);
  require(!trimmed(corpus.text).empty(), "{} holds no text", path.string());
  return corpus;
}

}  // namespace palmette::io
