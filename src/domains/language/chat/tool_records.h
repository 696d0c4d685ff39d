// Tools and their calls, from the forms in which records hold them to the one that chat templates take.
#pragma once

#include "io/tables/fields.h"

namespace palmette::language {

/// Returns a list of {"type": "function", "function": {"name", "arguments"}}. It takes one call or several, with or
/// without that wrapping, and JSON text in place of any object.
io::OrderedJson tool_calls_in(const io::OrderedJson& given);

/// Takes a record's "tools", "functions", "documents" and "chat_template_kwargs".
io::OrderedJson template_variables_in(io::RecordFields& fields);

/// As Python's json.dumps writes it.
std::string text_of_json(const io::OrderedJson& value);

}  // namespace palmette::language
