#include "domains/language/plan/profile.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/GradMode.h>

#include "core/progress.h"
#include "domains/language/model/network.h"
#include "ops/dense/linear.h"
#include "ops/device.h"
#include "ops/nn/split_backward.h"
#include "ops/parallel.h"
#include "optim/engine/clip.h"
#include "optim/engine/optimizer.h"

namespace palmette::language {
namespace {

constexpr int64_t kMostClasses = 8192;  // More take time in proportion.

at::Tensor noise(at::IntArrayRef shape) {
  return at::empty(shape).uniform_(-0.03, 0.03, at::detail::createCPUGenerator(1));
}

/// As narrow as a slice.
Network small_network(const Workload& workload, int slices, const Trial& trial) {
  DecoderConfig config = workload.config;
  config.layers = std::min(config.layers, trial.blocks);
  for (int64_t* size : {&config.heads, &config.key_heads, &config.mlp_width, &config.vocabulary})
    *size = ops::divide_up(*size, slices);
  if (config.mixture) config.mixture->width = ops::divide_up(config.mixture->width, slices);
  config.vocabulary = std::min(config.vocabulary, kMostClasses);
  const auto make = [](const TensorSpec& spec) { return noise(spec.shape) + (spec.role == Role::kVector ? 1 : 0); };
  return {{config, workload.tied, make}, {.type = trial.type, .device = trial.device}};
}

double growth_of(int layer, const Workload& workload, int slices) {
  const double classes = static_cast<double>(workload.config.vocabulary) / slices;
  return layer == kEmbeddingLayer || layer == kHeadLayer ? std::max(1.0, classes / kMostClasses) : 1;
}

/// `round` calls its argument at the end of each thing to time. Returns [rounds, things], without a first round.
at::Tensor laps_of(const Trial& trial, const std::function<void(const std::function<void()>&)>& round) {
  std::vector<at::Tensor> rounds;
  for (const Stopwatch total; rounds.size() < 3 || (total.seconds() < trial.seconds && rounds.size() < 200);) {
    std::vector<double> laps;
    Stopwatch clock;
    round([&] {
      ops::synchronize(trial.device);
      laps.push_back(clock.lap());
    });
    rounds.push_back(at::tensor(laps, at::kDouble));
  }
  return at::stack(rounds).slice(0, 1);
}

}  // namespace

ByKind<LayerTime> time_passes(const Workload& workload, const Trial& trial) {
  const c10::AutoGradMode record(true);
  const Network network = small_network(workload, trial.slices, trial);
  const at::Tensor ids =
      at::arange(trial.samples * workload.window).view({trial.samples, -1}) % network.config().vocabulary;
  const Network::Batch batch = network.batch_of(ids, ids);
  const int layers = layer_count(network.config());
  const at::Tensor laps = laps_of(trial, [&](const std::function<void()>& lap) {
    std::vector<at::Tensor> inputs(layers + 1), outputs(layers);
    for (int layer = 0; layer < layers; ++layer) {
      outputs[layer] = network.run_layer(layer, inputs[layer], batch);
      inputs[layer + 1] = outputs[layer].detach().requires_grad_();
      lap();
    }
    for (int layer = layers - 1; layer >= 0; --layer) {
      const at::Tensor seed = layer + 1 < layers ? inputs[layer + 1].grad() : at::ones_like(outputs[layer]);
      const auto finish = ops::backward_to_inputs({outputs[layer]}, {seed}, {inputs[layer]});
      lap();
      finish();
      lap();
    }
  });
  const at::Tensor means = laps.mean(0);  // A step adds up many, the slow ones too.
  ByKind<LayerTime> times;
  for (int layer = 0; layer < layers; ++layer) {
    const LayerKind kind = kind_of_layer(network.config(), layer);
    const double weight =
        in_block(kind) ? 1 / static_cast<double>(network.config().layers) : growth_of(kind, workload, trial.slices);
    const int back = 3 * layers - 2 * (layer + 1);
    times[kind].forward += weight * means[layer].item<double>();
    times[kind].input_gradient += weight * means[back].item<double>();
    times[kind].weight_gradient += weight * means[back + 1].item<double>();
  }
  return times;
}

std::vector<double> flattened(const ByKind<LayerTime>& times) {
  std::vector<double> all;
  for (const LayerTime& time : times) all.insert(all.end(), {time.forward, time.input_gradient, time.weight_gradient});
  return all;
}

ByKind<LayerTime> unflattened(const double* seconds) {
  ByKind<LayerTime> times;
  for (size_t i = 0; i < times.size(); ++i) times[i] = {seconds[3 * i], seconds[3 * i + 1], seconds[3 * i + 2]};
  return times;
}

ByKind<double> time_updates(const Workload& workload, const std::string& optimizer, const Options& options,
                            const Trial& trial) {
  const Network network = small_network(workload, 1, trial);
  const std::vector<TensorSpec> specs = tensor_specs(network.config(), workload.tied);
  ByKind<std::vector<Parameter>> parameters;
  ByKind<optim::Tensors> weights, gradients;
  for (size_t i = 0; i < specs.size(); ++i) {
    const Parameter& p = parameters[specs[i].layer].emplace_back(network.parameters()[i]);
    weights[specs[i].layer].push_back(p.value);
    gradients[specs[i].layer].push_back(p.value.mutable_grad() = noise(specs[i].shape).to(trial.device));
  }
  std::deque<optim::GroupOptimizer> rules;
  for (const std::vector<Parameter>& own : parameters) rules.emplace_back(optimizer, options, own);
  const at::Tensor means = laps_of(trial, [&](const std::function<void()>& lap) {
                             for (int layer = 0; layer < kLayerKinds; ++layer) {
                               optim::average_and_clip(weights[layer], 1, 1);
                               rules[layer].step(gradients[layer], 1e-3);
                               lap();
                             }
                           }).mean(0);
  ByKind<double> times{};
  for (int layer = 0; layer < kLayerKinds; ++layer)
    times[layer] = growth_of(layer, workload, 1) * means[layer].item<double>();
  return times;
}

Rates time_device(const Trial& trial) {
  constexpr int64_t kSide = 1024, kLength = 1 << 23;
  const at::Tensor matrix = noise({kSide, kSide}).to(trial.device), vector = at::ones({2, kLength}, trial.device);
  const at::Tensor usual = laps_of(trial, [&](const std::function<void()>& lap) {
                             std::ignore = ops::linear(matrix, matrix, {}, trial.type);
                             lap();
                             vector[0].add_(vector[1]);
                             lap();
                           }).quantile(0.5, 0);
  return {2.0 * kSide * kSide * kSide / usual[0].item<double>(), 12.0 * kLength / usual[1].item<double>()};
}

}  // namespace palmette::language
