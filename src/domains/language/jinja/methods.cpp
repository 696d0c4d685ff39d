// The methods of texts, lists and dicts that change nothing.
#include <utf8proc.h>

#include <map>

#include "domains/language/jinja/operators.h"
#include "domains/language/jinja/printing.h"
#include "domains/language/jinja/strings.h"

namespace palmette::jinja {
namespace {

using Methods = std::map<std::string, Value (*)(const Value& self, const Arguments& a)>;

std::optional<std::string_view> text_or_none(const Value& value) {
  return value.is_nothing() ? std::nullopt : std::optional<std::string_view>(value.text());
}

Value list_of(const std::vector<std::string>& texts) { return Values(texts.begin(), texts.end()); }

template <Sides kSides>
Value strip_method(const Value& self, const Arguments& a) {
  return {std::string(stripped(self.text(), kSides, text_or_none(a.at(0, "chars")))), self.kind()};
}

template <Sides kFrom>
Value split_method(const Value& self, const Arguments& a) {
  const Value separator = a.at(0, "sep");
  return list_of(split_text(self.text(), text_or_none(separator), a.at(1, "maxsplit", int64_t{-1}).integer(), kFrom));
}

template <Sides kFrom>
Value partition_method(const Value& self, const Arguments& a) {
  const std::vector<std::string> two = split_text(self.text(), a.at(0).text(), 1, kFrom);
  const Values three = two.size() == 2 ? Values{two[0], a.at(0), two[1]}
                                       : (kFrom == kLeft ? Values{self, "", ""} : Values{"", "", self});
  return {three, Value::Kind::kTuple};
}

template <Sides kFrom>
Value find_method(const Value& self, const Arguments& a) {
  const Value none = Value::none(), part = a.given.size() > 1 ? slice_of(self, a.at(1), a.at(2, "", none), none) : self;
  const std::vector<std::string> two = split_text(part.text(), a.at(0).text(), 1, kFrom);
  const int64_t skipped =
      a.given.size() > 1 && !a.at(1).is_nothing() ? slice_of(self, none, a.at(1), none).length() : 0;
  return two.size() == 2 ? skipped + count_characters(two[0]) : -1;
}

template <Sides kSide>
Value has_at_side(const Value& self, const Arguments& a) {
  return std::ranges::any_of(a.at(0).has_items() ? a.at(0).items() : Values{a.at(0)}, [&](const Value& part) {
    Budget::spend(part.size());
    return kSide == kLeft ? self.text().starts_with(part.text()) : self.text().ends_with(part.text());
  });
}

template <Sides kSide>
Value without_at_side(const Value& self, const Arguments& a) {
  const size_t length = has_at_side<kSide>(self, a).is_true() ? a.at(0).text().size() : 0;
  return self.text().substr(kSide == kLeft ? length : 0, self.text().size() - length);
}

template <Case kCase>
Value case_method(const Value& self, const Arguments& /*a*/) {
  return {in_case(self.text(), kCase), self.kind()};
}

/// Whether it has characters, all of which lie in a range of Unicode's categories.
template <int kFirst, int kLast>
Value is_all(const Value& self, const Arguments& /*a*/) {
  return self.is_true() && std::ranges::all_of(characters_of(self.text()), [](std::string_view character) {
           const int category = utf8proc_category(code_of(character));
           return category >= kFirst && category <= kLast;
         });
}

Value join_method(const Value& self, const Arguments& a) {
  std::string all;
  for (bool is_first = true; const Value& item : a.at(0).elements())
    Budget::require_size(all.append(std::exchange(is_first, false) ? "" : self.text()).append(item.text()).size());
  return all;
}

Value replace_method(const Value& self, const Arguments& a) {
  Values pieces;
  if (a.at(0).text().empty()) {
    pieces = self.elements();
    pieces.insert(pieces.begin(), "");
    pieces.emplace_back("");
  } else {
    pieces = list_of(split_text(self.text(), a.at(0).text(), a.at(2, "count", int64_t{-1}).integer())).items();
  }
  return join_method(a.at(1), {{pieces}});
}

const Methods& text_methods() {
  static const Methods kAll = {
      {"strip", strip_method<kBothSides>},
      {"lstrip", strip_method<kLeft>},
      {"rstrip", strip_method<kRight>},
      {"split", split_method<kLeft>},
      {"rsplit", split_method<kRight>},
      {"partition", partition_method<kLeft>},
      {"rpartition", partition_method<kRight>},
      {"find", find_method<kLeft>},
      {"rfind", find_method<kRight>},
      {"startswith", has_at_side<kLeft>},
      {"endswith", has_at_side<kRight>},
      {"removeprefix", without_at_side<kLeft>},
      {"removesuffix", without_at_side<kRight>},
      {"lower", case_method<Case::kLower>},
      {"upper", case_method<Case::kUpper>},
      {"capitalize", case_method<Case::kCapitalized>},
      {"title", case_method<Case::kTitle>},
      {"isalpha", is_all<UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO>},
      {"isdigit", is_all<UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_ND>},
      {"isspace",
       [](const Value& self, const Arguments&) -> Value { return self.is_true() && stripped(self.text()).empty(); }},
      {"join", join_method},
      {"replace", replace_method},
      {"splitlines",
       [](const Value& self, const Arguments& a) {
         return list_of(split_lines(self.text(), a.at(0, "keepends").is_true()));
       }},
      {"count",
       [](const Value& self, const Arguments& a) -> Value {
         return std::ssize(split_text(self.text(), a.at(0).text(), -1)) - 1;
       }},
      {"format", [](const Value& self, const Arguments& a) -> Value { return brace_format(self.text(), a); }}};
  return kAll;
}

const Methods& list_methods() {
  static const Methods kAll = {{"count",
                                [](const Value& self, const Arguments& a) -> Value {
                                  return int64_t{std::ranges::count(self.items(), a.at(0))};
                                }},
                               {"index", [](const Value& self, const Arguments& a) -> Value {
                                  const int64_t place = std::ranges::find(self.items(), a.at(0)) - self.items().begin();
                                  require(place < self.length(), "a list lacks the item that it looks for");
                                  return place;
                                }}};
  return kAll;
}

const Methods& dict_methods() {
  static const Methods kAll = {{"get",
                                [](const Value& self, const Arguments& a) {
                                  const Value* found = self.find(a.at(0));
                                  return found != nullptr ? *found : a.at(1, "", Value::none());
                                }},
                               {"copy", [](const Value& self, const Arguments&) { return self; }},
                               {"keys", [](const Value& self, const Arguments&) -> Value { return self.elements(); }},
                               {"values",
                                [](const Value& self, const Arguments&) -> Value {
                                  Values all;
                                  for (const auto& [key, value] : self.pairs()) all.push_back(value);
                                  return all;
                                }},
                               {"items", [](const Value& self, const Arguments&) -> Value {
                                  Values all;
                                  for (const auto& [key, value] : self.pairs())
                                    all.emplace_back(Values{key, value}, Value::Kind::kTuple);
                                  return all;
                                }}};
  return kAll;
}

}  // namespace

std::optional<Value> method_of(const Value& object, const std::string& name) {
  if (!object.is_iterable() || !object.is_defined()) return std::nullopt;
  const Methods& all = object.is_text() ? text_methods() : (object.has_items() ? list_methods() : dict_methods());
  const auto found = all.find(name);
  if (found == all.end()) return std::nullopt;
  return Value([object, method = found->second](const Arguments& a) { return method(object, a); }, object);
}

}  // namespace palmette::jinja
