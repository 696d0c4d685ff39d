#include "models/language_model.h"

#include <ATen/ATen.h>

#include "core/progress.h"

namespace palmette::models {

DecoderConfig read_config(io::ModelSource& source) {
  const fs::path path = source.get("config.json");
  const io::Json json = io::read_json(path);
  return io::reading(path.string(), [&] { return parse_config(json); });
}

std::string module_name(const DecoderConfig& config, int64_t block, const std::string& module) {
  return fmt::format("{}{}.{}.{}", config.names.base, config.names.blocks, block, module);
}

LanguageModel::LanguageModel(io::ModelSource& source, at::Device device, const EventSink& sink)
    : config_(std::make_shared<DecoderConfig>(read_config(source))),
      weights_(source),
      device_(device),
      base_omitted_(weights_.contains(config_->names.blocks + ".0." + config_->names.mlp_out + ".weight")),
      tokens_(stored_name(config_->names.base + config_->names.tokens + ".weight")),
      head_("lm_head.weight") {
  // A tied file may hold either tensor. If it holds both, both are used, as in transformers.
  if (config_->tied && !weights_.contains(head_)) head_ = tokens_;
  if (config_->tied && !weights_.contains(tokens_)) tokens_ = head_;
  verify_all(sink);
}

std::string LanguageModel::stored_name(const std::string& name) const {
  const std::string& base = config_->names.base;
  return base_omitted_ && name.starts_with(base) ? name.substr(base.size()) : name;
}

void LanguageModel::verify(const std::string& name, const std::vector<int64_t>& shape) {
  weights_.verify(stored_name(name), shape);
  parameters_ += c10::multiply_integers(shape);
}

void LanguageModel::verify_norm(const std::string& module, int64_t width) {
  if (config_->affine_norm) verify(module + ".weight", {width});
  if (config_->affine_norm && !config_->rms_norm) verify(module + ".bias", {width});
}

void LanguageModel::verify_all(const EventSink& sink) {
  const DecoderConfig& c = *config_;
  const ModuleNames& n = c.names;
  Progress progress(sink, "checking the weights", static_cast<double>(c.layers));
  verify(tokens_, {c.vocabulary, c.embedding_width});
  if (head_ != tokens_) verify(head_, {c.vocabulary, c.embedding_width});
  if (!n.positions.empty()) verify(n.base + n.positions + ".weight", {c.context + c.position_offset, c.hidden});
  if (!n.final_norm.empty()) verify_norm(n.base + n.final_norm, c.hidden);
  if (!n.project_in.empty()) {
    verify(n.base + n.project_in + ".weight", {c.hidden, c.embedding_width});
    verify(n.base + n.project_out + ".weight", {c.embedding_width, c.hidden});
  }
  for (int64_t i = 0; i < c.layers; ++i) {
    for (const LinearSpec& spec : linear_specs(c)) {
      const std::string module = module_name(c, i, spec.name);
      verify(module + ".weight",
             c.transposed ? std::vector{spec.inputs, spec.outputs} : std::vector{spec.outputs, spec.inputs});
      if (spec.biased) verify(module + ".bias", {spec.outputs});
    }
    for (const std::string& norm : {n.attention_norm, n.mlp_norm}) verify_norm(module_name(c, i, norm), c.hidden);
    progress.advance();
    if (n.query_norm.empty()) continue;
    for (const std::string& norm : {n.query_norm, n.key_norm}) verify_norm(module_name(c, i, norm), c.head_width);
  }
}

at::Tensor LanguageModel::load(const std::string& name, bool transposed) const {
  const at::Tensor tensor = weights_.view(stored_name(name)).to(device_, at::kFloat, false, /*copy=*/true);
  return transposed ? ops::row_major(tensor.t()) : tensor;
}

Norm LanguageModel::load_norm(const std::string& module) const {
  Norm norm{.rms = config_->rms_norm, .epsilon = config_->norm_epsilon};
  if (config_->affine_norm) norm.weight = load(module + ".weight");
  if (config_->affine_norm && !norm.rms) norm.bias = load(module + ".bias");
  return norm;
}

at::Tensor LanguageModel::embed(const at::Tensor& ids, int64_t first_position) const {
  const ModuleNames& n = config_->names;
  at::Tensor x = weights_.gather(tokens_, ids).to(device_);
  if (!n.project_in.empty()) x = ops::matmul(x, load(n.base + n.project_in + ".weight").t());
  x = x.view({ids.size(0), ids.size(1), -1});
  if (n.positions.empty()) return x;
  const int64_t row = first_position + config_->position_offset;
  return x.add_(weights_.view(stored_name(n.base + n.positions + ".weight"), row, row + ids.size(1)).to(device_));
}

std::vector<io::MatrixName> LanguageModel::block_matrices(int64_t index) const {
  std::vector<io::MatrixName> names;
  for (const LinearSpec& spec : linear_specs(*config_)) {
    names.push_back({stored_name(module_name(*config_, index, spec.name) + ".weight"), config_->transposed});
  }
  return names;
}

std::vector<io::MatrixName> LanguageModel::matrices() const {
  const ModuleNames& n = config_->names;
  std::vector<io::MatrixName> names;
  if (head_ != tokens_) names.push_back({tokens_});
  for (int64_t i = 0; i < config_->layers; ++i) std::ranges::move(block_matrices(i), std::back_inserter(names));
  // The last norm's gains single out the output layer's large inputs: in GPT-2, a few are hundreds of times the rest.
  const bool reads_norm = !n.final_norm.empty() && n.project_out.empty();
  names.push_back({.name = head_, .input_sizes = reads_norm ? load_norm(n.base + n.final_norm).weight : at::Tensor()});
  return names;
}

int64_t LanguageModel::decoding_bytes(const std::string& name) const {
  return device_.is_cpu() ? weights_.stored_bytes(name)
                          : c10::multiply_integers(weights_.shape(name)) * int64_t{sizeof(float)};
}

int64_t LanguageModel::block_bytes(int64_t index) const {
  int64_t bytes = 0;
  for (const io::MatrixName& matrix : block_matrices(index)) bytes += decoding_bytes(matrix.name);
  return bytes;
}

Linear LanguageModel::load_linear(const io::MatrixName& matrix, const at::Tensor& bias, Use use) const {
  if (use == Use::kDecoding && device_.is_cpu()) return {weights_.panels(matrix).for_decoding(), bias};
  return {load(matrix.name, matrix.transposed), bias};
}

Linear LanguageModel::load_head() const { return load_linear({head_}, {}, Use::kDecoding); }

Block LanguageModel::load_block(int64_t index, Use use) const {
  const DecoderConfig& c = *config_;
  Block block{.config = config_, .index = index};
  for (const LinearSpec& spec : linear_specs(c)) {
    const std::string module = module_name(c, index, spec.name);
    block.linears.push_back(load_linear({stored_name(module + ".weight"), c.transposed},
                                        spec.biased ? load(module + ".bias") : at::Tensor(), use));
  }
  block.attention_norm = load_norm(module_name(c, index, c.names.attention_norm));
  block.mlp_norm = load_norm(module_name(c, index, c.names.mlp_norm));
  if (!c.names.query_norm.empty()) {
    block.query_norm = load_norm(module_name(c, index, c.names.query_norm));
    block.key_norm = load_norm(module_name(c, index, c.names.key_norm));
  }
  return block;
}

at::Tensor LanguageModel::finish(const at::Tensor& x) const {
  const ModuleNames& n = config_->names;
  const at::Tensor rows = x.flatten(0, -2);
  const at::Tensor normed = n.final_norm.empty() ? rows : load_norm(n.base + n.final_norm)(rows);
  return n.project_out.empty() ? normed : ops::matmul(normed, load(n.base + n.project_out + ".weight").t());
}

Linear LanguageModel::load_head_slice(int64_t first_token) const {
  return {weights_.view(head_, first_token, first_token + kHeadSlice).to(device_, at::kFloat), {}};
}

}  // namespace palmette::models
