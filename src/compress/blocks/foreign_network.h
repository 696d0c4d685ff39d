// A network that something else runs, and changing its weights so that they can be put back.
#pragma once

#include <memory>

#include "compress/blocks/calibrated_block.h"
#include "compress/blocks/sensitivity.h"
#include "core/file.h"

namespace palmette::compress {

/// A layer to be changed, as views of the network's own tensors.
struct NetworkLayer {
  std::string name;
  at::Tensor weight;  ///< [outputs, inputs...]
  at::Tensor bias;    ///< May be undefined.
  size_t input;       ///< As in BlockLayer.
  bool feeds_attention;
  bool routed;  ///< As in BlockLayer.
  /// For a knapsack, what the layer has observed under the gradients of probing_gradient.
  std::shared_ptr<Observations> seen;

  [[nodiscard]] int64_t inputs() const { return weight[0].numel(); }
  /// Uses up what it has observed. It is empty if the probes have met the layer too seldom.
  [[nodiscard]] Sensitivity sensitivity() const;
};

/// The gradient of a random loss at a network's output. Its square has the mean of the curvature of the KL divergence
/// for `logits` [..., classes], and otherwise that of the squared error.
at::Tensor probing_gradient(const at::Tensor& output, bool logits, uint64_t seed);

/// The sum of the KL divergences of some logits [..., classes] from the dense ones.
double summed_divergence(const at::Tensor& dense, const at::Tensor& logits);

/// The float32 copies that a block multiplies by while it is changed, in the order of its layers.
using WorkingLayers = std::vector<nn::Linear>;

/// A network that the caller runs, such as a PyTorch module.
struct ForeignNetwork {
  /// Opens a block with its layers, which are float32 copies.
  [[nodiscard]] std::shared_ptr<CalibratedBlock> open_block(int64_t index, bool with_dense) const;

  std::vector<std::vector<NetworkLayer>> blocks;  ///< In the order in which they run.
  /// Gives a block with its windows but no `layers`. Blocks are opened in order, and block 0 starts a new pass.
  std::function<std::shared_ptr<CalibratedBlock>(int64_t index, std::shared_ptr<WorkingLayers>, bool with_dense)> open;
  /// Called at the end, while the weights can still be put back, which throwing does.
  std::function<void()> review;
  /// The device of the working layers, the statistics and the solvers. By default it is the weights' device.
  std::optional<at::Device> device;
};

/// Overwrites a network's tensors. Their old values wait on disk.
class NetworkChange {
 public:
  /// Calls `work`, and then the network's review. If either throws, the network is as it was.
  static void make(const ForeignNetwork& network, const std::function<void(NetworkChange&)>& work);

  /// Entries whose float32 value has not changed keep their own precision.
  void overwrite(const at::Tensor& tensor, const at::Tensor& values);
  /// Puts back all that was overwritten.
  void roll_back();

 private:
  File file_ = File::temporary();
  int64_t end_ = 0;
  std::vector<at::Tensor> changed_;
};

}  // namespace palmette::compress
