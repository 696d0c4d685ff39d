// What a task gives the training loop, and what an optimizer knows of a model.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace palmette {

/// What a parameter does, which its shape cannot tell. A tied embedding counts as the head.
enum class Role : uint8_t { kHidden, kEmbedding, kHead, kVector };

inline constexpr std::array<std::string_view, 4> kRoleNames = {"hidden", "embedding", "head", "vector"};

inline std::string role_name(Role role) { return std::string(kRoleNames.at(static_cast<size_t>(role))); }

struct Parameter {
  std::string name;
  at::Tensor value;  ///< Updated in place. A matrix is [outputs, inputs], and an embedding [tokens, width].
  Role role = Role::kHidden;
  at::Tensor mask;  ///< Optional. Entries where it is false stay zero.
  double rate_scale = 1;
};

/// A run of the endless sequence of training samples. A sample depends on its number alone, so a run can be resumed,
/// or shared out in any way, without a sampler's state.
struct Samples {
  int64_t first;
  int64_t count;
};

struct BatchLoss {
  at::Tensor sum;  ///< A scalar that records its gradient.
  int64_t terms;   ///< How many were summed: for a language model, the tokens that were predicted.
};

class Objective {
 public:
  virtual ~Objective() = default;

  [[nodiscard]] virtual const std::vector<Parameter>& parameters() const = 0;
  /// Several threads may call it at once.
  [[nodiscard]] virtual BatchLoss loss(const Samples& samples) const = 0;
  /// The mean loss on held-out data. `heartbeat` is called now and then, and may throw.
  [[nodiscard]] virtual double validation_loss(const std::function<void()>& heartbeat) const = 0;
};

}  // namespace palmette
