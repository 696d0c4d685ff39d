#include "optim/multilevel/hierarchy.h"

#include <ATen/ATen.h>

#include "core/require.h"
#include "core/text.h"
#include "nn/transfer.h"
#include "optim/multilevel/submodels.h"

namespace palmette::optim {
namespace {

constexpr int64_t kMostLevels = 30;

void forbid_idle_options(const Options& o, int64_t levels, const Coarsening& how) {
  const auto forbid = [&](bool idle, std::initializer_list<const char*> keys, const char* reason) {
    for (const char* key : keys) {
      if (idle) o.forbid(key, reason);
    }
  };
  const bool schwarz = o.values().contains("subdomains");
  forbid(levels == 1, {"hierarchy", "coarsening", "coarsest", "visits", "start_cycles", "pre", "post", "pairs"},
         "there is one level");
  forbid(levels == 1 && !schwarz, {"admission", "reach", "exit"}, "there is one level");
  const bool starts_only = levels != 1 && o.integer("visits") == 0;
  forbid(o.values().contains("noise") && o.real("noise") == 0, {"batch", "max_batch", "shares"}, "noise is 0");
  forbid(starts_only, {"post", "pairs"}, "visits is 0");
  forbid(starts_only && !schwarz, {"admission", "reach", "exit"}, "visits is 0");
  forbid(levels == 2 && schwarz, {"pre", "post"}, "only a level between two others takes those steps");
  forbid(!how.kinds.empty() && !how.has("points") && !how.has("samples"), {"coarsening"}, "this hierarchy halves");
}

}  // namespace

std::vector<OptionInfo> with_levels(std::vector<OptionInfo> own, int64_t levels) {
  own.insert(
      own.end(),
      {count_option("levels", levels, "With the finest; 0 for as many as there are.", 0, kMostLevels),
       text_option("hierarchy", "What the coarse levels have less of, or a list; by default the task's choice."),
       count_option("coarsening", 4, "The factor by which points and samples shrink.", 2, 1e4),
       count_option("pre", 3, "Steps on a level before it visits the next.", 0, 1e6),
       count_option("post", 3, "Steps after.", 0, 1e6),
       count_option("coarsest", 5, "Steps on the coarsest level.", 1, 1e6),
       count_option("visits", 1, "To the next level: 1 is a V-cycle, 2 a W-cycle, 0 only the start.", 0, 100),
       count_option("start_cycles", 0, "Cycles on each coarse level alone, from the coarsest up.", 0),
       if_unrecorded(
           int64_t{0},
           count_option("pairs", 0,
                        "Of L-BFGS, for each coarse level's curvature; 0 for none. They need the loss's value.", 0,
                        1000)),
       if_unrecorded(
           0.0,
           real_option("noise", 0,
                       "The batch grows until its gradient's noise is at most this share of it; 0 for a fixed batch.",
                       0, 1)),
       text_option("smoother", "An optimizer whose steps replace the method's own.")});
  return with_growing_batch(own);
}

at::Tensor Multilevel::Level::prolong(const at::Tensor& y) const {
  return transfer ? nn::apply(transfer->prolongation, y) : y;
}

at::Tensor Multilevel::Level::restrict(const at::Tensor& fine) const {
  return transfer ? nn::apply(transfer->restriction, fine) : fine.clone();
}

at::Tensor Multilevel::Level::pull(const at::Tensor& gradient) const {
  return transfer ? nn::apply_transposed(transfer->prolongation, gradient) : gradient;
}

ProblemPtr Multilevel::Level::model(const ProblemPtr& f, const at::Tensor& fine, const at::Tensor& start) const {
  return metered ? metered : on_range(f, fine, transfer->prolongation, start);
}

Multilevel::Multilevel(const SolverSetup& setup, double first_weight) : setup_(setup) {
  const Options& o = setup.options;
  const int64_t wanted = o.values().contains("levels") ? o.integer("levels") : 1;
  levels_.push_back({.plain = setup.problem, .smoother = make_smoother(setup.problem, setup.x), .x = setup.x.clone()});
  if (wanted != 1) {
    for (const std::string& kind : o.list("hierarchy")) coarsening_.kinds.emplace(lower_case(trimmed(kind)));
    coarsening_.factor = o.integer("coarsening");
    start_cycles_ = o.integer("start_cycles");
    require(o.integer("pre") + o.integer("post") + o.integer("visits") > 0, "pre, post and visits are all 0");
  }
  forbid_idle_options(o, wanted, coarsening_);
  if (o.values().contains("noise") && o.real("noise") > 0) {
    batch_.emplace("with noise, the method", setup, counter("batch"));
    further_work_ = &number("further_work");
  }
  require(wanted != 1 || (setup.transfers.empty() && setup.problem->given_levels().empty()),
          "the coarse levels would have no effect: this method has one level, or its option levels is 1");
  for (ProblemPtr above = setup.problem; std::ssize(levels_) < (wanted > 0 ? wanted : kMostLevels);) {
    const std::optional<Subspace> next = level_at(levels_.size(), *setup.problem);
    require(next || (wanted == 0 && levels_.size() > 1), "this problem has only {} level{}{}", levels_.size(),
            levels_.size() == 1 ? "" : "s", coarsening_.kinds.empty() ? "" : " in that hierarchy");
    if (!next) break;
    above = add_level(*next, above);
  }
  require(start_cycles_ == 0 || levels_.back().plain || !setup.problem->bounds().any(),
          "start_cycles needs coarse problems with bounds of their own");
  for (size_t i = 0; i < (start_cycles_ > 0 ? levels_.size() : 1); ++i) {
    Level& level = levels_[i];
    level.weights = keep(fmt::format("level{}.weights", i), at::full_like(level.x, first_weight));
    if (start_cycles_ > 0) keep(fmt::format("level{}.x", i), level.x);
  }
  levels_[0].plain = nullptr;  // So that the first step attaches.
}

ProblemPtr Multilevel::add_level(const Subspace& next, ProblemPtr above) {
  const Level& finer = levels_.back();
  const std::string name = fmt::format("level{}.", levels_.size());
  Level level{next.transfer, next.problem, next.problem};
  require(!level.transfer || level.transfer->prolongation.height == finer.x.numel(),
          "the prolongation of level {} has {} rows, but the level above has {} variables", levels_.size(),
          level.transfer ? level.transfer->prolongation.height : 0, finer.x.numel());
  level.x = level.restrict(finer.x);
  above = level.model(above, finer.x, level.x);
  require(size_of(above->layout()) == level.x.numel(), "level {} has {} variables, but its transfer gives it {}",
          levels_.size(), size_of(above->layout()), level.x.numel());
  above->bounds().enforce(level.x);
  level.smoother = level.transfer ? make_smoother(above, level.x) : finer.smoother;
  level.weight_scales = level.restrict(at::ones_like(finer.x)).clamp_min_(1).pow_(-2);
  level.share = level.plain ? level.plain->cost() / setup_.problem->cost() : 0;
  level.evaluations = &counter(name + "gradients");
  level.admitted = &counter(name + "admitted");
  level.refused = &counter(name + "refused");
  if (const int64_t pairs = setup_.options.integer("pairs"); pairs > 0) {
    level.secants = std::make_shared<SecantSteps>(level.x, pairs, counter(name + "damping"));
    for (const auto& [key, tensor] : level.secants->state()) keep(name + key, tensor);
  }
  levels_.push_back(level);
  return above;
}

std::shared_ptr<Solver> Multilevel::make_smoother(const ProblemPtr& f, const at::Tensor& x) const {
  if (!setup_.inner) return nullptr;
  return make_solver(inner_name(setup_.options), {.options = *setup_.inner, .problem = f, .x = x});
}

std::optional<Subspace> Multilevel::level_at(size_t level, const Problem& finest) {
  coarsening_.level = static_cast<int64_t>(level);
  std::vector<Subspace> given = finest.given_levels();
  for (const std::shared_ptr<const Transfer>& transfer : setup_.transfers) given.push_back({transfer});
  if (!given.empty()) {
    for (const char* key : {"hierarchy", "coarsening"}) setup_.options.forbid(key, "the levels are given");
    return level <= given.size() ? std::optional(given[level - 1]) : std::nullopt;
  }
  if (!coarsening_.has("layers")) return levels_[level - 1].plain->coarser(coarsening_);
  require(coarsening_.kinds.size() == 1, "the hierarchy 'layers' cannot be combined with another");
  return nn::later_layers(finest.layout(), coarsening_.level);
}

void Multilevel::attach(const ProblemPtr& finest) {
  levels_[0].plain = finest;
  for (size_t i = 1; i < levels_.size(); ++i) {
    Level& level = levels_[i];
    if (!level.plain) continue;
    const std::optional<Subspace> next = level_at(i, *finest);
    if (!next) refuse("this batch has no level {}", i);
    level.plain = next->problem;
    const auto metered = std::make_shared<Metered>(
        level.plain, Metered::Meters{level.evaluations, &other_evaluations_, &other_evaluations_});
    metered->with_values = needs_values();
    level.metered = metered;
  }
}

std::vector<Multilevel::Move> Multilevel::moves(size_t level, bool top) const {
  const Options& o = setup_.options;
  const bool last = level + 1 == levels_.size(), schwarz = level == 0 && o.values().contains("subdomains");
  std::vector<Move> all;
  const auto add = [&](Move move, int64_t count) { all.insert(all.end(), count, move); };
  if (last && !schwarz) {
    add(Move::kSmooth, top && level == 0 ? 1 : o.integer("coarsest"));
    return all;
  }
  add(Move::kSchwarz, schwarz ? 1 : 0);
  add(Move::kSmooth, schwarz ? 1 : o.integer("pre"));
  for (int64_t i = 0; i < (last ? 0 : o.integer("visits")); ++i) {
    add(Move::kRecurse, 1);
    add(Move::kSmooth, schwarz ? 1 : o.integer("post"));
  }
  return all.empty() ? std::vector{Move::kSmooth} : all;
}

at::Tensor Multilevel::smoothed(Solver& smoother, const ProblemPtr& f, const at::Tensor& x) const {
  const at::Tensor moved = x.clone();
  smoother.step(f, moved, factor_);
  return moved.sub_(x);
}

at::Tensor Multilevel::guarded(const Problem& f, const at::Tensor& x, const at::Tensor& step,
                               SecantSteps* below) const {
  if (below != nullptr) return below->checked(f, x, step);
  if (!needs_values()) return step;
  const double before = f.value(x);
  for (int halvings = 0; halvings < 12; ++halvings) {
    at::Tensor shorter = step * std::pow(0.5, halvings);
    if (f.slope(x + shorter).value < before) return shorter;
  }
  return at::zeros_like(step);
}

ProblemPtr Multilevel::start_problem(size_t level, const ProblemPtr& finest) const {
  if (level == 0) return finest;
  const at::Tensor& above = levels_[level - 1].x;
  return levels_[level].model(start_problem(level - 1, finest), above, levels_[level].restrict(above));
}

StepReport Multilevel::advance(const std::shared_ptr<Metered>& f, const at::Tensor& x, double factor) {
  factor_ = factor;
  if (levels_[0].plain != f->inner()) attach(f->inner());
  if (!batch_) return cycle_on_top(f, x);
  const double before = counters().at("work"), growth = batch_->growth();
  const NoisySlope found = f->noisy_slope(x, {batch_->shares()});
  batch_->bound(found.variance, setup_.options.real("noise"), found.slope.gradient);
  const StepReport report = cycle_on_top(f, x);
  *further_work_ += (growth - 1) * (counters().at("work") - before);
  return report;
}

StepReport Multilevel::cycle_on_top(const ProblemPtr& f, const at::Tensor& x) {
  const auto done = static_cast<int64_t>(cycles_++);
  const int64_t top = start_cycles_ > 0 ? std::ssize(levels_) - 1 - done / start_cycles_ : 0;
  if (top <= 0) return {cycle(0, f, x, levels_[0].weights)};
  const double norm = cycle(top, start_problem(top, f), levels_[top].x, levels_[top].weights);
  at::Tensor y = levels_[top].x;
  for (int64_t i = top; i > 0; --i) {  // x follows all along, so that it can be measured and saved.
    const Level &level = levels_[i], &above = levels_[i - 1];
    const double detail = !level.plain ? 1 : (level.transfer ? level.transfer->detail : 0);
    y = level.prolong(y.sub(level.restrict(above.x), detail)).add(above.x, detail);
    if (above.plain) above.plain->bounds().enforce(y);
    if (i != top || (done + 1) % start_cycles_ != 0) continue;
    above.x.copy_(y);
    if (!level.transfer) above.weights.copy_(level.weights);
  }
  x.copy_(y);
  return {.gradient_norm = norm, .provisional = true};
}

NamedState Multilevel::state() {
  NamedState all = Solver::state();
  for (size_t i = 0; i < levels_.size(); ++i) {
    if (!levels_[i].smoother || (i > 0 && !levels_[i].transfer)) continue;
    for (const auto& [name, tensor] : levels_[i].smoother->state()) all[fmt::format("smoother{}.{}", i, name)] = tensor;
  }
  return all;
}

Metrics Multilevel::counters() const {
  Metrics all = Solver::counters();
  if (batch_) all["work"] += *further_work_;
  for (size_t i = 1; i < levels_.size(); ++i) {
    all["work"] += all[fmt::format("level{}.work", i)] = *levels_[i].evaluations * levels_[i].share;
    all["admitted"] += *levels_[i].admitted;
    all["refused"] += *levels_[i].refused;
  }
  return all;
}

}  // namespace palmette::optim
