// The values of a template, which behave as Python's do. Only a namespace can change.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <variant>

#include "domains/language/jinja/limits.h"
#include "io/json.h"

namespace palmette::jinja {

class Value;
struct Arguments;
using Values = std::vector<Value>;
using Pairs = std::vector<std::pair<Value, Value>>;
using Function = std::function<Value(const Arguments&)>;

class Value {
 public:
  enum class Kind : uint8_t {
    kUndefined,
    kNone,
    kBool,
    kInteger,
    kFloat,
    kText,
    kMarkup,  ///< A text that escapes what is added to it.
    kList,
    kTuple,
    kGenerator,  ///< What `map` and `select` give. It is true even if it is empty.
    kDict,
    kNamespace,  ///< Also `loop`.
    kFunction
  };

  Value() = default;
  Value(bool value) : kind_(Kind::kBool), held_(int64_t{value ? 1 : 0}) {}
  Value(int64_t value) : kind_(Kind::kInteger), held_(value) {}
  Value(double value) : kind_(Kind::kFloat), held_(value) {}
  Value(std::string text, Kind kind = Kind::kText);
  Value(const char* text) : Value(std::string(text)) {}
  Value(Values items, Kind kind = Kind::kList);
  /// Of two equal keys, the first keeps its place and the last its value.
  explicit Value(const Pairs& pairs, Kind kind = Kind::kDict);
  /// A function, which holds on to `object`.
  Value(Function function, const Value& object);
  static Value none();
  /// A missing value, which says `what` it is when it is used.
  static Value undefined(std::string what);
  static Value of(const io::OrderedJson& json);

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool is(Kind kind) const { return kind_ == kind; }
  [[nodiscard]] bool is_defined() const { return !is(Kind::kUndefined); }
  [[nodiscard]] bool is_nothing() const { return kind_ <= Kind::kNone; }
  [[nodiscard]] bool is_whole() const { return is(Kind::kBool) || is(Kind::kInteger); }
  [[nodiscard]] bool is_number() const { return is_whole() || is(Kind::kFloat); }
  [[nodiscard]] bool is_text() const { return is(Kind::kText) || is(Kind::kMarkup); }
  [[nodiscard]] bool has_items() const { return kind_ >= Kind::kList && kind_ <= Kind::kGenerator; }
  [[nodiscard]] bool is_iterable() const { return !is_defined() || (kind_ >= Kind::kText && kind_ <= Kind::kDict); }

  // Each of these refuses a value of another kind.
  [[nodiscard]] int64_t integer() const;
  [[nodiscard]] double real() const;
  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] const Values& items() const;
  [[nodiscard]] const Pairs& pairs() const;
  Value operator()(const Arguments& arguments) const;
  [[noreturn]] void refuse_as(std::string_view wanted) const;

  [[nodiscard]] bool is_true() const;
  [[nodiscard]] int64_t length() const;
  /// What a loop goes through: items, keys or characters.
  [[nodiscard]] Values elements() const;
  /// A dict's or a namespace's value, or null.
  [[nodiscard]] const Value* find(const Value& key) const;
  /// Sets an attribute of a namespace.
  void set(const Value& key, const Value& value) const;
  /// Empties a namespace, which may hold itself.
  void clear() const;
  [[nodiscard]] bool is_same(const Value& other) const { return kind_ == other.kind_ && held_ == other.held_; }
  /// About the bytes that writing it out would touch.
  [[nodiscard]] size_t size() const { return size_; }

 private:
  void take_in(const Value& inner);

  Kind kind_ = Kind::kUndefined;
  uint8_t depth_ = 0;
  uint32_t size_ = 16;
  std::variant<int64_t, double, std::shared_ptr<const std::string>, std::shared_ptr<const Values>,
               std::shared_ptr<Pairs>, std::shared_ptr<const Function>>
      held_;
};

bool operator==(const Value& a, const Value& b);
/// Refuses values that Python does not order.
bool operator<(const Value& a, const Value& b);

/// The arguments of a call.
struct Arguments {
  Values given;
  std::vector<std::pair<std::string, Value>> named;

  /// The argument at this place or with this name, or else `fallback`.
  [[nodiscard]] Value at(size_t place, std::string_view name = "", const Value& fallback = {}) const;
  /// Those after the first `count` that are given by place.
  [[nodiscard]] Arguments after(size_t count) const;
};

}  // namespace palmette::jinja
