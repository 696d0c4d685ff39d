#include "domains/pde/shapes/space.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <ranges>
#include <regex>

#include "core/require.h"
#include "core/text.h"
#include "io/json.h"

namespace palmette::pde {
namespace {

struct Definition {
  std::string text, origin;
};
using Definitions = std::map<std::string, Definition>;

Definitions definitions_in(const Options& task, const std::string& table) {
  Definitions all;
  for (const auto& [name, text] : members_of(task, table)) {
    static const std::regex kDataFile(R"(.*\.(csv|tsv|txt|dat|npy|npz|parquet|mat|h5|xlsx|stl|msh)(\.gz|:\w+)?)",
                                      std::regex::icase);
    all[name] = {text, fmt::format("task.{}.{}", table, name)};
    require(text.size() > 4096 || !std::regex_match(text, kDataFile),
            "{} is the file '{}', and must be a formula. A file goes in task.tables, task.meshes or task.measurements.",
            all[name].origin, text);
  }
  return all;
}

/// Calls `define` on each after those that it names.
void in_order(Definitions open, const Scope& scope,
              const std::function<void(const std::string&, const Definition&)>& define) {
  require(open.size() <= 500, "a table of [task] has more than 500 names");
  while (!open.empty()) {
    const auto is_open = [&](const std::string& name) {
      return open.contains(name) || (!scope.names.contains(name) && open.contains(name.substr(0, name.rfind('_'))));
    };
    const auto ready = std::ranges::find_if(
        open, [&](const auto& item) { return std::ranges::none_of(names_in(item.second.text), is_open); });
    require(ready != open.end(), "{} is defined in a circle", open.begin()->second.origin);
    define(ready->first, ready->second);
    open.erase(ready);
  }
}

std::vector<std::string> coordinates_of(const Options& task) {
  std::vector<std::string> names;
  for (const char* table : {"domain", "parameters"}) {
    for (const auto& [name, text] : members_of(task, table)) {
      require(is_free_name(name) && name != "n" && name.find('_') == std::string::npos,
              "task.{}.{}: a coordinate's name has only letters and digits, and is not n or one of the language's own",
              table, name);
      require(std::ranges::count(names, name) == 0, "task.parameters.{} is in task.domain too", name);
      names.push_back(name);
    }
    require(!names.empty(), "[task] needs a domain, such as domain = {{ x = [0, 1], t = [0, 1] }}");
  }
  require(!members_of(task, "parameters").contains("t"), "task.parameters.t: t is time, and belongs in task.domain");
  const auto time = std::ranges::stable_partition(names, [](const std::string& name) { return name != "t"; }).begin();
  require(time - names.begin() < ops::kMostCoordinates, "there are more than {} coordinates besides time",
          ops::kMostCoordinates - 1);
  return names;
}

/// A group's name as a formula can have it.
std::string place_name(const std::string& group) {
  const std::string name = std::regex_replace(group.substr(0, 200), std::regex("[^A-Za-z0-9_]+"), "_");
  return is_free_name(name) ? name : "group_" + name;
}

/// The names that the equations differentiate. There are no more than equations, so that a misspelt one is refused.
std::vector<std::string> fields_in(const std::vector<std::string>& equations, const Definitions& formulas,
                                   const Scope& scope) {
  std::string text = fmt::to_string(fmt::join(equations, " "));
  for (const auto& [name, formula] : formulas) text += " " + formula.text;
  const auto is_taken = [&](const std::string& name) {
    return formulas.contains(name) || scope.names.contains(name) || std::ranges::count(scope.coordinates, name) > 0;
  };
  std::vector<std::string> found;
  for (const std::string& name : names_in(text)) {
    const size_t bar = name.rfind('_');
    const std::vector<std::string> parts = scope.split(name.substr(bar + 1));
    const bool derived = bar != std::string::npos && bar > 0 && !parts.empty() && std::ranges::count(parts, "n") == 0;
    const std::string stem = name.substr(0, derived ? bar : name.size());
    if ((derived || name == "u") && !is_taken(name) && !is_taken(stem) && std::ranges::count(found, stem) == 0)
      found.push_back(stem);
  }
  const std::vector<std::string> names = names_in(text);
  for (size_t i = 1; i < names.size(); ++i) {
    if ((names[i - 1] == "d" || names[i - 1] == "laplace") && is_free_name(names[i]) && !is_taken(names[i]) &&
        names[i].find('_') == std::string::npos && std::ranges::count(found, names[i]) == 0)
      found.push_back(names[i]);
  }
  found.resize(std::min(found.size(), equations.size()));
  return found.empty() ? std::vector<std::string>{"u"} : found;
}

}  // namespace

std::map<std::string, std::string> members_of(const Options& task, const std::string& table) {
  std::map<std::string, std::string> found;
  for (const auto& [key, value] : task.values()) {
    if (key.starts_with(table + ".")) found[key.substr(table.size() + 1)] = task.text(key);
  }
  return found;
}

std::vector<std::string> items_of(const Options& options, const std::string& name) {
  std::vector<std::string> items;
  for (const std::string& item : options.values().contains(name) ? options.list(name) : std::vector<std::string>()) {
    if (!trimmed(item).empty()) items.emplace_back(trimmed(item));
  }
  return items;
}

Space::Space(const Options& task, Scope first, const Attachments& attached)
    : scope(std::move(first)), fields(items_of(task, "fields")) {
  scope.coordinates = coordinates_of(task);
  scope.parameters = std::ssize(members_of(task, "parameters"));
  Definitions formulas = definitions_in(task, "constants");
  if (!items_of(task, "input").empty()) formulas["v"] = {task.text("input"), "task.input"};
  for (const auto& [name, guess] : definitions_in(task, "unknowns")) {
    declare(name, symbol({Symbol::Kind::kUnknown, std::ssize(unknowns)}), guess.origin);
    unknowns.push_back(name);
  }
  Definitions taken = formulas;
  for (const auto& [name, file] : members_of(task, "tables")) taken[name] = {};
  if (fields.empty()) fields = fields_in(items_of(task, "equation"), taken, scope);
  require(fields.size() <= 100, "there are more than 100 fields");
  for (int64_t i = 0; i < std::ssize(fields); ++i) declare(fields[i], symbol({Symbol::Kind::kField, i}), "task.fields");
  std::vector<std::string> arguments = scope.coordinates;
  arguments.insert(arguments.end(), fields.begin(), fields.end());

  for (const auto& [name, file] : members_of(task, "tables"))
    declare(name, attached.table(name, arguments).formula(scope), "task.tables." + name);
  in_order(formulas, scope, [&](const std::string& name, const Definition& d) {
    declare(name, parse_formula(d.text, scope, d.origin), d.origin);
  });
  for (const auto& [name, guess] : definitions_in(task, "unknowns"))
    guesses.push_back(parse_constant(guess.text, scope, guess.origin));
  read_geometry(task, attached);
}

void Space::declare(const std::string& name, const Expression& meaning, const std::string& origin) {
  require(is_free_name(name), "{}: '{}' is not a name, or is one of the language's own", origin, name);
  require(std::ranges::count(scope.coordinates, name) == 0 && scope.names.emplace(name, meaning).second,
          "{}: '{}' already means something else", origin, name);
}

void Space::read_geometry(const Options& task, const Attachments& attached) {
  std::vector<double> lower, upper;
  for (const std::string& name : scope.coordinates) {
    const std::string own = fmt::format("{}.{}", task.values().contains("domain." + name) ? "domain" : "parameters",
                                        name),
                      key = "task." + own;
    const std::vector<std::string> ends = items_of(task, own);
    require(ends.size() == 2, "{} must be a pair, such as [0, 1]", key);
    lower.push_back(parse_constant(ends[0], scope, key));
    upper.push_back(parse_constant(ends[1], scope, key));
    require(lower.back() < upper.back(), "{} is empty: {} is not below {}", key, ends[0], ends[1]);
    require(upper.back() - lower.back() < 1e100, "{} is longer than 1e100", key);
  }
  for (const std::string& name : items_of(task, "periodic")) {
    const auto axis = std::ranges::find(scope.coordinates, name) - scope.coordinates.begin();
    require(axis < dimensions() && std::ranges::count(periodic, axis) == 0,
            "task.periodic: '{}' is no coordinate, or is there twice", name);
    periodic.push_back(axis);
  }
  geometry_ = std::make_unique<Geometry>(lower, upper, scope.space(), periodic);
  Scope shapes = scope;
  geometry_->offer_shapes(shapes);
  places_["domain"] = Geometry::on_surface_of(shapes.names.at("domain"));
  const auto add_shape = [&](const std::string& name, const Expression& shape, const std::string& origin) {
    require(is_free_name(name) && std::ranges::count(scope.coordinates, name) == 0 &&
                shapes.names.emplace(name, shape).second,
            "{}: '{}' is not a name, or already means something else", origin, name);
    places_[name] = io::reading(origin, [&] { return Geometry::on_surface_of(shape); });
  };
  const std::map<std::string, std::string> meshes = members_of(task, "meshes");
  std::map<std::string, Expression> groups;
  std::map<std::string, std::string> spellings;
  std::set<std::string> ambiguous;  // Several groups would have such a name, so none has.
  for (const auto& [name, file] : meshes) {
    const io::Surface mesh = attached.mesh(name);
    const std::string key = "task.meshes." + name;
    add_shape(name, io::reading(key, [&] { return geometry_->add_body(mesh.facets, mesh.is_oriented); }), key);
    for (const auto& [group, facets] : mesh.groups) {
      if (spellings.emplace(place_name(group), group).first->second != group) ambiguous.insert(place_name(group));
      Expression& place = groups[place_name(group)];
      place = call("+", {place ? place : number(0), geometry_->add_place(facets)});
    }
  }
  in_order(definitions_in(task, "shapes"), shapes, [&](const std::string& name, const Definition& d) {
    add_shape(name, parse_formula(d.text, shapes, d.origin), d.origin);
  });
  const bool is_one_mesh = meshes.size() == 1 && places_.size() == 2;
  require(places_.size() == 1 || is_one_mesh || !items_of(task, "region").empty(),
          "task.{} would have no effect: use them in task.region, as in \"domain - hole\"",
          meshes.size() > 1 ? "meshes" : "shapes");
  for (const auto& [name, place] : groups)
    require(ambiguous.contains(name) || places_.emplace(name, place).second,
            "'{}' is both a group in a mesh, and a shape. Rename one.", name);
  if (items_of(task, "region").empty() && !is_one_mesh) return;
  const Expression region = parse_formula(
      items_of(task, "region").empty() ? meshes.begin()->first : task.text("region"), shapes, "task.region");
  io::reading("task.region", [&] { geometry_->keep_only(region); });
  require(geometry_->interior(10, 0).size() == 10, "task.region is empty, or less than 1 / 5000 of task.domain");
}

Scope Space::boundary_scope() const {
  Scope wider = scope;
  for (int64_t i = 0; i < scope.space(); ++i) wider.normal.push_back(symbol({Symbol::Kind::kGiven, i}));
  wider.places = places_;
  return wider;
}

Expressions Space::fitted() const {
  Expressions all;
  for (int64_t i = 0; i < std::ssize(fields); ++i) all.push_back(symbol({Symbol::Kind::kField, i}));
  for (int64_t i = 0; i < std::ssize(unknowns); ++i) all.push_back(symbol({Symbol::Kind::kUnknown, i}));
  return all;
}

Expressions Space::formulas_by_field(const std::vector<std::string>& items, const std::string& origin,
                                     bool of_given) const {
  Expressions found(fields.size());
  for (const std::string& item : items) {
    const Statement s = parse_statement(item, scope, origin);
    const std::optional<Symbol> named = s.right ? s.left->symbol : Symbol{Symbol::Kind::kField, 0};
    Expression formula = s.right ? s.right : s.left;
    if (of_given && named) formula = substituted(formula, {{*named, symbol({Symbol::Kind::kGiven, named->index})}});
    require(named && *named == Symbol{Symbol::Kind::kField, named->index} && (s.right || fields.size() == 1) &&
                !s.place && !formula->fitted,
            "{}: '{}' must give a field by the coordinates alone, as in {} = sin({})", origin, item, fields[0],
            scope.coordinates[0]);
    if (!named) continue;
    require(!std::exchange(found[named->index], formula), "{} gives {} twice", origin, fields[named->index]);
  }
  return found;
}

at::Tensor Space::points_in(io::Table& table, int64_t width) const {
  table.reserved = scope.coordinates;
  table.reserved.insert(table.reserved.end(), fields.begin(), fields.end());
  at::Tensor points = table.columns(scope.coordinates, width).t().contiguous();
  const at::Tensor beyond = geometry_->is_beyond(points).nonzero();
  if (beyond.numel() > 0)
    refuse("{}: {} is outside task.domain", table.origin, describe(points.select(1, beyond[0].item<int64_t>())));
  return points;
}

std::string Space::describe(const at::Tensor& point) const {
  std::vector<std::string> parts;
  parts.reserve(dimensions());
  for (int64_t i = 0; i < dimensions(); ++i)
    parts.push_back(fmt::format("{} = {:.6g}", scope.coordinates[i], point[i].item<double>()));
  return fmt::to_string(fmt::join(parts, ", "));
}

}  // namespace palmette::pde
