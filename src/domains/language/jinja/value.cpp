#include "domains/language/jinja/value.h"

#include "domains/language/jinja/strings.h"

namespace palmette::jinja {

Value::Value(std::string text, Kind kind) : kind_(kind) {
  Budget::require_size(text.size());
  Budget::spend(text.size() + Budget::kStep);
  size_ += text.size();
  held_ = std::make_shared<const std::string>(std::move(text));
}

Value::Value(Values items, Kind kind) : kind_(kind) {
  for (const Value& item : items) take_in(item);
  held_ = std::make_shared<const Values>(std::move(items));
}

Value::Value(const Pairs& pairs, Kind kind) : kind_(kind), held_(std::make_shared<Pairs>()) {
  for (const auto& [key, value] : pairs) {
    if (kind == Kind::kDict) {
      take_in(key);
      take_in(value);
    }
    set(key, value);
  }
}

Value::Value(Function function, const Value& object)
    : kind_(Kind::kFunction), held_(std::make_shared<const Function>(std::move(function))) {
  take_in(object);
}

Value Value::none() {
  Value none;
  none.kind_ = Kind::kNone;
  return none;
}

Value Value::undefined(std::string what) { return {std::move(what), Kind::kUndefined}; }

Value Value::of(const io::OrderedJson& json) {
  if (json.is_null()) return none();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer() && !(json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX))
    return json.get<int64_t>();
  if (json.is_number()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  if (json.is_array()) {
    Values items;
    for (const io::OrderedJson& item : json) items.push_back(of(item));
    return items;
  }
  Pairs pairs;
  for (const auto& item : json.items()) pairs.emplace_back(item.key(), of(item.value()));
  return Value(pairs);
}

// Shared parts count each time, and depth is limited, so that no walk through a value is long or deep.
void Value::take_in(const Value& inner) {
  Budget::spend();
  Budget::require_size(size_t{size_} + inner.size_);
  require(inner.depth_ < kDeepestValue, "it nests lists deeper than {} levels", kDeepestValue);
  size_ += inner.size_;
  depth_ = std::max<uint8_t>(depth_, inner.depth_ + 1);
}

void Value::refuse_as(std::string_view wanted) const {
  constexpr std::array kNames = {"nothing", "None",    "a boolean",   "a number", "a number",    "a text",    "a text",
                                 "a list",  "a tuple", "a generator", "a dict",   "a namespace", "a function"};
  if (const auto* what = std::get_if<std::shared_ptr<const std::string>>(&held_); what != nullptr && !is_defined())
    refuse("'{:.80}' is undefined", **what);
  refuse("it expected {} and found {}", wanted, kNames.at(static_cast<size_t>(kind_)));
}

int64_t Value::integer() const {
  if (!is_whole()) refuse_as("a whole number");
  return std::get<int64_t>(held_);
}

double Value::real() const {
  if (!is_number()) refuse_as("a number");
  return is_whole() ? static_cast<double>(integer()) : std::get<double>(held_);
}

const std::string& Value::text() const {
  if (!is_text()) refuse_as("a text");
  return *std::get<std::shared_ptr<const std::string>>(held_);
}

const Values& Value::items() const {
  if (!has_items()) refuse_as("a list");
  return *std::get<std::shared_ptr<const Values>>(held_);
}

const Pairs& Value::pairs() const {
  if (!is(Kind::kDict) && !is(Kind::kNamespace)) refuse_as("a dict");
  return *std::get<std::shared_ptr<Pairs>>(held_);
}

Value Value::operator()(const Arguments& arguments) const {
  if (!is(Kind::kFunction)) refuse_as("a function");
  return (*std::get<std::shared_ptr<const Function>>(held_))(arguments);
}

bool Value::is_true() const {
  if (is_nothing()) return false;
  if (is_number()) return real() != 0;
  if (is_text()) return !text().empty();
  return !is_iterable() || is(Kind::kGenerator) || length() > 0;
}

int64_t Value::length() const {
  if (!is_defined()) return 0;
  if (is_text()) return count_characters(text());
  return is(Kind::kDict) ? std::ssize(pairs()) : std::ssize(items());
}

Values Value::elements() const {
  Values all;
  if (is_text()) {
    Budget::require_size(text().size() * sizeof(Value));
    for (const std::string_view character : characters_of(text())) all.emplace_back(std::string(character));
  } else if (is(Kind::kDict)) {
    for (const auto& [key, value] : pairs()) all.push_back(key);
  } else if (is_defined()) {
    all = items();
  }
  Budget::spend(all.size() * Budget::kStep);
  return all;
}

const Value* Value::find(const Value& key) const {
  const auto found = std::ranges::find(pairs(), key, &Pairs::value_type::first);
  return found != pairs().end() ? &found->second : nullptr;
}

void Value::set(const Value& key, const Value& value) const {
  Pairs& all = *std::get<std::shared_ptr<Pairs>>(held_);
  const auto found = std::ranges::find(all, key, &Pairs::value_type::first);
  (found != all.end() ? *found : all.emplace_back(key, value)).second = value;
}

void Value::clear() const { std::get<std::shared_ptr<Pairs>>(held_)->clear(); }

bool operator==(const Value& a, const Value& b) {
  Budget::spend(8);
  if (a.is_text() && b.is_text()) {
    Budget::spend(a.size() == b.size() ? a.size() / 8 : 0);
    return a.text() == b.text();
  }
  if (a.is_whole() && b.is_whole()) return a.integer() == b.integer();
  if (a.is_number() && b.is_number()) return a.real() == b.real();
  if (a.kind() != b.kind()) return false;
  if (a.is_nothing() || a.is_same(b)) return true;
  if (a.has_items()) return a.items() == b.items();
  return a.is(Kind::kDict) && a.length() == b.length() && std::ranges::all_of(a.pairs(), [&](const auto& pair) {
           const Value* other = b.find(pair.first);
           return other != nullptr && *other == pair.second;
         });
}

bool operator<(const Value& a, const Value& b) {
  Budget::spend(Budget::kStep + std::min(a.size(), b.size()) / 8);
  if (a.is_text()) return a.text() < b.text();
  if (a.is_whole() && b.is_whole()) return a.integer() < b.integer();
  if (!a.has_items()) return a.real() < b.real();
  const auto [first, second] = std::ranges::mismatch(a.items(), b.items());
  return second != b.items().end() && (first == a.items().end() || *first < *second);
}

Value Arguments::at(size_t place, std::string_view name, const Value& fallback) const {
  if (place < given.size()) return given[place];
  const auto found = std::ranges::find(named, name, &decltype(named)::value_type::first);
  return found != named.end() ? found->second : fallback;
}

Arguments Arguments::after(size_t count) const {
  return {{given.begin() + static_cast<ptrdiff_t>(std::min(count, given.size())), given.end()}, named};
}

}  // namespace palmette::jinja
