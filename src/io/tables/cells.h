// What a table's cell may hold, as people and spreadsheets spell it.
#pragma once

#include <cmath>
#include <optional>
#include <string_view>

namespace palmette::io {

/// A number under each decimal mark, with the other mark grouping thousands. It is NaN under a mark that it does not
/// fit: 0.5 fits only the point, whereas 1.272 fits both and is in doubt.
struct Numeral {
  double with_point, with_comma;

  [[nodiscard]] double with(char mark) const { return mark == ',' ? with_comma : with_point; }
  [[nodiscard]] bool in_doubt() const { return with_point < with_comma || with_point > with_comma; }
  /// The number under whichever mark it fits, or under the point if it fits both.
  [[nodiscard]] double likeliest() const { return std::isnan(with_point) ? with_comma : with_point; }
};

/// Parses a number, and returns nothing for a word or for NaN. Spaces and apostrophes may also group thousands.
std::optional<Numeral> numeral_in(std::string_view cell);

/// Whether it is empty, or a usual mark for a missing value, such as NA, ? or #N/A.
bool is_missing(std::string_view cell);

/// Whether it is neither a number nor missing.
inline bool is_word(std::string_view cell) { return !is_missing(cell) && !numeral_in(cell); }

/// Whether it starts as #N/A or #DIV/0! do, which are values and not comments.
bool is_sheet_error(std::string_view text);

/// Whether it is a word that opens a row of sums or statistics.
bool is_total(std::string_view cell);

/// Whether a line only frames a printed table, as "---+---" and "(6 rows)" do.
bool is_rule(std::string_view line);

/// The cell without the blanks around it, which include the no-break space and a stray byte order mark.
std::string_view stripped(std::string_view cell);

}  // namespace palmette::io
