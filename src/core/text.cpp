#include "core/text.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <regex>
#include <utility>

#include "core/require.h"

namespace palmette {
namespace {

size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

}  // namespace

std::string nearest(std::string_view name, const std::vector<std::string>& known) {
  const std::string wanted = lower_case(name.substr(0, 256));
  const auto best = std::ranges::min_element(
      known, {}, [&](const std::string& candidate) { return edit_distance(wanted, lower_case(candidate)); });
  return best == known.end() ? "" : *best;
}

std::string suggestion(std::string_view name, const std::vector<std::string>& known, std::string_view instead) {
  const std::string best = nearest(name, known);
  // A section or dashes that both start with do not make them alike.
  std::string a = lower_case(name.substr(0, 256)), b = lower_case(best);
  const size_t shared = a.substr(0, std::ranges::mismatch(a, b).in1 - a.begin()).find_last_of(".-") + 1;
  a.erase(0, shared);
  b.erase(0, shared);
  const size_t distance = edit_distance(a, b), shorter = std::min(a.size(), b.size());
  const bool swapped = distance == 2 && std::ranges::is_permutation(a, b);
  const bool within = shorter >= 3 && distance + shorter == std::max(a.size(), b.size()) && distance <= 2 * shorter;
  const bool near = 3 * distance <= std::max(a.size(), b.size()) || swapped || within;
  return !best.empty() && near ? " Did you mean '" + best + "'?" : std::string(instead);
}

std::string counted(size_t count, std::string_view noun) {
  return std::to_string(count) + " " + std::string(noun) + (count == 1 ? "" : "s");
}

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return result;
}

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t found = text.find(from); found != std::string_view::npos; found = text.find(from)) {
    result.append(text.substr(0, found)).append(to);
    text.remove_prefix(found + from.size());
  }
  return result.append(text);
}

std::string size_text(int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (size >= 1e9) return fmt::format("{:.2f} GB", size / 1e9);
  return size >= 1e6 ? fmt::format("{:.1f} MB", size / 1e6) : fmt::format("{:.1f} kB", size / 1e3);
}

std::optional<int64_t> parsed_size(const std::string& text, std::string_view name) {
  if (text.empty()) return std::nullopt;
  static const std::regex kSize(R"(\s*(\d{1,15}(\.\d{0,15})?|\.\d{1,15})\s*(([kmgt])(i?))?(b?)\s*)");
  const std::string lower = lower_case(text.substr(0, 64));
  std::smatch parts;
  require(std::regex_match(lower, parts, kSize), "{} is '{}'. Write a number and a unit, as in 90MB, 1.5GB or 700MiB.",
          name, text);
  const double power = parts[4].matched ? static_cast<double>(std::string_view("kmgt").find(parts.str(4)) + 1) : 0;
  return std::min(std::stod(parts[1]) * std::pow(parts[5] == "i" ? 1024 : 1000, power) + 1e-3, 1e18);
}

}  // namespace palmette
