// Records in JSON Lines, one JSON list or Parquet, for texts, prompts, questions and conversations.
#pragma once

#include <functional>

#include "io/json.h"
#include "io/text/text_input.h"

namespace palmette::io {

/// Gives a record with its keys in the order in which they were written. Those of Parquet are sorted, and lack the
/// nulls that stand for the fields of other rows.
using AsWritten = std::function<OrderedJson()>;
/// Gets a record and its place for messages, and returns whether to go on.
using RecordVisitor = std::function<bool(const Json& record, const std::string& place, const AsWritten& written)>;
/// Gets the complaint about a line that is not JSON. Without one, such a line is refused.
using FaultVisitor = std::function<void(const std::string&)>;

/// Visits each record. It holds one piece of the file at a time, unless that is one JSON value.
void for_each_record(Input& input, const Reading& reading, const RecordVisitor& visit, const FaultVisitor& fault = {});

/// Visits each record of a text that has been looked into, and from which nothing has been taken.
void for_each_record(const Input& input, TextInput& text, const RecordVisitor& visit, const FaultVisitor& fault = {});

/// Whether the file's name ends as JSON's does, or its first line is a JSON object.
bool holds_records(const Input& input, TextInput& text);

/// The member with this name, exactly or else in any letter case; null if there is none.
const Json* find_field(const Json& record, const std::string& name);

/// The member names, for a message.
std::string field_names(const Json& record);

}  // namespace palmette::io
