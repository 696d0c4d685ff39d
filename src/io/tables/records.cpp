#include "io/tables/records.h"

#include <fmt/ranges.h>

#include "core/text.h"
#include "io/arrays/image.h"
#include "io/tables/parquet.h"

namespace palmette::io {
namespace {

/// The first line that is not blank.
std::string_view first_line(TextInput& text) {
  while (trimmed(text.lines()).empty() && text.extend()) {
  }
  const std::string_view start = trimmed(text.lines());
  return trimmed(start.substr(0, start.find('\n')));
}

/// Hugging Face data sets store an image as an object with its "bytes". JSON has those in base64.
void encode_images(Json& value) {
  if (!value.is_structured()) return;
  if (const auto bytes = value.find("bytes"); bytes != value.end() && bytes->is_binary()) {
    const auto& stored = bytes->get_binary();
    *bytes = to_base64({reinterpret_cast<const char*>(stored.data()), stored.size()});
  }
  for (Json& inner : value) encode_images(inner);
}

OrderedJson without_nulls(const Json& value) {
  if (!value.is_structured()) return value;
  OrderedJson kept = value.is_array() ? OrderedJson::array() : OrderedJson::object();
  for (const auto& item : value.items()) {
    if (value.is_array()) kept.push_back(without_nulls(item.value()));
    if (value.is_object() && !item.value().is_null()) kept[item.key()] = without_nulls(item.value());
  }
  return kept;
}

void for_each_row(const Input& input, const RecordVisitor& visit) {
  const std::unique_ptr<ParquetFile> file = open_parquet(input);
  std::vector<Json> row;
  for (size_t number = 1; file->next(row); ++number) {
    Json record = Json::object();
    for (size_t i = 0; i < row.size(); ++i) {
      if (!record.emplace(file->names()[i], std::move(row[i])).second)
        refuse("{}: two columns are called '{:.80}'", input.name(), file->names()[i]);
    }
    encode_images(record);
    if (!visit(record, fmt::format("{}, row {}", input.name(), number), [&] { return without_nulls(record); })) return;
  }
}

void for_each_item(const Input& input, TextInput& text, const RecordVisitor& visit) {
  while (text.extend()) {
  }
  const std::string name = input.name();
  require(!input.is_cut_short(), "{} is too large to read as one JSON value. Save it as JSON Lines.", name);
  Json records = parse_record(text.lines(), name);
  if (!records.is_array()) records = Json::array({records});
  OrderedJson ordered;
  for (size_t i = 0; i < records.size(); ++i) {
    const auto written = [&] {
      if (ordered.is_null()) ordered = parse_ordered(text.lines(), name);
      return ordered.is_array() ? ordered[i] : ordered;
    };
    if (!visit(records[i], fmt::format("{}, record {}", name, i + 1), written)) return;
  }
}

}  // namespace

void for_each_record(Input& input, const Reading& reading, const RecordVisitor& visit, const FaultVisitor& fault) {
  if (input.is_parquet()) return for_each_row(input, visit);
  require(input.ending() != ".csv" && input.ending() != ".tsv",
          "{} is a table of text, and these records may hold lists. Save them as JSON Lines or Parquet.", input.name());
  TextInput text(input, reading);
  for_each_record(input, text, visit, fault);
}

void for_each_record(const Input& input, TextInput& text, const RecordVisitor& visit, const FaultVisitor& fault) {
  if (const std::string_view first = first_line(text); first.starts_with('[') || first == "{")
    return for_each_item(input, text, visit);
  const std::string name = input.name();
  while (!text.lines().empty() || text.extend()) {
    const std::string_view line = text.lines().substr(0, text.lines().find('\n'));
    const std::string place = fmt::format("{}, line {}", name, text.line());
    text.take(std::min(line.size() + 1, text.lines().size()), 1);
    if (trimmed(line).empty()) continue;
    Json record;
    try {
      record = parse_record(trimmed(line), place);
    } catch (const InputError& error) {
      if (!fault) throw;
      fault(error.what());
      continue;
    }
    if (!visit(record, place, [&] { return parse_ordered(trimmed(line), place); })) return;
  }
}

bool holds_records(const Input& input, TextInput& text) {
  const std::string ending = input.ending();
  if (ending == ".jsonl" || ending == ".ndjson" || ending == ".json") return true;
  const std::string_view line = first_line(text);
  try {
    return line.starts_with('{') && parse_python_json(line, "").is_object();
  } catch (const InputError&) {
    return false;
  }
}

const Json* find_field(const Json& record, const std::string& name) {
  if (!record.is_object()) return nullptr;
  if (record.contains(name)) return &record[name];
  for (const auto& item : record.items()) {
    if (lower_case(trimmed(item.key())) == lower_case(name)) return &item.value();
  }
  return nullptr;
}

std::string field_names(const Json& record) {
  std::vector<std::string> keys;
  for (const auto& item : record.items()) keys.push_back(item.key());
  return fmt::format("{:.200}", fmt::format("{}", keys));
}

}  // namespace palmette::io
