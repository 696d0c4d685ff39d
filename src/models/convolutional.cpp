#include "models/convolutional.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

namespace palmette::models {
namespace {

at::Tensor activated(const std::string& name, const at::Tensor& z) {
  if (name == "relu") return z.relu();
  if (name == "silu") return at::silu(z);
  return name == "sin" ? z.sin() : z.tanh();
}

class ConvolutionPass final : public ops::RecordedPass {
 public:
  ConvolutionPass(const Architecture& a, const std::vector<PointNetwork::Layer>& layers, const at::Tensor& weights,
                  const at::Tensor& inputs, bool reversible)
      : RecordedPass(weights, reversible) {
    const c10::AutoGradMode record(reversible);
    std::vector<int64_t> sizes;
    for (const PointNetwork::Layer& layer : layers)
      sizes.insert(sizes.end(), {layer.outputs * layer.inputs * layer.places, layer.outputs});
    const std::vector<at::Tensor> parts = weights_.split_with_sizes(sizes);
    at::Tensor z = inputs.select(1, 0).t().reshape({-1, a.inputs, a.image[0], a.image[1]});
    for (size_t i = 0; i + 1 < layers.size(); ++i) {
      const int64_t stride = i == 0 ? 2 : 1;
      const at::Tensor out = at::conv2d(z, parts[2 * i].view({a.width, -1, 3, 3}), parts[2 * i + 1], stride, 1);
      taps_.push_back(
          {layers[i].offset, [z, stride] { return at::im2col(z, {3, 3}, {1, 1}, {1, 1}, {stride, stride}); }, out});
      z = i == 0 ? activated(a.activation, out) : z.add(activated(a.activation, out), block_step(a));
    }
    z = at::adaptive_avg_pool2d(z, {kPooledSide, kPooledSide}).flatten(1);
    const at::Tensor out = at::linear(z, parts[parts.size() - 2].view({a.outputs, -1}), parts.back());
    taps_.push_back({layers.back().offset, [z] { return z.unsqueeze(2); }, out});
    recorded_ = out.t().unsqueeze(1);
    outputs = recorded_.detach();
  }
};

}  // namespace

std::unique_ptr<ops::Pass> run_convolutions(const Architecture& a, const std::vector<PointNetwork::Layer>& layers,
                                            const at::Tensor& weights, const at::Tensor& inputs, bool reversible) {
  return std::make_unique<ConvolutionPass>(a, layers, weights, inputs, reversible);
}

}  // namespace palmette::models
