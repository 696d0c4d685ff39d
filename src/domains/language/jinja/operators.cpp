#include "domains/language/jinja/operators.h"

#include <cmath>

#include "domains/language/jinja/printing.h"
#include "domains/language/jinja/strings.h"

namespace palmette::jinja {
namespace {

Value whole_arithmetic(std::string_view sign, int64_t a, int64_t b) {
  int64_t result = 1;
  bool overflows = false;
  if (sign == "+") overflows = __builtin_add_overflow(a, b, &result);
  if (sign == "-") overflows = __builtin_sub_overflow(a, b, &result);
  if (sign == "*") overflows = __builtin_mul_overflow(a, b, &result);
  for (int64_t i = sign == "**" ? std::min(b, 64 + b % 2) : 0; i > 0; --i)
    overflows |= __builtin_mul_overflow(result, a, &result);
  if (sign == "//" || sign == "%") {
    if (b == -1) return sign == "%" ? Value(int64_t{0}) : whole_arithmetic("-", 0, a);
    const bool rounds_down = a % b != 0 && (a < 0) != (b < 0);
    result = sign == "%" ? a % b + (rounds_down ? b : 0) : a / b - (rounds_down ? 1 : 0);
  }
  require(!overflows, "a number is beyond 64 bits");
  return result;
}

Value repeated(const Value& value, int64_t times) {
  times = value.length() > 0 ? std::clamp<int64_t>(times, 0, kLargestValue + 1) : 0;
  Budget::require_size(times * (value.is_text() ? value.text().size() : value.size()));
  std::string text;
  Values items;
  for (; times > 0; --times) {
    Budget::spend(8);
    if (value.is_text()) text += value.text();
    if (!value.is_text()) std::ranges::copy(value.items(), std::back_inserter(items));
  }
  return value.is_text() ? Value(text, value.kind()) : Value(items, value.kind());
}

Value joined_values(const Value& a, const Value& b) {
  if (a.has_items()) {
    Values all = a.items();
    std::ranges::copy(b.items(), std::back_inserter(all));
    return {all, a.kind()};
  }
  if (!a.is(Value::Kind::kMarkup) && !b.is(Value::Kind::kMarkup)) return a.text() + b.text();
  const auto safe = [](const Value& x) { return x.is(Value::Kind::kMarkup) ? x.text() : escaped(x.text()); };
  return {safe(a) + safe(b), Value::Kind::kMarkup};
}

std::optional<Value> found_item(const Value& object, const Value& key) {
  if (!object.is_defined()) object.refuse_as("an object");
  if (object.is(Value::Kind::kDict) || object.is(Value::Kind::kNamespace)) {
    const Value* found = object.find(key);
    return found != nullptr ? std::optional(*found) : std::nullopt;
  }
  if (!key.is_whole() || !(object.is_text() || object.has_items())) return std::nullopt;
  const int64_t length = object.length(), index = key.integer() + (key.integer() < 0 ? length : 0);
  if (index < 0 || index >= length) return std::nullopt;
  return object.is_text() ? Value(std::string(characters_of(object.text())[index])) : object.items()[index];
}

}  // namespace

Value arithmetic(std::string_view sign, const Value& a, const Value& b) {
  const auto is_sequence = [](const Value& x) { return x.is_text() || x.has_items(); };
  if (sign == "~") return printed(a) + printed(b);
  if (sign == "+" && is_sequence(a)) return joined_values(a, b);
  if (sign == "*" && (is_sequence(a) || is_sequence(b)))
    return is_sequence(a) ? repeated(a, b.integer()) : repeated(b, a.integer());
  if (sign == "%" && a.is_text()) return percent_format(a.text(), b.is(Value::Kind::kTuple) ? b.items() : Values{b});
  const double x = a.real(), y = b.real();
  require(y != 0 || (sign != "/" && sign != "//" && sign != "%"), "it divides by zero");
  if (a.is_whole() && b.is_whole() && sign != "/" && (sign != "**" || y >= 0))
    return whole_arithmetic(sign, a.integer(), b.integer());
  if (sign == "+" || sign == "-") return sign == "+" ? x + y : x - y;
  if (sign == "*" || sign == "/") return sign == "*" ? x * y : x / y;
  if (sign == "**") return std::pow(x, y);
  return sign == "//" ? std::floor(x / y) : x - y * std::floor(x / y);
}

bool compared(std::string_view sign, const Value& a, const Value& b) {
  if (sign == "==" || sign == "!=") return (a == b) == (sign == "==");
  if (sign == "not") return !compared("in", a, b);
  if (sign != "in") return (sign[0] == '<' ? a < b : b < a) || (sign.size() == 2 && a == b);
  if (b.is_text()) return find_text(b.text(), a.text()) != std::string::npos;
  return b.is(Value::Kind::kDict) ? b.find(a) != nullptr : b.is_defined() && std::ranges::count(b.items(), a) > 0;
}

Value attribute_of(const Value& object, const Value& name) {
  if (const std::optional<Value> method = method_of(object, name.text())) return *method;
  const std::optional<Value> item = found_item(object, name);
  return item ? *item : Value::undefined(name.text());
}

Value item_of(const Value& object, const Value& key) {
  if (const std::optional<Value> item = found_item(object, key)) return *item;
  return key.is_text() ? attribute_of(object, key) : Value::undefined("an item");
}

Value slice_of(const Value& object, const Value& start, const Value& stop, const Value& step) {
  const int64_t length = object.is_text() ? object.length() : std::ssize(object.items());
  const int64_t by = step.is(Value::Kind::kNone) ? 1 : std::clamp(step.integer(), -length - 1, length + 1);
  require(by != 0, "a slice has a step of 0");
  const int64_t least = by > 0 ? 0 : -1, most = least + length;
  const auto place = [&](const Value& given, int64_t usual) {
    if (given.is(Value::Kind::kNone)) return usual;
    return std::clamp(given.integer() + (given.integer() < 0 ? length : 0), least, most);
  };
  const std::vector<std::string_view> characters =
      characters_of(object.is_text() ? std::string_view(object.text()) : "");
  std::string text;
  Values items;
  for (int64_t i = place(start, by > 0 ? least : most), end = place(stop, by > 0 ? most : least);
       by > 0 ? i < end : i > end; i += by) {
    if (object.is_text()) text += characters[i];
    if (!object.is_text()) items.push_back(object.items()[i]);
  }
  return object.is_text() ? Value(text, object.kind()) : Value(items, object.kind());
}

}  // namespace palmette::jinja
