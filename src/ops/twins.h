// Every tuned operation beside its twin in plain ATen, on made-up inputs. A device's kernel is used only once it has
// agreed with its twin there, and `palmette check` compares and times them all.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <span>

namespace palmette::ops {

/// The kernels of a device, in the groups that are used or left out together.
enum class DeviceKernel : uint8_t {
  kNorm,
  kRotation,
  kGate,
  kSoftmaxLoss,
  kPackedAttention,
  kNextAttention,
  kAdamW,
  kSelection,
  kCompensation,
  kSwaps,
  kRounding,
  kRowProducts,
  kRoutedProducts,
  kGroupedLinear
};

/// Small shapes are awkward, so that they reach each tail of a loop. Large ones are those of a model, for timing.
enum class Extent : uint8_t { kSmall, kLarge };

/// Two ways to the same results. Each may be run many times.
struct Twins {
  using Form = std::function<std::vector<at::Tensor>()>;

  Form tuned, twin;
};

struct TunedOperation {
  std::string name;
  double tolerance;
  std::function<Twins(c10::Device, Extent)> prepare;
  std::optional<DeviceKernel> kernel;   ///< What runs it on a device, unless ATen does.
  bool on_cpu = true;                   ///< The CPU has a tuned form of it.
  bool on_devices = kernel || !on_cpu;  ///< So has a GPU.
};

std::span<const TunedOperation> tuned_operations();

/// Runs a form with gradients on and without autocast, whatever the caller's modes.
std::vector<at::Tensor> results_of(const Twins::Form& form);

/// The largest difference in any result, as a share of that result's largest entry. NaN counts as infinite.
double disagreement(const Twins& twins);

/// Makes this thread use a device's kernels without checking them against their twins, while the object lives.
class TrustedKernels {
 public:
  TrustedKernels();
  TrustedKernels(const TrustedKernels&) = delete;
  TrustedKernels& operator=(const TrustedKernels&) = delete;
  ~TrustedKernels();

 private:
  bool before_;
};

}  // namespace palmette::ops
