// Networks with derivatives by their inputs. A tensor of jets is [features, channels, points].
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <numeric>
#include <set>
#include <vector>

#include "backend/cpu/jets.h"

namespace palmette::ops {

using kernels::JetOp;
using kernels::kJetBlock;
using kernels::kMostDegree;
using kernels::kMostOrder;

inline constexpr int kMostCoordinates = 11;

/// How often each coordinate is differentiated by.
using Derivative = std::array<int, kMostCoordinates>;
/// A factor for each coordinate.
using Trace = std::array<double, kMostCoordinates>;

inline int order_of(const Derivative& d) { return std::accumulate(d.begin(), d.end(), 0); }

/// The channels that some derivatives need: themselves and all below them. The first is the value.
class Jet {
 public:
  explicit Jet(const std::set<Derivative>& wanted = {});
  /// Returns a jet whose one channel of order 2 holds the sum of weights[i] times the second derivative by coordinate
  /// i. That channel is known by the first of those derivatives, whose weight is 1. `wanted` has none above order 1.
  static Jet with_trace(std::set<Derivative> wanted, const Trace& weights);
  /// Returns the jet with no derivatives.
  static const Jet& of_values();

  [[nodiscard]] const std::vector<Derivative>& channels() const { return channels_; }
  [[nodiscard]] int64_t size() const { return std::ssize(channels_); }
  /// Returns a derivative's channel, or size() if it has none.
  [[nodiscard]] int channel_of(const Derivative& derivative) const;
  [[nodiscard]] int order() const { return order_of(channels_.back()); }
  [[nodiscard]] const std::vector<kernels::JetTerm>& terms() const { return terms_; }

 private:
  std::vector<Derivative> channels_;
  std::vector<kernels::JetTerm> terms_;
};

/// A network's forward pass, from which it can go back any number of times. Seeds have the shape of the outputs.
class Pass {
 public:
  virtual ~Pass() = default;

  /// Returns the gradient of the sum of seeds * outputs, by the weights.
  [[nodiscard]] virtual at::Tensor gradient(const at::Tensor& seeds) const = 0;
  /// Writes each point's gradient of seeds * outputs into [weights, points], whose last stride is 1.
  virtual void jacobian(const at::Tensor& seeds, const at::Tensor& into) const = 0;

  at::Tensor outputs;
};

/// A pass that autograd records. A point's gradient comes from the adjoints of its layers' outputs.
class RecordedPass : public Pass {
 public:
  [[nodiscard]] at::Tensor gradient(const at::Tensor& seeds) const override;
  void jacobian(const at::Tensor& seeds, const at::Tensor& into) const override;

 protected:
  /// A layer that multiplies by the weights at `offset` in each of several places, and adds the bias behind them.
  struct Tap {
    int64_t offset;
    std::function<at::Tensor()> inputs;  ///< [points, inputs, places]
    at::Tensor outputs;
    bool jets;  ///< Its outputs are jets, and only their value has the bias. If not, they are [points, outputs, ...].
  };

  RecordedPass(const at::Tensor& weights, bool reversible) : weights_(weights.detach().requires_grad_(reversible)) {}

  at::Tensor weights_, recorded_;
  std::vector<Tap> taps_;
};

/// Runs a network on jets. The ops and the jet must outlive the pass. Unless it is `reversible`, it has only its
/// outputs.
std::unique_ptr<Pass> run_jets(const std::vector<JetOp>& ops, const Jet& jet, const at::Tensor& weights,
                               const at::Tensor& inputs, bool reversible);
std::unique_ptr<Pass> run_jets_reference(const std::vector<JetOp>& ops, const Jet& jet, const at::Tensor& weights,
                                         const at::Tensor& inputs, bool reversible);

}  // namespace palmette::ops
