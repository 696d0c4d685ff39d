#include "domains/pde/search/search.h"

#include <ATen/ATen.h>

#include "core/text.h"
#include "domains/pde/search/attempts.h"
#include "domains/pde/search/forward_fit.h"
#include "domains/pde/search/with_unknowns.h"

namespace palmette::pde {
namespace {

/// A solution that an attempt has ended with.
struct Candidate {
  int64_t attempt = -1;
  std::shared_ptr<FittedFields> fields;
  ErrorEstimate estimate;
};

/// A poor attempt may be undefined at some points, which must not end the run.
Metrics bounded(Metrics metrics) {
  for (auto& [name, value] : metrics) value = std::isfinite(value) ? value : 1e300;
  return metrics;
}

at::Tensor numbers_of(const std::shared_ptr<FittedFields>& fields) {
  if (!fields) return at::zeros({1}, at::kDouble);
  return fields->expansion() != nullptr ? fields->expansion()->stored().second
                                        : fields->weights().to(at::kCPU, at::kDouble);
}

class Search final : public Task {
 public:
  explicit Search(const TaskSetup& setup) : setup_(setup), first_(std::make_shared<FittedFields>(setup)) {
    require(first_->accuracy() > 0, "task.search needs a task.accuracy to aim for");
    require(!setup.resumes || parsed_as<double>(setup.resumed_settings.at("task.accuracy")) == first_->accuracy(),
            "cannot resume: a search depends on task.accuracy. Set it back, or start again with --force.");
    first_->require_determined();
  }

  [[nodiscard]] const std::vector<Parameter>& parameters() const override { return first_->parameters(); }
  [[nodiscard]] std::vector<Options> sections() const override { return first_->sections(); }
  [[nodiscard]] Settings hashes() const override { return first_->hashes(); }
  [[nodiscard]] Metrics validate(const std::function<void()>& heartbeat) const override {
    return bounded(shown()->validate(heartbeat));
  }
  void write_model(const fs::path& folder, bool for_report) const override { shown()->write_model(folder, for_report); }

  [[nodiscard]] std::optional<Verdict> judge(const std::function<void()>& heartbeat) override {
    if (!best_.fields) latest_ = shown();
    conclude(heartbeat);
    ErrorEstimate found = best_.estimate;
    if (first_->fits_unknowns() && next_ <= kForwardFit) found.doubt = kUntriedValues;
    const std::string reason = next_ < kAllApproaches ? "The budget ended the search." : "No other method did better.";
    Verdict verdict = shown()->verdict_of(found, obstacle_.empty() ? reason : obstacle_);
    if (verdict.solved && has_rivals_)
      verdict.text += " The problem has other solutions too, which task.guess can choose.";
    verdict.metrics.merge(validate(heartbeat));
    verdict.metrics.merge(measure());
    return verdict;
  }

  /// Returns false once the search has ended.
  bool step(const training::TrainPlan& plan, const std::function<void()>& heartbeat) {
    while (!attempt_ && next_ < kAllApproaches && !begin_attempt(plan)) ++next_;
    if (!attempt_) return false;
    const bool goes_on = attempt_->step();
    latest_ = attempt_->has_solution() ? attempt_->fields : nullptr;
    if (goes_on) return true;
    if (next_ == kSmallSeries || next_ == kLargeSeries) obstacle_ = attempt_->obstacle();
    work_ += attempt_->work();
    has_rivals_ |= attempt_->has_rivals();
    attempt_.reset();
    const double before = best_.fields ? best_.estimate.error : INFINITY;
    const double reached = conclude(heartbeat);
    // An ODE may blow up only because it had decayed to the rounding, which the large series avoids.
    const bool retries = !obstacle_.empty() && next_ == kSmallSeries && first_->posed().space.dimensions() == 1;
    next_ = retries ? kLargeSeries : (is_over(before, reached) ? kAllApproaches : next_ + 1);
    return next_ < kAllApproaches;
  }

  [[nodiscard]] Metrics measure() const {
    FittedFields& own = *shown();
    return bounded(own.expansion() != nullptr ? own.fresh_terms() : own.problem({})->terms(own.weights()));
  }

  [[nodiscard]] bool is_solved() const { return best_.fields && best_.fields->accepts(best_.estimate); }
  [[nodiscard]] int64_t weights() const { return numbers_of(shown()).numel(); }

