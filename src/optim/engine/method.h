// How an optimizer declares itself: its options, and the rule that it gives to each role.
#pragma once

#include <functional>

#include "core/registry.h"
#include "optim/engine/transforms.h"
#include "palmette/core/options.h"

namespace palmette::optim {

inline constexpr const char* kFamily = "optimizer";

using Router = std::function<Rule(const Options& options, Role role)>;

/// The defaults that a method's Python class takes from the original PyTorch optimizer.
struct TorchDefaults {
  bool decays_vectors = false;  ///< Gains and biases decay too, as they do in torch.optim.
};

/// Registers an optimizer, and adds the options that all share. Call it from the initialiser of a constant in the
/// method's own source file.
bool register_optimizer(MethodInfo info, Router router, TorchDefaults torch_defaults = {});

/// What a caller must know of an optimizer before it hands over parameters.
struct OptimizerTraits {
  bool needs_roles = false;     ///< It gives hidden matrices another rule than embeddings.
  bool needs_matrices = false;  ///< One of its transforms must be told a stack of matrices from a filter.
  TorchDefaults torch_defaults;
};

/// Reads the traits off the rules that the method gives with its default options.
OptimizerTraits optimizer_traits(const std::string& name);

/// The role's rule, with its rate scaled as the options say.
Rule rule_for(const std::string& method_name, const Options& options, Role role);

bool is_rule(const std::string& name);

/// Returns an optimizer's declaration. Refuses an unknown name, and suggests the nearest one.
const MethodInfo& optimizer_info(const std::string& name);

// Declarations that most methods have.
OptionInfo rate_option(double value, const std::string& name = "lr", const std::string& help = "Peak learning rate.");
OptionInfo beta_option(const std::string& name, double value, const std::string& help);
OptionInfo epsilon_option(double value, const std::string& name = "eps");
inline constexpr const char* kCoupled = "Adds this multiple of the weight to the gradient.";
/// Returns the options `own`, followed by weight_decay and decay_vectors.
std::vector<OptionInfo> with_decay(std::vector<OptionInfo> own, double strength, const std::string& help);
/// Returns the options `own`, followed by those of the AdamW that takes whatever is not a hidden matrix.
std::vector<OptionInfo> with_side_adam(std::vector<OptionInfo> own);

/// The decay that the options of with_decay give a role.
Link decay_for(const Options& options, Role role, Decay kind, const std::string& name = "weight_decay");
Rule side_adam(const Options& options, Role role);

}  // namespace palmette::optim
