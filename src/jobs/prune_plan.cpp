#include "jobs/prune_plan.h"

#include "jobs/option_json.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include "core/text.h"
#include "jobs/packing.h"
#include "models/language_model.h"
#include "tasks/windows.h"

namespace palmette::jobs {
namespace {

constexpr int64_t kMostWindows = 1'000'000;

/// A pattern is a glob for any run of whole parts of the dotted name.
bool matches(const std::string& pattern, const std::string& layer) {
  return ::fnmatch(("*." + pattern + ".*").c_str(), ("." + layer + ".weight.").c_str(), 0) == 0;
}

bool matches_any(const std::vector<std::string>& patterns, const std::string& layer) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return matches(pattern, layer); });
}

void require_each_matches(const char* flag, const std::vector<std::string>& patterns,
                          const std::vector<std::string>& layers) {
  for (const std::string& pattern : patterns) {
    if (std::ranges::any_of(layers, [&](const std::string& layer) { return matches(pattern, layer); })) continue;
    refuse("{} '{}' matches no layer that can be pruned. The nearest is '{}'.", flag, pattern,
           nearest(pattern, layers));
  }
}

int64_t memory_for_writing(const PruneOptions& options) {
  require(
      !options.memory || options.calibration.empty(),
      "--memory would have no effect: it bounds the writing of calibration text, and --calibration gives that text");
  const double gigabytes = options.memory.value_or(1.2);
  require(gigabytes > 0 && gigabytes < 1e6, "--memory is {}; it must be a positive number of gigabytes", gigabytes);
  return static_cast<int64_t>(gigabytes * 1e9);
}

}  // namespace

PrunePlan::PrunePlan(const PruneOptions& options)
    : chain(prune::methods_or_default(options.method, options.pattern), options.settings),
      pattern(chain.pattern(options.pattern, options.sparsity)),
      samples(options.samples),
      held_out(options.held_out.value_or(std::min<int64_t>(4, options.samples))),
      seed(options.seed),
      memory_bytes(memory_for_writing(options)),
      packed_type(weight_type(options.weights)) {
  require(options.pack || !packed_type, "--weights would have no effect without --pack");
  require(!removes_channels() || (options.include.empty() && options.skip.empty() && options.allocation != "owl"),
          "--pattern channels gives every block the same width, so it takes no --include, --skip or --allocation");
  require(samples >= 1 && samples <= kMostWindows, "--samples is {}, outside [1, {}]", samples, kMostWindows);
  require(held_out >= 1 && held_out <= kMostWindows, "--held-out is {}, outside [1, {}]", held_out, kMostWindows);
  require(!options.eval_windows || !options.eval.empty(), "--eval-windows would have no effect without --eval");
  if (options.recover.value_or(chain.changes_weights())) recovery.emplace("recover", options.settings);
  if (options.allocation == "owl") {
    require(pattern.scope != prune::Scope::kGroups,
            "--allocation owl cannot vary the sparsity that the pattern {} fixes", pattern.name());
    owl.emplace("owl", options.settings);
  } else {
    require(options.allocation == "uniform", "unknown allocation '{}'. Did you mean '{}'?", options.allocation,
            nearest(options.allocation, {"uniform", "owl"}));
  }
  require_settings_apply(options.settings, active_methods());
}

std::vector<std::string> PrunePlan::active_methods() const {
  std::vector<std::string> names = chain.names();
  if (recovery) names.emplace_back("recover");
  if (owl) names.emplace_back("owl");
  return names;
}

void PrunePlan::fit_to(const models::DecoderConfig& config, const PruneOptions& options) {
  window = tasks::window_length(config, options.window);
  require((config.attention_in_bias && !removes_channels()) || !options.settings.contains("recover.spread"),
          "'recover.spread' would have no effect: no attention layer with biases is pruned");
  specs = linear_specs(config);
  layers.resize(config.layers);
  std::vector<std::string> names;
  for (int64_t block = 0; block < config.layers; ++block) {
    for (size_t i = 0; i < specs.size(); ++i) {
      const std::string& name = names.emplace_back(module_name(config, block, specs[i].name));
      if ((!options.include.empty() && !matches_any(options.include, name)) || matches_any(options.skip, name))
        continue;
      if (removes_channels() && specs[i].input < models::kMlpIn) continue;
      pattern.require_fits(name, specs[i].inputs);
      layers[block].push_back(i);
    }
  }
  require_each_matches("--include", options.include, names);
  require_each_matches("--skip", options.skip, names);
  while (!layers.empty() && layers.back().empty()) layers.pop_back();
  require(!layers.empty(), "--include and --skip leave no layer to prune");
}

io::Json PrunePlan::describe(const PruneOptions& options) const {
  std::vector<Options> resolved;
  for (const std::string& name : active_methods()) resolved.emplace_back(name, options.settings);
  const io::Json values = values_of(resolved);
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

}  // namespace palmette::jobs
