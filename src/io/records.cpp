#include "io/records.h"

#include <fmt/ranges.h>
#include <zlib.h>

#include <memory>
#include <ranges>

#include "core/text.h"

namespace palmette::io {
namespace {

std::string_view first_line(std::string_view text) { return trimmed(text).substr(0, trimmed(text).find('\n')); }

}  // namespace

// zlib passes a file that is not gzipped through as it is.
void for_each_piece(const fs::path& path, int size, const std::function<bool(std::string_view)>& visit) {
  std::error_code unknown;
  require(!fs::is_directory(path, unknown), "{} is a folder, not a text file", path.string());
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) refuse("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  std::string piece(size, '\0');
  for (int count = size; count == size;) {
    count = gzread(file.get(), piece.data(), size);
    int status = Z_OK;
    const char* reason = gzerror(file.get(), &status);
    require(status == Z_OK, "a gzip file is truncated or damaged: {}", reason);
    if (!visit(std::string_view(piece).substr(0, count))) return;
  }
}

std::string read_bytes(const fs::path& path, int64_t limit) {
  std::string bytes;
  for_each_piece(path, 1 << 20, [&](std::string_view piece) { return std::ssize(bytes += piece) <= limit; });
  return bytes;
}

std::string read_all_bytes(const fs::path& path) {
  std::string bytes = read_bytes(path, kLargestText);
  require(std::ssize(bytes) <= kLargestText, "{} holds more than the limit of {} MiB of text. Use a part of it.",
          path.string(), kLargestText >> 20);
  return bytes;
}

bool is_one_value(std::string_view text) { return trimmed(text).starts_with('[') || first_line(text) == "{"; }

void for_each_record(std::string_view text, const std::string& name, bool partial,
                     const std::function<void(const Json&)>& visit, size_t first_line_number) {
  if (first_line_number == 1 && is_one_value(text)) {
    require(!partial, "{} is too large to read as one JSON value. Save it as JSON Lines.", name);
    Json records = parse_python_json(text, name);
    if (!records.is_array()) records = Json::array({records});
    for (size_t i = 0; i < records.size(); ++i) {
      reading(fmt::format("{}, record {}", name, i + 1), [&] { visit(records[i]); });
    }
    return;
  }
  if (partial) text = text.substr(0, text.rfind('\n') + 1);
  size_t number = first_line_number - 1;
  for (const auto range : std::views::split(text, '\n')) {
    const std::string_view line = trimmed({range.begin(), range.end()});
    ++number;
    if (line.empty()) continue;
    const std::string place = fmt::format("{}, line {}", name, number);
    const Json record = parse_python_json(line, place);
    reading(place, [&] { visit(record); });
  }
}

bool starts_with_record(std::string_view text) {
  try {
    return first_line(text).starts_with('{') && parse_python_json(first_line(text), "").is_object();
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
