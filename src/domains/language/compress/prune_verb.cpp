// `palmette prune`.

#include "domains/language/compress/prune_report.h"
#include "domains/language/compress/text_fields.h"
#include "palmette/jobs/prune.h"
#include "verbs/verb_table.h"

namespace palmette::language {
namespace {

std::string pruning_summary(const PruneOptions& options, const PruneResult& result) {
  const io::Json record = io::Json::parse(result.record);
  const std::string report = options.output / "report.html";
  const auto millions = record["model"]["parameters"].get<double>() / 1e6;
  verbs::Rows compared = {
      {"", "dense", "pruned"},
      {"perplexity", fmt::format("{:.2f}", result.dense_perplexity), fmt::format("{:.2f}", result.perplexity)},
      {"nonzero weights", fmt::format("{:.1f}M", millions),
       fmt::format("{:.1f}M", millions * (1 - record["model_sparsity"].get<double>()))}};
  std::ranges::move(size_and_speed_rows(record), std::back_inserter(compared));
  return result.verdict + "\n\n" + verbs::aligned(compared) + "\n" +
         verbs::aligned(
             {{"scored on", scored_text(record)},
              {"sparsity", fmt::format("{:.2f}% of {} layers", 100 * result.sparsity, record["layers"].size())},
              {"method", method_text(record)},
              {"time", fmt::format("{:.1f} s", result.seconds)},
              {"model", options.output.string()},
              {"report", report}});
}

/// The fields of palmette.json, and the two that only the command adds.
std::vector<verbs::ResultInfo> pruning_results() {
  return {{"verdict", "str"},
          {"passed", "bool"},
          {"format_version", "int"},
          {"palmette_version", "str"},
          {"model", "dict[str, Any]"},
          {"settings", "dict[str, Any]"},
          {"calibration", "dict[str, Any]"},
          {"evaluation", "dict[str, Any]"},
          {"sparsity", "float"},
          {"model_sparsity", "float"},
          {"dense_perplexity", "float"},
          {"perplexity", "float"},
          {"seconds", "float"},
          {"stage_seconds", "dict[str, float]"},
          {"packed", "bool"},
          {"weights", "str | None"},
          {"threads", "int"},
          {"tuning_sha256", "str | None"},
          {"device", "str"},
          {"recovery_dtype", "str | None"},
          {"layers", "list[dict[str, Any]]"},
          {"recovery", "list[dict[str, Any]]"},
          {"rounded_perplexity", "float", false},
          {"bytes", "int", false},
          {"dense_bytes", "int", false},
          {"tokens_per_second", "float", false},
          {"dense_tokens_per_second", "float", false},
          {"output", "str", false},
          {"report", "str", false}};
}

verbs::Outcome run_pruning(const PruneOptions& options, const verbs::Call& call) {
  const PruneResult result = prune_model(options, call.sink);
  io::Json record = io::Json::parse(result.record);
  if (call.front_end == verbs::FrontEnd::kCommand)
    record.update({{"output", options.output}, {"report", options.output / "report.html"}});
  return {record, pruning_summary(options, result)};
}

bool register_prune() {
  using O = PruneOptions;
  using enum verbs::Need;
  verbs::VerbTable<O> table({.name = "prune",
                             .function = "prune_model",
                             .summary = "Prune a language model into a new folder",
                             .details = "It returns the output's palmette.json. After KeyboardInterrupt, the same "
                                        "call goes on from the last finished block.",
                             .after_stop = "run the same command again to go on from the last finished block"});
  table.model()
      .field(&O::output, {"output", "-o,--output", "DIR", "The folder to write", kRequired})
      .force("Replace an earlier output, or an unfinished run with other settings")
      .field(&O::pack, {"pack", "--pack", "", "Write a packed model, and measure its size and speed"})
      .field(&O::weights, {"weights", "--weights", "TYPE", "float32, float16, bfloat16 or int8 [the model's own]"})
      .group("Method")
      .field(&O::sparsity, {"sparsity", "--sparsity", "S", "Share of the weights to remove, in [0, 1) [0.5]"})
      .field(&O::pattern, {"pattern", "--pattern", "P",
                           "row, matrix, N:M to keep N of every M, or channels to narrow the MLPs [the method's own]"})
      .field(&O::method,
             {"method", "--method", "NAME", "A method, or a chain such as wanda+sparseswaps [alps; obs for channels]"})
      .field(&O::recover,
             {"recover", "--recover", "", "Fit each block to the dense model [if the method changes weights]"})
      .field(&O::allocation,
             {"allocation", "--allocation", "NAME", "uniform, or owl to vary the sparsity by block [uniform]"})
      .field(&O::include, {"include", "--include", "GLOB", "Prune only the layers that match; may be repeated"})
      .field(&O::skip, {"skip", "--skip", "GLOB", "Leave the layers that match dense; may be repeated"})
      .field(&O::settings,
             {"settings", "--set", "KEY=VALUE", "A method's option, such as recover.epochs=4; may be repeated"});
  return with_text_fields(table, 4)
      .field(&O::memory, {"memory", "--memory", "GB", "Memory for writing calibration text [1.2]"})
      .reading_text()
      .device()
      .runs(pruning_results(), run_pruning);
}

const bool kPruneVerb = register_prune();

}  // namespace
}  // namespace palmette::language
