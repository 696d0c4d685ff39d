#include "domains/language/compress/prune_plan.h"

#include <fmt/ranges.h>

#include "core/require.h"
#include "domains/language/compress/given_texts.h"
#include "domains/language/compress/packing.h"
#include "domains/language/model/language_model.h"
#include "domains/language/model/memory_use.h"
#include "domains/language/text/windows.h"
#include "io/option_json.h"

namespace palmette::language {
namespace {

constexpr int64_t kMostWindows = 1'000'000;

int64_t memory_for_writing(const PruneOptions& options) {
  require(
      !options.memory || options.calibration.empty(),
      "--memory would have no effect: it bounds the writing of calibration text, and --calibration gives that text");
  return memory_bytes_of(options.memory);
}

}  // namespace

PrunePlan::PrunePlan(const PruneOptions& options)
    : compress::PruneRecipe(options),
      samples(options.samples),
      held_out(options.held_out.value_or(std::min<int64_t>(4, options.samples))),
      memory_bytes(memory_for_writing(options)),
      packed_type(ops::weight_type(options.weights)) {
  require(options.pack || !packed_type, "--weights would have no effect without --pack");
  require(!removes_channels() || (options.include.empty() && options.skip.empty() && options.allocation != "owl"),
          "--pattern channels gives every block the same width, so it takes no --include, --skip or --allocation");
  require(samples >= 1 && samples <= kMostWindows, "--samples is {}, outside [1, {}]", samples, kMostWindows);
  require(held_out >= 1 && held_out <= kMostWindows, "--held-out is {}, outside [1, {}]", held_out, kMostWindows);
  require(!options.eval_windows || !options.eval.empty(), "--eval-windows would have no effect without --eval");
}

void PrunePlan::fit_to(const DecoderConfig& config, const PruneOptions& options) {
  window = window_length(config, options.window);
  require((config.attention_in_bias && !removes_channels()) || !options.settings.contains("recover.spread"),
          "'recover.spread' would have no effect: no attention layer with biases is pruned");
  require(!config.mixture || !removes_channels(),
          "--pattern channels is for a model without experts. Take another pattern.");
  layers.resize(config.layers);
  std::vector<std::string> names;
  std::vector<bool> usual;
  for (int64_t block = 0; block < config.layers; ++block) {
    for (const LinearSpec& spec : specs.emplace_back(linear_specs(config, block))) {
      names.push_back(module_name(config, block, spec.name));
      usual.push_back(!removes_channels() || spec.input >= kMlpIn);
    }
  }
  const std::vector<bool> chosen = compress::chosen_layers(options, names, usual);
  for (size_t block = 0, next = 0; block < specs.size(); ++block) {
    for (size_t i = 0; i < specs[block].size(); ++i, ++next) {
      if (!chosen[next]) continue;
      pattern.require_fits(names[next], specs[block][i].inputs);
      layers[block].push_back(i);
    }
  }
  while (layers.back().empty()) layers.pop_back();
}

void PrunePlan::require_fits(const DecoderConfig& config, const PruneOptions& options, at::Device device) const {
  // Recovery keeps a block's activations for the backward pass, and has a gradient for each.
  const double activations = (recovery ? 2 : 1) * activation_bytes(config, window);
  const double cache = options.calibration.empty() ? cache_bytes(config, window) : 0;
  require_memory(std::max(activations, cache), device, fmt::format("--window {}", window), "Lower it.");
  // Recovery has a gradient and two moments for each weight. A solver works on two copies of the widest Gram matrix.
  const double widest = std::pow(std::max(config.hidden, config.mixture ? config.mixture->width : config.mlp_width), 2);
  const auto copies = static_cast<double>(2 + (config.mixture ? config.mixture->experts : 1));
  const double grams = chain.needs_gram() ? copies * (widest + std::pow(config.hidden, 2)) : 0;
  const auto weights = static_cast<double>(block_weights(config));
  require_memory(activations + 4 * std::max((recovery ? 4 : 1) * weights, weights + grams), device, "pruning a block",
                 "Take --method wanda --no-recover, which needs the least.");
  require_memory_for_windows(samples, held_out, window);
}

io::Json PrunePlan::describe(const PruneOptions& options) const {
  std::vector<Options> resolved;
  for (const std::string& name : active_methods()) resolved.emplace_back(name, options.settings);
  const io::Json values = io::values_of(resolved);
  return {{"method", fmt::to_string(fmt::join(chain.names(), "+"))},
          {"sparsity", pattern.sparsity},
          {"pattern", pattern.name()},
          {"recover", recovery.has_value()},
          {"allocation", options.allocation},
          {"include", options.include},
          {"skip", options.skip},
          {"options", values},
          {"samples", samples},
          {"held_out", held_out},
          {"window", window},
          {"seed", seed}};
}

}  // namespace palmette::language
