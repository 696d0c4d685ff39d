#include "domains/pde/equations/field_kind.h"

namespace palmette::pde {

std::vector<std::string> field_tables() { return {"domain", "shapes", "meshes", "constants", "tables", "unknowns"}; }

training::DomainTaskKind field_kind(std::string name, std::string summary) {
  using enum MetricInfo::Style;
  training::DomainTaskKind kind = training::flat_kind(std::move(name), std::move(summary));
  kind.tables = field_tables();
  kind.file_tables = {"meshes", "tables"};
  kind.metrics = {{"error", "Error", "error", kSmall, true}, {"unknowns.", "", "", kPrecise, true}};
  kind.add_later_keys = [](io::Json& settings) {
    settings.emplace("task.scale", false);
    return training::add_overlap_key(settings);
  };
  kind.older_run_warning = "an earlier Palmette began this run. If that misread a table, it must be trained afresh.";
  return kind;
}

void add_field_defaults(training::FlatRecipe& recipe, const Settings& config) {
  // Curvature pairs need a loss that stays the same, and with them the finest level's own steps only do harm.
  constexpr std::array kOwnCycle = {"optimizer.hierarchy", "optimizer.prolongations", "optimizer.smoother",
                                    "optimizer.visits",    "optimizer.pairs",         "optimizer.curvature",
                                    "train.batch",         "task.resample_every"};
  if (recipe.has_cycles() && recipe.method != "dd-adagb2" &&
      std::ranges::none_of(kOwnCycle, [&](const char* key) { return config.contains(key) || recipe.has(key); })) {
    recipe.add("optimizer", {{"pairs", "20"}, {"pre", "0"}});
    if (recipe.method == "mofftr") recipe.add("optimizer", {{"reach", "500"}});
  }
  recipe.add_for_network();
  if (recipe.is_second_order() || recipe.method == "spqn") recipe.pace(300, 2);
  recipe.has_cycles() ? recipe.pace(1000, 10) : recipe.pace(10000, 50);
  if (recipe.is_second_order()) recipe.add("task", {{"resample_every", "10"}});
}

}  // namespace palmette::pde
