#include <ATen/ATen.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "distributed/comm/process_group.h"

namespace palmette::distributed {
namespace {

class BackendCollectives final : public Collectives {
 public:
  BackendCollectives(c10::intrusive_ptr<c10d::Backend> backend, ProcessGroup& group, bool owned)
      : backend_(std::move(backend)), group_(group), owned_(owned) {}

  /// After an error the other ranks may never come to what is queued, so that is not waited for.
  ~BackendCollectives() override {
    try {
      if (owned_) std::uncaught_exceptions() > 0 ? backend_->abort() : backend_->shutdown();
    } catch (const c10::Error& error) {
      TORCH_WARN("The GPUs' collectives did not end cleanly: ", error.what_without_backtrace());
    }
  }

  void all_reduce(const at::Tensor& x) override {
    Tensors one = {x.detach().contiguous()};
    finish(backend_->allreduce(one), 2 * x.nbytes());
    if (!x.is_contiguous()) x.detach().copy_(one[0]);
  }

  [[nodiscard]] at::Tensor reduce_scatter(const Tensors& parts) override {
    const at::Tensor& own = parts[group_.rank()];
    if (are_uneven(parts)) return reduce_one_by_one(parts);
    at::Tensor table = own.new_zeros({group_.size(), longest(parts)}), sum = own.new_empty({table.size(1)});
    for (int r = 0; r < group_.size(); ++r) start_of(table[r], parts[r]).copy_(parts[r].detach());
    at::Tensor flat = table.view({-1});
    if (sum.numel() > 0) finish(backend_->_reduce_scatter_base(sum, flat), table.nbytes());
    return start_of(sum, own);
  }

  void all_gather_into(const Tensors& parts) override {
    if (are_uneven(parts)) {
      for (int r = 0; r < group_.size(); ++r) broadcast_from(r, parts[r]);
      return;
    }
    const at::Tensor& own = parts[group_.rank()];
    at::Tensor table = own.new_empty({group_.size(), longest(parts)}), padded = own.new_zeros({table.size(1)});
    start_of(padded, own).copy_(own.detach());
    at::Tensor flat = table.view({-1});
    if (padded.numel() > 0) finish(backend_->_allgather_base(flat, padded), table.nbytes());
    for (int r = 0; r < group_.size(); ++r) {
      if (r != group_.rank()) parts[r].detach().copy_(start_of(table[r], parts[r]));
    }
  }

  void all_to_all(const Tensors& to, const Tensors& from) override {
    const auto sizes_of = [&](const Tensors& parts) {
      std::vector<int64_t> sizes(group_.size());
      for (int r = 0; r < std::ssize(parts); ++r)
        sizes[r] = r != group_.rank() && parts[r].defined() ? parts[r].numel() : 0;
      return sizes;
    };
    std::vector<int64_t> sent = sizes_of(to), received = sizes_of(from);
    const at::Tensor& like = any_of(to, from);
    at::Tensor out = like.new_empty({c10::sum_integers(sent)}), in = like.new_empty({c10::sum_integers(received)});
    const Tensors outs = out.split_with_sizes(sent), ins = in.split_with_sizes(received);
    for (int r = 0; r < group_.size(); ++r) {
      if (sent[r] > 0) start_of(outs[r], to[r]).copy_(to[r].detach());
    }
    group_.count_sent(static_cast<int64_t>(out.nbytes()));
    finish(backend_->alltoall_base(in, out, received, sent), 0);  // Gloo empties the two lists.
    for (int r = 0; r < group_.size(); ++r) {
      if (ins[r].numel() > 0) from[r].detach().copy_(start_of(ins[r], from[r]));
    }
  }

  void broadcast(const at::Tensor& x) override { broadcast_from(0, x); }

 private:
  void broadcast_from(int root, const at::Tensor& x) {
    Tensors one = {x.detach().contiguous()};
    if (x.numel() > 0) finish(backend_->broadcast(one, {.rootRank = root}), x.nbytes());
    if (!x.is_contiguous()) x.detach().copy_(one[0]);
  }

  at::Tensor reduce_one_by_one(const Tensors& parts) {
    at::Tensor own;
    for (int r = 0; r < group_.size(); ++r) {
      Tensors one = {parts[r].detach().clone(at::MemoryFormat::Contiguous)};
      if (one[0].numel() > 0) finish(backend_->reduce(one, {.rootRank = r}), one[0].nbytes());
      if (r == group_.rank()) own = one[0];
    }
    return own;
  }

  /// Whether padding would add half as much again, as when one rank owns a whole matrix.
  static bool are_uneven(const Tensors& parts) {
    int64_t all = 0;
    for (const at::Tensor& part : parts) all += part.numel();
    return 2 * std::ssize(parts) * longest(parts) > 3 * all;
  }

  /// The library takes parts of one length, so shorter ones are padded.
  static int64_t longest(const Tensors& parts) { return std::ranges::max(parts, {}, &at::Tensor::numel).numel(); }
  static at::Tensor start_of(const at::Tensor& row, const at::Tensor& like) {
    return row.narrow(0, 0, like.numel()).view(like.sizes());
  }

  /// On a GPU only the stream waits. The bytes are counted as a ring would send them.
  void finish(const c10::intrusive_ptr<c10d::Work>& work, size_t bytes) {
    group_.count_sent(static_cast<int64_t>(bytes) * (group_.size() - 1) / group_.size());
    group_.await([&] { work->wait(); });
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  ProcessGroup& group_;
  bool owned_;
};

}  // namespace

std::unique_ptr<Collectives> collectives_of(c10::intrusive_ptr<c10d::Backend> backend, ProcessGroup& group,
                                            bool owned) {
  return std::make_unique<BackendCollectives>(std::move(backend), group, owned);
}

}  // namespace palmette::distributed
