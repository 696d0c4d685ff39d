// The collectives that move tensors, and the two ways to run them.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

namespace c10d {
class Backend;
}

namespace palmette::distributed {

using Tensors = std::vector<at::Tensor>;
class ProcessGroup;

/// The functions of ProcessGroup that have these names, for a group of several ranks.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual void all_reduce(const at::Tensor& x) = 0;
  [[nodiscard]] virtual at::Tensor reduce_scatter(const Tensors& parts) = 0;
  virtual void all_gather_into(const Tensors& parts) = 0;
  virtual void all_to_all(const Tensors& to, const Tensors& from) = 0;
  virtual void broadcast(const at::Tensor& x) = 0;
};

/// The first of these tensors that is defined.
const at::Tensor& any_of(const Tensors& to, const Tensors& from);

/// The largest group in which each rank sends straight to every other.
inline constexpr int kMostDirectRanks = 8;

/// Collectives made of the group's messages, which pass through main memory. In a small group every sum is taken in the
/// order of the ranks, so its bits depend neither on the transport nor on how tensors are bundled. In a larger one a
/// rank has one message open each way at a time, and sends large tensors round a ring and small ones in log2(ranks)
/// rounds.
std::unique_ptr<Collectives> collectives_by_messages(ProcessGroup& group);

/// Collectives that use a c10d back end, such as NCCL, which leaves tensors on their device and does not make the host
/// wait. If the back end is `owned`, it is shut down with them.
std::unique_ptr<Collectives> collectives_of(c10::intrusive_ptr<c10d::Backend> backend, ProcessGroup& group, bool owned);

}  // namespace palmette::distributed
