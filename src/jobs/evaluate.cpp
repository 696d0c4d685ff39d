#include "palmette/jobs/evaluate.h"

#include "core/device.h"
#include "core/plain_tensors.h"
#include "core/progress.h"
#include "tasks/perplexity.h"
#include "tasks/windows.h"

namespace palmette {

EvaluateResult evaluate(const EvaluateOptions& options, const EventSink& sink) {
  const Stopwatch clock;
  const PlainTensors plain;
  const at::Device device = usable_device(options.device);
  io::ModelSource source(options.model, sink);
  const models::DecoderConfig config = models::read_config(source);
  const int64_t length = tasks::window_length(config, options.window);
  const tasks::TextWindows text = tasks::scoring_windows({.path = options.text,
                                                          .field = options.text_field,
                                                          .tokenizer = io::Tokenizer::load(source),
                                                          .vocabulary = config.vocabulary,
                                                          .length = length},
                                                         options.windows);
  tasks::require_field_applies(options.text_field, {text});
  const double perplexity = tasks::perplexity(models::LanguageModel(source, device, sink), text.ids, sink, "scoring");
  return {.perplexity = perplexity,
          .windows = text.ids.size(0),
          .window = length,
          .text_sha256 = text.sha256,
          .seconds = clock.seconds()};
}

}  // namespace palmette
