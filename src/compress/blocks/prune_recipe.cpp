#include "compress/blocks/prune_recipe.h"

#include <fnmatch.h>

#include "core/require.h"
#include "core/text.h"
#include "ops/dense/linear.h"

namespace palmette::compress {
namespace {

/// A glob stands for any run of whole parts of the dotted name.
std::vector<bool> matching(const char* flag, const std::vector<std::string>& globs,
                           const std::vector<std::string>& names) {
  std::vector<bool> matched(names.size());
  for (const std::string& glob : globs) {
    bool found = false;
    for (size_t i = 0; i < names.size(); ++i) {
      if (::fnmatch(("*." + glob + ".*").c_str(), ("." + names[i] + ".weight.").c_str(), 0) == 0)
        found = matched[i] = true;
    }
    if (!found)
      refuse("{} '{}' matches no layer that can be pruned. The nearest is '{}'.", flag, glob, nearest(glob, names));
  }
  return matched;
}

}  // namespace

PruneRecipe::PruneRecipe(const PruneOptions& options)
    : chain(methods_or_default(options.method, options.pattern), options.settings),
      pattern(chain.pattern(options.pattern, options.sparsity)),
      seed(options.seed) {
  if (options.recover.value_or(chain.changes_weights())) recovery.emplace("recover", options.settings);
  if (options.allocation == "owl") {
    require(pattern.scope != Scope::kGroups, "--allocation owl cannot vary the sparsity that the pattern {} fixes",
            pattern.name());
    owl.emplace("owl", options.settings);
  } else {
    require(options.allocation == "uniform", "unknown allocation '{}'.{}", options.allocation,
            suggestion(options.allocation, {"uniform", "owl"}, " There are uniform and owl."));
  }
  require_settings_apply(options.settings, active_methods());
}

std::vector<std::string> PruneRecipe::active_methods() const {
  std::vector<std::string> names = chain.names();
  if (recovery) names.emplace_back("recover");
  if (owl) names.emplace_back("owl");
  return names;
}

at::ScalarType PruneRecipe::recovery_type(at::Device device) const {
  return recovery && !recovery->flag("float32") ? ops::fastest_product_type(device) : at::kFloat;
}

std::vector<bool> chosen_layers(const PruneOptions& options, const std::vector<std::string>& names,
                                std::vector<bool> usual) {
  std::vector<bool> chosen = options.include.empty() ? std::move(usual) : matching("--include", options.include, names);
  const std::vector<bool> skipped = matching("--skip", options.skip, names);
  for (size_t i = 0; i < names.size(); ++i) chosen[i] = chosen[i] && !skipped[i];
  require(std::ranges::count(chosen, true) > 0, "--include and --skip leave no layer to prune");
  return chosen;
}

}  // namespace palmette::compress
