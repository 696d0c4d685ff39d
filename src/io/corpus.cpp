#include "io/corpus.h"

#include <fmt/ranges.h>
#include <zlib.h>

#include <memory>
#include <ranges>

#include "core/text.h"
#include "io/csv.h"
#include "io/encoding.h"
#include "io/json.h"

namespace palmette::io {
namespace {

/// At most `limit` bytes and a little more. zlib passes a file that is not gzipped through as it is.
std::string read_bytes(const fs::path& path, int64_t limit) {
  constexpr int kChunk = 1 << 20;
  std::error_code unknown;
  require(!fs::is_directory(path, unknown), "{} is a folder, not a text file", path.string());
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) refuse("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  std::string bytes;
  for (int count = kChunk; count == kChunk && std::ssize(bytes) <= limit;) {
    const size_t size = bytes.size();
    bytes.resize(size + kChunk);
    count = gzread(file.get(), &bytes[size], kChunk);
    int status = Z_OK;
    const char* reason = gzerror(file.get(), &status);
    require(status == Z_OK, "a gzip file is truncated or damaged: {}", reason);
    bytes.resize(size + count);
  }
  return bytes;
}

Json text_field(const Json& record, const std::string& field) {
  if (record.is_string() && field.empty()) return record;
  if (!record.is_object()) refuse("expected an object and found {}", excerpt(record));
  const std::string wanted = field.empty() ? "text" : field;
  if (record.contains(wanted)) return record[wanted];
  std::vector<std::string> keys;
  for (const auto& item : record.items()) {
    if (lower_case(trimmed(item.key())) == lower_case(wanted) || (field.empty() && record.size() == 1))
      return item.value();
    keys.push_back(item.key());
  }
  refuse("there is no field '{}', only {:.200}. Name the field with --text-field.", wanted, fmt::format("{}", keys));
}

void add_record(const Json& record, const std::string& field, const std::string& place,
                std::vector<std::string>& texts) {
  reading(place, [&] {
    const Json value = text_field(record, field);
    if (value.is_null()) return;
    if (!value.is_string()) refuse("the text is {}, not a string", excerpt(value));
    if (!trimmed(value.get_ref<const std::string&>()).empty()) texts.push_back(value);
  });
}

std::string_view first_line(std::string_view text) { return trimmed(text).substr(0, trimmed(text).find('\n')); }

std::vector<std::string> read_records(std::string_view text, const std::string& field, const std::string& name,
                                      bool partial) {
  std::vector<std::string> texts;
  if (trimmed(text).starts_with('[') || first_line(text) == "{") {
    require(!partial, "{} is too large to read as one JSON value. Save it as JSON Lines.", name);
    Json records = parse_python_json(text, name);
    if (!records.is_array()) records = Json::array({records});
    for (size_t i = 0; i < records.size(); ++i)
      add_record(records[i], field, fmt::format("{}, record {}", name, i + 1), texts);
    return texts;
  }
  if (partial) text = text.substr(0, text.rfind('\n') + 1);
  size_t number = 0;
  for (const auto range : std::views::split(text, '\n')) {
    const std::string_view line = trimmed({range.begin(), range.end()});
    ++number;
    if (line.empty()) continue;
    const std::string place = fmt::format("{}, line {}", name, number);
    add_record(parse_python_json(line, place), field, place, texts);
  }
  return texts;
}

/// In lower case, and without ".gz".
std::string format_of(const std::string& name) {
  const fs::path path = lower_case(name);
  return (path.extension() == ".gz" ? path.stem() : path).extension();
}

bool starts_with_record(std::string_view text) {
  try {
    return first_line(text).starts_with('{') && parse_python_json(first_line(text), "").is_object();
  } catch (const InputError&) {
    return false;
  }
}

Corpus joined(const std::vector<std::string>& records) {
  return {.text = fmt::to_string(fmt::join(records, "\n\n")), .has_fields = true};
}

}  // namespace

Corpus parse_corpus(std::string bytes, const std::string& name, const std::string& field, bool partial) {
  const std::string extension = format_of(name);
  for (const char* binary : {".parquet", ".arrow", ".zip", ".zst", ".xz", ".bz2", ".xlsx", ".docx", ".pdf"}) {
    require(extension != binary, "{}: {} files are not read. Export the text as plain text, JSON Lines or CSV.", name,
            binary);
  }
  std::string text = decode_text(std::move(bytes), name, partial);
  if (extension == ".csv" || extension == ".tsv") {
    return joined(read_column(text, extension == ".tsv" ? '\t' : ',', field, name, partial));
  }
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json" || starts_with_record(text)) {
    return joined(read_records(text, field, name, partial));
  }
  return {.text = std::move(text)};
}

Corpus read_corpus(const fs::path& path, const CorpusOptions& options) {
  std::string bytes = read_bytes(path, options.max_bytes);
  const bool partial = std::ssize(bytes) > options.max_bytes;
  require(!partial || options.prefix_is_enough, "{} holds more than the limit of {} MiB of text. Use a part of it.",
          path.string(), options.max_bytes >> 20);
  Corpus corpus = parse_corpus(std::move(bytes), path.string(), options.field, partial);
  require(!trimmed(corpus.text).empty(), "{} holds no text", path.string());
  return corpus;
}

}  // namespace palmette::io
