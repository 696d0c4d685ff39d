#include "domains/language/model/network.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "ops/dense/linear.h"
#include "ops/device.h"
#include "ops/nn/cross_entropy.h"
#include "ops/nn/recompute.h"
#include "ops/sparse/masks.h"

namespace palmette::language {

Blueprint zeros_like(const Blueprint& blueprint) {
  Blueprint zeros = blueprint;
  zeros.make = [blueprint](const TensorSpec& spec) {
    return blueprint.rate_of(spec.part) > 0 ? at::zeros(spec.shape, at::kFloat) : blueprint.make(spec);
  };
  return zeros;
}

Blueprint frozen(Blueprint blueprint) {
  blueprint.rates = {{Part::kLanguage, 0}, {Part::kVision, 0}, {Part::kConnector, 0}};
  return blueprint;
}

Blueprint shapes_like(Blueprint blueprint) {
  blueprint.make = [](const TensorSpec& spec) { return at::empty(spec.shape, at::kMeta); };
  return blueprint;
}

at::Tensor attended(const Block& block, const at::Tensor& x, const Network::Batch& batch) {
  const at::Tensor all = block.attention_half(x, {&batch.place, 1});
  const bool narrows = batch.scored.defined() && block.index + 1 == block.config->layers;
  return narrows ? all.squeeze(0).index_select(0, batch.scored).unsqueeze(0) : all;
}

Network::Network(const Blueprint& blueprint, Passes passes)
    : config_(std::make_shared<DecoderConfig>(blueprint.config)),
      tied_(blueprint.tied),
      stored_type_(blueprint.stored_type),
      passes_(std::move(passes)) {
  for (const TensorSpec& spec : tensor_specs(*config_, tied_)) {
    at::Tensor& value = tensors_[spec.name] = blueprint.make(spec);
    if (!value.defined()) continue;
    value = value.to(passes_.device);
    if (const double rate = blueprint.rate_of(spec.part); rate > 0)
      parameters_.push_back(
          {.name = spec.name, .value = value.requires_grad_(), .role = spec.role, .rate_scale = rate});
  }
  if (config_->vision)
    tower_.emplace(
        config_->vision, [this](const std::string& name) { return tensor(name); }, passes_.type, passes_.recompute);
  for (int64_t i = 0; i < config_->layers; ++i) {
    std::vector<at::Tensor>& own = block_parameters_.emplace_back();
    const auto noted = [&](const std::string& name) { return noted_if_trained(tensor(name), own); };
    blocks_.push_back(assemble_block(config_, i, noted, [&](const std::string& name, const at::Tensor& bias) {
      const at::Tensor weight = noted(name);
      nn::Linear linear(weight, bias);
      linear.train_in(passes_.type);
      if (!tensors_.contains(adapter_name(name, 'A'))) return linear;
      const at::Tensor down = noted(adapter_name(name, 'A'));
      linear.adapt(
          down, noted(adapter_name(name, 'B')), config_->adapters.scale,
          blueprint.keeps_zeros && weight.defined() && !weight.is_meta() && ops::is_pruned(weight, ops::kBeyondChance),
          config_->adapters.dropout);
      return linear;
    }));
    blocks_.back().hooks = passes_.hooks;
  }
}

Network Network::snapshot() const {
  Blueprint same{*config_, tied_, [this](const TensorSpec& spec) {
                   const at::Tensor& value = tensor(spec.name);
                   return value.requires_grad() ? value.detach().clone() : value;
                 }};
  same.config.adapters = {};
  return {frozen(same), {.type = passes_.type, .device = passes_.device}};
}

std::vector<std::vector<size_t>> Network::blocks() const {
  std::vector<std::vector<size_t>> all;
  for (const std::vector<at::Tensor>& own : block_parameters_) {
    std::vector<size_t>& numbers = all.emplace_back();
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (std::ranges::any_of(own, [&](const at::Tensor& x) { return x.is_same(parameters_[i].value); }))
        numbers.push_back(i);
    }
  }
  return all;
}

