#include "domains/language/text/pass_memory.h"

#include "core/device.h"
#include "core/text.h"
#include "domains/language/model/fresh.h"
#include "domains/language/plan/workload.h"
#include "ops/device.h"

namespace palmette::language {
namespace {

/// The most bytes that the activations of so many tokens take. A block that is recomputed keeps only its input.
double activation_bytes(const Workload& workload, const TaskSetup& setup, double tokens) {
  // How a model is cut is settled later, so its figure is the least that any stage needs.
  const int slices = std::max(1, parsed_as<int>(setup.value_of("parallel.tensor")).value_or(1));
  const auto blocks = setup.cut ? 1 : static_cast<double>(workload.config.layers);
  const auto of = [&](LayerKind kind) {
    return workload.activations(kind, slices, tokens / static_cast<double>(workload.window));
  };
  const auto attention = of(kAttentionLayer), mlp = of(kMlpLayer), head = of(kHeadLayer);
  const double block = attention.kept + mlp.kept;
  return (setup.recompute ? blocks * mlp.output + block : blocks * block) +
         std::max({attention.scratch, mlp.scratch, setup.cut ? 0 : head.kept + head.scratch});
}

}  // namespace

int64_t samples_in_pass(const TaskSetup& setup, int64_t usual) {
  const int64_t chosen = setup.cut ? 1 : usual;
  return std::clamp<int64_t>(setup.batch, 1, setup.micro_batch > 0 ? setup.micro_batch : chosen);
}

void require_pass_fits(const Blueprint& blueprint, const TaskSetup& setup, const PassLoad& load, double other_weights) {
  double resting = 0;  // The parts of a model that is cut check their own weights.
  if (!setup.cut) {
    double weights = other_weights / 3;  // They have no gradients or moments.
    for (const TensorSpec& spec : tensor_specs(blueprint.config, blueprint.tied))
      weights += blueprint.load_of(spec.part, c10::multiply_integers(spec.shape));
    resting = require_training_memory(weights, setup.sharded, setup.device);
    if (ops::traits_of(setup.device).queued) resting += sizeof(float) * weights;  // A graph has gradients of its own.
  }
  if (blueprint.keeps_zeros && !setup.cut) {  // Each layer keeps its adapted matrix and its mask for the backward pass.
    const int64_t blocks = setup.recompute ? 1 : blueprint.config.layers;
    resting += 5 * static_cast<double>(blocks * block_weights(blueprint.config));
  }
  const Workload workload(text_only(blueprint.config), blueprint.tied, std::llround(std::max(1.0, load.most_tokens)),
                          "sgd", Options("sgd"));
  // A GPU keeps most activations in the products' type.
  const double narrowing = !ops::traits_of(setup.device).main_memory && setup.product_type == at::kBFloat16 ? 0.6 : 1;
  const auto bytes_for = [&](int64_t samples) {
    const auto count = static_cast<double>(samples);
    return narrowing * activation_bytes(workload, setup, load.most_tokens + (count - 1) * load.tokens) +
           count * load.sample_bytes;
  };
  const auto available = static_cast<double>(available_memory(setup.device));
  const auto fits = [&](int64_t samples) { return resting + bytes_for(samples) <= available; };
  if (fits(load.samples)) return;
  int64_t fewer = load.samples / 2;
  while (fewer > 0 && !fits(fewer)) fewer /= 2;
  const int64_t shown = fewer > 0 ? load.samples : 1;
  refuse(
      "a pass of {} sample{} of up to {:.0f} tokens takes about {:.3g} GB beside the model's {:.3g} GB, and {:.3g} GB "
      "are free. {}{}.",
      shown, shown == 1 ? "" : "s", load.most_tokens, 1e-9 * bytes_for(shown), 1e-9 * resting, 1e-9 * available,
      fewer > 0 ? fmt::format("Lower train.micro_batch to {}, which changes only the rounding", fewer) : load.shorter,
      setup.recompute || setup.cut ? "" : ", or try train.recompute = true");
}

}  // namespace palmette::language
