#include <map>

#include "domains/language/jinja/lexer.h"
#include "domains/language/jinja/syntax.h"

namespace palmette::jinja {
namespace {

/// Recursive descent, with Jinja's order of operators.
class Parser {
  using enum Node::Kind;
  using Words = std::initializer_list<std::string_view>;

 public:
  explicit Parser(std::string_view source) : tokens_(tokens_of(source)) {}

  /// Reads statements up to a tag that opens with one of these words, which is then next. Without any: up to the end.
  Node body(Words ends = {}) {
    const Nesting nesting(depth_, kDeepestSyntax);
    Node all = node(kBody);
    for (;;) {
      if (peek().kind == Token::Kind::kEnd && ends.size() == 0) return all;
      if (peek().kind == Token::Kind::kData) {
        add(all, node(kOutput, literal(next().value)));
      } else if (takes("{{")) {
        add(all, node(kOutput, tuple()));
        expect("}}");
      } else {
        if (!takes("{%")) fail(*std::prev(ends.end()));
        if (is_any(ends)) return all;
        add(all, statement());
        expect("%}");
      }
    }
  }

 private:
  [[nodiscard]] const Token& peek(size_t ahead = 0) const {
    return tokens_[std::min(place_ + ahead, tokens_.size() - 1)];
  }
  const Token& next() { return tokens_[std::min(place_++, tokens_.size() - 1)]; }
  [[nodiscard]] bool is_any(Words words) const { return std::ranges::count(words, peek().text) > 0; }
  bool takes(std::string_view word) { return peek().text == word && !next().text.empty(); }

  [[noreturn]] void fail(std::string_view wanted) const {
    refuse("line {}: expected {} and found '{:.40}'", peek().line, wanted, peek().text);
  }

  void expect(std::string_view word) {
    if (!takes(word)) fail(fmt::format("'{}'", word));
  }

  std::string name() {
    if (peek().kind != Token::Kind::kName) fail("a name");
    return next().text;
  }

  static void add(Node& whole, Node part) {
    whole.depth = std::max(whole.depth, part.depth + 1);
    require(whole.depth <= kDeepestSyntax, "line {}: it nests deeper than {} levels", part.line, kDeepestSyntax);
    whole.parts.push_back(std::move(part));
  }

  template <class... Parts>
  [[nodiscard]] Node node(Node::Kind kind, Parts... parts) const {
    Node whole{kind, tokens_[std::clamp<size_t>(place_, 1, tokens_.size()) - 1].line};
    (add(whole, std::move(parts)), ...);
    return whole;
  }

  static Node named(const std::string& name, Node whole) {
    whole.name = name;
    whole.value = name;
    return whole;
  }

  [[nodiscard]] Node literal(const Value& value) const {
    Node whole = node(kLiteral);
    whole.value = value;
    return whole;
  }

  /// Reads the rest of a tag, and then the statements up to and with the word `end`.
  Node block(std::string_view end) {
    expect("%}");
    Node all = body({end});
    next();
    return all;
  }

  Node statement() {
    if (takes("if")) return branches();
    if (takes("for")) return loop();
    if (takes("set")) return assignment();
    if (takes("macro")) {
      const std::string own = name();
      return node(kSet, named(own, node(kName)), macro(parameters(), "endmacro"));
    }
    if (takes("call")) {
      Node caller = peek().text == "(" ? parameters() : node(kMacro), call = expression();
      if (call.kind != kCall) fail("a call");
      add(call, named("caller", node(kKeyword, macro(std::move(caller), "endcall"))));
      return node(kOutput, std::move(call));
    }
    if (takes("filter")) return node(kOutput, captured(filter(node(kCapture)), "endfilter"));
    if (takes("with")) {
      Node scope = node(kScope);
      for (; peek().text != "%}"; takes(",")) {
        Node variable = named(name(), node(kName));
        expect("=");
        add(scope, node(kSet, std::move(variable), expression()));
      }
      add(scope, block("endwith"));
      return scope;
    }
    if (takes("generation")) return node(kGeneration, block("endgeneration"));
    if (takes("break")) return node(kBreak);
    if (takes("continue")) return node(kContinue);
    fail("a statement that chat templates use");
  }

