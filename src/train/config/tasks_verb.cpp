// `palmette tasks`: the kinds of task, and the keys of their configs.

#include "train/config/train_config.h"
#include "train/config/train_recipe.h"
#include "verbs/option_text.h"
#include "verbs/verb_table.h"

namespace palmette::training {
namespace {

struct TasksOptions {
  std::string kind;
};

/// The keys of [task], [model] and [train], with the defaults that the kind gives them under its usual optimizer.
std::vector<std::pair<std::string, std::vector<OptionInfo>>> sections_of(const TaskKind& kind,
                                                                         const std::string& optimizer) {
  const Settings defaults = recipe({}, kind, optimizer, distributed::parallel_options({}));
  std::vector<std::pair<std::string, std::vector<OptionInfo>>> all = {
      {"task", kind.task_options}, {"model", kind.model_options}, {"train", train_options(kind)}};
  std::erase_if(all.back().second,
                [&](const OptionInfo& option) { return idle_train_keys(kind.traits).contains(option.name); });
  for (auto& [name, options] : all) {
    const Options values(name, options, {}, defaults);
    for (OptionInfo& option : options) option.default_value = values.values().at(option.name);
  }
  return all;
}

verbs::Outcome list_tasks(const TasksOptions& options, const verbs::Call& /*call*/) {
  const std::string chosen = options.kind.empty() ? "" : kind_of({{"task.kind", options.kind}}).name;
  io::Json list = io::Json::array();
  verbs::Rows kinds = {{"task.kind", "optimizer", "summary"}}, keys = {{"--set", "default", "meaning"}};
  for (const auto& [name, kind] : domain_task_kinds()) {
    if (!chosen.empty() && name != chosen) continue;
    const std::string optimizer = usual_optimizer({}, kind, distributed::parallel_options({}));
    io::Json entry = {{"name", name},
                      {"summary", kind.summary},
                      {"optimizer", optimizer},
                      {"tables", kind.tables},
                      {"sparse", kind.traits.sparse}};
    for (const auto& [section, declared] : sections_of(kind, optimizer)) {
      entry[section] = verbs::options_json(declared);
      std::ranges::move(verbs::option_rows(section, declared), std::back_inserter(keys));
    }
    for (const std::string& table : kind.tables) keys.push_back({"task." + table + ".NAME", "", "A table of names."});
    list.push_back(entry);
    kinds.push_back({name, optimizer, kind.summary});
  }
  return {{{"tasks", list}},
          verbs::aligned(kinds) + "\n" +
              (chosen.empty() ? "`palmette tasks KIND` shows the keys of its config.\n" : verbs::aligned(keys))};
}

const bool kTasksVerb =
    verbs::VerbTable<TasksOptions>(
        {.name = "tasks", .summary = "List the kinds of task, or show one with its keys", .is_job = false})
        .field(&TasksOptions::kind, {"kind", "KIND", "", "A task.kind"})
        .runs({{"tasks", "list[dict[str, Any]]"}}, list_tasks);

}  // namespace
}  // namespace palmette::training
