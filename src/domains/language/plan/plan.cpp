#include "palmette/jobs/plan.h"

#include <ATen/Parallel.h>

#include <numeric>
#include <regex>

#include "core/device.h"
#include "core/plain_tensors.h"
#include "core/text.h"
#include "distributed/pipeline/mesh.h"
#include "domains/language/plan/inference_front.h"
#include "domains/language/plan/layout_search.h"
#include "domains/language/plan/plan_report.h"
#include "domains/language/plan/plan_subject.h"
#include "domains/language/text/lm_task.h"
#include "io/toml.h"
#include "outputs/output.h"
#include "report/html.h"
#include "tuning/tuning.h"

namespace palmette {
namespace language {
namespace {

constexpr double kDay = 86400;

Cluster cluster_of(const PlanOptions& options, const EventSink& sink) {
  const int ranks = options.ranks.value_or(options.parameters || options.device != "cpu" ? 1 : at::get_num_threads());
  require(ranks >= 1 && ranks <= 1 << 20, "--ranks must be in [1, {}]", 1 << 20);
  if (!options.cluster.empty()) {
    const std::string name = options.cluster.string();
    const Settings settings = io::parse_toml(read_file(options.cluster, io::kLargestConfig), name);
    const Cluster whole = io::reading(name, [&] { return parse_cluster(settings); });
    return options.ranks ? whole.first(ranks) : whole;
  }
  if (!options.parameters) return this_machine(ranks);
  emit(sink, Event::Kind::kNote, "without --cluster, the devices have 80 GB and 150 TFLOP/s, and are eight to a node");
  return usual_cluster(ranks);
}

std::vector<Estimate> layouts_of(const PlanSubject& subject, const Cluster& cluster, Speeds& speeds,
                                 at::Device device) {
  const training::TrainPlan& plan = subject.plan;
  require(plan.cutting.list("stages").size() == 1 && !plan.schedule_traits().elastic &&
              plan.cutting.text("subspace").empty(),
          "plan times replicas that are alike, without a subspace, and no swarm");
  plan.cutting.forbid("speeds", "the cluster gives the speeds");
  const bool delayed = plan.schedule_traits().delayed;
  Estimator::Rules rules{.exchange = subject.exchange(),
                         .drain_every = delayed ? plan.cutting.integer("drain_every") : 1};
  if (plan.train.given("recompute"))
    rules.recompute = plan.train.flag("recompute") ? Estimator::Recompute::kAlways : Estimator::Recompute::kNever;
  rules.memory = plan.memory();
  rules.shard_ranks = plan.shard_ranks();
  const bool any_shard =
      rules.exchange.period == 0 && !delayed && !plan.parallel.given("shard") && !plan.evaluates_averages();
  // Pipelines of more stages than blocks are tried only if they are short.
  const int64_t most = std::max<int64_t>(subject.workload.config.layers, std::min(8, subject.workload.layers()));
  int shortest = subject.needs_stages ? 2 : 1, longest = plan.evaluates_averages() ? 1 : static_cast<int>(most);
  if (plan.cutting.given("stages") && !subject.needs_stages)
    shortest = longest = distributed::counts_in(plan.cutting, "stages", 1)[0];
  if (!subject.needs_stages && (plan.cutting.given("tensor") || plan.cutting.given("stages")))
    std::ignore = distributed::RankMesh(plan.cutting, cluster.ranks(), subject.workload.divisible());  // It may refuse.
  if (subject.needs_stages && plan.cutting.given("cuts"))
    shortest = longest =
        std::max(2, static_cast<int>(plan.cutting.list("cuts").size() + 1) / distributed::chunks_of(plan.cutting));
  if (subject.needs_stages && plan.cutting.given("order"))
    shortest = longest = std::max(2, static_cast<int>(plan.cutting.list("order").size()));
  const int most_slices = plan.evaluates_averages() || plan.parallel_flag("refresh") ? 1 : cluster.ranks();
  if (plan.evaluates_averages() && !plan.train.given("recompute")) rules.recompute = Estimator::Recompute::kNever;
  const int64_t usual = usual_micro_batch(subject.workload.window, cluster.islands[0].rates ? at::kCUDA : device);
  const Pins pins{plan.cutting,
                  shortest,
                  longest,
                  most_slices,
                  any_shard ? std::vector{0, 1, 2, 3} : std::vector{static_cast<int>(plan.shard())},
                  plan.train.integer("batch"),
                  plan.train.integer("micro_batch"),
                  usual};
  Estimator estimator(subject.workload, cluster, speeds, rules);
  return ranked_layouts(subject.workload, cluster.ranks(), pins, estimator);
}

double steps_of(const PlanSubject& subject) {
  const Options& train = subject.plan.train;
  const auto steps = static_cast<double>(train.integer("steps"));
  const double by_tokens = static_cast<double>(train.integer("tokens")) /
                           static_cast<double>(train.integer("batch") * subject.workload.window);
  return steps > 0 && by_tokens > 0 ? std::min(steps, by_tokens) : steps + by_tokens;
}

LayoutPlan summary_of(const Estimate& e, const PlanSubject& subject) {
  const Arrangement& a = e.layout;
  return {.stages = a.schedule.ranks,
          .tensor = a.slices,
          .replicas = a.replicas,
          .shard = a.shard,
          .schedule = a.schedule.ranks > 1 ? a.schedule.name : "",
          .chunks = a.schedule.chunks,
          .micro_batch = a.samples,
          .micro_batches = a.schedule.micro_batches,
          .cuts = {a.cuts.begin() + 1, a.cuts.end() - 1},
          .recomputed_layers = std::reduce(e.recomputed.begin(), e.recomputed.end()),
          .state_bytes_per_rank = std::round(std::ranges::max(e.memory, {}, &Memory::state).state()),
          .peak_bytes_per_rank = std::round(std::ranges::max(e.memory, {}, &Memory::total).total()),
          .excess_bytes = std::ceil(std::max(0.0, e.excess())),
          .tensor_bytes = std::round(e.tensor_bytes),
          .pipeline_bytes = std::round(e.pipeline_bytes),
          .replica_bytes = std::round(e.replica_bytes),
          .bubble = e.bubble(),
          .step_seconds = e.seconds,
          .tokens_per_second =
              static_cast<double>(subject.plan.train.integer("batch") * subject.workload.window) / e.seconds,
          .days = steps_of(subject) * e.seconds / kDay};
}

std::string memory_list(std::vector<double> limits) {
  if (std::ranges::count(limits, limits[0]) == std::ssize(limits)) limits.resize(1);
  for (double& limit : limits) limit *= 1e-9;
  return fmt::format("{:.6g}", fmt::join(limits, "\n"));
}

std::string config_for(const PlanSubject& subject, const Estimate& best, const LayoutPlan& plan, int ranks) {
  Settings settings = subject.settings;
  settings["train.micro_batch"] = std::to_string(plan.micro_batch);
  if (plan.recomputed_layers > 0 && !subject.plan.train.given("recompute"))
    settings["train.memory"] = memory_list(best.limits);
  settings["parallel.stages"] = std::to_string(plan.stages);
  settings["parallel.tensor"] = std::to_string(plan.tensor);
  if (subject.plan.parallel.values().contains("shard")) settings["parallel.shard"] = std::to_string(plan.shard);
  if (plan.stages > 1)
    settings.insert(
        {{"parallel.schedule", plan.schedule}, {"parallel.cuts", fmt::to_string(fmt::join(plan.cuts, "\n"))}});
  if (plan.chunks > 1) settings["parallel.chunks"] = std::to_string(plan.chunks);
  return fmt::format("# For {} rank{}: about {:.3g} s a step, and {} on the fullest.\n{}{}", ranks,
                     ranks == 1 ? "" : "s", plan.step_seconds, size_text(std::llround(plan.peak_bytes_per_rank)),
                     settings.contains("task.text")
                         ? ""
                         : (settings.contains("model.from") ? "# It still needs a task.text.\n"
                                                            : "# It still needs a task.text and a [model].\n"),
                     io::toml_text(settings));
}

void add_front(PlanResult& result, const PlanSubject& subject, const Cluster& cluster, Speeds& speeds,
               const EventSink& sink) {
  for (const auto& [ranks, cuts, latency, bottleneck] : inference_front(subject.workload, cluster, speeds))
    result.front.push_back(
        {ranks, {cuts.begin() + 1, cuts.end() - 1}, latency, static_cast<double>(result.window) / bottleneck});
  if (!result.front.empty()) return;
  double memory = 0;
  for (const Island& island : cluster.islands) memory += island.count * island.memory;
  emit(sink, Event::Kind::kWarning,
       fmt::format(
           "no cuts fit: the weights take {}, in layers of up to {}, and the devices have {} in all",
           size_text(std::llround(subject.workload.value_bytes() * result.parameters)),
           size_text(std::llround(subject.workload.value_bytes() *
                                  std::ranges::max(subject.workload.loads, {}, &Workload::Load::weights).weights)),
           size_text(std::llround(memory))));
}

/// Whether the file opens as config_for writes one.
bool is_plan_config(const fs::path& file) {
  static const std::regex kOpening(R"(# For \d+ ranks?: about \S+ s a step, and .+ on the fullest\.)");
  const std::string text = read_file(file, io::kLargestConfig);
  return std::regex_match(text.substr(0, std::min<size_t>(text.find('\n'), 200)), kOpening);
}

/// The two files in the output folder. Whatever else is there stays.
struct PlanFiles {
  explicit PlanFiles(const PlanOptions& options)
      : config(options.output / "plan.toml", "plan", {options.source, options.cluster}, options.force, is_plan_config),
        page(options.output / "plan.html", "plan", {options.source, options.cluster}, options.force, report::is_page) {
    outputs::require_unused(options.output);
  }

