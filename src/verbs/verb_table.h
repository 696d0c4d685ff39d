// How a verb is declared: a table that ties its fields to a job's struct of options.
#pragma once

#include "core/require.h"
#include "palmette/core/reading.h"
#include "verbs/result_fields.h"

namespace palmette::verbs {

/// The type of field that sets a member of type T.
template <class T>
constexpr Type type_of() {
  if constexpr (std::is_same_v<T, std::optional<bool>>) return Type::kSwitch;
  if constexpr (kIsOptional<T> && !std::is_same_v<T, std::optional<bool>>) return type_of<typename T::value_type>();
  if constexpr (std::is_same_v<T, bool>) return Type::kFlag;
  if constexpr (std::is_same_v<T, int> || std::is_same_v<T, int64_t>) return Type::kInteger;
  if constexpr (std::is_same_v<T, uint64_t>) return Type::kSeed;
  if constexpr (std::is_same_v<T, double>) return Type::kReal;
  if constexpr (std::is_same_v<T, fs::path>) return Type::kPath;
  if constexpr (std::is_same_v<T, std::vector<int64_t>>) return Type::kIntegers;
  if constexpr (std::is_same_v<T, std::vector<std::string>>) return Type::kTexts;
  if constexpr (std::is_same_v<T, std::vector<fs::path>>) return Type::kPaths;
  if constexpr (std::is_same_v<T, Settings>) return Type::kSettings;
  if constexpr (std::is_same_v<T, Reward>) return Type::kReward;
  return Type::kText;
}

/// A value as a member of type T.
template <class T>
T value_as(const Value& value) {
  if constexpr (kIsOptional<T>) {
    return value_as<typename T::value_type>(value);
  } else if constexpr (std::is_same_v<T, int>) {  // The job refuses a number that is so large.
    return static_cast<int>(std::clamp<int64_t>(std::get<int64_t>(value), INT32_MIN, INT32_MAX));
  } else if constexpr (std::is_same_v<T, fs::path>) {
    return std::get<std::string>(value);
  } else if constexpr (std::is_same_v<T, std::vector<fs::path>>) {
    const auto& texts = std::get<std::vector<std::string>>(value);
    return {texts.begin(), texts.end()};
  } else {
    return std::get<T>(value);
  }
}

template <class Options>
class VerbTable {
 public:
  using Setter = std::function<void(Options&, const Value&)>;

  explicit VerbTable(VerbInfo info) : verb_{std::move(info)} {}

  /// The fields from here on stand under this heading in the help.
  VerbTable& group(std::string heading) {
    group_ = std::move(heading);
    return *this;
  }

  /// Adds a field that sets a member of the options.
  template <class T, class Owner>
  VerbTable& field(T Owner::* member, Field field) {
    if (field.type == Type::kOfMember) field.type = type_of<T>();
    return this->field(std::move(field), [member](Options& o, const Value& value) { o.*member = value_as<T>(value); });
  }

  /// Adds a field, with its type, that a function takes.
  VerbTable& field(Field field, Setter set) {
    if (field.group.empty()) field.group = group_;
    setters_[field.name] = std::move(set);
    verb_.fields.push_back(std::move(field));
    return *this;
  }

  /// Adds a field that names a file of numbers. From Python it may also hold the numbers.
  VerbTable& array(fs::path Options::* path, at::Tensor Options::* values, Field field) {
    field.type = Type::kArray;
    return this->field(std::move(field), [=](Options& o, const Value& value) {
      if (const auto* given = std::get_if<at::Tensor>(&value)) o.*values = *given;
      if (const auto* name = std::get_if<std::string>(&value)) o.*path = *name;
    });
  }

  /// Adds the model that a verb reads.
  VerbTable& model() {
    return field(&Options::model, {"model", "MODEL", "", "A model's folder, or a hub name with an optional @revision",
                                   Need::kRequired, Type::kPath});
  }

  /// Adds --force. `help` says what it replaces.
  VerbTable& force(const std::string& help) { return field(&Options::force, {"force", "--force", "", help}); }

  VerbTable& device() {
    return field(&Options::device, {.name = "device",
                                    .flag = "--device",
                                    .placeholder = "NAME",
                                    .help = "cpu, cuda or cuda:N [cpu]",
                                    .group = "Running"});
  }

  /// Adds the fields that say how to read files. `part` gives the struct that has them, from the options.
  template <class Part>
  VerbTable& reading(Part part, std::initializer_list<std::string_view> names) {
    using Struct = std::decay_t<std::invoke_result_t<Part, Options&>>;
    const std::array<std::pair<Field, std::string Struct::*>, 4> all = {
        {{{"encoding", "--encoding", "NAME", "Of files without a byte order mark, such as windows-1252 [UTF-8]"},
          &Struct::encoding},
         {{"separator", "--separator", "C", "Of a table's cells: a character, tab or space [detected]"},
          &Struct::separator},
         {{"header", "--header", "LINE", "The number of a table's header line, or none [detected]", {}, Type::kName},
          &Struct::header},
         {{"decimal", "--decimal", "MARK", "point or comma [detected]"}, &Struct::decimal}}};
    for (auto [declared, member] : all) {
      if (std::ranges::count(names, declared.name) == 0) continue;
      if (declared.type == Type::kOfMember) declared.type = Type::kText;
      declared.group = "Reading";
      field(declared, [part, own = member](Options& o, const Value& value) {
        std::invoke(part, o).*own = std::get<std::string>(value);
      });
    }
    return *this;
  }

  /// Declare the reading options for files of text, or for tables of numbers, where the options have a ReadOptions.
  VerbTable& reading_text() { return reading(&Options::reading, {"encoding", "separator", "header"}); }
  VerbTable& reading_numbers() { return reading(&Options::reading, {"encoding", "separator", "header", "decimal"}); }

  /// Registers the verb with a job that takes the options and an EventSink. `summary` gives the command's text from the
  /// options and the result.
  template <class Result, class Summary>
  bool runs(Result (*job)(const Options&, const EventSink&), ResultFields<Result> fields, Summary summary) {
    const std::vector<ResultInfo> infos = fields.infos();
    return runs(infos, [job, fields = std::move(fields), summary](const Options& options, const Call& call) {
      const Result result = job(options, call.sink);
      return Outcome{fields.json(result), summary(options, result)};
    });
  }

  /// Registers the verb with a function that makes the whole outcome.
  bool runs(std::vector<ResultInfo> results, std::function<Outcome(const Options&, const Call&)> run) {
    verb_.results = std::move(results);
    verb_.run = [setters = std::move(setters_), run = std::move(run)](const Call& call) {
      Options options;
      for (const auto& [name, value] : call.values) setters.at(name)(options, value);
      return run(options, call);
    };
    return register_verb(std::move(verb_));
  }

 private:
  Verb verb_;
  std::string group_;
  std::map<std::string, Setter> setters_;
};

}  // namespace palmette::verbs
