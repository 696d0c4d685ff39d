#include "compress/blocks/foreign_network.h"

#include <ATen/ATen.h>

#include "core/plain_tensors.h"
#include "core/require.h"
#include "ops/precision.h"

namespace palmette::compress {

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
                             .bias_type = layer.bias.defined() ? layer.bias.scalar_type() : at::kFloat});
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
