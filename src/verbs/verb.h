// Verbs: the jobs that the command and the Python module both offer. A verb declares one table of fields, from which
// come its flags, its Python function with the type of its result, and its JSON. verb_table.h is how to write one.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "io/json.h"
#include "palmette/core/events.h"
#include "palmette/core/methods.h"

namespace palmette::distributed {
class Transport;
}

namespace palmette::verbs {

/// What a field takes.
enum class Type : uint8_t {
  kOfMember,  ///< In a declaration: whatever suits the member that the field sets.
  kFlag,
  kSwitch,  ///< --NAME or --no-NAME, with a default that depends on other fields.
  kInteger,
  kSeed,
  kReal,
  kText,
  kName,  ///< A text, or in Python also a number, such as a column.
  kPath,
  kIntegers,
  kTexts,
  kNames,
  kPaths,
  kSettings,  ///< KEY=VALUE, which may be repeated; in Python a mapping.
  kJson,      ///< The path of a JSON file, or in Python also its list or dict.
  kArray,     ///< A path, or in Python also the values themselves.
  kReward     ///< A Python function that scores an answer.
};

using Reward = std::function<double(const std::string& answer, const std::string& record)>;
using Value = std::variant<bool, int64_t, uint64_t, double, std::string, std::vector<int64_t>, std::vector<std::string>,
                           Settings, at::Tensor, Reward>;

/// Whether a field must be given, and where it stands in the Python function.
enum class Need : uint8_t {
  kOptional,   ///< By keyword only.
  kLeading,    ///< Optional, but it may be given by position.
  kRequired,   ///< By position or by keyword.
  kInCommand,  ///< The command requires it, and Python takes it by keyword or not at all.
  kEach        ///< Required, with each of its values as a positional argument.
};

enum class FrontEnd : uint8_t { kBoth, kCommand, kPython };

/// One of a verb's inputs.
struct Field {
  std::string name;         ///< Its keyword in Python.
  std::string flag;         ///< Such as "-o,--output". A word in capitals is a positional argument.
  std::string placeholder;  ///< For its value in the help.
  std::string help;         ///< It ends with the default in square brackets.
  Need need = Need::kOptional;
  Type type = Type::kOfMember;
  FrontEnd front_end = FrontEnd::kBoth;
  bool splits = false;        ///< On the command line, commas separate its values.
  bool allows_empty = false;  ///< An empty text is a value, and no mistake.
  std::string group;          ///< Its heading in the help.
};

/// One of the fields of a verb's JSON.
struct ResultInfo {
  std::string name;
  std::string type;  ///< As a Python annotation.
  bool always = true;
};

/// One use of a verb.
struct Call {
  std::map<std::string, Value> values;  ///< Those that were given, by their fields' names.
  EventSink sink;
  FrontEnd front_end = FrontEnd::kCommand;
  bool streams = false;                           ///< The caller shows generated text as it comes.
  std::shared_ptr<distributed::Transport> ranks;  ///< For a verb that can run on several.
};

/// A result that is a table of numbers, which Python gets in place of the JSON.
struct Columns {
  std::vector<std::string> names;
  at::Tensor values;
  std::vector<std::string> labels;
};

struct Outcome {
  io::Json json;
  std::string summary;  ///< What the command prints without --json.
  Columns columns;
  bool failed = false;  ///< The command still prints the result, and ends with status 1.
};

/// What the Python function returns.
enum class Returns : uint8_t { kJson, kColumns, kReport };

struct VerbInfo {
  /// The command's word. Verbs that share one are its forms, of which the required fields that are given choose one.
  std::string name;
  std::string function;  ///< In Python; empty for none.
  std::string summary;
  std::string details;  ///< More for the function's docstring.
  bool is_job = true;   ///< It takes time, so it has a number of threads and shows its progress.
  bool on_ranks = false;
  bool streams = false;  ///< It generates text.
  Returns returns = Returns::kJson;
  std::string after_stop = "no result";  ///< What the command says after Ctrl-C.
};

struct Verb : VerbInfo {
  std::vector<Field> fields;
  std::vector<ResultInfo> results;
  std::function<Outcome(const Call&)> run;
};

/// Called from the initialiser of a constant in the file NAME_verb.cpp. Returns true.
bool register_verb(Verb verb);

/// Every verb, by name.
const std::vector<Verb>& all_verbs();

using Rows = std::vector<std::vector<std::string>>;

/// A table as text, with its columns aligned.
std::string aligned(const Rows& rows);

/// A result as --json prints it. If it has a verdict, that comes first.
std::string json_text(const io::Json& result);

}  // namespace palmette::verbs
