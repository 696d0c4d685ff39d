#include "domains/pde/formulas/formula.h"

#include <fmt/ranges.h>

#include <charconv>
#include <numbers>

#include "core/require.h"
#include "core/text.h"

namespace palmette::pde {
namespace {

constexpr int kDeepestNesting = 64;
constexpr int64_t kMostParts = 100'000;
constexpr std::array kWords = {"on", "and", "or", "not", "pi", "d", "laplace", "sum"};

constexpr std::array kComparisons = {"=", "<", "<=", ">", ">="};

struct Token {
  enum class Kind : uint8_t { kNumber, kName, kSign, kEnd };

  Kind kind;
  std::string text;
  size_t column;  ///< In characters, from 1.
};

/// What word processors make of these, and other languages' ways to write them.
const std::map<std::string_view, std::string_view> kSpellings = {
    {"**", "^"},     {"==", "="},     {"<=", "<="},     {">=", ">="},     {"\u2212", "-"},  {"\u2013", "-"},
    {"\u00B7", "*"}, {"\u00D7", "*"}, {"\u03C0", "pi"}, {"\u2264", "<="}, {"\u2265", ">="}, {"\u00A0", " "}};

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }
bool is_continuation(char c) { return (static_cast<unsigned char>(c) & 0xC0) == 0x80; }

std::vector<Token> tokens_of(std::string_view text) {
  std::vector<Token> tokens;
  size_t column = 1;
  while (!text.empty()) {
    Token token{Token::Kind::kSign, "", column};
    size_t size = 1;
    const auto extend = [&](const auto& fits) {
      size = std::find_if_not(text.begin() + 1, text.end(), fits) - text.begin();
    };
    if (is_digit(text[0]) || (text[0] == '.' && text.size() > 1 && is_digit(text[1]))) {
      double ignored = 0;
      size = std::from_chars(text.begin(), text.end(), ignored).ptr - text.begin();
      token.kind = Token::Kind::kNumber;
    } else if (is_letter(text[0])) {
      extend([](char c) { return is_letter(c) || is_digit(c); });
      token.kind = Token::Kind::kName;
    } else {
      extend(is_continuation);
    }
    token.text = text.substr(0, size);
    for (const auto& [spelling, meaning] : kSpellings) {
      if (!text.starts_with(spelling)) continue;
      token = {is_letter(meaning[0]) ? Token::Kind::kName : Token::Kind::kSign, std::string(meaning), column};
      size = spelling.size();
    }
    column += size - std::ranges::count_if(text.substr(0, size), is_continuation);
    text.remove_prefix(size);
    if (!trimmed(token.text).empty()) tokens.push_back(token);
  }
  tokens.push_back({Token::Kind::kEnd, "", column});
  return tokens;
}

/// By recursive descent. From the loosest: or, and, not, comparisons, sums, products, signs, powers.
class Parser {
 public:
  Parser(const std::string& text, Scope scope, const std::string& origin)
      : text_(text), origin_(origin), scope_(std::move(scope)), tokens_(tokens_of(text)) {}

  Statement statement(bool whole) {
    try {
      Statement found{sum()};
      if (whole && take("=")) found.right = sum();
      if (whole && take("on")) {
        scope_.names.insert(scope_.places.begin(), scope_.places.end());
        for (const auto& [name, place] : scope_.places) tests_.insert(place);
        found.place = as_test(disjunction());
        require(!found.place->fitted, "a place cannot depend on what is being solved for");
      }
      if (peek().kind != Token::Kind::kEnd) unexpected("an operator");
      return found;
    } catch (const InputError& error) {
      const size_t column = tokens_[blamed_].column;
      if (text_.size() > 300) refuse("{}, column {}: {}", origin_, column, error.what());
      refuse("{}, column {}: {}\n  {}\n  {:>{}}", origin_, column, error.what(), text_, "^", column);
    }
  }

 private:
  [[nodiscard]] const Token& peek() const { return tokens_[next_]; }

  bool take(std::string_view text) {
    if (peek().text != text) return false;
    blamed_ = next_++;
    return true;
  }

  [[noreturn]] void unexpected(const std::string& wanted) {
    blamed_ = next_;
    const bool is_factor = wanted == "an operator" && (peek().kind != Token::Kind::kSign || peek().text == "(");
    refuse("expected {} and found {}{}", wanted, peek().text.empty() ? "the end" : "'" + peek().text + "'",
           is_factor && std::ranges::count(kWords, peek().text) == 0 ? ". A product needs its *." : "");
  }

  void expect(const std::string& text) {
    if (!take(text)) unexpected("'" + text + "'");
  }

  Expression tested(const Expression& e) { return *tests_.insert(e).first; }

  [[nodiscard]] Expression as_test(const Expression& e) const {
    require(tests_.contains(e) || (e->function != nullptr && std::ranges::count(kComparisons, e->function->name) > 0),
            "this is no test. Write each in full, as in x = 0 or x = 1.");
    return e;
  }

