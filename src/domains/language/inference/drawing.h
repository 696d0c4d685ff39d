// How tokens are drawn, as the verbs' options and a model's own settings say.
#pragma once

#include "domains/language/inference/generation.h"
#include "palmette/jobs/generate.h"
#include "verbs/verb_table.h"

namespace palmette::language {

/// Returns a request without a prompt, with the options' sampling and penalty.
Request drawing_of(const GenerateOptions& options, const EventSink& sink);
/// Fills the options that were not given from generation_config.json, if they ask for that.
GenerateOptions with_model_defaults(GenerateOptions options, io::ModelSource& source, const EventSink& sink);
/// Returns null if no prefixes are to be kept.
std::unique_ptr<PrefixCache> prefix_cache_of(const GenerateOptions& options);

/// Adds the fields of sampling to a verb whose options are, or derive from, those of `generate`.
template <class Options>
verbs::VerbTable<Options>& sampling_fields(verbs::VerbTable<Options>& table) {
  using O = GenerateOptions;
  return table.group("Sampling")
      .field(&O::temperature,
             {"temperature", "--temperature", "T", "0 takes the likeliest token [0; 1 with --top-k or --top-p]"})
      .field(&O::top_k, {"top_k", "--top-k", "K", "Draw from the K likeliest tokens"})
      .field(&O::top_p, {"top_p", "--top-p", "P", "Draw from the likeliest tokens that hold this share"})
      .field(&O::repetition_penalty, {"repetition_penalty", "--repetition-penalty", "R",
                                      "Above 1, it makes tokens that have come up less likely [1]"})
      .field(&O::model_defaults, {"model_defaults", "--model-defaults", "",
                                  "Take those that are not given from the model's generation_config.json"});
}

}  // namespace palmette::language
