// The task "pde": fields that solve the equations, perhaps with coefficients fitted to measurements.
#include "core/text.h"
#include "domains/pde/equations/field_kind.h"
#include "domains/pde/search/fitted_fields.h"
#include "domains/pde/search/search.h"
#include "domains/pde/search/stored_fields.h"
#include "domains/pde/search/with_unknowns.h"
#include "domains/pde/splines/refinements.h"
#include "report/html.h"

namespace palmette::pde {
namespace {

/// Whether a config says how to solve its problem. A limit in seconds does not, and nor does how often to report.
bool chooses_method(const Settings& config) {
  return std::ranges::any_of(config, [](const auto& setting) {
    const std::string& key = setting.first;
    if (key == "parallel.method" || key == "parallel.ranks") return setting.second != "ddp" && setting.second != "1";
    if (key.starts_with("task.")) return key == "task.accuracy" && parsed_as<double>(setting.second) == 0;
    return key != "train.seconds" && key != "train.seed" && key != "train.keep_checkpoints" &&
           !(key.starts_with("train.") && key.ends_with("_every"));
  });
}

bool searches(const Settings& config, const Settings& defaults) {
  return Options("task", {flag_option("search", false, "")}, config, defaults).flag("search");
}

Settings pde_recipe(const Settings& config, const std::string& optimizer) {
  training::FlatRecipe recipe(config, optimizer);
  const Settings usual = {{"task.search", chooses_method(config) ? "false" : "true"}};
  recipe.add("task", {{"search", usual.at("task.search")}});
  if (searches(config, usual)) {
    recipe.add("train", {{"steps", "0"}});
    recipe.add("task", {{"build_in", "true"}});
  }
  if (optimizer == "dual-ascent") recipe.add("optimizer", {{"first_weight", "100"}, {"dual_lr", "10"}});
  if (recipe.has_cycles()) recipe.add("optimizer", {{"coarsest", "30"}, {"coarsening", "16"}});
  add_field_defaults(recipe, config);
  if (!recipe.is_second_order() && recipe.stepping.name != "ssbroyden")
    recipe.add("model", {{"width", "32"}, {"layers", "3"}});
  return recipe.finished();
}

/// The problem as it was typed, and what form its solution has.
std::string problem_html(const fs::path& run, const Settings& config, const std::string& of_run) {
  std::vector<std::vector<std::string>> rows = {{"Part", "As given"}};
  for (const std::string part : {"domain", "parameters", "region", "periodic", "equation", "boundary", "initial",
                                 "final", "constants", "tables", "unknowns", "measurements", "guess"}) {
    for (const auto& [key, value] : config) {
      if (key != "task." + part && !key.starts_with("task." + part + ".")) continue;
      if (!value.empty())
        rows.push_back({key.substr(5), replaced(value, "\n", key == "task." + part ? ";  " : " to ")});
    }
  }
  std::string form;
  if (fs::exists(run / training::kModelFile)) {
    const training::StoredModel stored(run);
    form = "The solution is a network.";
    if (stored.has(SeriesWindows::kTensor))
      form = "The solution is a series, so the settings of a network do not apply.";
    if (stored.has(SplineSolution::kTensor)) form = "The solution is a spline on a grid or a mesh.";
    if (stored.has(WithUnknowns::kTensor)) form = "The problem was solved anew for each value of the unknowns.";
  }
  return fmt::format("<h2>Problem{}</h2><div class=\"scrolls\">{}</div><p>{}</p>", report::escape(of_run),
                     report::table(rows), form);
}

training::DomainTaskKind pde_kind() {
  training::DomainTaskKind kind = field_kind(
      "pde",
      "A network, a series or a spline that solves differential equations, perhaps with coefficients fitted to data.");
  kind.make = [](const TaskSetup& setup) -> std::unique_ptr<Task> {
    if (searches(setup.settings, setup.defaults)) return make_search(setup);
    auto fields = std::make_unique<FittedFields>(setup);
    fields->require_determined();
    return fields;
  };
  kind.report = [pictures = kind.report](const fs::path& run, const Settings& config, const std::string& of_run) {
    return pictures(run, config, of_run) + problem_html(run, config, of_run);
  };
  kind.takes_own_steps = searches;
  kind.make_own_stepper = make_search_stepper;
  kind.tables = pde_tables();
  kind.free_keys = {"task.accuracy"};
  kind.add_later_keys = [shared = kind.add_later_keys](io::Json& settings) {
    settings.emplace("task.search", false);
    settings.emplace("task.build_in", false);
    settings.emplace("task.accuracy", 0.0);
    settings.emplace("task.guess", "");
    return shared(settings);
  };
  kind.task_options = pde_options();
  kind.model_options = nn::network_options();
  std::ranges::find(kind.model_options, "kind", &OptionInfo::name)->choices.pop_back();  // Convolutions need images.
  for (std::vector<OptionInfo>* options : {&kind.task_options, &kind.model_options}) {
    for (OptionInfo& option : *options) {
      if (std::set<std::string>{"width", "layers", "points", "boundary_points"}.contains(option.name))
        option.help += " A second-order solver chooses it by the problem's size.";
    }
  }
  kind.traits.batches = false;
  kind.optimizer = [](const Settings&) { return "levenberg-marquardt"; };
  kind.defaults = pde_recipe;
  kind.predict = predict_pde;
  return kind;
}

const bool kPdeRegistered = training::register_task(pde_kind());

}  // namespace
}  // namespace palmette::pde
