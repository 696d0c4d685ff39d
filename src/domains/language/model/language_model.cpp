#include "domains/language/model/language_model.h"

#include <ATen/ATen.h>

#include <regex>
#include <set>

#include "core/progress.h"
#include "domains/language/model/mixture.h"
#include "ops/dense/linear.h"
#include "ops/device.h"

namespace palmette::language {

DecoderConfig read_config(io::ModelSource& source) {
  if (!source.find("config.json")) io::require_no_adapter(source);  // An adapter alone has no config.
  const fs::path path = source.get("config.json");
  const io::Json json = io::read_json(path);
  return io::reading(path.string(), [&] { return parse_config(json); });
}

LanguageModel::LanguageModel(io::ModelSource& source, at::Device device, const EventSink& sink)
    : config_(std::make_shared<DecoderConfig>(read_config(source))),
      weights_(source),
      device_(device),
      base_omitted_(weights_.contains(config_->names.blocks + ".0." + config_->names.attention_out + ".weight")),
      head_(head_name(*config_)) {
  tokens_ = stored_name(tokens_name(*config_));
  // A tied file may hold either tensor. If it holds both, both are used, as in transformers.
  if (config_->tied && !weights_.contains(head_)) head_ = tokens_;
  if (config_->tied && !weights_.contains(tokens_)) tokens_ = head_;
  find_stacks();
  verify_all(sink);
  require_all_read(source.name());
}

void LanguageModel::tie_equal_tables() {
  if (!config_->tied || tied()) return;
  for (int64_t row = 0; row < config_->vocabulary; row += kHeadSlice) {
    const auto slice_of = [&](const std::string& name) {
      return weights_.view(name, row, row + kHeadSlice).to(at::kFloat);
    };
    if (!slice_of(head_).equal(slice_of(tokens_))) return;
  }
  parameters_ -= c10::multiply_integers(weights_.shape(std::exchange(head_, tokens_)));
}

void LanguageModel::find_stacks() {
  if (!config_->mixture) return;
  for (TensorSpec spec : tensor_specs(*config_, tied())) {
    if (spec.stacked) spec.stacked->tensor = stored_name(spec.stacked->tensor);
    if (spec.stacked && (config_->mixture->written_stacked || weights_.contains(spec.stacked->tensor)))
      renamed_[spec.name] = spec.stacked->name();
  }
  for (int64_t block = 0; block < config_->layers; ++block) {  // Transformers renames Mixtral's when it stacks them.
    const std::string router = stored_name(module_name(*config_, block, "mlp.gate.weight"));
    if (weights_.contains(router))
      renamed_[module_name(*config_, block, config_->mixture->router) + ".weight"] = router;
  }
}

std::string LanguageModel::stored_name(const std::string& name) const {
  if (const auto found = renamed_.find(name); found != renamed_.end()) return found->second;
  if (!tokens_.empty() && name == tokens_name(*config_)) return tokens_;
  const std::string& base = config_->names.base;
  return base_omitted_ && name.starts_with(base) ? name.substr(base.size()) : name;
}

void LanguageModel::verify_all(const EventSink& sink) {
  const std::vector<TensorSpec> specs = tensor_specs(*config_, tied());
  Progress progress(sink, "checking the weights", static_cast<double>(specs.size()));
  for (TensorSpec spec : specs) {
    if (spec.transposed) std::ranges::reverse(spec.shape);
    weights_.verify(stored_name(spec.name), spec.shape);
    parameters_ += c10::multiply_integers(spec.shape);
    progress.advance();
  }
}

void LanguageModel::require_all_read(const std::string& origin) const {
  std::set<std::string> read;
  for (const TensorSpec& spec : tensor_specs(*config_, tied())) {
    const auto piece = io::TensorPiece::named(stored_name(spec.name));
    read.insert(piece ? piece->tensor : stored_name(spec.name));
  }
  // Older versions of transformers saved these constants, which follow from the config.
  const std::regex constant(R"(\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq|position_ids)$)");
  std::vector<std::string> unread = weights_.weight_names();
  std::erase_if(unread,
                [&](const std::string& name) { return read.contains(name) || std::regex_search(name, constant); });
  if (unread.empty()) return;
  refuse(
      "{} holds the tensor '{}'{}, which its config.json does not call for, so the two describe different models. "
      "Correct the config; or, to drop such tensors, load the model in transformers and call save_pretrained.",
      origin, unread[0], unread.size() > 1 ? fmt::format(" and {} more", unread.size() - 1) : "");
}

// It travels in the narrower of the two types, and never stays a view of the file.
at::Tensor LanguageModel::uploaded(const at::Tensor& stored, at::ScalarType type) const {
  if (ops::traits_of(device_).main_memory || stored.element_size() > static_cast<int64_t>(c10::elementSize(type)))
    return stored.to(device_, type, false, /*copy=*/true);
  return stored.to(device_).to(type);
}

at::Tensor LanguageModel::load(const std::string& name, bool transposed) const {
  const at::Tensor tensor = uploaded(weights_.view(stored_name(name)), at::kFloat);
  return transposed ? ops::row_major(tensor.t()) : tensor;
}

nn::Norm LanguageModel::load_norm(const std::string& module) const {
  return assemble_norm(*config_, module, [this](const std::string& name) { return load(name); });
}

at::Tensor LanguageModel::embed(const at::Tensor& ids, int64_t first_position) const {
  const ModuleNames& n = config_->names;
  at::Tensor x = ops::upload(weights_.gather(tokens_, image_rows_.defined() ? ids.clamp_min(0) : ids), device_);
  if (config_->embedding_scale != 1) x.mul_(config_->embedding_scale);
  if (image_rows_.defined()) {
    const at::Tensor all = ids.flatten().to(device_), places = all.lt(0).nonzero().flatten();
    x.index_copy_(0, places, image_rows_.index_select(0, -1 - all.index_select(0, places)));
  }
  if (!n.project_in.empty()) x = ops::matmul(x, load(n.base + n.project_in + ".weight").t());
  x = x.view({ids.size(0), ids.size(1), -1});
  if (n.positions.empty()) return x;
  const int64_t row = first_position + config_->position_offset;
  return x.add_(
      ops::upload(weights_.view(stored_name(n.base + n.positions + ".weight"), row, row + ids.size(1)), device_));
}

std::vector<io::MatrixName> LanguageModel::block_matrices(int64_t index) const {
  std::vector<io::MatrixName> names;
  for (const LinearSpec& spec : linear_specs(*config_, index)) {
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
  names.push_back(
      {.name = head_, .input_sizes = reads_norm ? load_norm(n.base + n.final_norm).plain().weight : at::Tensor()});
  return names;
}

at::ScalarType LanguageModel::decoding_type() const {
  if (ops::traits_of(device_).main_memory) return at::kFloat;
  const io::MatrixName matrix = block_matrices(0).back();
  const io::PackedFile::Matrix* packed = weights_.find_packed(matrix.name);
  if (packed == nullptr) return weights_.dtype(matrix.name);
  const at::ScalarType stored = packed->panels.parts().values.scalar_type();
  return at::isFloatingType(stored) ? stored : at::kBFloat16;
}

const ops::PanelMatrix* LanguageModel::device_panels(const std::string& name) const {
  const io::PackedFile::Matrix* packed = weights_.find_packed(name);
  return packed != nullptr && ops::DeviceMatrix::takes(packed->panels, device_) ? &packed->panels : nullptr;
}

int64_t LanguageModel::decoding_bytes(const std::string& name) const {
  if (ops::traits_of(device_).main_memory) return weights_.stored_bytes(name);
  if (const ops::PanelMatrix* panels = device_panels(name)) return ops::DeviceMatrix::bytes_of(*panels);
  return c10::multiply_integers(weights_.shape(name)) * static_cast<int64_t>(c10::elementSize(decoding_type()));
}

int64_t LanguageModel::table_bytes() const {
  if (tied() && device_panels(head_) == nullptr) return 0;
  return c10::multiply_integers(weights_.shape(tokens_)) * static_cast<int64_t>(c10::elementSize(decoding_type()));
}

int64_t LanguageModel::block_bytes(int64_t index) const {
  int64_t bytes = 0;
  for (const io::MatrixName& matrix : block_matrices(index)) bytes += decoding_bytes(matrix.name);
  return bytes;
}

nn::Linear LanguageModel::load_linear(const io::MatrixName& matrix, const at::Tensor& bias, Use use) const {
  if (use == Use::kAnything) return {load(matrix.name, matrix.transposed), bias};
  if (ops::traits_of(device_).main_memory) return {weights_.panels(matrix).for_decoding(), bias};
  if (device_panels(matrix.name) != nullptr && weights_.find_packed(matrix.name)->transposed == matrix.transposed)
    return {ops::DeviceMatrix(*device_panels(matrix.name), device_), bias, decoding_type()};
  const at::Tensor weight = uploaded(weights_.view(matrix.name), decoding_type());
  return {matrix.transposed ? weight.t().contiguous() : weight, bias};
}

nn::Linear LanguageModel::load_head() const { return load_linear({head_}, {}, Use::kDecoding); }

Block LanguageModel::load_block(int64_t index, Use use) const {
  const Mixture* mixture = config_->mixture_in(index);
  const bool routes = use == Use::kDecoding && mixture != nullptr && ops::RoutedMatrices::runs_on(device_);
  Block block = assemble_block(
      config_, index, [this](const std::string& name) { return load(name); },
      [&](const std::string& name, const at::Tensor& bias) -> nn::Linear {
        return load_linear({stored_name(name), config_->transposed}, bias, use);
      });
  if (routes) block.routed = routed_layers(block.mlp_layers(), device_);
  return block;
}

LanguageModel::Ending LanguageModel::load_ending() const {
  const ModuleNames& n = config_->names;
  return {n.final_norm.empty() ? std::nullopt : std::optional(load_norm(n.base + n.final_norm)),
          n.project_out.empty() ? at::Tensor() : load(n.base + n.project_out + ".weight"), config_->logit_scale};
}

at::Tensor LanguageModel::Ending::operator()(const at::Tensor& x) const {
  const at::Tensor rows = x.flatten(0, -2), normed = (norm ? (*norm)(rows) : rows) * scale;
  return projection.defined() ? ops::linear(normed, projection, {}) : normed;
}

LanguageModel::Tables LanguageModel::load_tables(const nn::Linear& head) const {
  const ModuleNames& n = config_->names;
  return {
      tied() && head.weight().defined() ? head.weight() : uploaded(weights_.view(tokens_), decoding_type()),
      n.project_in.empty() ? at::Tensor() : load(n.base + n.project_in + ".weight"),
      n.positions.empty() ? at::Tensor() : load(n.base + n.positions + ".weight").slice(0, config_->position_offset),
      config_->embedding_scale};
}

at::Tensor LanguageModel::Tables::operator()(const at::Tensor& ids, const at::Tensor& places) const {
  at::Tensor x = tokens.index_select(0, ids).to(at::kFloat);
  if (scale != 1) x.mul_(scale);
  if (projection.defined()) x = ops::matmul(x, projection.t());
  if (positions.defined()) x.add_(positions.index_select(0, places));
  return x.unsqueeze(1);
}

nn::Linear LanguageModel::load_head_slice(int64_t first_token) const {
  const at::Tensor rows = weights_.view(head_, first_token, first_token + kHeadSlice);
  return {rows.to(device_).to(at::kFloat), {}};
}

}  // namespace palmette::language