  Expression disjunction() {
    Expression e = conjunction();
    while (take("or")) e = tested(call("max", {as_test(e), as_test(conjunction())}));
    return e;
  }

  Expression conjunction() {
    Expression e = comparison();
    while (take("and")) e = tested(call("min", {as_test(e), as_test(comparison())}));
    return e;
  }

  Expression comparison() {
    bool negated = false;
    while (take("not")) negated = !negated;
    Expression left = sum(), all;
    for (std::string sign; std::ranges::count(kComparisons, sign = peek().text) > 0;) {
      take(sign);
      const Expression right = sum();
      const Expression one = sign[0] == '>' ? call("<" + sign.substr(1), {right, left}) : call(sign, {left, right});
      all = all ? call("min", {all, one}) : one;
      left = right;
    }
    all = all ? tested(all) : left;
    return negated ? tested(call("-", {number(1), as_test(all)})) : all;
  }

  Expression chain(std::string_view a, std::string_view b, Expression (Parser::*operand)()) {
    Expression e = (this->*operand)();
    for (std::string sign; take(sign = a) || take(sign = b);) e = call(sign, {e, (this->*operand)()});
    return e;
  }

  Expression sum() { return chain("+", "-", &Parser::product); }
  Expression product() { return chain("*", "/", &Parser::power); }

  Expression power() {
    require(++depth_ <= kDeepestNesting, "the formula nests more than {} deep", kDeepestNesting);
    require(++parts_ <= kMostParts, "the formula has more than {} parts", kMostParts);
    Expression e;
    if (take("-")) {
      e = call("*", {number(-1), power()});
    } else if (take("+")) {
      e = power();
    } else {
      e = atom();
      if (take("^")) e = call("^", {e, power()});
    }
    --depth_;
    return e;
  }

  Expression atom() {
    if (take("(")) {
      Expression inner = disjunction();
      expect(")");
      return inner;
    }
    const Token& token = peek();
    if (token.kind != Token::Kind::kNumber && token.kind != Token::Kind::kName) unexpected("a number, a name or '('");
    take(token.text);
    if (token.kind == Token::Kind::kName) return peek().text == "(" ? applied(token.text) : named(token.text);
    double value = 0;
    require(std::from_chars(token.text.data(), token.text.data() + token.text.size(), value).ec == std::errc(),
            "{} is beyond float64", token.text);
    return number(value);
  }

  [[nodiscard]] std::optional<int64_t> coordinate(const std::string& name) const {
    const auto found = std::ranges::find(scope_.coordinates, name);
    return found == scope_.coordinates.end() ? std::nullopt : std::optional(found - scope_.coordinates.begin());
  }

  [[nodiscard]] Expression along(const Expression& e, int64_t axis) const {
    if (!switches_in({e}, /*jumps_too=*/false).empty()) scope_.differentiated->push_back({e, axis, origin_});
    return differentiated(e, axis);
  }

  [[nodiscard]] Expression by(const Expression& e, const std::string& name) const {
    if (const auto index = coordinate(name)) return along(e, *index);
    require(name == "n", "there is no coordinate '{}' to differentiate by, only {}", name,
            fmt::join(scope_.coordinates, ", "));
    require(!scope_.normal.empty(), "a normal derivative belongs in a boundary condition");
    Expression total = number(0);
    for (int64_t i = 0; i < scope_.space(); ++i) total = call("+", {total, call("*", {scope_.normal[i], along(e, i)})});
    return total;
  }

  Expression named(const std::string& name) {
    if (scope_.names.contains(name)) return scope_.names.at(name);
    if (const auto index = coordinate(name)) return symbol({Symbol::Kind::kCoordinate, *index});
    if (name == "pi") return number(std::numbers::pi);
    const size_t bar = name.rfind('_');
    const std::string stem = name.substr(0, bar), suffix = name.substr(bar + 1);
    if (const auto index = coordinate(suffix); stem == "n" && index && *index < std::ssize(scope_.normal))
      return scope_.normal[*index];
    if (scope_.names.contains(stem) && !constant_value(scope_.names.at(stem)) && !suffix.empty()) {
      Expression e = scope_.names.at(stem);
      const std::vector<std::string> parts = scope_.split(suffix);
      for (const std::string& part : parts.empty() ? std::vector{suffix} : parts) e = by(e, part);
      return e;
    }
    std::vector<std::string> known = scope_.coordinates;
    for (const auto& [other, meaning] : scope_.names) known.push_back(other);
    known.emplace_back("pi");
    refuse("unknown symbol '{}'. Known here: {:.300}", name, fmt::to_string(fmt::join(known, ", ")));
  }

