// What can be done with values: Python's operators and methods, and Jinja's filters and tests.
#pragma once

#include "domains/language/jinja/value.h"

namespace palmette::jinja {

/// + - * / // % ** and ~.
Value arithmetic(std::string_view sign, const Value& a, const Value& b);
/// == != < <= > >= in, and `not` for "not in".
bool compared(std::string_view sign, const Value& a, const Value& b);
/// object.name, where a method comes before an item.
Value attribute_of(const Value& object, const Value& name);
/// object[key], where an item comes before a method.
Value item_of(const Value& object, const Value& key);
Value slice_of(const Value& object, const Value& start, const Value& stop, const Value& step);

/// A method, bound to its object, if there is one that changes nothing.
std::optional<Value> method_of(const Value& object, const std::string& name);
Value filtered(const std::string& filter, const Value& value, const Arguments& arguments);
bool passes(const std::string& test, const Value& value, const Arguments& arguments);

}  // namespace palmette::jinja
