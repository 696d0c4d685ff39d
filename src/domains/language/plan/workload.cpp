#include "domains/language/plan/workload.h"

#include <ATen/ATen.h>

#include "domains/language/parallel/slices.h"
#include "optim/engine/optimizer.h"

namespace palmette::language {

namespace {

double real(int64_t count) { return static_cast<double>(count); }

}  // namespace

DecoderConfig with_one_block(DecoderConfig config) {
  config.layers = 1;
  if (config.mixture) config.mixture->dense_blocks.clear();
  return config;
}

Workload::Workload(DecoderConfig shape, bool is_tied, int64_t tokens, const std::string& optimizer,
                   const Options& options, bool in_16_bits)
    : config(std::move(shape)), tied(is_tied), mixed(in_16_bits), window(tokens) {
  constexpr double kFlopsPerCost = 10;  // About that of Muon.
  const DecoderConfig small = with_one_block(config);
  for (const TensorSpec& spec : tensor_specs(small, tied)) {
    const optim::GroupOptimizer rule(optimizer, options, {{spec.name, at::empty(spec.shape, at::kMeta), spec.role}});
    const double count = real(c10::multiply_integers(spec.shape)), cost = rule.costs()[0];
    const bool sliced = !slice_of(small, spec, 0, 2).whole();
    Load& load = loads[spec.layer];
    load.weights += count;
    load.unsliced += sliced ? 0 : count;
    load.hosted += sliced && cost > 0 ? count : 0;
    load.largest = std::max(load.largest, count);
    load.state_bytes += real(rule.routes()[0].state_bytes) + (mixed ? 4 * count : 0);
    load.update_flops += kFlopsPerCost * cost;
  }
  if (config.mixture && !config.mixture->dense_blocks.empty()) scale_to(weight_count(config, tied));
}

double Workload::weights() const {
  double sum = 0;
  for (int layer = 0; layer < layers(); ++layer) sum += loads[kind_of(layer)].weights;
  return sum;
}

double Workload::weights_of(LayerKind kind, int slices) const {
  return loads[kind].unsliced + (loads[kind].weights - loads[kind].unsliced) / slices;
}

double Workload::tied_weights(int slices) const {
  return tied ? real(config.vocabulary * config.embedding_width) / slices : 0;
}

void Workload::scale_to(double count) {
  const double factor = count / weights();
  for (Load& load : loads) {
    for (double* part :
         {&load.weights, &load.unsliced, &load.hosted, &load.largest, &load.state_bytes, &load.update_flops})
      *part *= factor;
  }
}

// These count the tensors that the layers of models/ save.
Workload::Activations Workload::activations(LayerKind kind, int slices, double samples) const {
  const DecoderConfig& c = config;
  const double tokens = samples * real(window), stream = tokens * real(c.hidden);
  const double queries = tokens * real(c.heads * c.head_width) / slices;
  const double keys = tokens * real(c.key_heads * c.head_width) / slices;
  const double dense = real(c.mlp_width) / slices * real(c.joins_gate_and_up ? 3 : std::ssize(c.names.mlp_in) + 1);
  const double inner =
      tokens *
      (c.mixture ? real(c.mixture->chosen) * (4 * real(c.mixture->width) / slices + 2 * real(c.hidden)) : dense);
  const double classes = real(c.vocabulary) / slices, table = classes * real(c.embedding_width);
  const double logits = std::min(tokens * classes, std::max(256 * classes, 0x1p21));
  const double scores =
      c.score_cap > 0 ? 2 * tokens * real(window * c.heads) / slices : 0;  // Only capped ones are kept.
  const double attention = 2 * stream + 2 * queries + 2 * keys + scores,
               normed = c.names.query_norm.empty() ? 0 : queries + keys;
  const double weight = loads[kind].largest / slices;  // Its gradient comes apart from the sum, and it is packed.
  const ByKind<Activations> values = {{{stream, 0, 0, table},
                                       {stream, attention + normed, attention, attention + weight},
                                       {stream, 2 * stream + inner, 2 * stream + inner, stream + inner + weight},
                                       {0, 2 * stream + table, stream + table, 2 * stream + 2 * logits + 2 * table}}};
  const auto& [output, kept, deferred, scratch] = values[kind];
  return {value_bytes() * output, value_bytes() * kept, value_bytes() * deferred, value_bytes() * scratch};
}

std::pair<double, double> Workload::flops(LayerKind kind) const {
  if (kind == kEmbeddingLayer) return {0, 0};
  const double used =
      kind == kMlpLayer && config.mixture ? real(config.mixture->chosen) / real(config.mixture->experts) : 1;
  const double products = 2 * (used * loads[kind].weights + (kind == kHeadLayer ? tied_weights(1) : 0));
  // A query sees half of the window's keys.
  const double mixing = kind == kAttentionLayer ? 2 * real(window * config.heads * config.head_width) : 0;
  return {products, products + mixing};
}

std::vector<double> Workload::seconds_by_layer(const ByKind<LayerTime>& times, bool recomputes) const {
  std::vector<double> seconds(layers());
  for (int layer = 0; layer < layers(); ++layer) {
    const LayerKind kind = kind_of(layer);
    seconds[layer] = times[kind].passes() + (recomputes && in_block(kind) ? times[kind].forward : 0);
  }
  return seconds;
}

ByKind<LayerTime> Workload::times_at(const Rates& rates, int slices, double samples) const {
  ByKind<LayerTime> all;
  for (size_t i = 0; i < all.size(); ++i) {
    const auto kind = static_cast<LayerKind>(i);
    const auto [products, total] = flops(kind);
    const double scale = samples * real(window) / slices / rates.flops;
    const double read = value_bytes() * weights_of(kind, slices) / rates.bytes;
    all[kind] = {
        .forward = scale * total,
        .input_gradient = scale * (2 * total - products),
        .weight_gradient = scale * products + 2 * read,  // It is added to a sum.
        .update =
            4 * read + (2 * loads[kind].state_bytes / rates.bytes + loads[kind].update_flops / rates.flops) / slices};
  }
  return all;
}

}  // namespace palmette::language