  Expression series() {
    const std::string index = peek().text;
    if (peek().kind != Token::Kind::kName || scope_.names.contains(index) || coordinate(index))
      unexpected("a new name to count with");
    take(index);
    std::array<double, 2> ends{};
    for (double& end : ends) {
      expect(",");
      end = constant_value(sum()).value_or(0.5);
      require(end == std::floor(end) && std::abs(end) < 1e9, "a sum runs between whole numbers");
    }
    require(ends[0] <= ends[1], "the sum runs backwards");
    expect(",");
    Expression total = number(0);
    const size_t body = next_;
    for (auto k = static_cast<int64_t>(ends[0]); k <= static_cast<int64_t>(ends[1]); ++k) {
      next_ = body;
      scope_.names[index] = number(static_cast<double>(k));
      total = call("+", {total, sum()});
    }
    scope_.names.erase(index);
    return total;
  }

  Expression derivative() {
    Expression e = sum();
    expect(",");
    do {
      const std::string name = peek().text;
      if (peek().kind != Token::Kind::kName) unexpected("a coordinate");
      take(name);
      e = by(e, name);
    } while (take(","));
    return e;
  }

  Expression laplacian() {
    const Expression e = sum();
    Expression total = number(0);
    for (int64_t i = 0; i < scope_.space(); ++i) total = call("+", {total, along(along(e, i), i)});
    return total;
  }

  Expression applied(const std::string& name) {
    const size_t start = blamed_;
    std::vector<std::string> known = {"sum", "d", "laplace"};
    for (const Function& function : functions()) {
      if (is_letter(function.name[0])) known.emplace_back(function.name);
    }
    for (const auto& [other, make] : scope_.makers) known.push_back(other);
    require(!scope_.names.contains(name) && !coordinate(name),
            "'{0}' takes no arguments. A condition reads as in {0} = 0 on x = 1, and a product needs its *.", name);
    if (std::ranges::count(known, name) == 0)
      refuse("unknown function '{}'.{}", name,
             name == "ln" ? " The natural logarithm is 'log'."
                          : suggestion(name, known, fmt::format(" There are {}.", fmt::join(known, ", "))));
    expect("(");
    if (name == "sum" || name == "d" || name == "laplace") {
      Expression e = name == "sum" ? series() : (name == "d" ? derivative() : laplacian());
      expect(")");
      return e;
    }
    Expressions arguments = {disjunction()};
    while (take(",")) arguments.push_back(disjunction());
    expect(")");
    blamed_ = start;
    if (scope_.makers.contains(name)) {
      std::vector<double> numbers;
      for (const Expression& argument : arguments) {
        numbers.push_back(constant_value(argument).value_or(NAN));
        require(std::isfinite(numbers.back()), "{} takes only constants", name);
      }
      return scope_.makers.at(name)(numbers);
    }
    const size_t arity = std::ranges::find(functions(), name, &Function::name)->arity;
    require(arguments.size() == arity, "{} takes {} argument{}", name, arity, arity == 1 ? "" : "s");
    return call(name, arguments);
  }

  const std::string &text_, &origin_;
  Scope scope_;
  std::vector<Token> tokens_;
  std::set<Expression> tests_;
  size_t next_ = 0, blamed_ = 0;
  int depth_ = 0;
  int64_t parts_ = 0;
};

}  // namespace

int64_t Scope::space() const { return std::ssize(coordinates) - std::ranges::count(coordinates, "t") - parameters; }

std::vector<std::string> Scope::split(std::string_view suffix) const {
  std::vector<std::string> all = coordinates, found;
  all.emplace_back("n");
  std::ranges::stable_sort(all, std::greater(), &std::string::size);
  while (!suffix.empty()) {
    const auto next = std::ranges::find_if(all, [&](const std::string& name) { return suffix.starts_with(name); });
    if (next == all.end()) return {};
    suffix.remove_prefix(found.emplace_back(*next).size());
  }
  return found;
}

Statement parse_statement(const std::string& text, const Scope& scope, const std::string& origin) {
  return Parser(text, scope, origin).statement(true);
}

Expression parse_formula(const std::string& text, const Scope& scope, const std::string& origin) {
  return Parser(text, scope, origin).statement(false).left;
}

double parse_constant(const std::string& text, const Scope& scope, const std::string& origin) {
  const double value = constant_value(parse_formula(text, scope, origin)).value_or(NAN);
  require(std::isfinite(value), "{}: '{}' is not a finite constant", origin, text);
  return value;
}

std::vector<std::string> names_in(const std::string& text) {
  std::vector<std::string> names;
  for (const Token& token : tokens_of(text)) {
    if (token.kind == Token::Kind::kName) names.push_back(token.text);
  }
  return names;
}

bool is_free_name(const std::string& name) {
  return names_in(name) == std::vector{name} && std::ranges::count(kWords, name) == 0 &&
         std::ranges::count(functions(), name, &Function::name) == 0;
}

}  // namespace palmette::pde
