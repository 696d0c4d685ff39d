#include "domains/language/chat/tool_records.h"

#include "domains/language/jinja/printing.h"

namespace palmette::language {
namespace {

/// A table's column often holds a structure as JSON text.
io::OrderedJson unpacked(const io::OrderedJson& value, const std::string& what) {
  return value.is_string() ? io::parse_ordered(value.get<std::string>(), what) : value;
}

io::OrderedJson objects_in(const io::OrderedJson& given, const std::string& what) {
  io::OrderedJson all = unpacked(given, what);
  if (!all.is_array()) all = io::OrderedJson::array({all});
  for (io::OrderedJson& item : all)
    require((item = unpacked(item, what)).is_object(), "{} is {}, not an object", what, io::excerpt(item));
  return all;
}

io::OrderedJson as_function(const io::OrderedJson& item) {
  return item.contains("function") ? item : io::OrderedJson{{"type", "function"}, {"function", item}};
}

}  // namespace

io::OrderedJson tool_calls_in(const io::OrderedJson& given) {
  io::OrderedJson calls = objects_in(given, "a tool call");
  for (io::OrderedJson& call : calls) {
    io::OrderedJson& function = (call = as_function(call))["function"];
    require(function.is_object() && function["name"].is_string(), "a tool call has no 'name'");
    if (function.contains("id")) call.emplace("id", io::OrderedJson(function["id"]));
    io::OrderedJson& arguments = call["function"]["arguments"];
    arguments = arguments.is_null() || (arguments.is_string() && io::is_blank(arguments))
                    ? io::OrderedJson::object()
                    : unpacked(arguments, "a call's 'arguments'");
  }
  return calls;
}

io::OrderedJson template_variables_in(io::RecordFields& fields) {
  const io::Json& record = fields.record();
  const auto taken = [&](const char* name) {
    const io::Json* value = fields.take(record, {name});
    return value == nullptr || io::is_blank(*value)
               ? io::OrderedJson::array()
               : objects_in(fields.as_written(*value), fmt::format("an item of '{}'", name));
  };
  fields.allow({"parallel_tool_calls"});
  io::OrderedJson variables = io::OrderedJson::object();
  for (const io::OrderedJson& given : taken("chat_template_kwargs")) variables.update(given);
  // ShareGPT's tools, like OpenAI's older functions, lack the wrapping.
  const bool are_bare = fields.find(record, {"conversations"}) != nullptr;
  for (const io::OrderedJson& tool : taken("tools")) variables["tools"].push_back(are_bare ? as_function(tool) : tool);
  for (const io::OrderedJson& function : taken("functions")) variables["tools"].push_back(as_function(function));
  for (const io::OrderedJson& document : taken("documents")) variables["documents"].push_back(document);
  return variables;
}

std::string text_of_json(const io::OrderedJson& value) { return jinja::json_of(jinja::Value::of(value)); }

}  // namespace palmette::language