  outputs::OutputFile config, page;
};

}  // namespace
}  // namespace language

PlanResult plan(const PlanOptions& options, const EventSink& sink) {
  using namespace language;
  const PlainTensors plain;
  const ops::ChooserScope tuned(tuning::chooser_of(tuning::stored_tuning(sink)));
  const Stopwatch clock;
  require(!options.force || !options.output.empty(), "--force would have no effect without --output");
  require(!options.inference || !options.shard, "--shard would have no effect with --inference");
  for (const auto& [key, value] : options.settings)
    require(!options.inference || !(key.starts_with("parallel.") || key == "train.memory"),
            "'{}' would have no effect with --inference", key);
  std::optional<PlanFiles> files;
  if (!options.output.empty()) files.emplace(options);
  const CurrentDevice current(options.device);
  const at::Device device = current.device;
  const Cluster cluster = cluster_of(options, sink);
  const PlanSubject subject(options, cluster.ranks(), sink);
  if (std::ranges::any_of(cluster.islands, [](const language::Island& island) { return !island.rates; }))
    emit(sink, Event::Kind::kNote, "timing the model's layers on this machine");
  language::Speeds speeds(subject.workload, cluster, subject.plan.optimizer_name, subject.plan.optimizer,
                          {.type = subject.plan.product_type(), .device = device, .seconds = 1});
  PlanResult result{std::round(subject.workload.weights()), cluster.ranks(), subject.plan.train.integer("batch"),
                    subject.workload.window};
  std::vector<Estimate> layouts;
  std::string config;
  if (options.inference) {
    add_front(result, subject, cluster, speeds, sink);
  } else {
    layouts = layouts_of(subject, cluster, speeds, device);
    for (const Estimate& layout : layouts) result.plans.push_back(summary_of(layout, subject));
    const LayoutPlan& best = result.plans[0];
    result.compute_days = best.days * (1 - best.bubble);
    if (best.excess_bytes == 0) config = config_for(subject, layouts[0], best, result.ranks);
    if (best.excess_bytes > 0)
      emit(sink, Event::Kind::kWarning,
           fmt::format("nothing fits: the nearest layout needs {} more on a rank, {} in all",
                       size_text(std::llround(best.excess_bytes)), size_text(std::llround(best.peak_bytes_per_rank))));
  }
  if (files) {
    config.empty() ? files->config.remove() : files->config.write(config);
    if (!config.empty()) result.config = options.output / "plan.toml";
    files->page.write(plan_page(result, layouts.empty() ? nullptr : layouts.data()));
    result.report = options.output / "plan.html";
  }
  result.seconds = clock.seconds();
  return result;
}

}  // namespace palmette
