#include "domains/language/jinja/lexer.h"

#include "core/text.h"
#include "domains/language/jinja/strings.h"

namespace palmette::jinja {
namespace {

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(replaced(replaced(source, "\r\n", "\n"), "\r", "\n")) {
    if (source_.ends_with('\n')) source_.pop_back();
    for (rest_ = source_; !rest_.empty();) {
      size_t tag = rest_.find('{');
      while (tag != std::string::npos && rest_.substr(tag + 1, 1).find_first_of("{%#") != 0)
        tag = rest_.find('{', tag + 1);
      read_data(std::min(tag, rest_.size()));
      if (!rest_.empty()) read_tag();
    }
    add(Token::Kind::kEnd, "the end");
  }

  std::vector<Token> tokens;

 private:
  void add(Token::Kind kind, std::string_view text, const Value& value = {}) {
    tokens.push_back({kind, std::string(text), line_, value});
  }

  std::string_view take(size_t bytes) {
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    return taken;
  }

  bool skip(std::string_view text) { return rest_.starts_with(text) && !take(text.size()).empty(); }
  void skip_space() { take(rest_.size() - stripped(rest_, kLeft).size()); }

  /// Reads up to a tag, which may take the white space before it.
  void read_data(size_t length) {
    const bool opens_line = rest_.data() == source_.data() || rest_.data()[-1] == '\n';
    std::string_view data = take(length);
    const std::string_view sign = rest_.substr(std::min<size_t>(2, rest_.size()), 1);
    const size_t last_line = data.rfind('\n') + 1;
    if (sign == "-") data = stripped(data, kRight);
    const bool is_block = !rest_.empty() && !rest_.starts_with("{{") && sign != "-" && sign != "+";
    if (is_block && (last_line > 0 || opens_line) && stripped(data.substr(last_line)).empty())
      data = data.substr(0, last_line);
    if (!data.empty()) add(Token::Kind::kData, "a text", std::string(data));
  }

  /// Reads the end of a tag, if it is next, and the white space that it takes.
  bool closes(const std::string& end) {
    if (skip("-" + end)) {
      skip_space();
      return true;
    }
    if (end != "}}" && skip("+" + end)) return true;
    if (!skip(end)) return false;
    if (end != "}}") skip("\n");
    return true;
  }

  /// Reads a tag that holds only this word, if it is next.
  bool skips_tag(std::string_view word) {
    const auto before = std::pair(rest_, line_);
    std::ignore = skip("{%-") || skip("{%+") || skip("{%");
    skip_space();
    const bool has_word = skip(word);
    skip_space();
    if (has_word && ((word == "raw" && skip("%}")) || closes("%}"))) return true;
    std::tie(rest_, line_) = before;
    return false;
  }

  void read_raw() {
    for (const auto before = std::pair(rest_, line_);; take(2)) {
      require(rest_.find("{%") != std::string::npos, "line {}: raw has no endraw", before.second);
      take(rest_.find("{%"));
      const size_t length = before.first.size() - rest_.size();
      if (!skips_tag("endraw")) continue;
      std::tie(rest_, line_) = before;
      read_data(length);
      std::ignore = skips_tag("endraw");
      return;
    }
  }

  void read_tag() {
    if (rest_.starts_with("{%") && skips_tag("raw")) return read_raw();
    const std::string_view opening = take(2);
    std::ignore = skip("-") || skip("+");
    if (opening == "{#") {
      const size_t end = rest_.find("#}");
      require(end != std::string::npos, "line {}: a comment is not closed", line_);
      take(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
      std::ignore = closes("#}");
      return;
    }
    add(Token::Kind::kOpening, opening);
    const std::string end = opening == "{{" ? "}}" : "%}";
    for (brackets_ = 0, skip_space(); brackets_ > 0 || !closes(end); skip_space()) {
      require(!rest_.empty(), "line {}: a tag is not closed", line_);
      read_word();
    }
    add(Token::Kind::kClosing, end);
  }

  [[nodiscard]] size_t end_of_digits(size_t from) const {
    return std::min(rest_.find_first_not_of("0123456789_", from), rest_.size());
  }
  [[nodiscard]] bool has_digit_at(size_t place) const {
    return place < rest_.size() && rest_[place] >= '0' && rest_[place] <= '9';
  }

  void read_number() {
    const size_t whole = end_of_digits(0);
    size_t end = whole;
    if (tokens.back().text != ".") {  // In a.0.1, those are two indices.
      if (has_digit_at(end + 1) && rest_[end] == '.') end = end_of_digits(end + 1);
      const size_t exponent = end + (has_digit_at(end + 2) && (rest_[end + 1] == '-' || rest_[end + 1] == '+') ? 2 : 1);
      if (has_digit_at(exponent) && (rest_[end] == 'e' || rest_[end] == 'E')) end = end_of_digits(exponent);
    }
    const std::string text = replaced(take(end), "_", "");
    const auto integer = parsed_as<int64_t>(text);
    const auto real = parsed_as<double>(text);
    require(end == whole ? integer.has_value() : real.has_value(), "line {}: {:.40} is too large", line_, text);
    add(Token::Kind::kLiteral, "a number", end == whole ? Value(integer.value_or(0)) : Value(real.value_or(0)));
  }

  std::string read_escape() {
    constexpr std::string_view kLetters = "abfnrtv\\'\"", kMeanings = "\a\b\f\n\r\t\v\\'\"";
    if (skip("\n") || rest_.empty()) return "";
    if (const size_t letter = kLetters.find(rest_[0]); letter != std::string::npos) {
      take(1);
      return {kMeanings[letter]};
    }
    const size_t hexadecimal = skip("x") ? 2 : (skip("u") ? 4 : (skip("U") ? 8 : 0));
    const std::string_view digits =
        take(hexadecimal > 0 ? hexadecimal : std::min<size_t>(3, rest_.find_first_not_of("01234567")));
    if (digits.empty()) return "\\";
    int32_t code = -1;
    require(std::from_chars(digits.begin(), digits.end(), code, hexadecimal > 0 ? 16 : 8).ptr == digits.end(),
            "line {}: a text has a faulty escape", line_);
    return character_of(code);
  }

  void read_text() {
    const std::string ends = std::string(take(1)) + "\\";
    std::string text;
    for (;;) {
      text += take(rest_.find_first_of(ends));
      require(!rest_.empty(), "line {}: a text is not closed", line_);
      if (take(1) != "\\") break;
      text += read_escape();
    }
    add(Token::Kind::kLiteral, "a text", text);
  }

  void read_word() {
    if (has_digit_at(0)) return read_number();
    if (rest_[0] == '"' || rest_[0] == '\'') return read_text();
    const auto is_letter = [](unsigned char c) { return c == '_' || c >= 0x80 || std::isalnum(c) != 0; };
    if (is_letter(rest_[0]))
      return add(Token::Kind::kName, take(std::ranges::find_if_not(rest_, is_letter) - rest_.begin()));
    constexpr std::array<std::string_view, 6> kPairs = {"//", "**", "==", "!=", "<=", ">="};
    const std::string_view sign = take(std::ranges::count(kPairs, rest_.substr(0, 2)) + 1);
    brackets_ += (sign.find_first_of("([{") == 0 ? 1 : 0) - (sign.find_first_of(")]}") == 0 ? 1 : 0);
    add(Token::Kind::kOperator, sign);
  }

  std::string source_;
  std::string_view rest_;
  int line_ = 1, brackets_ = 0;
};

}  // namespace

std::vector<Token> tokens_of(std::string_view source) { return Lexer(source).tokens; }

}  // namespace palmette::jinja
