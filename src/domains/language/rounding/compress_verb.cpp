// `palmette compress`.

#include "domains/language/compress/text_fields.h"
#include "domains/language/rounding/compress_report.h"
#include "palmette/jobs/compress.h"

namespace palmette::language {
namespace {

/// The fields of the record, and the two that only the command adds.
std::vector<verbs::ResultInfo> compress_results() {
  std::vector<verbs::ResultInfo> all = {
      {"passed", "bool"}, {"stage_seconds", "dict[str, float]"}, {"output", "str", false}, {"report", "str", false}};
  const auto add = [&](const char* type, std::initializer_list<const char*> names) {
    for (const char* name : names) all.push_back({name, type});
  };
  add("str", {"verdict", "palmette_version", "device"});
  add("int", {"bytes", "dense_bytes", "tokens", "attempts", "threads", "format_version"});
  add("float", {"bits_per_weight", "kl", "same_top_token", "perplexity", "dense_perplexity", "plain_kl",
                "plain_same_top_token", "seconds"});
  add("float | None", {"tokens_per_second", "dense_tokens_per_second"});
  add("dict[str, Any]", {"model", "settings", "calibration", "evaluation"});
  add("list[dict[str, Any]]", {"texts", "answers", "layers"});
  return all;
}

verbs::Outcome run_compression(const CompressOptions& options, const verbs::Call& call) {
  io::Json record = io::Json::parse(compress_model(options, call.sink).record);
  if (call.front_end == verbs::FrontEnd::kCommand)
    record.update({{"output", options.output}, {"report", report_path(options.output)}});
  return {record, compress_summary(record, options.output)};
}

bool register_compress() {
  using O = CompressOptions;
  verbs::VerbTable<O> table({.name = "compress",
                             .function = "compress_model",
                             .summary = "Make the best model that fits a size, as a folder or a GGUF file",
                             .details = "After KeyboardInterrupt, the same call goes on from the last finished block.",
                             .after_stop = "run the same command again to go on from the last finished block"});
  table.model()
      .field(&O::output, {"output", "-o,--output", "PATH", "The folder to write, or a file that ends in .gguf",
                          verbs::Need::kRequired})
      .field(&O::format,
             {"format", "--format", "NAME", "packed, gguf or compressed-tensors [by the output and the type]"})
      .force("Replace an earlier output, or an unfinished run with other settings")
      .group("Budget (give one)")
      .field(
          &O::size,
          {"size", "--size", "SIZE", "The most that the weights' file may take, such as 90MB", {}, verbs::Type::kName})
      .field(&O::bits, {"bits", "--bits", "B", "The same, in bits for each weight of the model"})
      .field(&O::max_kl, {"max_kl", "--max-kl", "K", "Be as small as this KL divergence from the dense model allows"})
      .field(&O::type, {"type", "--type", "NAME", "One type for the blocks, such as P4, Q4_0, Q4_K, IQ4_XS or INT4"})
      .group("Method")
      .field(&O::method,
             {"method", "--method", "NAME", "A method, or a chain such as wanda+gptq [feedback+grid-search]"})
      .field(&O::recover,
             {"recover", "--recover", "", "Let each layer make up for the errors before it [on, but for nearest]"})
      .field(&O::sparsity, {"sparsity", "--sparsity", "S", "First remove this share of the weights"})
      .field(&O::pattern, {"pattern", "--pattern", "P", "First prune to row, matrix or N:M"})
      .field(&O::settings,
             {"settings", "--set", "KEY=VALUE", "A method's option, such as feedback.trials=16; may be repeated"});
  return with_text_fields(table, 8)
      .field(&O::memory, {"memory", "--memory", "GB", "Memory for writing text and for timing [1.2]"})
      .reading_text()
      .device()
      .runs(compress_results(), run_compression);
}

const bool kCompressVerb = register_compress();

}  // namespace
}  // namespace palmette::language
