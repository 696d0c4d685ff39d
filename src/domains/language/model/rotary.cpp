#include "domains/language/model/rotary.h"

#include <ATen/ATen.h>

#include <cfloat>
#include <map>
#include <mutex>
#include <numbers>

#include "ops/device.h"

namespace palmette::language {
namespace {

using io::Json;
using io::value_or;

constexpr double kTurn = 2 * std::numbers::pi;

double positive(const Json& json, const std::string& key, double fallback = 0) {
  const double value = value_or(json, key, fallback);
  require(value > 0, "the RoPE setting '{}' must be a positive number", key);
  return value;
}

double yarn_scale(const Json& rope, double factor) {
  const auto growth = [factor](double weight) { return factor > 1 ? 1 + 0.1 * weight * std::log(factor) : 1; };
  const double numerator = value_or(rope, "mscale", 0.0);
  const double denominator = value_or(rope, "mscale_all_dim", 0.0);
  return value_or(rope, "attention_factor",
                  numerator != 0 && denominator != 0 ? growth(numerator) / growth(denominator) : growth(1));
}

/// YaRN slows pair i by a share that ramps between the pairs that turn beta_fast and beta_slow times in the context.
double yarn_share(const Json& rope, double theta, double context, double width, double pair) {
  const auto pair_turning = [&](double turns) {
    return width * std::log(context / (kTurn * turns)) / (2 * std::log(theta));
  };
  double low = pair_turning(positive(rope, "beta_fast", 32));
  double high = pair_turning(positive(rope, "beta_slow", 1));
  if (value_or(rope, "truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, width - 1);
  return std::clamp((pair - low) / (high == low ? 1e-3 : high - low), 0.0, 1.0);
}

double llama3_share(const Json& rope, double context, double frequency) {
  const double low = positive(rope, "low_freq_factor");
  return 1 - std::clamp((context * frequency / kTurn - low) / (positive(rope, "high_freq_factor") - low), 0.0, 1.0);
}

}  // namespace

void add_rotary(const Json& json, DecoderConfig& config, RotaryReading reading) {
  const Json& rope = io::member(json, io::member(json, "rope_scaling").empty() ? "rope_parameters" : "rope_scaling");
  const double theta = positive(rope, "rope_theta", value_or(json, "rope_theta", 10000.0));
  auto type = value_or(rope, "rope_type", value_or<std::string>(rope, "type", "default"));
  if (reading.yarn_is_longrope && (type == "yarn" || type == "su")) type = "longrope";
  require(type == "default" || type == "linear" || type == "llama3" || type == "yarn" || type == "longrope",
          "the RoPE type '{}' is not supported; default, linear, llama3, yarn and longrope are", type);
  const double part = value_or(rope, "partial_rotary_factor", value_or(json, "partial_rotary_factor", 1.0));
  require(part == 1 || (reading.turns_a_part && part > 0 && part < 1),
          "'partial_rotary_factor' is {}, which is not supported", part);
  const auto channels = static_cast<int64_t>(part * static_cast<double>(config.head_width));
  require(channels % 2 == 0 && channels > 0, "RoPE needs an even head width, not {}", channels);

  const auto context = static_cast<double>(config.context), width = static_cast<double>(channels);
  const double trained =
      positive(json, "original_max_position_embeddings", positive(rope, "original_max_position_embeddings", context));
  const double factor =
      type == "default" ? 1 : positive(rope, "factor", type == "yarn" || type == "longrope" ? context / trained : 0);
  Rotary& rotary = config.rotaries.emplace_back();
  for (int64_t i = 0; i < channels / 2; ++i) {
    const auto pair = static_cast<double>(i);
    const double frequency = std::pow(theta, -2 * pair / width);
    double slowed = 1;  // The share of the frequency that is divided by the factor.
    if (type == "yarn") slowed = yarn_share(rope, theta, trained, width, pair);
    if (type == "llama3") slowed = llama3_share(rope, trained, frequency);
    const double own_factor = type == "longrope" ? rope.at("short_factor").at(i).get<double>() : factor;
    const double scaled = frequency * (1 - slowed + slowed / own_factor);
    require(std::abs(scaled) < FLT_MAX, "the RoPE settings give a frequency that is not finite");
    rotary.frequencies.push_back(static_cast<float>(scaled));
  }
  if (type == "yarn") rotary.scale = yarn_scale(rope, factor);
  if (type == "longrope") {
    rotary.scale =
        value_or(rope, "attention_factor", factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(trained)) : 1);
    config.context = std::llround(std::clamp(trained, 1.0, context));
  }
  config.rotary_of_block.assign(config.layers, static_cast<int>(config.rotaries.size()) - 1);
}

// A process sees few sets of frequencies, so it keeps each, and no pass uploads them again.
at::Tensor frequencies_on(at::Device device, const Rotary& rotary) {
  static std::mutex mutex;
  static std::map<std::vector<float>, at::Tensor> known;
  const std::scoped_lock lock(mutex);
  at::Tensor& frequencies = known[rotary.frequencies];
  if (!frequencies.defined()) frequencies = at::tensor(rotary.frequencies);
  return ops::resident(frequencies, device);
}

Rotation::Rotation(const Rotary& rotary, const at::Tensor& positions) {
  const at::Tensor angles =
      at::outer(positions.to(at::kFloat), frequencies_on(positions.device(), rotary)).unsqueeze(1);
  const at::Tensor sine = angles.sin() * rotary.scale;
  cosine_ = (angles.cos() * rotary.scale).repeat({1, 1, 2});
  signed_sine_ = at::cat({-sine, sine}, -1);
}

at::Tensor Rotation::operator()(const at::Tensor& x) const {
  const int64_t turned = cosine_.size(-1);
  if (turned == x.size(-1)) return ops::rotate(x, cosine_, signed_sine_);
  return at::cat({ops::rotate(x.slice(-1, 0, turned).contiguous(), cosine_, signed_sine_), x.slice(-1, turned)}, -1);
}

}  // namespace palmette::language
