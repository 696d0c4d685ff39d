// x_i <- sum of W_ij x_j + the rank's own step. Both start from the same x, so the exchange runs beside the step.
#include <ATen/ATen.h>

#include <bit>

#include "distributed/sync/sync.h"

namespace palmette::distributed {
namespace {

class Gossip final : public Sync {
 public:
  using Sync::Sync;
  ~Gossip() override { Gossip::forget_exchanges(); }

  [[nodiscard]] int64_t span() const override { return options_.integer("meet_every"); }
  [[nodiscard]] StateTensor::Scope weights_scope() const override { return StateTensor::Scope::kPrivate; }
  [[nodiscard]] Tensors consensus() override { return mean_weights(); }

  void forget_exchanges() override {
    if (pending_.valid()) std::exchange(pending_, {}).wait();
  }

  void anticipate() override {
    const int64_t period = options_.integer("period");
    if (pending_.valid() || group_.size() == 1 || steps_ % period != 0) return;
    const at::Tensor own = options_.text("codec") == "none" ? joined(weights_) : joined(weights_).to(at::kBFloat16);
    pending_ = group_.later([this, own, turn = steps_ / period] { pull_ = pull(own, turn); });
  }

  bool step(Worker& worker) override {
    anticipate();
    worker.train(own_share());
    ++steps_;
    if (pending_.valid()) {
      group_.await([&] { pending_.get(); });
      split_into(pull_.add_(joined(weights_)), weights_);
    }
    return ++taken_ < limit_;
  }

 private:
  /// The sum of W_ij (x_j - x_i). In this form, rounding what is sent changes neither the mean nor a common value.
  at::Tensor pull(const at::Tensor& own, int64_t turn) {
    const int n = group_.size(), rank = group_.rank();
    const at::Tensor wide = own.to(at::promote_types(weights_[0].scalar_type(), at::kFloat));
    const std::string& graph = options_.text("graph");
    if (graph == "complete" && n > 2) {
      const at::Tensor sum = own.clone();
      group_.all_reduce(sum);
      return sum.to(wide) / n - wide;
    }
    std::vector<int> hops = {1 << (turn % static_cast<int>(std::bit_width(static_cast<unsigned>(n - 1))))};
    if (graph == "ring" && n > 2) hops = {1, n - 1};
    Tensors to(n), from(n);
    for (const int hop : hops) {
      to[(rank + hop) % n] = own;
      from[(rank + n - hop) % n] = at::empty_like(own);
    }
    group_.all_to_all(to, from);
    at::Tensor sum = at::zeros_like(wide);
    for (const at::Tensor& other : from) {
      if (other.defined()) sum.add_(other - wide, 1 / static_cast<double>(hops.size() + 1));
    }
    return sum;
  }

  int64_t& steps_ = counter("steps");
  at::Tensor pull_;
  std::future<void> pending_;
};

}  // namespace

SyncKind gossip_sync() {
  return {.options = {graph_option(), count_option("period", 1, "Steps between exchanges."), meeting_option(10)},
          .make = [](const SyncSetup& setup) { return std::make_unique<Gossip>(setup); },
          .codecs = {"none", "bfloat16"},
          .traits = {.overlaps = true}};
}

}  // namespace palmette::distributed
