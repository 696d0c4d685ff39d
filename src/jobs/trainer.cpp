#include "jobs/trainer.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <ranges>

#include "optim/optimizer.h"

namespace palmette::jobs {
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

Trainer::Trainer(const Objective& objective, const TrainPlan& plan, Stepper& stepper)
    : objective_(objective), plan_(plan), stepper_(stepper) {}

NamedState Trainer::tensors() {
  NamedState all;
  for (const Parameter& p : objective_.parameters()) all["weights/" + p.name] = p.value.detach();
  for (const auto& [name, tensor] : stepper_.state()) all["optimizer/" + name] = tensor;
  return all;
}

double Trainer::share(int64_t steps, int64_t tokens, double seconds) const {
  const Options& o = plan_.train;
  return std::max({o.integer("steps") > 0 ? ratio(steps, o.integer("steps")) : 0,
                   o.integer("tokens") > 0 ? ratio(tokens, o.integer("tokens")) : 0,
                   o.real("seconds") > 0 ? seconds / o.real("seconds") : 0});
}

std::string Trainer::stop_reason() const {
  const Options& o = plan_.train;
  if (state.step == 0) return "";
  if (state.validated_step == state.step && o.real("target_loss") > 0 && state.validation_loss <= o.real("target_loss"))
    return "target_loss";
  if (state.validated_step == state.step && o.real("target_error") > 0 && state.logged.contains("error") &&
      state.logged.at("error") <= o.real("target_error"))
    return "target_error";
  if (state.met_tolerance > 0 && state.met_tolerance <= o.real("tolerance")) return "tolerance";
  if (state.stalled) return "stalled";
  if (o.integer("steps") > 0 && state.step >= o.integer("steps")) return "steps";
  if (o.integer("tokens") > 0 && state.tokens >= o.integer("tokens")) return "tokens";
  return o.real("seconds") > 0 && state.seconds >= o.real("seconds") ? "seconds" : "";
}

bool Trainer::due(const char* interval) const {
  const int64_t every = plan_.train.integer(interval);
  return !stop_reason().empty() || (every > 0 && state.step % every == 0);
}

void Trainer::diverge(int64_t step, const std::string& what) {
  worth_saving_ = false;
  const std::vector<Parameter>& parameters = objective_.parameters();
  const auto culprit = [&]() -> std::string {
    for (const auto& [name, tensor] : tensors() | std::views::reverse) {
      if (!is_finite(tensor)) return fmt::format("'{}' holds NaN or infinity", name);
    }
    const Parameter& largest =
        *std::ranges::max_element(parameters, {}, [](const Parameter& p) { return largest_magnitude(p.value); });
    std::string text =
        fmt::format("the largest weight is {:.3g}, in '{}'", largest_magnitude(largest.value), largest.name);
    for (const Parameter& p : parameters | std::views::reverse) {
      if (!is_finite(p.value.grad())) return fmt::format("so is the gradient of '{}', and {}", p.name, text);
    }
    return text;
  };
  throw Diverged(fmt::format("step {}: {} is non-finite; {}", step, what, culprit()));
}

void Trainer::take_step(Progress& progress) {
  const Stopwatch clock;
  if (state.step == plan_.schedule.warmup)
    std::tie(state.warm_tokens, state.warm_seconds) = std::pair(state.tokens, state.seconds);
  const double warm = share(plan_.schedule.warmup, state.warm_tokens, state.warm_seconds);
  const double factor = plan_.rate_scale * plan_.schedule.at(state.step, spent(), warm);
  const auto heartbeat = [&] {
    worth_saving_ = true;
    progress.advance(0);
    worth_saving_ = false;
  };
  worth_saving_ = false;
  Stepper::Step done;
  try {
    done = stepper_.step({state.step, {state.samples, plan_.train.integer("batch")}, spent(), factor, heartbeat});
  } catch (const NonFinite& error) {
    diverge(state.step + 1, error.what());
  } catch (const optim::BadPreconditioner& error) {
    diverge(state.step + 1, error.what());
  }
  state.stalled = done.ending == "stalled";
  if (done.ending == "tolerance") state.met_tolerance = plan_.train.real("tolerance");
  state.rate = factor * plan_.rate();
  state.gradient_norm = done.gradient_norm;
  state.step += 1;
  state.samples += plan_.train.integer("batch");
  state.tokens += done.terms;
  state.unlogged_loss += done.loss;
  state.seconds += clock.seconds();
  worth_saving_ = true;
  progress.show("step", static_cast<double>(state.step));
  if (done.terms == 0) return;
  progress.show("loss", done.loss / static_cast<double>(done.terms));
  progress.show("tokens_per_second", static_cast<double>(state.tokens) / state.seconds);
}

void Trainer::report(const EventSink& sink, Metrics metrics) {
  metrics.merge(stepper_.counters());
  for (const auto& [name, value] : metrics) {
    if (!std::isfinite(value))
      diverge(state.step, name == "validation_loss" ? "the validation loss" : "the metric " + name);
    state.logged[name] = value;
  }
  metrics.insert({{"step", state.step}, {"seconds", state.seconds}});
  if (state.tokens > 0) metrics["tokens"] = static_cast<double>(state.tokens);
  ++state.rows;
  sink({.kind = Event::Kind::kMetrics, .metrics = std::move(metrics)});
}

void Trainer::log(const EventSink& sink, Progress& progress) {
  const auto tokens = static_cast<double>(state.tokens - std::exchange(state.logged_tokens, state.tokens));
  const double seconds = state.seconds - std::exchange(state.logged_seconds, state.seconds);
  Metrics metrics = stepper_.measure({state.samples - plan_.train.integer("batch"), plan_.train.integer("batch")});
  if (tokens > 0)
    metrics = {{"loss", std::exchange(state.unlogged_loss, 0) / tokens}, {"tokens_per_second", tokens / seconds}};
  if (tokens == 0) progress.show("loss", metrics.at("loss"));
  if (plan_.rate() > 0 || tokens > 0) metrics["lr"] = state.rate;
  metrics["grad_norm"] = state.gradient_norm;
  state.loss = metrics.at("loss");
  state.logged_step = state.step;
  report(sink, metrics);
}

void Trainer::with_final_weights(const std::function<void()>& use) {
  const optim::Tensors averages = stepper_.averages();
  const auto exchange = [&] {
    for (size_t i = 0; i < averages.size(); ++i) {
      if (!averages[i].defined()) continue;
      const at::Tensor weight = objective_.parameters()[i].value.detach(), held = weight.clone();
      weight.copy_(averages[i]);
      averages[i].copy_(held);
    }
  };
  exchange();
  const auto restore = c10::make_scope_exit(exchange);
  use();
}

void Trainer::validate(const EventSink& sink, Progress& progress) {
  Metrics metrics;
  with_final_weights([&] { metrics = objective_.validate([&] { progress.advance(0); }); });
  state.validation_loss = metrics.at("validation_loss");
  state.validated_step = state.step;
  report(sink, metrics);
}

void Trainer::checkpoint(const Save& save) {
  const NamedState all = tensors();
  if (!std::ranges::all_of(all | std::views::values, is_finite)) diverge(state.step, "the state");
  worth_saving_ = false;  // A write that fails is not tried again.
  save(state, all);
  worth_saving_ = true;
  saved_step_ = state.step;
}

std::string Trainer::run(const EventSink& sink, const Save& save) {
  saved_step_ = state.step;
  try {
    for (Progress progress(sink, "training", 1, spent());; take_step(progress)) {
      if (state.logged_step < state.step && (state.step == 1 || due("log_every"))) log(sink, progress);
      if (state.validated_step < state.step && due("validate_every")) validate(sink, progress);
      if (state.logged_step < state.step && due("log_every")) log(sink, progress);  // Validation may have ended it.
      if (saved_step_ < state.step && due("checkpoint_every")) checkpoint(save);
      if (!stop_reason().empty()) return stop_reason();
      progress.set(spent());
    }
  } catch (...) {
    if (worth_saving_ && saved_step_ < state.step) checkpoint(save);
    throw;
  }
}

}  // namespace palmette::jobs
