// Jinja's filters, with transformers' tojson.
#include <cmath>
#include <map>

#include "core/text.h"
#include "domains/language/jinja/operators.h"
#include "domains/language/jinja/printing.h"
#include "domains/language/jinja/strings.h"

namespace palmette::jinja {
namespace {

Value called(const Value& object, const char* method, const Arguments& a = {}) {
  return attribute_of(object, method)(a);
}
Value as_text(const Value& value) { return value.is_text() ? value : Value(printed(value)); }

/// Follows a path such as "function.name". Without a path it gives the item.
Value at_path(Value item, const Value& path) {
  if (!path.is_text()) return path.is_nothing() ? item : item_of(item, path);
  for (const std::string& key : split_text(path.text(), ".", -1)) {
    const std::optional<int64_t> index = parsed_as<int64_t>(key);
    item = item_of(item, index ? Value(*index) : Value(key));
  }
  return item;
}

/// Each item, after the key by which it is compared.
Pairs keyed(const Value& list, const Value& path, const Value& case_sensitive) {
  Pairs all;
  for (const Value& item : list.elements()) {
    const Value key = at_path(item, path);
    require(key == key, "it compares NaN");  // NOLINT(misc-redundant-expression): that would break a sort.
    all.emplace_back(key.is_text() && !case_sensitive.is_true() ? called(key, "lower") : key, item);
  }
  return all;
}

Value in_order(Pairs all, const Value& reverse) {
  std::ranges::stable_sort(
      all, [&](const auto& a, const auto& b) { return reverse.is_true() ? b.first < a.first : a.first < b.first; });
  Values items;
  for (const auto& [key, item] : all) items.push_back(item);
  return items;
}

template <bool kGreatest>
Value extreme(const Value& list, const Arguments& a) {
  return item_of(in_order(keyed(list, a.at(1, "attribute"), a.at(0, "case_sensitive")), kGreatest), int64_t{0});
}

Value unique(const Value& list, const Arguments& a) {
  Values keys, items;
  for (const auto& [key, item] : keyed(list, a.at(1, "attribute"), a.at(0, "case_sensitive"))) {
    if (std::ranges::count(keys, key) > 0) continue;
    keys.push_back(key);
    items.push_back(item);
  }
  return {items, Value::Kind::kGenerator};
}

template <bool kKeeps, size_t kPaths>
Value chosen(const Value& list, const Arguments& a) {
  Values kept;
  for (const Value& item : list.is_true() ? list.elements() : Values()) {
    const Value own = kPaths > 0 ? at_path(item, a.at(0)) : item;
    if ((a.given.size() > kPaths ? passes(a.at(kPaths).text(), own, a.after(kPaths + 1)) : own.is_true()) == kKeeps)
      kept.push_back(item);
  }
  return {kept, Value::Kind::kGenerator};
}

Value mapped(const Value& list, const Arguments& a) {
  require(a.given.empty() || a.at(0) != "map", "it maps the filter map");
  Values all = list.is_true() ? list.elements() : Values();
  for (size_t bytes = 0; Value& item : all) {
    item = a.given.empty() ? at_path(item, a.at(0, "attribute")) : filtered(a.at(0).text(), item, a.after(1));
    if (!item.is_defined() && a.given.empty()) item = a.at(1, "default");
    Budget::require_size(bytes += item.size());
  }
  return {all, Value::Kind::kGenerator};
}

Value joined_items(const Value& list, const Arguments& a) {
  Values all = list.elements();
  for (Value& item : all) item = as_text(at_path(item, a.at(1, "attribute")));
  return called(as_text(a.at(0, "d")), "join", {{all}});
}

Value indentation(const Value& width) { return width.is_text() ? width : arithmetic("*", " ", width); }

Value to_json(const Value& value, const Arguments& a) {
  JsonStyle style{.ascii = a.at(0, "ensure_ascii").is_true(), .sorted = a.at(3, "sort_keys").is_true()};
  if (const Value indent = a.at(1, "indent"); !indent.is_nothing()) {
    style.indent = indentation(indent).text();
    style.after_item = ",";
  }
  if (const Value both = a.at(2, "separators"); !both.is_nothing()) {
    style.after_item = item_of(both, int64_t{0}).text();
    style.after_key = item_of(both, int64_t{1}).text();
  }
  return json_of(value, style);
}

Value indented(const Value& value, const Arguments& a) {
  const std::string margin = indentation(a.at(0, "width", int64_t{4})).text();
  std::string all = a.at(1, "first").is_true() ? margin : "";
  for (bool is_first = true; const std::string& line : split_lines(value.text() + "\n")) {
    if (!std::exchange(is_first, false)) all += line.empty() && !a.at(2, "blank").is_true() ? "\n" : "\n" + margin;
    Budget::require_size((all += line).size());
  }
  return all;
}

/// Unlike Python's method, it starts a word only after white space, a hyphen or an opening bracket.
Value titled(const Value& value, const Arguments& /*a*/) {
  const std::string text = printed(value);
  std::string all;
  for (bool opens = true; const std::string_view character : characters_of(text)) {
    all += in_case(character, opens ? Case::kUpper : Case::kLower);
    opens = is_white_space(code_of(character)) || character.find_first_of("-({[<") == 0;
  }
  return all;
}

std::optional<double> number_in(const Value& value) {
  if (value.is_number() || !value.is_defined()) return value.real();
  return value.is_text() ? parsed_as<double>(stripped(stripped(value.text()), kLeft, "+")) : std::nullopt;
}

Value as_integer(const Value& value, const Arguments& a) {
  if (value.is_whole()) return value.integer();
  const std::optional<double> x = number_in(value);
  return x && std::abs(*x) < 0x1p63 ? static_cast<int64_t>(*x) : a.at(0, "default", int64_t{0});
}

Value rounded(const Value& value, const Arguments& a) {
  const double scale = std::pow(10, a.at(0, "precision", int64_t{0}).real()), x = value.real() * scale;
  const std::string method = a.at(1, "method", "common").text();
  if (method == "common" && value.is_whole() && scale >= 1) return value;
  return (method == "common" ? std::nearbyint(x) : (method == "ceil" ? std::ceil(x) : std::floor(x))) / scale;
}

Value summed(const Value& list, const Arguments& a) {
  Value sum = a.at(1, "start", int64_t{0});
  for (const Value& item : list.elements()) sum = arithmetic("+", sum, at_path(item, a.at(0, "attribute")));
  return sum;
}

Value or_default(const Value& value, const Arguments& a) {
  return !value.is_defined() || (a.at(1, "boolean").is_true() && !value.is_true()) ? a.at(0, "default_value", "")
                                                                                   : value;
}

Value as_escaped(const Value& value, const Arguments& /*a*/) {
  return value.is(Value::Kind::kMarkup) ? value : Value(escaped(printed(value)), Value::Kind::kMarkup);
}

Value length_of(const Value& value, const Arguments& /*a*/) { return value.length(); }

}  // namespace

Value filtered(const std::string& filter, const Value& value, const Arguments& arguments) {
  using V = const Value&;
  using A = const Arguments&;
  static const std::map<std::string, Value (*)(V, A)> kAll = {
      {"abs", [](V v, A) { return v.real() < 0 ? arithmetic("-", int64_t{0}, v) : v; }},
      {"capitalize", [](V v, A) { return called(as_text(v), "capitalize"); }},
      {"count", length_of},
      {"d", or_default},
      {"default", or_default},
      {"dictsort",
       [](V v, A a) {
         const int64_t by = a.at(1, "by") == "value" ? 1 : 0;
         return in_order(keyed(called(v, "items"), by, a.at(0, "case_sensitive")), a.at(2, "reverse"));
       }},
      {"e", as_escaped},
      {"escape", as_escaped},
      {"first", [](V v, A) { return item_of(v.elements(), int64_t{0}); }},
      {"float",
       [](V v, A a) {
         const auto x = number_in(v);
         return x ? Value(*x) : a.at(0, "default", 0.0);
       }},
      {"format", [](V v, A a) -> Value { return percent_format(printed(v), a.given); }},
      {"indent", indented},
      {"int", as_integer},
      {"items",
       [](V v, A) { return Value(v.is_defined() ? called(v, "items").items() : Values(), Value::Kind::kGenerator); }},
      {"join", joined_items},
      {"last", [](V v, A) { return item_of(v.elements(), int64_t{-1}); }},
      {"length", length_of},
      {"list", [](V v, A) -> Value { return v.elements(); }},
      {"lower", [](V v, A) { return called(as_text(v), "lower"); }},
      {"map", mapped},
      {"max", extreme<true>},
      {"min", extreme<false>},
      {"reject", chosen<false, 0>},
      {"rejectattr", chosen<false, 1>},
      {"replace",
       [](V v, A a) {
         return called(printed(v), "replace",
                       {{as_text(a.at(0, "old")), as_text(a.at(1, "new")), a.at(2, "count", int64_t{-1})}});
       }},
      {"reverse",
       [](V v, A) {
         return slice_of(v.is_text() ? v : Value(v.elements()), Value::none(), Value::none(), int64_t{-1});
       }},
      {"round", rounded},
      {"safe", [](V v, A) { return Value(printed(v), Value::Kind::kMarkup); }},
      {"select", chosen<true, 0>},
      {"selectattr", chosen<true, 1>},
      {"sort",
       [](V v, A a) {
         return in_order(keyed(v, a.at(2, "attribute"), a.at(1, "case_sensitive")), a.at(0, "reverse"));
       }},
      {"string", [](V v, A) { return as_text(v); }},
      {"sum", summed},
      {"title", titled},
      {"tojson", to_json},
      {"trim", [](V v, A a) { return called(as_text(v), "strip", a); }},
      {"unique", unique},
      {"upper", [](V v, A) { return called(as_text(v), "upper"); }}};
  const auto found = kAll.find(filter);
  require(found != kAll.end(), "the filter '{:.40}' is not supported", filter);
  return found->second(value, arguments);
}

}  // namespace palmette::jinja