std::vector<Block> Network::copies_of_blocks() const {
  std::vector<Block> copies = blocks_;
  for (Block& block : copies) {
    for (nn::Linear& linear : block.linears) linear = linear.for_decoding();
  }
  return copies;
}

const at::Tensor& Network::weight_of(const std::string& module) const {
  return tensors_.at(config_->names.base + module + ".weight");
}

at::ScalarType Network::product_type() const { return c10::GradMode::is_enabled() ? passes_.type : at::kFloat; }

Network::Batch Network::batch_of(const at::Tensor& ids, const at::Tensor& targets) const {
  return {ops::upload(ids, passes_.device),
          ops::upload(targets, passes_.device),
          {*config_, ids.size(0), ids.size(1), passes_.device}};
}

Network::Batch Network::batch_of(const PackedBatch& packed) const {
  const auto placed = [&](const at::Tensor& x) { return ops::upload(x, passes_.device); };
  const at::Tensor ids = at::tensor(packed.ids), positions = placed(at::tensor(packed.positions));
  TokenPositions place(*config_, positions, packed.segments, passes_.device);
  place.terms = std::ssize(packed.targets);
  return {placed(ids.clamp_min(0).unsqueeze(0)),
          placed(at::tensor(packed.targets, at::kLong)),
          place,
          positions,
          placed(at::tensor(packed.scored, at::kLong)),
          placed(ids.lt(0).nonzero().flatten()),
          packed.images};
}

at::Tensor Network::embed(const Batch& batch) const {
  const at::Tensor& ids = batch.ids;
  const ModuleNames& n = config_->names;
  const at::Tensor& table = weight_of(n.tokens);
  at::Tensor x;
  if (const auto& hooks = passes_.hooks) {
    const at::Tensor own = ids.flatten() - hooks->tokens.first, places = own.clamp(0, table.size(0) - 1);
    x = hooks->join(at::embedding(table, places) * (own == places).unsqueeze(1));
  } else {
    x = at::embedding(table, ids.flatten());
  }
  if (config_->embedding_scale != 1) x = x * config_->embedding_scale;
  if (!n.project_in.empty()) x = ops::linear(x, weight_of(n.project_in), {}, product_type());
  if (tower_ && batch.image_places.defined() && batch.image_places.numel() > 0)
    x = x.index_copy(0, batch.image_places, tower_->tokens(ops::upload(batch.images(), passes_.device)));
  x = x.view({ids.size(0), ids.size(1), -1});
  if (n.positions.empty()) return x;
  const at::Tensor places = weight_of(n.positions).slice(0, config_->position_offset);
  return x + (batch.positions.defined() ? at::embedding(places, batch.positions) : places.narrow(0, 0, ids.size(1)));
}

at::Tensor Network::head_input(const at::Tensor& stream) const {
  const ModuleNames& n = config_->names;
  at::Tensor x = stream.flatten(0, 1);
  if (!n.final_norm.empty())
    x = assemble_norm(*config_, n.base + n.final_norm,
                      [this](const std::string& name) { return tensors_.at(name); })(x);
  if (config_->logit_scale != 1) x = x * config_->logit_scale;
  return n.project_out.empty() ? x : ops::linear(x, weight_of(n.project_out), {}, product_type());
}

const at::Tensor& Network::head() const {
  return tied_ ? weight_of(config_->names.tokens) : tensors_.at(head_name(*config_));
}

at::Tensor Network::head_loss(const at::Tensor& stream, const at::Tensor& targets, const ops::Teacher& teacher) const {
  const auto& hooks = passes_.hooks;
  const at::Tensor x = head_input(stream);
  return ops::cross_entropy(hooks ? hooks->fork(x) : x, head(), targets.flatten(), product_type(),
                            hooks ? hooks->tokens : ops::ClassShare(), teacher, config_->logit_cap);
}

at::Tensor Network::token_losses(const Batch& batch, double temperature) const {
  const auto& hooks = passes_.hooks;
  const at::Tensor x = head_input(last_stream(batch)) / temperature;
  return ops::token_losses(hooks ? hooks->fork(x) : x, head(), batch.targets.flatten(), product_type(),
                           hooks ? hooks->tokens : ops::ClassShare(), config_->logit_cap / temperature);
}

