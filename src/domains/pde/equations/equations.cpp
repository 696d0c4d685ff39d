#include "domains/pde/equations/equations.h"

#include <ATen/ATen.h>

#include "core/require.h"
#include "core/text.h"
#include "domains/pde/equations/singular_ends.h"
#include "palmette/core/options.h"

namespace palmette::pde {
namespace {

struct Item {
  std::string name, origin, text;
  Statement statement;
};

std::vector<Item> read_items(const Options& task, const std::string& key, const Scope& scope) {
  const std::vector<std::string> texts = items_of(task, key);
  require(texts.size() <= 200, "task.{} has more than 200 items", key);
  std::vector<Item> items;
  for (const std::string& text : texts) {
    const std::string number = texts.size() > 1 ? std::to_string(items.size() + 1) : "";
    const std::string origin = fmt::format("task.{}{}{}", key, number.empty() ? "" : ", item ", number);
    items.push_back({key + number, origin, text, parse_statement(text, scope, origin)});
    require(items.back().statement.residual()->fitted, "{}: '{}' does not involve what is being solved for", origin,
            text);
  }
  return items;
}

TermPtr term_of(const std::vector<Item>& items, double weight) {
  std::vector<std::string> names;
  Expressions residuals;
  for (const Item& item : items) {
    names.push_back(item.name);
    residuals.push_back(item.statement.residual());
  }
  return items.empty() ? nullptr : std::make_shared<Term>(names, residuals, weight);
}

TermPtr everywhere(const Options& task, const std::string& key, const Scope& scope, double weight) {
  const std::vector<Item> items = read_items(task, key, scope);
  for (const Item& item : items)
    require(!item.statement.place, "{}: only a boundary condition takes 'on'. Use where(test, a, b).", item.origin);
  return term_of(items, weight);
}

}  // namespace

std::vector<OptionInfo> equation_options() {
  return {
      text_option("equation", "The equation, or a list of them."),
      text_option("coarse_equation", "A cheaper one, for the hierarchy 'loss'."),
      text_option("boundary", "Conditions, each perhaps with 'on' and a place."),
      text_option("initial", "Conditions at the first time."),
      text_option("final", "Conditions at the last time."),
      text_option("periodic", "The coordinates along which the solution is periodic."),
      choice_option("interpolation", {"auto", "linear", "cubic"}, "Between the rows of task.tables."),
      text_option("region", "The part of the domain that counts."),
      text_option("fields", "The unknown functions. By default they are the names that the equations differentiate."),
      text_option("exact", "The solution, to measure the error by."),
      flag_option("scale", true, "Bring fields and equations of any units to about unit size."),
      count_option("points", 2048, "Collocation points in the interior.", 1, 1e7),
      count_option("boundary_points", 384, "Points on the boundary, and as many at the first time.", 1, 1e6),
      real_option("boundary_weight", 100, "The weight of each condition's mean square.", 1e-30, 1e30),
      count_option("resample_every", 0, "Steps between new points; 0 for never.", 0),
      real_option("adaptive", 1, "New points follow this power of the residual; 0 spreads them evenly.", 0, 8)};
}

Equations::Equations(const Space& space, const Options& task)
    : space_(space),
      interior_(everywhere(task, "equation", space.scope, 1)),
      cheaper_(everywhere(task, "coarse_equation", space.scope, 1)),
      initial_(everywhere(task, "initial", space.scope, task.real("boundary_weight"))),
      final_(everywhere(task, "final", space.scope, task.real("boundary_weight"))) {
  require(!has_time_conditions() || space.has_time(), "task.{} needs a coordinate t in task.domain",
          initial_ ? "initial" : "final");
  for (const Item& item : read_items(task, "boundary", space.boundary_scope()))
    conditions_.push_back({term_of({item}, task.real("boundary_weight")), item.statement.place,
                           fmt::format("{}: '{}'", item.origin, item.text),
                           replaced(item.text.substr(0, item.text.find('=')), " ", "")});
  refuse_overlaps();
  if (!has_conditions()) {
    for (const char* key : {"boundary_points", "boundary_weight"}) task.forbid(key, "there are no conditions");
  }
}

std::vector<Spike> Equations::spikes_in(const TermPtr& term) const {
  constexpr int64_t kPoints = 1 << 14;
  const Geometry& geometry = space_.geometry();
  std::vector<Spike> all;
  for (const Expression& formula : data_in(term->residuals))
    std::ranges::move(spikes_of(formula, geometry.lower, geometry.upper), std::back_inserter(all));
  if (all.empty()) return all;
  const PointSet place = points_of(term, geometry, kPoints);
  // A test such as y = 1 picks out a side of the box.
  const auto is_a_side = [&](const Spike::Side& side) {
    const double hair = Breaks::kHair * (geometry.upper[side.axis] - geometry.lower[side.axis]);
    return term != interior_ && side.axis < space_.scope.space() &&
           (side.high < geometry.lower[side.axis] + hair || side.low > geometry.upper[side.axis] - hair);
  };
  std::erase_if(all, [&](const Spike& spike) {
    return term == cheaper_ || !spike.is_near(place.points).any().item<bool>() ||
           std::ranges::any_of(spike.sides, is_a_side);
  });
  return all;
}

const Equations::Detail& Equations::detail() const {
  if (detail_) return *detail_;
  Detail found{.spikes = {{nullptr, {}}}};
  std::map<TermPtr, Expressions> formulas = {{nullptr, {}}};
  for (const TermPtr& term : terms()) formulas[term] = term->residuals;
  for (const Condition& condition : conditions_) {
    if (condition.place) formulas[condition.term].push_back(condition.place);
  }
  Expressions& all = formulas[nullptr];
  for (const TermPtr& term : terms()) all.insert(all.end(), formulas[term].begin(), formulas[term].end());
  for (const auto& [term, own] : formulas) {
    for (int64_t axis = 0; axis < space_.dimensions(); ++axis)
      found.breaks[term].emplace_back(own, axis, space_.geometry().lower[axis], space_.geometry().upper[axis]);
  }
  for (const TermPtr& term : terms()) {
    for (const Spike& spike : found.spikes[term] = spikes_in(term)) {
      found.spikes[nullptr].push_back(spike);
      for (const Spike::Side& side : spike.sides) {
        if (side.is_narrow() && !spike.is_oblique) found.breaks[nullptr][side.axis].surround(side);
      }
    }
  }
  for (int64_t axis = 0; axis < space_.scope.space() && interior_; ++axis) {
    for (const auto& [end, width] : singular_ends(*interior_, space_.geometry(), axis))
      found.breaks[nullptr][axis].grade_from(end, width);
  }
  return detail_.emplace(std::move(found));
}

void Equations::refuse_overlaps() const {
  const PointSet edge = space_.geometry().boundary(1024, 0, nullptr);
  std::vector<at::Tensor> selected;
  for (const Condition& condition : conditions_) {
    selected.push_back(space_.geometry().selects(condition.place, edge));
    for (size_t i = 0; i + 1 < selected.size(); ++i) {
      const at::Tensor both = (selected[i] & selected.back()).nonzero();
      if (conditions_[i].subject != condition.subject || both.numel() == 0) continue;
      refuse("{} and {} both set {} at {}. Give each its own place, after 'on'.", conditions_[i].text, condition.text,
             condition.subject, space_.describe(edge.points.select(1, both[0].item<int64_t>())));
    }
  }
}

std::vector<TermPtr> Equations::terms() const {
  std::vector<TermPtr> all = {interior_, cheaper_, initial_, final_};
  for (const Condition& condition : conditions_) all.push_back(condition.term);
  std::erase(all, nullptr);
  return all;
}

int Equations::order() const {
  int order = 0;
  for (const TermPtr& term : terms()) order = std::max(order, term->jet.order());
  return order;
}

std::set<Symbol> Equations::symbols() const {
  std::set<Symbol> all;
  for (const TermPtr& term : terms()) {
    for (const Expression& residual : term->residuals) all.merge(symbols_in(residual));
  }
  return all;
}

void Equations::refuse_empty_places(bool alternatives) const {
  for (const Condition& condition : conditions_) {
    const auto is_empty = [&](const Expression& place) { return space_.geometry().boundary(1, 0, place).size() == 0; };
    require(!is_empty(condition.place), "{} selects no points of the boundary{}{}", condition.text,
            space_.periodic.empty() ? "" : ". Periodic sides are no part of it",
            space_.has_time() ? ". Conditions at the ends of time go in task.initial and task.final." : "");
    for (Expressions open = {condition.place}; !open.empty() && alternatives && condition.place;) {
      const Expression place = open.back();
      open.pop_back();
      if (place->function != nullptr && place->function->name == "max")
        open.insert(open.end(), place->arguments.begin(), place->arguments.end());
      require(!is_empty(place),
              "{}: one of the places that 'or' joins is not on the boundary. Give task.domain exactly "
              "the same numbers; it also takes formulas, as in [0, \"pi\"].",
              condition.text);
    }
  }
}

PointSet Equations::points_of(const TermPtr& term, const Geometry& window, int64_t count) const {
  if (term == initial_ || term == final_)
    return window.at_time(term == initial_ ? window.lower.back() : window.upper.back(), count, 0);
  const auto condition = std::ranges::find(conditions_, term, &Condition::term);
  return condition != conditions_.end() ? window.boundary(count, 1, condition->place) : window.interior(count, 0);
}

PointSet Equations::without_conditions() const {
  const PointSet edge = space_.geometry().boundary(1024, 0, nullptr);
  at::Tensor open = at::ones({edge.size()}, at::kBool);
  for (const Condition& condition : conditions_) open &= ~space_.geometry().selects(condition.place, edge);
  return edge.chosen(open.nonzero().flatten());
}

Equations::Sites Equations::sites(const PointSet& inside, int64_t count, uint64_t seed) const {
  return sites_within(space_.geometry(), inside, count, count, seed);
}

Equations::Sites Equations::sites_within(const Geometry& window, const PointSet& inside, int64_t count, int64_t at_ends,
                                         uint64_t seed) const {
  Sites all;
  if (interior_) all.push_back({interior_, inside, cheaper_});
  for (const Condition& condition : conditions_) {
    const PointSet own = window.boundary(count, seed + 1, condition.place);
    if (own.size() > 0) all.push_back({condition.term, own});
  }
  if (initial_ && at_ends > 0) all.push_back({initial_, window.at_time(window.lower.back(), at_ends, seed + 2)});
  if (final_ && at_ends > 0) all.push_back({final_, window.at_time(window.upper.back(), at_ends, seed + 3)});
  return all;
}

}  // namespace palmette::pde