  Node branches() {
    Node all = node(kIf);
    for (std::string word = "if"; word != "endif"; word = name()) {
      add(all, word == "else" ? literal(true) : tuple());
      expect("%}");
      add(all, word == "else" ? body({"endif"}) : body({"elif", "else", "endif"}));
    }
    return all;
  }

  Node target() {
    const Nesting nesting(depth_, kDeepestSyntax);
    Node all = node(kTuple);
    do {
      if (!takes("(")) {
        add(all, named(name(), node(kName)));
        continue;
      }
      add(all, target());
      expect(")");
    } while (takes(","));
    return all.parts.size() == 1 ? std::move(all.parts[0]) : std::move(all);
  }

  Node loop() {
    Node all = node(kFor, target());
    expect("in");
    add(all, tuple(/*with_choice=*/false));
    add(all, takes("if") ? expression() : literal(true));
    expect("%}");
    add(all, body({"else", "endfor"}));
    add(all, name() == "else" ? block("endfor") : node(kBody));
    return all;
  }

  Node assignment() {
    Node variable = target();
    if (takes(".")) variable = named(name(), node(kAttribute, std::move(variable)));
    return node(kSet, std::move(variable), takes("=") ? tuple() : captured(node(kCapture), "endset"));
  }

  /// Reads further filters of a capture, and then its body.
  Node captured(Node value, std::string_view end) {
    while (takes("|")) value = filter(std::move(value));
    Node statements = block(end);
    const int depth = statements.depth;
    Node* capture = &value;
    for (; capture->kind != kCapture; capture = capture->parts.data()) capture->depth += depth;
    add(*capture, std::move(statements));
    return value;
  }

  Node parameters() {
    Node all = node(kMacro);
    expect("(");
    listed(")", [&] {
      const std::string own = name();
      add(all, named(own, node(kKeyword, takes("=") ? expression() : literal(Value::undefined(own)))));
    });
    return all;
  }

  Node macro(Node all, std::string_view end) {
    add(all, block(end));
    std::rotate(all.parts.begin(), all.parts.end() - 1, all.parts.end());
    return all;
  }

  /// Reads items between commas, and then the closing bracket.
  void listed(std::string_view end, const std::function<void()>& item) {
    while (!takes(end)) {
      item();
      if (peek().text != end) expect(",");
    }
  }

  Node tuple(bool with_choice = true) {
    Node all = node(kTuple);
    do {
      if (!all.parts.empty() && is_any({")", "}}", "%}"})) return all;
      add(all, with_choice ? expression() : operation(0));
    } while (takes(","));
    return all.parts.size() == 1 ? std::move(all.parts[0]) : std::move(all);
  }

  Node expression() {
    const Nesting nesting(depth_, kDeepestSyntax);
    Node value = operation(0);
    while (takes("if")) {
      Node condition = operation(0);
      value = node(kChoice, std::move(condition), std::move(value), takes("else") ? expression() : literal({}));
    }
    return value;
  }

  static constexpr int kNegation = 2, kComparing = 3;

  /// Reads operators that bind at least so tightly.
  Node operation(int level) {
    static const std::map<std::string, int> kLevels = {
        {"or", 0},  {"and", 1}, {"==", 3}, {"!=", 3}, {"<", 3}, {"<=", 3}, {">", 3},  {">=", 3}, {"in", 3},
        {"not", 3}, {"+", 4},   {"-", 4},  {"~", 5},  {"*", 6}, {"/", 6},  {"//", 6}, {"%", 6},  {"**", 7}};
    const Nesting nesting(depth_, kDeepestSyntax);
    Node left = level <= kNegation && takes("not") ? node(kNot, operation(kNegation)) : filtered(operand());
    for (bool compares = false; kLevels.contains(peek().text) && kLevels.at(peek().text) >= level;) {
      const std::string sign = next().text;
      const int own = kLevels.at(sign);
      if (sign == "not") expect("in");
      Node right = operation(own + 1);
      if (own != kComparing) {
        left = named(sign, node(own > 1 ? kBinary : (own == 1 ? kAnd : kOr), std::move(left), std::move(right)));
        continue;
      }
      if (!std::exchange(compares, true)) left = node(kComparison, std::move(left));
      add(left, named(sign, node(kKeyword, std::move(right))));
    }
    return left;
  }

