#include "compress/blocks/foreign_network.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "core/plain_tensors.h"
#include "core/require.h"
#include "ops/precision.h"

namespace palmette::compress {

Sensitivity NetworkLayer::sensitivity() const {
  constexpr int64_t kFewestRows = 16;
  const Observations all = std::exchange(*seen, {});
  if (all.influence.empty() || at::cat(all.influence).numel() < kFewestRows) return {at::empty({0})};
  return all.sensitivity(1, [own = weight](const at::Tensor& indices) {
    return own.index_select(0, indices.to(own.device())).flatten(1).to(indices.device(), at::kFloat);
  });
}

at::Tensor probing_gradient(const at::Tensor& output, bool logits, uint64_t seed) {
  at::Generator random = at::make_generator<at::CPUGeneratorImpl>(seed);
  const at::Tensor noise = at::randn(output.sizes(), random, at::kFloat).to(output.device());
  if (!logits) return noise.to(output.scalar_type());
  // Its covariance is diag(p) - p p^T, which is the Fisher matrix.
  const at::Tensor p = output.to(at::kFloat).softmax(-1), scaled = noise * p.sqrt();
  return (scaled - p * scaled.sum(-1, true)).to(output.scalar_type());
}

double summed_divergence(const at::Tensor& dense, const at::Tensor& logits) {
  const at::Tensor p = dense.to(at::kFloat).log_softmax(-1), q = logits.to(at::kFloat).log_softmax(-1);
  return (p.exp() * (p - q)).where(p > -INFINITY, 0).sum(at::kDouble).item<double>();
}

std::shared_ptr<CalibratedBlock> ForeignNetwork::open_block(int64_t index, bool with_dense) const {
  const auto copied = [&](const at::Tensor& x) {
    const at::Tensor moved = x.to(device.value_or(x.device()));
    return at::empty(x.sizes(), moved.options().dtype(at::kFloat)).copy_(moved);
  };
  const std::vector<NetworkLayer>& layers = blocks[index];
  const auto working = std::make_shared<WorkingLayers>();
  for (const NetworkLayer& layer : layers)
    working->emplace_back(copied(layer.weight).flatten(1).detach(),
                          layer.bias.defined() ? copied(layer.bias) : at::Tensor());
  std::shared_ptr<CalibratedBlock> block = open(index, working, with_dense);
  block->index = index;
  block->last = index + 1 == std::ssize(blocks);
  for (size_t i = 0; i < layers.size(); ++i) {
    const NetworkLayer& layer = layers[i];
    block->layers.push_back({.name = layer.name,
                             .linear = &(*working)[i],
                             .input = layer.input,
                             .feeds_attention = layer.feeds_attention,
                             .weight_type = layer.weight.scalar_type(),
                             .bias_type = layer.bias.defined() ? layer.bias.scalar_type() : at::kFloat,
                             .routed = layer.routed});
  }
  return block;
}

void NetworkChange::make(const ForeignNetwork& network, const std::function<void(NetworkChange&)>& work) {
  const PlainTensors plain;
  const ops::FullPrecision precision;
  int64_t bytes = 0;
  for (const std::vector<NetworkLayer>& block : network.blocks) {
    for (const NetworkLayer& layer : block) {
      for (const auto& [tensor, name] : {std::pair(layer.weight, "weight"), std::pair(layer.bias, "bias")}) {
        if (!tensor.defined()) continue;
        require(tensor.abs().amax().isfinite().item<bool>(), "the {} of {} holds NaN or infinity", name, layer.name);
        bytes += static_cast<int64_t>(tensor.nbytes());
      }
    }
  }
  NetworkChange change;
  require_space(change.file_.path().parent_path(), bytes, "a copy of the dense weights (TMPDIR names the folder)");
  try {
    work(change);
    network.review();
  } catch (...) {
    change.roll_back();
    throw;
  }
}

void NetworkChange::overwrite(const at::Tensor& tensor, const at::Tensor& values) {
  const at::Tensor old = tensor.cpu().contiguous(), shaped = values.view(tensor.sizes()).to(tensor.device());
  file_.write(end_, old.const_data_ptr(), static_cast<int64_t>(old.nbytes()));
  end_ += static_cast<int64_t>(old.nbytes());
  changed_.push_back(tensor);
  const bool wide = tensor.scalar_type() == at::kDouble;
  tensor.copy_(wide ? at::where((tensor.to(at::kFloat) == shaped) & (shaped != 0), tensor, shaped) : shaped);
}

void NetworkChange::roll_back() {
  for (; !changed_.empty(); changed_.pop_back()) {
    const at::Tensor old = at::empty(changed_.back().sizes(), changed_.back().scalar_type());
    file_.read(end_ -= static_cast<int64_t>(old.nbytes()), old.data_ptr(), static_cast<int64_t>(old.nbytes()));
    changed_.back().copy_(old);
  }
}

}  // namespace palmette::compress
