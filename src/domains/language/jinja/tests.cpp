// Jinja's tests, as in `x is string`.
#include <map>

#include "domains/language/jinja/operators.h"
#include "domains/language/jinja/printing.h"
#include "domains/language/jinja/strings.h"

namespace palmette::jinja {

bool passes(const std::string& test, const Value& value, const Arguments& arguments) {
  using enum Value::Kind;
  static const std::map<std::string, Value::Kind> kKinds = {
      {"undefined", kUndefined}, {"none", kNone},    {"boolean", kBool},      {"integer", kInteger},
      {"float", kFloat},         {"mapping", kDict}, {"callable", kFunction}, {"escaped", kMarkup}};
  static const std::map<std::string, std::string> kSigns = {
      {"eq", "=="},      {"equalto", "=="}, {"==", "=="}, {"ne", "!="}, {"!=", "!="}, {"lt", "<"},
      {"lessthan", "<"}, {"<", "<"},        {"le", "<="}, {"<=", "<="}, {"gt", ">"},  {"greaterthan", ">"},
      {">", ">"},        {"ge", ">="},      {">=", ">="}, {"in", "in"}};
  if (test == "defined") return value.is_defined();
  if (test == "string") return value.is_text();
  if (kKinds.contains(test)) return value.is(kKinds.at(test));
  if (kSigns.contains(test)) return compared(kSigns.at(test), value, arguments.at(0));
  if (test == "true" || test == "false") return value.is_same(test == "true");
  if (test == "number") return value.is_number();
  if (test == "iterable") return value.is_iterable();
  if (test == "sequence") return value.is_iterable() && !value.is(kGenerator);
  if (test == "sameas") return value.is_same(arguments.at(0));
  if (test == "divisibleby") return !arithmetic("%", value, arguments.at(0)).is_true();
  if (test == "even" || test == "odd") return arithmetic("%", value, int64_t{2}) == Value(test == "odd");
  require(test == "lower" || test == "upper", "the test '{:.40}' is not supported", test);
  const std::string text = printed(value), lower = in_case(text, Case::kLower), upper = in_case(text, Case::kUpper);
  return lower != upper && text == (test == "lower" ? lower : upper);
}

}  // namespace palmette::jinja
