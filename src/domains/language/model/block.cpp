#include "domains/language/model/block.h"

#include <ATen/ATen.h>

#include <c10/core/GradMode.h>
#include "domains/language/model/mixture.h"
#include "ops/device.h"
#include "ops/nn/attention.h"
#include "ops/nn/layers.h"
#include "ops/nn/next_attention.h"
#include "ops/parallel.h"

namespace palmette::language {
namespace {

/// Stores x [batch, positions, heads, width]; returns all that the store holds, in the same layout.
at::Tensor extend(const at::Tensor& store, const TokenPositions& place, const at::Tensor& x) {
  if (place.slots.defined()) return store.index_copy_(2, place.slots, x.transpose(1, 2)).transpose(1, 2);
  store.narrow(2, place.cache->length, x.size(1)).copy_(x.transpose(1, 2));
  return store.narrow(2, 0, place.cache->length + x.size(1)).transpose(1, 2);
}

std::vector<Rotation> rotations_at(const DecoderConfig& config, const at::Tensor& positions) {
  std::vector<Rotation> all;
  all.reserve(config.rotaries.size());
  for (const Rotary& rotary : config.rotaries) all.emplace_back(rotary, positions);
  return all;
}

ops::NextTokens next_tokens(const DecoderConfig& c, int64_t block, const TokenPositions& place) {
  ops::NextTokens next{.positions = place.next_positions,
                       .scale = c.attention_scales[block],
                       .window = c.attention_windows[block],
                       .cap = c.score_cap};
  next.caches.reserve(place.next_of.size());
  for (const Sequences* group : place.next_of) next.caches.push_back({group->keys[block], group->values[block]});
  if (c.rotaries.empty() || c.rotary_of_block[block] < 0) return next;
  const Rotary& rotary = c.rotaries[c.rotary_of_block[block]];
  std::tie(next.frequencies, next.rotary_scale) =
      std::pair(frequencies_on(next.positions.device(), rotary), rotary.scale);
  return next;
}

}  // namespace

std::vector<LinearSpec> linear_specs(const DecoderConfig& c, int64_t block) {
  const std::vector<int64_t> widths = {c.heads * c.head_width, c.key_heads * c.head_width, c.key_heads * c.head_width};
  std::vector<LinearSpec> specs;
  specs.reserve(c.names.attention_in.size());
  for (const std::string& name : c.names.attention_in)
    specs.push_back({name, kAttentionIn, widths[specs.size()], c.hidden, c.attention_in_bias});
  if (specs.size() == 1) specs[0].outputs += 2 * widths[1];
  if (specs.size() == 1 && !c.interleaves_heads) specs[0].parts = widths;
  specs.push_back({c.names.attention_out, kAttentionOut, c.hidden, widths[0], c.attention_out_bias});
  if (const Mixture* mixture = c.mixture_in(block)) {
    for (int64_t expert = 0; expert < mixture->experts; ++expert) {
      const auto name = [&](size_t i) { return fmt::format("{}.{}.{}", mixture->module, expert, mixture->layers[i]); };
      for (const size_t i : {0, 1}) specs.push_back({name(i), kMlpIn, mixture->width, c.hidden, false, {}, expert});
      specs.push_back({name(2), kMlpOut, c.hidden, mixture->width, false, {}, expert});
    }
    return specs;
  }
  for (const std::string& name : c.names.mlp_in) specs.push_back({name, kMlpIn, c.mlp_width, c.hidden, c.mlp_bias});
  if (c.joins_gate_and_up)
    std::tie(specs.back().outputs, specs.back().parts) = std::pair(2 * c.mlp_width, std::vector(2, c.mlp_width));
  specs.push_back({c.names.mlp_out, kMlpOut, c.hidden, c.mlp_width, c.mlp_bias});
  return specs;
}

int64_t block_weights(const DecoderConfig& config) {
  int64_t count = 0;
  for (const LinearSpec& spec : linear_specs(config, config.layers - 1)) count += spec.outputs * spec.inputs;
  return count;
}

int64_t active_block_weights(const DecoderConfig& config) {
  const Mixture* mixture = config.mixture_in(config.layers - 1);
  return block_weights(config) -
         (mixture != nullptr ? 3 * (mixture->experts - mixture->chosen) * mixture->width * config.hidden : 0);
}

ops::Normalised Block::entered(const ResidualStream& stream, const nn::Norm& norm, const nn::Linear& reader) const {
  const at::ScalarType type = reader.input_type(stream.x);
  if (!config->norm_first || config->names.attention_norm.empty()) {
    const at::Tensor sum = stream.sum();
    return {sum, sum.flatten(0, 1).to(type)};
  }
  const auto [sum, normalised] = ops::add_and_normalise(stream.x, stream.delta, norm, type);
  return {sum, normalised.flatten(0, 1)};
}

TokenPositions::TokenPositions(const DecoderConfig& config, int64_t rows, int64_t positions, at::Device device,
                               const Sequences* sequences)
    : batch(rows), cache(sequences) {
  const int64_t first = cache != nullptr ? cache->length : 0;
  if (!config.rotaries.empty())
    rotations = rotations_at(config, at::arange(first, first + positions, at::device(device).dtype(at::kLong)));
}

TokenPositions::TokenPositions(const DecoderConfig& config, const at::Tensor& positions,
                               std::vector<ops::Segment> packed, at::Device device)
    : segments(std::move(packed)) {
  if (!config.rotaries.empty()) rotations = rotations_at(config, ops::upload(positions, device));
}

at::Tensor Block::attend_at(const TokenPositions& place, at::Tensor q, at::Tensor k, at::Tensor v) const {
  if (!place.next_of.empty()) return ops::attend_next(q, k, v, next_tokens(*config, index, place));
  if (!place.rotations.empty() && config->rotary_of_block[index] >= 0) {
    const Rotation& rotate = place.rotations[config->rotary_of_block[index]];
    q = rotate(q);
    k = rotate(k);
  }
  if (place.cache != nullptr) {
    k = extend(place.cache->keys[index], place, k);
    v = extend(place.cache->values[index], place, v);
  }
  const double scale = config->attention_scales[index];
  const int64_t window = config->attention_windows[index];
  return place.segments.all.empty() ? ops::attention(q, k, v, scale, window, config->score_cap)
                                    : ops::packed_attention(q, k, v, place.segments, scale, window, config->score_cap);
}

at::Tensor Block::normalised_heads(const at::Tensor& x, const nn::Norm& norm, int64_t all_heads) const {
  if (!config->norms_all_heads)
    return nn::Norm{forked(norm.weight), forked(norm.bias), norm.rms, norm.epsilon, norm.from_one}(x);
  const at::Tensor rows = x.flatten(1);
  if (!hooks) return norm(rows).view_as(x);
  const at::Tensor squares = hooks->fork(hooks->join(rows.to(at::kFloat).square().sum(1, true)));
  return (rows * at::rsqrt(squares / (all_heads * config->head_width) + norm.epsilon) * norm.weight)
      .to(x.scalar_type())
      .view_as(x);
}

std::vector<at::Tensor> Block::as_heads(std::vector<at::Tensor> qkv) const {
  const DecoderConfig& c = *config;
  for (at::Tensor& part : qkv) part = part.unflatten(1, {-1, c.head_width});
  if (c.interleaves_heads) {
    qkv = qkv[0].unflatten(1, {-1, 3}).unbind(2);
  } else if (qkv.size() == 1) {
    const int64_t keys = qkv[0].size(1) / (c.heads / c.key_heads + 2);  // A slice has only some of the heads.
    qkv = qkv[0].split_with_sizes({qkv[0].size(1) - 2 * keys, keys, keys}, 1);
  }
  if (!c.names.query_norm.empty()) {
    qkv[0] = normalised_heads(qkv[0], query_norm, c.heads);
    qkv[1] = normalised_heads(qkv[1], key_norm, c.key_heads);
  }
  for (at::Tensor& part : qkv) part = c.qkv_limit > 0 ? part.clamp(-c.qkv_limit, c.qkv_limit) : part;
  return qkv;
}

at::Tensor Block::attend(std::vector<at::Tensor> projections, int64_t batch,
                         std::span<const TokenPositions> placements) const {
  const int64_t tokens = projections[0].size(0), positions = tokens / batch;
  std::vector<at::Tensor> qkv = as_heads(std::move(projections));
  for (at::Tensor& part : qkv) part = part.unflatten(0, {batch, positions});
  const at::Tensor &q = qkv[0], &k = qkv[1], &v = qkv[2];
  const auto as_rows = [&](const at::Tensor& mixed) { return mixed.reshape({tokens, -1}); };
  if (placements.empty()) return as_rows(attend_at({*config, batch, positions, q.device()}, q, k, v));
  if (placements.size() == 1) return as_rows(attend_at(placements[0], q, k, v));
  std::vector<int64_t> firsts = {0};
  for (const TokenPositions& place : placements) firsts.push_back(firsts.back() + place.batch);
  std::vector<at::Tensor> parts(placements.size());
  ops::run_side_by_side(std::ssize(parts), q, [&](int64_t i) {
    const auto own = [&](const at::Tensor& x) { return x.slice(0, firsts[i], firsts[i + 1]); };
    parts[i] = attend_at(placements[i], own(q), own(k), own(v));
  });
  return as_rows(at::cat(parts));
}

at::Tensor Block::joined(const nn::Linear& layer, const at::Tensor& input) const {
  if (!hooks) return layer(input);
  const at::Tensor sum = hooks->join(layer.with_bias(input, {}));
  return layer.bias().defined() ? sum.add_(layer.bias()) : sum;
}

ResidualStream Block::written(const at::Tensor& x, at::Tensor delta, const nn::Norm& norm,
                              const nn::Norm& out_norm) const {
  if (out_norm.weight.defined()) delta = out_norm(delta);
  if (config->residual_scale != 1) delta = delta * config->residual_scale;
  if (c10::GradMode::is_enabled()) delta = ops::dropout(delta, config->dropout);
  if (config->norm_first) return {x, delta};
  return {ops::add_and_normalise(x, delta, norm, x.scalar_type()).normalised};
}

ResidualStream Block::after_attention(const ResidualStream& stream, std::span<const TokenPositions> placements,
                                      const Observer& observer) const {
  const auto [x, normalised] = entered(stream, attention_norm, linears[0]);
  const at::Tensor input = forked(normalised);
  if (observer) observer(kAttentionIn, input);
  std::vector<at::Tensor> projections(config->names.attention_in.size());
  for (size_t i = 0; i < projections.size(); ++i) projections[i] = linears[i](input);
  const at::Tensor mixed = attend(std::move(projections), x.size(0), placements);
  if (observer) observer(kAttentionOut, mixed);
  ResidualStream next =
      written(x, joined(linears[config->names.attention_in.size()], mixed), attention_norm, attention_out_norm);
  if (!config->parallel_halves) return next;
  const ResidualStream other = after_mlp({x}, 0, observer);
  return observer ? other : ResidualStream{x, next.delta + other.delta};
}

ResidualStream Block::after_mlp(const ResidualStream& stream, int64_t terms, const Observer& observer) const {
  const DecoderConfig& c = *config;
  const std::span layers = mlp_layers();
  const auto [x, normalised] = entered(stream, mlp_norm, layers[0]);
  const at::Tensor input = forked(normalised);
  if (const Mixture* mixture = c.mixture_in(index)) {
    Routing routing = route(*mixture, c.layers, router, normalised, terms);
    routing.gates = forked(routing.gates);
    const at::Tensor sum = !routed.empty() && routes_each_token(*mixture, input.size(0))
                               ? run_experts(routed, c.activation, input, routing)
                               : run_experts(layers, c.activation, input, routing, observer);
    return observer ? ResidualStream() : written(x, hooks ? hooks->join(sum) : sum, mlp_norm, mlp_out_norm);
  }
  if (observer) observer(kMlpIn, input);
  at::Tensor gate = layers[0](input), up = layers.size() > 2 ? layers[1](input) : at::Tensor();
  if (c.joins_gate_and_up) {
    const std::vector<at::Tensor> both = gate.chunk(2, 1);
    std::tie(gate, up) = std::pair(both[0].contiguous(), both[1].contiguous());
  }
  const at::Tensor inner = ops::activate(gate, c.activation, up);
  if (!observer) return written(x, joined(layers.back(), inner), mlp_norm, mlp_out_norm);
  observer(kMlpOut, inner);
  return {};
}

at::Tensor Block::attention_half(const at::Tensor& x, std::span<const TokenPositions> placements) const {
  return after_attention({x}, placements).sum();
}

at::Tensor Block::mlp_half(const at::Tensor& x, int64_t terms) const {
  return config->parallel_halves ? x.clone() : after_mlp({x}, terms).sum();
}

ResidualStream Block::forward(const ResidualStream& stream, std::span<const TokenPositions> placements) const {
  const ResidualStream half = after_attention(stream, placements);
  return config->parallel_halves ? half : after_mlp(half, placements.empty() ? 0 : placements[0].terms);
}

at::Tensor Block::forward(const at::Tensor& x, std::span<const TokenPositions> placements) const {
  return forward(ResidualStream{x}, placements).sum();
}

void Block::observe(const at::Tensor& x, size_t last, const Observer& observer) const {
  observer(kAttentionStream, x.flatten(0, 1));
  if (last == kAttentionIn) return observer(last, entered({x}, attention_norm, linears[0]).normalised);
  const ResidualStream half = after_attention({x}, {}, observer);
  if (config->parallel_halves || last == kAttentionOut) return;
  const at::Tensor sum = half.sum();
  observer(kMlpStream, sum.flatten(0, 1));
  if (last == kMlpIn) return observer(last, entered({sum}, mlp_norm, mlp_layers()[0]).normalised);
  std::ignore = after_mlp({sum}, 0, observer);
}

}  // namespace palmette::language