  /// Of the attempt in hand it holds only the solution so far, so a resumed run that goes on begins that attempt again.
  [[nodiscard]] distributed::RankState state() const {
    const auto record_of = [](int64_t approach, const std::shared_ptr<FittedFields>& fields) -> io::Json {
      io::Json record = {{"means", fields ? approach : -1}};
      if (!fields || fields->expansion() == nullptr) return record;
      record["tensor"] = fields->expansion()->stored().first;
      if (const std::optional<ErrorEstimate>& known = fields->known_error()) {
        record.update({{"error", known->error},
                       {"noise", known->noise},
                       {"worst", known->worst},
                       {"error_bars", known->error_bars},
                       {"rival", known->rival},
                       {"doubt", known->doubt},
                       {"determined", known->determined}});
      }
      return record;
    };
    const std::string text = io::Json{{"next", next_},
                                      {"work", work_},
                                      {"obstacle", obstacle_},
                                      {"rivals", has_rivals_},
                                      {"best", record_of(best_.attempt, best_.fields)},
                                      {"latest", record_of(next_, latest_)}}
                                 .dump();
    const at::Tensor best = numbers_of(best_.fields), latest = numbers_of(latest_);
    const at::Tensor letters = at::tensor(std::vector<int64_t>(text.begin(), text.end()));
    return {{"search/sizes", {at::tensor({best.numel(), latest.numel(), letters.numel()})}},
            {"search/best", {best}},
            {"search/latest", {latest}},
            {"search/record", {letters}}};
  }

  void restore(const training::Stepper::Fill& fill) {
    constexpr int64_t kMostNumbers = int64_t{1} << 30;
    const at::Tensor sizes = at::zeros({3}, at::kLong);
    fill({{"search/sizes", {sizes}}});
    require((sizes.gt(0) & sizes.lt(kMostNumbers)).all().item<bool>(), "the checkpoint's search is damaged");
    const auto* size = sizes.const_data_ptr<int64_t>();
    const at::Tensor best = at::zeros({size[0]}, at::kDouble), latest = at::zeros({size[1]}, at::kDouble);
    const at::Tensor letters = at::zeros({size[2]}, at::kLong);
    fill({{"search/best", {best}}, {"search/latest", {latest}}, {"search/record", {letters}}});
    const io::Json record = io::parse_json(
        std::string(letters.const_data_ptr<int64_t>(), letters.const_data_ptr<int64_t>() + size[2]), "the checkpoint");
    const auto candidate = [&](const char* key, const at::Tensor& numbers) -> Candidate {
      const io::Json& own = io::member(record, key);
      const auto approach = io::value_or<int64_t>(own, "means", -1);
      if (approach < 0 || approach >= kAllApproaches) return {};
      const std::shared_ptr<FittedFields> fields = fields_for(static_cast<Approach>(approach), *first_, setup_);
      if (approach >= kNetwork) {
        fields->weights().copy_(numbers);
        return {approach, fields};
      }
      const Space& space = fields->posed().space;
      const auto list = [&](const char* name) {
        auto values = io::reading("the checkpoint", [&] { return own.value(name, std::vector<double>()); });
        require(values.empty() || values.size() == space.unknowns.size(), "the checkpoint's search is damaged");
        return values;
      };
      const ErrorEstimate known{.error = io::value_or(own, "error", 1.0),
                                .noise = io::value_or(own, "noise", 0.0),
                                .worst = io::text_of(own, "worst"),
                                .error_bars = list("error_bars"),
                                .rival = list("rival"),
                                .determined = io::value_or(own, "determined", true),
                                .doubt = io::value_or<std::string>(own, "doubt", "")};
      fields->adopt(stored_expansion(space, io::text_of(own, "tensor"), numbers),
                    own.contains("error") ? std::optional(known) : std::nullopt);
      return {approach, fields};
    };
    next_ = std::clamp<int64_t>(io::value_or<int64_t>(record, "next", 0), 0, kAllApproaches);
    work_ = io::value_or(record, "work", 0.0);
    obstacle_ = io::value_or<std::string>(record, "obstacle", "");
    has_rivals_ = io::value_or(record, "rivals", false);
    best_ = candidate("best", best);
    if (best_.fields) best_.estimate = best_.fields->estimate([] {});
    latest_ = candidate("latest", latest).fields;
  }

 private:
  /// What the log and the model's file show.
  [[nodiscard]] const std::shared_ptr<FittedFields>& shown() const {
    return latest_ ? latest_ : (best_.fields ? best_.fields : first_);
  }

  [[nodiscard]] bool is_roughly_right() const { return best_.fields && best_.estimate.reported() < 0.3; }

