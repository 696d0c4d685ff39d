#include "domains/language/jinja/printing.h"

#include <utf8proc.h>

#include <cmath>

#include "core/text.h"
#include "domains/language/jinja/strings.h"

namespace palmette::jinja {
namespace {

using Kind = Value::Kind;

std::string float_text(double x) {
  const std::string text = fmt::format("{}", x);
  return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
}

std::string quoted_text(const std::string& text) {
  const char quote = text.find('\'') != std::string::npos && text.find('"') == std::string::npos ? '"' : '\'';
  std::string all(1, quote);
  for (const std::string_view character : characters_of(text)) {
    const int32_t code = code_of(character);
    const utf8proc_category_t category = utf8proc_category(code);
    if (code == quote || code == '\\') all += '\\';
    if (code == '\n' || code == '\r' || code == '\t') {
      all += code == '\n' ? "\\n" : (code == '\r' ? "\\r" : "\\t");
    } else if (code == ' ' || (category > UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS)) {
      all += character;
    } else {
      all += fmt::format("\\{}{:0{}x}", code < 0x100 ? 'x' : (code < 0x10000 ? 'u' : 'U'), code,
                         code < 0x100 ? 2 : (code < 0x10000 ? 4 : 8));
    }
  }
  return all + quote;
}

/// Python's repr.
std::string spelled(const Value& value) {
  if (!value.is_defined()) return "Undefined";
  return value.is_text() ? quoted_text(value.text()) : printed(value);
}

void append_json(std::string& out, const Value& value, const JsonStyle& style, int level) {
  Budget::require_size(out.size());
  Budget::spend();
  if (value.is_text()) {
    Budget::spend(4 * value.size());
    out += io::Json(value.text()).dump(-1, ' ', style.ascii);
    return;
  }
  if (value.is(Kind::kNone) || value.is_number()) {
    const std::string text = value.is(Kind::kNone) ? "null" : lower_case(printed(value));
    out += text == "nan" ? "NaN" : replaced(text, "inf", "Infinity");
    return;
  }
  const bool is_dict = value.is(Kind::kDict);
  Values items = is_dict ? value.elements() : value.items();
  if (is_dict && style.sorted) std::ranges::stable_sort(items, std::less());
  const auto new_line = [&](int depth) {
    if (!style.indent || items.empty()) return;
    out += '\n';
    for (int i = 0; i < depth; ++i) Budget::require_size((out += *style.indent).size());
  };
  out += is_dict ? '{' : '[';
  for (const Value& item : items) {
    if (&item != items.data()) out += style.after_item;
    new_line(level + 1);
    if (is_dict) {
      append_json(out, item.is_text() ? item : Value(json_of(item)), style, level);
      out += style.after_key;
    }
    append_json(out, is_dict ? *value.find(item) : item, style, level + 1);
  }
  new_line(level);
  out += is_dict ? '}' : ']';
}

}  // namespace

std::string printed(const Value& value) {
  Budget::spend(value.size());
  if (value.is_text()) return value.text();
  if (value.is_nothing()) return value.is_defined() ? "None" : "";
  if (value.is(Kind::kBool)) return value.is_true() ? "True" : "False";
  if (value.is_number()) return value.is_whole() ? std::to_string(value.integer()) : float_text(value.real());
  if (!value.has_items() && !value.is(Kind::kDict)) value.refuse_as("something to write");
  std::string all;
  for (const Value& item : value.elements()) {
    all += (all.empty() ? "" : ", ") + spelled(item);
    if (value.is(Kind::kDict)) all += ": " + spelled(*value.find(item));
  }
  if (value.is(Kind::kTuple)) return "(" + all + (value.length() == 1 ? ",)" : ")");
  return value.is(Kind::kDict) ? "{" + all + "}" : "[" + all + "]";
}

std::string json_of(const Value& value, const JsonStyle& style) {
  std::string out;
  append_json(out, value, style, 0);
  return out;
}

std::string percent_format(std::string_view pattern, const Values& values) {
  std::string out;
  size_t used = 0;
  for (size_t at = 0; (at = pattern.find('%')) != std::string::npos;) {
    const size_t end = pattern.find_first_not_of(".0123456789", at + 1);
    const char type = end != std::string::npos ? pattern[end] : ' ';
    const std::string_view flags = pattern.substr(at + 1, end - at - 1);
    require(std::string_view("srdf%").find(type) != std::string::npos && flags.size() <= 3,
            "the format '%{:.8}{}' is not supported", flags, type);
    require(type == '%' || used < values.size(), "a format has too few values");
    out += pattern.substr(0, at);
    pattern.remove_prefix(end + 1);
    try {
      if (type == '%') out += '%';
      if (type == 's' || type == 'r') out += type == 's' ? printed(values[used++]) : spelled(values[used++]);
      if (type == 'd')
        out += fmt::format(fmt::runtime(fmt::format("{{:{}.0f}}", flags)), std::trunc(values[used++].real()));
      if (type == 'f') out += fmt::format(fmt::runtime(fmt::format("{{:{}f}}", flags)), values[used++].real());
    } catch (const fmt::format_error&) {
      refuse("the format '%{}{}' is not supported", flags, type);
    }
    Budget::require_size(out.size());
  }
  return out.append(pattern);
}

std::string brace_format(std::string_view pattern, const Arguments& arguments) {
  std::string out;
  size_t used = 0;
  for (size_t at = 0; (at = pattern.find_first_of("{}")) != std::string::npos;) {
    const bool is_doubled = at + 1 < pattern.size() && pattern[at + 1] == pattern[at];
    const size_t end = is_doubled ? at + 1 : pattern.find('}', at + 1);
    require(end != std::string::npos, "a format has an unmatched brace");
    out += pattern.substr(0, at + (is_doubled ? 1 : 0));
    if (const std::string_view name = pattern.substr(at + 1, end - at - 1); !is_doubled) {
      const Value value = arguments.at(name.empty() ? used++ : parsed_as<size_t>(name).value_or(SIZE_MAX), name);
      require(value.is_defined(), "the format '{{{:.40}}}' has no value", name);
      Budget::require_size((out += printed(value)).size());
    }
    pattern.remove_prefix(end + 1);
  }
  return out.append(pattern);
}

}  // namespace palmette::jinja