  Node operand() {
    const Nesting nesting(depth_, kDeepestSyntax);
    if (!is_any({"-", "+"})) return subscripted(primary());
    const int64_t factor = next().text == "-" ? -1 : 1;
    return named("*", node(kBinary, literal(factor), operand()));
  }

  Node primary() {
    if (is_any({"true", "True", "false", "False"})) return literal(next().text.size() == 4);
    if (takes("none") || takes("None")) return literal(Value::none());
    if (peek().kind == Token::Kind::kName) return named(name(), node(kName));
    if (peek().kind == Token::Kind::kLiteral) {
      Value value = next().value;
      while (value.is_text() && peek().kind == Token::Kind::kLiteral && peek().value.is_text())
        value = value.text() + next().value.text();
      return literal(value);
    }
    Node all = node(peek().text == "[" ? kList : (peek().text == "{" ? kDict : kTuple));
    if (takes("(")) {
      if (peek().text != ")") all = tuple();
      expect(")");
      return all;
    }
    if (!takes("[") && !takes("{")) fail("a value");
    listed(all.kind == kList ? "]" : "}", [&] {
      add(all, expression());
      if (all.kind == kList) return;
      expect(":");
      add(all, expression());
    });
    return all;
  }

  Node subscripted(Node value) {
    for (;;) {
      if (peek().text == "(") {
        value = with_arguments(node(kCall, std::move(value)));
      } else if (takes(".")) {
        value = peek().kind == Token::Kind::kLiteral ? node(kItem, std::move(value), literal(next().value))
                                                     : named(name(), node(kAttribute, std::move(value)));
      } else if (takes("[")) {
        const auto bound = [&] { return is_any({":", "]"}) ? literal(Value::none()) : expression(); };
        value = node(kItem, std::move(value), bound());
        if (peek().text == ":") value.kind = kSlice;
        while (value.kind == kSlice && value.parts.size() < 4)
          add(value, takes(":") ? bound() : literal(Value::none()));
        expect("]");
      } else {
        return value;
      }
    }
  }

  Node with_arguments(Node call) {
    if (!takes("(")) return call;
    listed(")", [&] {
      const bool is_named = peek().kind == Token::Kind::kName && peek(1).text == "=";
      if (!is_named && !is_any({"*", "**"})) return add(call, expression());
      const std::string own = next().text;
      if (is_named) next();
      add(call, named(own, node(kKeyword, expression())));
    });
    return call;
  }

  Node filter(Node value) { return with_arguments(named(name(), node(kFilter, std::move(value)))); }

  Node filtered(Node value) {
    for (;;) {
      if (takes("|")) {
        value = filter(std::move(value));
        continue;
      }
      if (!takes("is")) return value;
      const bool is_negated = takes("not");
      value = named(name(), node(kTest, std::move(value)));
      const bool has_operand =
          peek().kind == Token::Kind::kName || peek().kind == Token::Kind::kLiteral || is_any({"[", "{"});
      if (has_operand && !is_any({"else", "or", "and", "is"})) {
        add(value, subscripted(primary()));
      } else {
        value = with_arguments(std::move(value));
      }
      if (is_negated) value = node(kNot, std::move(value));
    }
  }

  std::vector<Token> tokens_;
  size_t place_ = 0;
  int depth_ = 0;
};

}  // namespace

Node parse_template(std::string_view source) { return Parser(source).body(); }

}  // namespace palmette::jinja
