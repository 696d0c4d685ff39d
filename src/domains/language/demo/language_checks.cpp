// What `palmette check` runs of the language domain, on the demo's text.
#include "check/check.h"
#include "domains/language/demo/demo.h"
#include "palmette/jobs/compress.h"
#include "palmette/jobs/evaluate.h"
#include "palmette/jobs/generate.h"
#include "palmette/jobs/pack.h"
#include "palmette/jobs/prune.h"
#include "train/run/train_on_ranks.h"

namespace palmette::language {
namespace {

using Values = std::vector<double>;

Values losses_of(const Settings& settings, const std::string& device, const fs::path& output) {
  const TrainResult result =
      training::train_on(distributed::solo(), {.output = output, .settings = settings, .device = device}, {});
  return {result.loss, result.validation_loss};
}

Values trained(const Settings& own, const std::string& device, const fs::path& inputs, const fs::path& output) {
  Settings settings = {{"task.text", inputs / "text.txt"},
                       {"task.validation_tokens", "256"},
                       {"model.width", "64"},
                       {"model.context", "32"},
                       {"train.batch", "2"},
                       {"train.steps", "10"}};
  settings.insert(own.begin(), own.end());
  return losses_of(settings, device, output);
}

/// Conversations of unequal lengths, which are packed.
Values fine_tuned(const std::string& device, const fs::path& inputs, const fs::path& output) {
  const Settings settings = {{"task.kind", "chat"}, {"task.data", inputs / "chats.jsonl"},
                             {"model.width", "64"}, {"train.dtype", "bfloat16"},
                             {"train.batch", "4"},  {"train.steps", "4"}};
  return losses_of(settings, device, output);
}

Values pruned(const std::string& method, const std::string& device, const fs::path& inputs, const fs::path& output) {
  const PruneResult result = prune_model({.model = inputs / "dense",
                                          .output = output,
                                          .sparsity = 0.6,
                                          .method = method,
                                          .calibration = inputs / "text.txt",
                                          .samples = 8,
                                          .held_out = 2,
                                          .device = device});
  return {result.sparsity, result.dense_perplexity, result.perplexity};
}

Values written(const fs::path& model, const std::string& device) {
  const std::vector<int64_t> ids =
      generate({.model = model, .prompts = {"The old apple tree "}, .tokens = 12, .temperature = 0.8, .device = device})
          .completions[0]
          .ids;
  return {ids.begin(), ids.end()};
}

/// The texts, and a model that the CPU has trained, pruned and packed.
void write_inputs(const fs::path& inputs) {
  if (fs::exists(inputs / "text.txt")) return;
  write_file_atomically(inputs / "text.txt", demo_text());
  std::string chats;
  for (int i = 1; i <= 24; ++i)
    chats += fmt::format(R"({{"prompt": "What is {0} to the {0}?", "completion": "{1:.0f}"}})"
                         "\n",
                         i, std::pow(i, i));
  write_file_atomically(inputs / "chats.jsonl", chats);
  trained({}, "cpu", inputs, inputs / "dense");
  pruned("wanda", "cpu", inputs, inputs / "pruned");
  pack_model({.model = inputs / "pruned", .output = inputs / "packed"});
}

bool register_language_checks() {
  const auto add = [](const std::string& name, double tolerance, decltype(check::JobCheck::run) run) {
    const bool replays = name.starts_with("train lm") || name.starts_with("generate");
    check::register_job_check({name, tolerance, std::move(run), write_inputs, replays});
  };
  add("train lm", 1e-3, std::bind_front(trained, Settings()));
  add("train lm, bfloat16", 2e-2, std::bind_front(trained, Settings{{"train.dtype", "bfloat16"}}));
  add("train chat, bfloat16", 2e-2, fine_tuned);
  for (const char* method : {"top-k", "powersgd"})
    add(fmt::format("the codec {}", method), 2e-2, std::bind_front(trained, Settings{{"parallel.method", method}}));
  add("prune", 2e-2, std::bind_front(pruned, "alps"));
  add("prune by SparseGPT and SparseSwaps", 2e-2, std::bind_front(pruned, "sparsegpt+sparseswaps+refit"));
  add("compress", 2e-2, [](const std::string& device, const fs::path& inputs, const fs::path& output) -> Values {
    const CompressResult result = compress_model({.model = inputs / "dense",
                                                  .output = output,
                                                  .type = "P3",
                                                  .calibration = inputs / "text.txt",
                                                  .samples = 8,
                                                  .device = device});
    return {result.bits_per_weight, std::exp(result.kl)};
  });
  add("eval", 1e-4, [](const std::string& device, const fs::path& inputs, const fs::path&) -> Values {
    return {
        evaluate({.model = inputs / "dense", .text = inputs / "text.txt", .windows = 8, .device = device}).perplexity};
  });
  for (const char* model : {"dense", "packed"}) {
    add(fmt::format("generate, {}", model), 0,
        [model](const std::string& device, const fs::path& inputs, const fs::path&) {
          return written(inputs / model, device);
        });
  }
  return true;
}

const bool kLanguageChecks = register_language_checks();

}  // namespace
}  // namespace palmette::language