at::Tensor Network::run_layer(int layer, const at::Tensor& x, const Batch& batch) const {
  const LayerKind kind = kind_of_layer(*config_, layer);
  if (kind == kEmbeddingLayer) return embed(batch);
  if (kind == kHeadLayer) return head_loss(x, batch.targets);
  const Block block = blocks_[(layer - 1) / 2];  // Without gradients, the copy takes its packed weights with it.
  return kind == kAttentionLayer ? attended(block, x, batch) : block.mlp_half(x, batch.place.terms);
}

at::Tensor Network::last_stream(const Batch& batch) const {
  at::Tensor x = embed(batch);
  if (c10::GradMode::is_enabled() && !on_block && !passes_.recompute) {
    ResidualStream stream{x};
    for (const Block& block : std::span(blocks_).first(blocks_.size() - 1))
      stream = block.forward(stream, {&batch.place, 1});
    return blocks_.back().mlp_half(attended(blocks_.back(), stream.sum(), batch), batch.place.terms);
  }
  for (const Block& block : blocks_) {
    if (!c10::GradMode::is_enabled()) {
      const Block copy = block;  // NOLINT(performance-unnecessary-copy-initialization): it takes the packed weights.
      x = copy.mlp_half(attended(copy, x, batch));
      continue;
    }
    const auto forward = [&block, own = Batch{.place = batch.place, .scored = batch.scored}](const at::Tensor& input) {
      return block.mlp_half(attended(block, input, own), own.place.terms);
    };
    if (on_block) on_block(block.index);
    x = passes_.recompute ? ops::recomputed(forward, x, block_parameters_[block.index]) : forward(x);
    if (on_block && x.requires_grad())
      x.register_hook([this, index = block.index](const at::Tensor&) { on_block(index); });
  }
  return x;
}

at::Tensor Network::loss(const at::Tensor& ids, const at::Tensor& targets, const Network* teacher,
                         double taught) const {
  ops::Teacher soft_targets;
  if (teacher != nullptr)
    soft_targets = {teacher->head_input(teacher->last_stream(teacher->batch_of(ids, targets))), teacher->head(),
                    taught};
  const Batch batch = batch_of(ids, targets);
  return head_loss(last_stream(batch), batch.targets, soft_targets);
}

bool Network::in_block(size_t parameter) const {
  const auto reads = [&](const nn::Linear& linear) { return linear.weight().is_same(parameters_[parameter].value); };
  return std::ranges::any_of(blocks_, [&](const Block& block) { return std::ranges::any_of(block.linears, reads); });
}

void Network::keep_only(size_t parameter, const at::Tensor& mask, const at::Tensor& values) {
  for (Block& block : blocks_) {
    for (nn::Linear& linear : block.linears) {
      if (!linear.weight().is_same(parameters_[parameter].value)) continue;
      const auto recomputed = std::ranges::find_if(block_parameters_[block.index],
                                                   [&](const at::Tensor& x) { return x.is_same(linear.trained()); });
      linear.keep_only(mask, values);
      *recomputed = linear.trained();
    }
  }
}

at::Tensor Network::merged(const std::string& name) const {
  const c10::NoGradGuard no_grad;
  for (const Block& block : blocks_) {
    for (const nn::Linear& linear : block.linears) {
      if (linear.weight().is_same(tensor(name))) return linear.merged_weight().detach();
    }
  }
  return tensor(name).detach();
}

std::map<std::string, at::Tensor> Network::stored_tensors() const {
  std::map<std::string, at::Tensor> stored;
  FileTensors files(*config_, stored_type_);
  for (const TensorSpec& spec : tensor_specs(*config_, tied_)) {
    if (spec.part == Part::kAdapter) continue;
    if (const auto whole = files.add(spec, merged(spec.name))) stored.insert(*whole);
  }
  return stored;
}

}  // namespace palmette::language