  bool begin_attempt(const training::TrainPlan& plan) {
    if (first_->fits_unknowns() && is_solved() && next_ != kForwardFit) return false;
    try {
      attempt_ = make_attempt(static_cast<Approach>(next_),
                              next_ == kForwardFit && is_roughly_right() ? *best_.fields : *first_, setup_, plan,
                              kWorkInAll - work_);
      if (attempt_) emit(setup_.sink, Event::Kind::kNote, "trying " + attempt_->title);
    } catch (const InputError& error) {
      emit(setup_.sink, Event::Kind::kNote, fmt::format("leaving out a further attempt: {}", error.what()));
    }
    return attempt_ != nullptr;
  }

  /// Estimates the error of the latest solution, and keeps that if it is the best so far. Returns that error.
  double conclude(const std::function<void()>& heartbeat) {
    if (!latest_) return INFINITY;
    const ErrorEstimate estimate = latest_->estimate(heartbeat);
    emit(setup_.sink, Event::Kind::kNote, fmt::format("its error is about {:.2g}", estimate.reported()));
    // A series may have met the measurements by giving up the equations, which a forward solution cannot.
    if (!best_.fields || estimate.error < best_.estimate.error ||
        (next_ == kForwardFit && (!best_.estimate.determined || is_roughly_right())))
      best_ = {next_, latest_, estimate};
    latest_.reset();
    return estimate.error;
  }

  /// Whether further attempts are worth their time. `before` is the best error before the one that the latest has
  /// `reached`.
  [[nodiscard]] bool is_over(double before, double reached) const {
    const ErrorEstimate& best = best_.estimate;
    if (!obstacle_.empty()) return true;  // The series is right up to there, which no network would be.
    if (work_ > 0.9 * kWorkInAll) return true;
    // A series bends the equations towards the measurements, takes their noise to be even, and finds only one fit.
    if (next_ == kSmallSeries && first_->fits_unknowns()) return false;
    if (best_.attempt == kForwardFit && (is_solved() || best.is_from_noise() || !best.determined)) return true;
    // Meshes are cheap, and may do far better than a series that only just passes.
    if (next_ < kSplines && is_solved() && best.error > first_->aim() / 100 && !best.is_from_noise())
      return next_ == kLines && best_.attempt == kLines && best.error <= first_->aim();
    // What meshes approach only slowly, such as a shock or a corner, is harder still for the smooth approaches that
    // follow.
    if (next_ == kSplines && best_.attempt != kSmallSeries && best.error < 0.5 && work_ > kWorkInAll / 10) return true;
    if (next_ == kLines && best_.attempt == kLines && best.error < 0.9 && work_ > kWorkInAll / 4) return true;
    const bool is_near = best.error <= first_->accuracy() || next_ >= kNetwork;
    const bool hopeless = (!best.determined && is_near) || (best.is_from_noise() && next_ >= kLargeSeries);
    return is_solved() || hopeless || (next_ >= kNetwork && reached > before * (next_ == kNetwork ? 10 : 0.5));
  }

  TaskSetup setup_;
  std::shared_ptr<FittedFields> first_, latest_;  // The second is the solution of the attempt in hand, if it has one.
  std::unique_ptr<Attempt> attempt_;
  int64_t next_ = 0;  // The number of that attempt.
  double work_ = 0;   // Of those before it.
  Candidate best_;
  std::string obstacle_;
  bool has_rivals_ = false;
};

class SearchStepper final : public training::Stepper {
 public:
  explicit SearchStepper(const training::StepperSetup& setup)
      : Stepper(setup.objective.parameters()), search_(dynamic_cast<Search&>(setup.objective)), plan_(setup.plan) {
    require(
        setup.group.size() == 1 && plan_.is_plain() && !setup.sparse && plan_.optimizer_name == "levenberg-marquardt",
        "task.search takes one rank, dense networks and levenberg-marquardt");
  }

  [[nodiscard]] Metrics measure(const Samples& /*batch*/) override { return search_.measure(); }
  [[nodiscard]] distributed::RankState state() override { return search_.state(); }
  void restore(const Fill& fill) override { search_.restore(fill); }
  [[nodiscard]] std::vector<OptimizerRoute> routes() override {
    return {{"all", plan_.optimizer_name, 0, 1, search_.weights()}};
  }

 private:
  Step step(const Request& request) override {
    if (search_.step(plan_, request.heartbeat)) return {};
    return {.ending = search_.is_solved() ? "solved" : "stalled"};
  }

  [[nodiscard]] std::vector<at::Tensor> averages() const override { return {}; }

  Search& search_;
  const training::TrainPlan& plan_;
};

}  // namespace

std::unique_ptr<Task> make_search(const TaskSetup& setup) { return std::make_unique<Search>(setup); }

std::unique_ptr<training::Stepper> make_search_stepper(const training::StepperSetup& setup) {
  return std::make_unique<SearchStepper>(setup);
}

}  // namespace palmette::pde
