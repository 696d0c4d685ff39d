#include "arguments.h"

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <ranges>

#include "core/require.h"
#include "core/text.h"
#include "palmette/core/version.h"

namespace palmette::cli {
namespace {

using verbs::Field;
using verbs::Type;
using Values = std::map<std::string, verbs::Value>;

/// The verbs that share a word.
using Forms = std::vector<const verbs::Verb*>;

bool is_required(const Field& field) {
  return field.need != verbs::Need::kOptional && field.need != verbs::Need::kLeading;
}
bool is_in_command(const Field& field) { return field.front_end != verbs::FrontEnd::kPython; }
bool has_field(const verbs::Verb& verb, const std::string& name) {
  return std::ranges::count(verb.fields, name, &Field::name) > 0;
}

std::string not_empty(const std::string& text) { return text.empty() ? "its value is empty" : ""; }

template <class T>
std::optional<verbs::Value> number_in(const std::string& word) {
  T number{};
  return CLI::detail::lexical_cast(word, number) ? std::optional<verbs::Value>(number) : std::nullopt;
}

std::optional<verbs::Value> integers_in(const CLI::results_t& words) {
  std::vector<int64_t> all;
  for (const std::string& word : words) {
    if (!CLI::detail::lexical_cast(word, all.emplace_back())) return std::nullopt;
  }
  return all;
}

Settings settings_in(const CLI::results_t& words, const std::string& flag) {
  Settings all;
  for (const std::string& word : words) {
    const size_t equals = word.find('=');
    require(equals != std::string::npos, "{} {} has no value. Write KEY=VALUE.", flag, word);
    const std::string key = word.substr(0, equals);
    require(all.emplace(key, word.substr(equals + 1)).second, "{} gives '{}' twice", flag, key);
  }
  return all;
}

bool is_list(Type type) {
  return type == Type::kIntegers || type == Type::kTexts || type == Type::kNames || type == Type::kPaths ||
         type == Type::kSettings;
}

/// The words that were given for a field, as its value; nothing if they are not of its type.
std::optional<verbs::Value> value_in(const CLI::results_t& words, const Field& field) {
  switch (field.type) {
    case Type::kInteger:
      return number_in<int64_t>(words[0]);
    case Type::kSeed:
      return number_in<uint64_t>(words[0]);
    case Type::kReal:
      return number_in<double>(words[0]);
    case Type::kIntegers:
      return integers_in(words);
    case Type::kSettings:
      return settings_in(words, field.flag);
    default:
      return is_list(field.type) ? verbs::Value(words) : verbs::Value(words[0]);
  }
}

void add_field(CLI::App& app, const Field& field, bool required, Values& values) {
  const auto placed = [&](CLI::Option* option) { return field.group.empty() ? option : option->group(field.group); };
  const auto add_flag = [&](const std::string& flag, bool value, const std::string& help) {
    return placed(app.add_flag_callback(flag, [&values, &field, value] { values[field.name] = value; }, help));
  };
  if (field.type == Type::kFlag || field.type == Type::kSwitch) {
    CLI::Option* on = add_flag(field.flag, true, field.help);
    if (field.type == Type::kSwitch) add_flag("--no-" + field.flag.substr(2), false, "The opposite")->excludes(on);
    return;
  }
  const auto take = [&values, &field](const CLI::results_t& words) {
    const std::optional<verbs::Value> value = value_in(words, field);
    if (value) values[field.name] = *value;
    return value.has_value();
  };
  CLI::Option* option =
      placed(app.add_option(field.flag, take, field.help))->type_name(field.placeholder)->required(required);
  if (is_list(field.type)) option->take_all();
  if (is_list(field.type) && option->get_positional()) option->expected(1, -1)->allow_extra_args();
  if (field.splits) option->delimiter(',');
  if (!field.allows_empty) option->check(not_empty);
}

void add_verb(CLI::App& root, const Forms& forms, Arguments& arguments) {
  const verbs::Verb& first = *forms[0];
  const auto summaries = forms | std::views::transform(&verbs::Verb::summary);
  CLI::App& app = *root.add_subcommand(first.name, fmt::to_string(fmt::join(summaries, ". ")));
  std::set<std::string> added;
  for (const verbs::Verb* form : forms) {
    for (const Field& field : form->fields | std::views::filter(is_in_command)) {
      const bool shared =
          std::ranges::all_of(forms, [&](const verbs::Verb* verb) { return has_field(*verb, field.name); });
      if (added.insert(field.name).second) add_field(app, field, shared && is_required(field), arguments.values);
    }
  }
  if (first.is_job) app.option_defaults()->group("Running");
  if (first.on_ranks)
    app.add_option("--ranks", arguments.ranks, "Processes to start on this machine [1, or those of mpirun or srun]")
        ->type_name("N")
        ->check(not_empty);
  if (first.is_job) {
    app.add_option("--threads", arguments.threads, "CPU threads [one for each core]")->type_name("N")->check(not_empty);
    app.add_flag("-q,--quiet", arguments.quiet, "Show no progress");
  }
  app.add_flag("--json", arguments.json, "Print the result as one JSON object");
}

/// The form whose required fields are all given. A field that only another form has is refused.
const verbs::Verb& chosen_form(const Forms& forms, const Values& values) {
  std::vector<std::string> lacking;
  for (const verbs::Verb* form : forms) {
    const Field *own = nullptr, *missing = nullptr;
    for (const Field& field : form->fields | std::views::filter(is_in_command) | std::views::filter(is_required))
      (values.contains(field.name) ? own : missing) = &field;
    if (missing != nullptr) {
      lacking.push_back(missing->flag + " " + missing->placeholder);
      continue;
    }
    for (const verbs::Verb* other : forms) {
      for (const Field& field : other->fields) {
        if (own != nullptr && values.contains(field.name) && !has_field(*form, field.name))
          refuse("{} excludes {}. See --help.", own->flag, field.flag);
      }
    }
    return *form;
  }
  refuse("{} needs {}. See --help.", forms[0]->name, fmt::join(lacking, " or "));
}

[[noreturn]] void refuse_unknown(const CLI::App& app, const std::string& word) {
  std::vector<std::string> known;
  for (const CLI::App* verb : app.get_subcommands(nullptr)) known.push_back(verb->get_name());
  const bool flag = word.starts_with('-');
  require(flag || !known.empty(), "unexpected argument '{}'. See `palmette {} --help`.", word, app.get_name());
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
  }
  refuse("unknown {} '{}'.{}", flag ? "option" : "command", word,
         suggestion(word.substr(0, word.find('=')), known,
                    fmt::format(" See `palmette {}--help`.", app.get_parent() != nullptr ? app.get_name() + " " : "")));
}

/// Runs before CLI11's own complaint, since a misspelt flag is the likely cause of a missing one.
void refuse_extras(const CLI::App& root) {
  for (const std::string& word : root.remaining()) refuse_unknown(root, word);
  for (const CLI::App* verb : root.get_subcommands()) {
    for (const std::string& word : verb->remaining()) refuse_unknown(*verb, word);
  }
}

}  // namespace

std::optional<Arguments> parse_arguments(int count, char** words) {
  Arguments arguments;
  CLI::App root("Palmette: high-performance computing for learning.", "palmette");
  root.set_version_flag("--version", std::string("palmette ") + version());
  root.require_subcommand(0, 1);
  std::map<std::string, Forms> forms;
  for (const verbs::Verb& verb : verbs::all_verbs()) forms[verb.name].push_back(&verb);
  for (const auto& [name, sharing] : forms) add_verb(root, sharing, arguments);
  try {
    root.parse(count, words);
  } catch (const CLI::Success& request) {
    root.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    refuse_extras(root);
    refuse("{}. See --help.", error.what());
  }
  require(!root.get_subcommands().empty(), "name a command.\n\n{}", root.help());
  arguments.verb = &chosen_form(forms.at(root.get_subcommands()[0]->get_name()), arguments.values);
  require(arguments.threads.value_or(1) >= 1 && arguments.threads.value_or(1) <= 4096,
          "--threads must be in [1, 4096]");
  require(arguments.ranks.value_or(1) >= 1 && arguments.ranks.value_or(1) <= 1024, "--ranks must be in [1, 1024]");
  return arguments;
}

}  // namespace palmette::cli
