#include "arguments.h"

#include <CLI/CLI.hpp>

#include "core/require.h"
#include "core/text.h"
#include "palmette/core/version.h"

namespace palmette::cli {
namespace {

constexpr const char* kModelHelp = "A model's folder, or a hub name with an optional @revision";
constexpr const char* kWindowHelp = "Tokens in a window [512, or the context if shorter]";

void add_job_flags(CLI::App& app, Arguments& arguments, std::string& device) {
  const auto add = [&](const char* name, auto& value, const char* help) {
    return app.add_option(name, value, help)->group("Running");
  };
  add("--threads", arguments.threads, "CPU threads [one for each core]")->type_name("N");
  add("--device", device, "cpu, cuda or cuda:N [cpu]")->type_name("NAME");
  app.add_flag("--json", arguments.json, "Print the result as one JSON object")->group("Running");
  app.add_flag("-q,--quiet", arguments.quiet, "Show no progress")->group("Running");
}

void add_prune(CLI::App& root, Arguments& arguments, std::vector<std::string>& settings) {
  CLI::App& app = *root.add_subcommand("prune", "Prune a language model into a new folder");
  PruneOptions& o = arguments.prune;
  const auto add = [&](const char* name, const char* type, auto& value, const char* help) {
    const auto not_empty = [](const std::string& text) -> std::string {
      return text.empty() ? "its value is empty" : "";
    };
    return app.add_option(name, value, help)->type_name(type)->allow_extra_args(false)->check(not_empty);
  };
  add("MODEL", "", o.model, kModelHelp)->required();
  add("-o,--output", "DIR", o.output, "The folder to write")->required();
  app.add_flag("--force", o.force, "Replace the output folder, or an unfinished run with other settings");
  app.option_defaults()->group("Method");
  add("--sparsity", "S", o.sparsity, "Share of the weights to remove, in [0, 1) [0.5]");
  add("--pattern", "P", o.pattern, "row, matrix, or N:M to keep N of every M [the method's own]");
  add("--method", "NAME", o.method, "A method, or a chain such as wanda+sparseswaps [alps]");
  app.add_flag("--recover,!--no-recover", o.recover,
               "Fit each block to the dense model [on if the method changes weights]");
  add("--allocation", "NAME", o.allocation, "uniform, or owl to vary the sparsity by block [uniform]");
  add("--include", "GLOB", o.include, "Prune only the layers that match; may be repeated");
  add("--skip", "GLOB", o.skip, "Leave the layers that match dense; may be repeated");
  add("--set", "KEY=VALUE", settings, "A method's option, such as recover.epochs=4; may be repeated");
  app.option_defaults()->group("Data");
  add("--calibration", "FILE", o.calibration, "Text, JSON Lines or CSV, gzipped or not [the model writes its own]");
  add("--text-field", "NAME", o.text_field, "The text's field or column, in --calibration and --eval [text]");
  add("--samples", "N", o.samples, "Calibration windows [64]");
  add("--held-out", "N", o.held_out, "Further windows, for checking [4]");
  add("--window", "T", o.window, kWindowHelp);
  add("--eval", "FILE", o.eval, "Score on this text instead of the held-out windows");
  add("--eval-windows", "N", o.eval_windows, "Score only its first N windows");
  add("--seed", "N", o.seed, "For choosing or writing the windows [0]");
  add("--memory", "GB", o.memory, "Memory for writing calibration text [1.2]");
  add_job_flags(app, arguments, o.device);
}

void add_evaluate(CLI::App& root, Arguments& arguments) {
  CLI::App& app = *root.add_subcommand("eval", "Measure a language model's perplexity on a text");
  EvaluateOptions& o = arguments.evaluate;
  app.add_option("MODEL", o.model, kModelHelp)->type_name("")->required();
  app.add_option("--text", o.text, "Text, JSON Lines or CSV, gzipped or not")->type_name("FILE")->required();
  app.add_option("--text-field", o.text_field, "Its field or column [text]")->type_name("NAME");
  app.add_option("--window", o.window, kWindowHelp)->type_name("T");
  app.add_option("--windows", o.windows, "Score only the first N windows")->type_name("N");
  app.add_option("--dtype", "The type to compute in [float32]")->check(CLI::IsMember({"float32"}));
  add_job_flags(app, arguments, o.device);
}

[[noreturn]] void refuse_unknown(const CLI::App& app, const std::string& word) {
  std::vector<std::string> known;
  for (const CLI::App* verb : app.get_subcommands(nullptr)) known.push_back(verb->get_name());
  const bool flag = word.starts_with('-');
  require(flag || !known.empty(), "unexpected argument '{}'. See `palmette {} --help`.", word, app.get_name());
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
  }
  refuse("unknown {} '{}'. Did you mean '{}'?", flag ? "option" : "command", word,
         nearest(word.substr(0, word.find('=')), known));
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
  std::vector<std::string> settings;
  CLI::App root("Palmette: high-performance computing for learning.", "palmette");
  root.set_version_flag("--version", std::string("palmette ") + version());
  root.require_subcommand(0, 1);
  add_prune(root, arguments, settings);
  add_evaluate(root, arguments);
  CLI::App& methods = *root.add_subcommand("methods", "List the methods, or show one with its options");
  methods.add_option("NAME", arguments.method, "A method")->type_name("");
  methods.add_flag("--json", arguments.json, "Print the result as one JSON object");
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
  arguments.verb = root.get_subcommands()[0]->get_name();
  require(arguments.threads.value_or(1) >= 1 && arguments.threads.value_or(1) <= 4096,
          "--threads must be in [1, 4096]");
  for (const std::string& setting : settings) {
    const size_t equals = setting.find('=');
    require(equals != std::string::npos, "--set {} has no value. Write METHOD.OPTION=VALUE.", setting);
    const std::string key = setting.substr(0, equals);
    require(arguments.prune.settings.emplace(key, setting.substr(equals + 1)).second, "--set gives '{}' twice", key);
  }
  return arguments;
}

}  // namespace palmette::cli
