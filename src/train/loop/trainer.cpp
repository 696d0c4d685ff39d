#include "train/loop/trainer.h"

#include <ATen/ATen.h>

#include <ranges>

#include "core/require.h"

namespace palmette::training {
namespace {

double largest_magnitude(const at::Tensor& x) {
  const auto [least, most] = at::aminmax(x.detach());
  return at::maximum(least.abs(), most.abs()).item<double>();
}

bool is_finite(const at::Tensor& x) {
  return !x.defined() || !x.is_floating_point() || std::isfinite(largest_magnitude(x));
}

double ratio(int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

}  // namespace

distributed::RankState buffers_of(const Objective& objective) {
  distributed::RankState all;
  hold(all, "buffers/", objective.buffers(), distributed::StateTensor::Scope::kPrivate);
  return all;
}

Trainer::Trainer(const Objective& objective, const TrainPlan& plan, Stepper& stepper, Coordinator& coordinator)
    : objective_(objective), plan_(plan), stepper_(stepper), coordinator_(coordinator) {}

double Trainer::share(int64_t steps, int64_t tokens, double seconds) const {
  const Options& o = plan_.train;
  return std::max({o.integer("steps") > 0 ? ratio(steps, o.integer("steps")) : 0,
                   o.integer("tokens") > 0 ? ratio(tokens, o.integer("tokens")) : 0,
                   o.real("seconds") > 0 ? seconds / o.real("seconds") : 0});
}

std::string Trainer::stop_reason() const {
  const Options& o = plan_.train;
  if (state.step == 0 || !stepper_.may_stop()) return "";
  if (state.validated_step == state.step && o.real("target_loss") > 0 && state.validation_loss <= o.real("target_loss"))
    return "target_loss";
  if (state.validated_step == state.step && o.real("target_error") > 0 && state.logged.contains("error") &&
      state.logged.at("error") <= o.real("target_error"))
    return "target_error";
  if (state.met_tolerance > 0 && state.met_tolerance <= o.real("tolerance")) return "tolerance";
  if (state.stalled || state.solved) return state.solved ? "solved" : "stalled";
  if (o.integer("steps") > 0 && state.step >= o.integer("steps")) return "steps";
  if (o.integer("tokens") > 0 && state.tokens >= o.integer("tokens")) return "tokens";
  return o.real("seconds") > 0 && state.seconds >= o.real("seconds") ? "seconds" : "";
}

bool Trainer::due(const char* interval) const {
  const int64_t every = plan_.train.integer(interval);
  return !stop_reason().empty() || (every > 0 && state.step % every < state.span);
}

void Trainer::diverge(int64_t step, const std::string& what) {
  worth_saving_ = false;
  const auto culprit = [&]() -> std::string {
    std::pair<double, std::string> largest;
    for (const distributed::RankState all = stepper_.state(); const auto& [name, held] : all | std::views::reverse) {
      if (!is_finite(held.tensor)) return fmt::format("'{}' holds NaN or infinity", name);
      if (name.starts_with("weights/")) largest = std::max(largest, {largest_magnitude(held.tensor), name.substr(8)});
    }
    std::string text = fmt::format("the largest weight is {:.3g}, in '{}'", largest.first, largest.second);
    for (const Parameter& p : objective_.parameters() | std::views::reverse) {
      if (!is_finite(p.value.grad())) return fmt::format("so is the gradient of '{}', and {}", p.name, text);
    }
    return text;
  };
  throw Diverged(fmt::format("step {}: {} is non-finite; {}", step, what, culprit()));
}

Stepper::Pace Trainer::pace(int64_t steps_later) const {
  const auto at = [&](int64_t step) {
    const double growth = state.step > 0 ? ratio(step, state.step) : 1;
    return share(step, std::llround(static_cast<double>(state.tokens) * growth), state.seconds * growth);
  };
  const int64_t step = state.step + steps_later, warmup = plan_.schedule.warmup;
  const double warm = state.step > warmup ? share(warmup, state.warm_tokens, state.warm_seconds) : at(warmup);
  return {at(step), plan_.rate_scale * plan_.schedule.at(step, at(step), warm)};
}

int64_t Trainer::steps_left() const {
  const int64_t steps = plan_.train.integer("steps") > 0 ? plan_.train.integer("steps") : INT32_MAX;
  const double used = share(0, state.tokens, state.seconds);
  // Nothing is known of a first step's tokens and seconds.
  if (plan_.train.integer("steps") == 0 && state.step == 0) return 1;
  const double last = used > 0 ? std::ceil(static_cast<double>(state.step) / used) : INFINITY;
  return std::max<int64_t>(1, static_cast<int64_t>(std::min(static_cast<double>(steps), last)) - state.step);
}

void Trainer::take_step(Progress& progress) {
  const Stopwatch clock;
  const double waited = coordinator_.group.waited();
  const auto heartbeat = [&] {
    if (!plan_.is_plain() && coordinator_.group.size() == 1) return;  // The sink would stop it in the middle of a span.
    worth_saving_ = true;
    progress.advance(0);
    worth_saving_ = false;
  };
  worth_saving_ = false;
  const int64_t batch = std::max(stepper_.batch(), plan_.train.integer("batch"));
  const Stepper::Step done = stepper_.checked_step(
      {state.step, {state.samples, batch}, steps_left(), [&](int64_t later) { return pace(later); }, heartbeat});
  const Coordinator::Report all =
      coordinator_.synchronize({done.loss, done.terms, done.gradient_norm, clock.seconds(),
                                coordinator_.group.waited() - waited, done.state_bytes, done.fault},
                               state.ranks);
  if (!all.fault.empty()) {
    catch_up();  // An earlier step may be the cause.
    diverge(state.step + done.steps, all.fault);
  }
  if (done.unread.defined()) unread_[state.step + done.steps] = done.unread;
  if (const int64_t left = plan_.schedule.warmup - state.step; left >= 0 && left < done.steps) {
    state.warm_tokens = state.tokens + all.terms * left / done.steps;
    state.warm_seconds = state.seconds + all.seconds * ratio(left, done.steps);
  }
  state.stalled = done.ending == "stalled";
  state.solved = done.ending == "solved";
  if (done.ending == "tolerance") state.met_tolerance = plan_.train.real("tolerance");
  state.rate = pace(done.steps - 1).factor * plan_.rate();
  state.gradient_norm = all.gradient_norm;
  state.step += state.span = done.steps;
  state.samples += done.steps * batch;
  state.tokens += all.terms;
  state.unlogged_loss += all.loss;
  state.seconds += all.seconds;
  // A rank that is lost would take its unread losses with it.
  if (constexpr size_t kMostUnread = 1000; unread_.size() == kMostUnread || coordinator_.group.tolerant()) catch_up();
  worth_saving_ = true;
  coordinator_.stop_if_asked();
  progress.show("step", static_cast<double>(state.step));
  if (all.terms == 0) return;
  if (!done.unread.defined()) progress.show("loss", all.loss / static_cast<double>(all.terms));
  progress.show(plan_.unit + "_per_second", static_cast<double>(state.tokens) / state.seconds);
}

void Trainer::catch_up() {
  if (unread_.empty()) return;
  const Stopwatch clock;
  const std::map<int64_t, at::Tensor> spans = std::exchange(unread_, {});
  const auto results = spans | std::views::values;
  const at::Tensor table = at::stack(std::vector(results.begin(), results.end())).cpu();
  const auto rows = table.accessor<double, 2>();
  Coordinator::Report own{.seconds = clock.seconds()};
  int64_t good = 0;
  for (; good < rows.size(0) && std::isfinite(rows[good][0] + rows[good][1]); ++good) {
    own.loss += rows[good][0];
    own.gradient_norm = rows[good][1];
  }
  int64_t first_bad = 0;  // A fault spreads, so only the ranks that had it first report it.
  coordinator_.group.surviving(
      [&] { first_bad = coordinator_.group.all_gather(at::tensor(good)).min().item<int64_t>(); });
  if (good == first_bad && good < rows.size(0))
    own.fault = std::isfinite(rows[good][0]) ? distributed::kBadNorm : "the loss";
  const Coordinator::Report all = coordinator_.synchronize(own, state.ranks);
  if (!all.fault.empty()) diverge(state.step = std::next(spans.begin(), first_bad)->first, all.fault);
  state.gradient_norm = all.gradient_norm;
  state.unlogged_loss += all.loss;
  state.seconds += all.seconds;
}

void Trainer::report(const EventSink& sink, Metrics metrics) {
  metrics.merge(stepper_.counters());
  for (const auto& [name, value] : metrics) {
    if (!std::isfinite(value))
      diverge(state.step, name == "validation_loss" ? "the validation loss" : "the metric " + name);
    state.logged[name] = value;
  }
  metrics.insert({{"step", state.step}, {"seconds", state.seconds}});
  if (state.tokens > 0) metrics[plan_.unit] = static_cast<double>(state.tokens);
  ++state.rows;
  sink({.kind = Event::Kind::kMetrics, .metrics = std::move(metrics)});
}

void Trainer::log(const EventSink& sink, Progress& progress) {
  catch_up();
  const auto tokens = static_cast<double>(state.tokens - std::exchange(state.logged_tokens, state.tokens));
  const double seconds = state.seconds - std::exchange(state.logged_seconds, state.seconds);
  Metrics metrics = stepper_.measure({state.samples - plan_.train.integer("batch"), plan_.train.integer("batch")});
  if (tokens > 0)
    metrics = {{"loss", std::exchange(state.unlogged_loss, 0) / tokens},
               {plan_.unit + "_per_second", tokens / seconds}};
  progress.show("loss", metrics.at("loss"));
  if (plan_.rate() > 0 || tokens > 0) metrics["lr"] = state.rate;
  metrics["grad_norm"] = state.gradient_norm;
  metrics.merge(coordinator_.means_of(objective_.take_means()));
  state.loss = metrics.at("loss");
  state.logged_step = state.step;
  report(sink, metrics);
}

void Trainer::validate(const EventSink& sink, Progress& progress) {
  catch_up();
  Metrics metrics;
  stepper_.with_final_weights([&] { metrics = stepper_.validate(objective_, [&] { progress.advance(0); }); });
  require(metrics.contains("validation_loss"), "the task's validate returned no metric called 'validation_loss'");
  coordinator_.agree_on(metrics);
  coordinator_.add_peaks(state.ranks);
  metrics.insert(state.ranks.begin(), state.ranks.end());
  state.validation_loss = metrics.at("validation_loss");
  state.validated_step = state.step;
  if (state.step > 0 && (state.best_step == 0 || state.validation_loss < state.best_loss))
    std::tie(state.best_step, state.best_loss) = std::pair(state.step, state.validation_loss);
  report(sink, metrics);
}

bool Trainer::leaves_best() const { return keep_best && state.step > 0 && state.best_step == state.step; }

void Trainer::keep_replicas_equal(const distributed::RankState& all) {
  bool drifted = false;
  for (const auto& [group, tensors] : by_group(all, coordinator_.group, [](const distributed::StateTensor& held) {
         return held.scope == distributed::StateTensor::Scope::kReplicated;
       }))
    drifted |= group->make_equal(tensors);
  if (!drifted || std::exchange(warned_of_drift_, true)) return;
  emit(coordinator_.sink(), Event::Kind::kWarning,
       "the ranks' copies of the state had drifted apart, as happens with different processors or thread counts. Each "
       "checkpoint gives them the leader's again.");
}

void Trainer::checkpoint(const Save& save) {
  catch_up();
  distributed::RankState all = stepper_.state();
  all.merge(buffers_of(objective_));
  double faults = std::ranges::all_of(all | std::views::values, is_finite, &distributed::StateTensor::tensor) ? 0 : 1;
  coordinator_.group.surviving(
      [&, own = faults] { faults = coordinator_.group.all_gather(std::vector{own}).sum().item<double>(); });
  if (faults > 0) diverge(state.step, "the state");
  coordinator_.group.surviving([&] { keep_replicas_equal(all); });
  worth_saving_ = false;  // A write that fails is not tried again.
  save(state, all);
  worth_saving_ = true;
  saved_step_ = state.step;
}

std::string Trainer::run(const EventSink& sink, const Save& save) {
  saved_step_ = state.step;
  try {
    for (Progress progress(sink, "training", 1, spent());; take_step(progress)) {
      if (state.logged_step < state.step && (state.step == state.span || due("log_every"))) log(sink, progress);
      if (state.validated_step < state.step && due("validate_every")) validate(sink, progress);
      if (state.logged_step < state.step && due("log_every")) log(sink, progress);  // Validation may have ended it.
      if (saved_step_ < state.step && due("checkpoint_every")) checkpoint(save);
      if (!stop_reason().empty()) return stop_reason();
      if (leaves_best()) stepper_.with_final_weights(keep_best);
      progress.set(spent());
    }
  } catch (...) {
    const bool together = coordinator_.group.size() == 1 || coordinator_.stops_together();
    if (together && worth_saving_ && saved_step_ < state.step) checkpoint(save);
    throw;
  }
}

}  // namespace palmette::training
