// `palmette plan`.

#include "domains/language/plan/plan_report.h"
#include "verbs/verb_table.h"

namespace palmette::language {
namespace {

std::string layouts_summary(const PlanOptions& /*options*/, const PlanResult& result) {
  constexpr size_t kShown = 12;
  std::string text = fmt::format("{}\n\n{}", plan_summary(result), verbs::aligned(plan_rows(result, kShown)));
  if (const size_t all = result.plans.size() + result.front.size(); all > kShown)
    text += fmt::format("--json has all {}.\n", all);
  if (!result.config.empty()) text += fmt::format("\nconfig  {}", result.config.string());
  return result.report.empty() ? text : text + fmt::format("\nreport  {}\n", result.report.string());
}

std::optional<std::string> if_written(const fs::path& file) {
  return file.empty() ? std::nullopt : std::optional(file.string());
}

verbs::ResultFields<PlanResult> plan_fields() {
  const auto layout =
      verbs::ResultFields<LayoutPlan>()
          .add("stages", &LayoutPlan::stages)
          .add("tensor", &LayoutPlan::tensor)
          .add("replicas", &LayoutPlan::replicas)
          .add("shard", &LayoutPlan::shard)
          .add("schedule", &LayoutPlan::schedule)
          .add("chunks", &LayoutPlan::chunks)
          .add("micro_batch", &LayoutPlan::micro_batch)
          .add("micro_batches", &LayoutPlan::micro_batches)
          .add("cuts", &LayoutPlan::cuts)
          .add("recomputed_layers", &LayoutPlan::recomputed_layers)
          .add("tensor_bytes", &LayoutPlan::tensor_bytes)
          .add("pipeline_bytes", &LayoutPlan::pipeline_bytes)
          .add("replica_bytes", &LayoutPlan::replica_bytes)
          .add("bubble", &LayoutPlan::bubble)
          .add("step_seconds", &LayoutPlan::step_seconds)
          .add("tokens_per_second", &LayoutPlan::tokens_per_second)
          .add("days", &LayoutPlan::days)
          .add("state_bytes_per_rank", [](const LayoutPlan& p) { return std::llround(p.state_bytes_per_rank); })
          .add("peak_bytes_per_rank", [](const LayoutPlan& p) { return std::llround(p.peak_bytes_per_rank); })
          .add("excess_bytes", [](const LayoutPlan& p) { return std::llround(p.excess_bytes); })
          .add("fits", [](const LayoutPlan& p) { return p.excess_bytes == 0; });
  const auto cuts = verbs::ResultFields<InferencePlan>()
                        .add("ranks", &InferencePlan::ranks)
                        .add("cuts", &InferencePlan::cuts)
                        .add("latency_seconds", &InferencePlan::latency_seconds)
                        .add("tokens_per_second", &InferencePlan::tokens_per_second);
  return verbs::ResultFields<PlanResult>()
      .add("ranks", &PlanResult::ranks)
      .add("batch", &PlanResult::batch)
      .add("window", &PlanResult::window)
      .add("compute_days", &PlanResult::compute_days)
      .add("seconds", &PlanResult::seconds)
      .add("parameters", [](const PlanResult& p) { return std::llround(p.parameters); })
      .add("plans", &PlanResult::plans, layout)
      .add("front", &PlanResult::front, cuts)
      .add("config", [](const PlanResult& p) { return if_written(p.config); })
      .add("report", [](const PlanResult& p) { return if_written(p.report); });
}

bool register_plan() {
  using O = PlanOptions;
  using enum verbs::Need;
  return verbs::VerbTable<O>({.name = "plan",
                              .function = "plan",
                              .summary = "Rank the ways to spread a language model over some devices"})
      .field(&O::source, {"source", "SOURCE", "", "A run's TOML file, a model's folder or a hub name", kLeading,
                          verbs::Type::kPath})
      .field(&O::parameters, {"parameters", "--parameters", "P", "Or a GPT of this many weights, such as 7.5e9"})
      .field(&O::cluster, {"cluster", "--cluster", "FILE", "The devices and their links, in TOML [this machine]"})
      .field(&O::ranks,
             {"ranks", "--ranks", "N",
              "Devices to use [all of the cluster's; for a config on this CPU, one for each core; otherwise 1]"})
      .field(&O::shard, {"shard", "--shard", "0..3", "Only this stage of ZeRO"})
      .field(&O::settings,
             {"settings", "--set", "KEY=VALUE", "Override a key; one of [parallel] then holds for every plan"})
      .field(&O::precision, {"precision", "--precision", "NAME",
                             "float32, or mixed for 16-bit tensors [float32; mixed with --parameters]"})
      .field(&O::inference, {"inference", "--inference", "", "Give the cuts that trade latency against throughput"})
      .field(&O::output, {"output", "-o,--output", "DIR", "Write plan.toml and plan.html there"})
      .force("Replace those")
      .device()
      .runs(plan, plan_fields(), layouts_summary);
}

const bool kPlanVerb = register_plan();

}  // namespace
}  // namespace palmette::language
