#include "domains/language/compress/decoder_block.h"

#include <ATen/ATen.h>

namespace palmette::language {
namespace {

/// The stream to which a layer's output is added as it is, or but for the residual scale.
std::optional<size_t> residual_of(const DecoderConfig& c, const LinearSpec& spec) {
  if (!c.norm_first || c.parallel_halves || spec.expert >= 0) return std::nullopt;
  if (spec.input == kAttentionOut && c.names.attention_out_norm.empty()) return kAttentionStream;
  if (spec.input == kMlpOut && c.names.mlp_out_norm.empty()) return kMlpStream;
  return std::nullopt;
}

}  // namespace

std::string kind_of(const LinearSpec& spec) {
  return spec.expert < 0 ? spec.name : "experts" + spec.name.substr(spec.name.rfind('.'));
}

DecoderBlock::DecoderBlock(const LanguageModel& model, int64_t depth, const Plan& plan, WindowStreams& streams,
                           Paths paths)
    : streams_(streams), paths_(std::move(paths)), block_(model.load_block(depth)) {
  index = depth;
  samples = plan.samples;
  held_out = plan.held_out;
  last = plan.last;
  const std::vector<LinearSpec> specs = linear_specs(model.config(), depth);
  for (const size_t i : plan.layers) {
    const LinearSpec& spec = specs[i];
    const std::string name = module_name(model.config(), depth, spec.name);
    const auto type_of = [&](const char* tensor) { return model.weights().dtype(model.stored_name(name + tensor)); };
    layers.push_back({.name = name,
                      .kind = kind_of(spec),
                      .linear = &block_.linears[i],
                      .input = spec.input_number(),
                      .feeds_attention = spec.input == kAttentionIn,
                      .weight_type = type_of(".weight"),
                      .bias_type = spec.biased ? type_of(".bias") : at::kFloat,
                      .routed = spec.expert >= 0,
                      .residual = residual_of(model.config(), spec)});
  }
}

void DecoderBlock::observe(Stream stream, int64_t window, const std::set<size_t>& inputs, const Observer& observer) {
  const size_t deepest = *std::prev(inputs.lower_bound(kAttentionStream));
  block_.observe(streams_.read(paths_(index, stream), window), deepest, [&](size_t input, const at::Tensor& rows) {
    if (inputs.contains(input))
      observer(input, input >= kAttentionStream ? rows / block_.config->residual_scale : rows);
  });
}

void DecoderBlock::advance(Stream stream, const std::function<void()>& tick) {
  streams_.write(paths_(index + 1, stream), [&](int64_t window) {
    at::Tensor y = block_.forward(streams_.read(paths_(index, stream), window));
    tick();
    return y;
  });
}

at::Tensor DecoderBlock::output(int64_t window) {
  return block_.forward(streams_.read(paths_(index, Stream::kPruned), window));
}

at::Tensor DecoderBlock::target(int64_t window) { return streams_.read(paths_(index + 1, Stream::kDense), window); }

void DecoderBlock::train_in(at::ScalarType type) {
  for (nn::Linear& linear : block_.linears) linear.train_in(type);
}

}  // namespace palmette::language
