// Gradients are summed at every step, in buckets that leave while the backward pass goes on. With shards, each rank
// gets the sum of its own rows, updates those, and sends them to the others. Where only some ranks share the shards,
// the sum is taken among those, and then across the ranks that hold the same rows.
#include <ATen/ATen.h>

#include <deque>
#include <numeric>
#include <ranges>

#include "core/require.h"
#include "distributed/sync/shards.h"
#include "ops/device.h"

namespace palmette::distributed {
namespace {

using Scope = StateTensor::Scope;

/// From the last parameter to the first. Small models get about eight, so that most of the exchange can overlap.
Buckets buckets_of(const Tensors& weights, const std::vector<double>& bytes, const std::vector<size_t>& which,
                   double megabytes) {
  const double total = std::reduce(bytes.begin(), bytes.end());
  double filled = 0;
  const double capacity = megabytes > 0 ? megabytes * 0x1p20 : std::clamp(total / 8, 0x1p18, 25 * 0x1p20);
  Buckets buckets;
  for (const size_t i : which | std::views::reverse) {
    if (buckets.empty() || filled >= capacity || weights[i].dtype() != weights[buckets.back()[0]].dtype() ||
        weights[i].device() != weights[buckets.back()[0]].device()) {
      buckets.emplace_back();
      filled = 0;
    }
    buckets.back().push_back(i);
    filled += bytes[i];
  }
  return buckets;
}

class EveryStep final : public Sync {
 public:
  explicit EveryStep(const SyncSetup& setup)
      : Sync(setup),
        stage_(options_.integer("shard")),
        compressor_(options_, parameters_, setup.seed),
        bytes_(setup.bytes),
        ready_(weights_.size()),
        used_(weights_.size()),
        own_sums_(weights_.size()),
        streams_(stage_ >= 2) {
    require(stage_ < 3 || !setup.blocks.empty(), "{}.shard is 3, which needs a model with repeated blocks. Take 2.",
            options_.prefix());
    while (bytes_.size() < weights_.size()) bytes_.push_back(static_cast<double>(weights_[bytes_.size()].nbytes()));
    std::vector<size_t> all(weights_.size());
    std::iota(all.begin(), all.end(), 0);
    buckets_ = buckets_of(weights_, bytes_, all, options_.real("bucket_mb"));
    hold(own_, "parallel/", compressor_.state(), Scope::kPrivate);
    if (stage_ == 0) options_.forbid("shard_ranks", "there are no shards");
    if (stage_ == 0) return;
    split_group(static_cast<int>(options_.integer("shard_ranks")));
    shards_.emplace(sharers(), parameters_, owners_of(parameters_, setup.costs, buckets_, sharers().size()),
                    stage_ == 3 ? setup.blocks : Buckets());
  }

  ~EveryStep() override {
    for (const std::future<void>& job : in_flight_) job.wait();
  }

  [[nodiscard]] int64_t span() const override { return 1; }
  [[nodiscard]] std::vector<ParameterShard> parameter_shards() const override {
    return shards_ ? shards_->parameter_shards() : Sync::parameter_shards();
  }
  [[nodiscard]] Scope optimizer_scope() const override { return shards_ ? Scope::kShard : Scope::kReplicated; }

  [[nodiscard]] RankState state() const override {
    RankState all = Sync::state();
    all.erase("parallel/taken");  // So that the checkpoint is that of a single process.
    if (!shards_) return all;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (shards_->is_sharded(i)) all.erase("weights/" + parameters_[i].name);
    }
    for (const auto& [own, origin, first_row] : shards_->parameter_shards()) {
      if (shards_->is_sharded(origin)) all["weights/" + own.name] = {own.value.detach(), Scope::kShard, first_row};
    }
    return all;
  }

  void make_whole(bool whole) override {
    if (shards_) shards_->make_whole(whole);
  }

  void enter(size_t block, std::optional<size_t> next) override {
    if (shards_) shards_->enter(block, next);
  }

  void begin_pass(bool last, double rate) override {
    streams_ = stage_ >= 2 || last;
    if (options_.flag("sign")) intake_ = rate;
  }

  void gradient_ready(size_t parameter) override {
    if (!streams_) return;
    ready_[parameter] = true;
    while (launched_ < buckets_.size() && std::ranges::all_of(buckets_[launched_], [&](size_t i) { return ready_[i]; }))
      launch(buckets_[launched_++]);
  }

  void end_pass() override {
    if (stage_ < 2) return;
    do {  // A nested backward pass can add to a gradient whose bucket has left.
      flush();
    } while (std::ranges::any_of(parameters_, [](const Parameter& p) { return p.value.grad().defined(); }));
  }

  void send_gradients(const std::vector<size_t>& parameters, double rate) override {
    launched_ = buckets_.size();
    begin_pass(true, rate);
    if (stage_ >= 2) {  // The same parameters may still be on their way.
      wait_until(0);
      compressor_.commit();
    }
    for (const std::vector<size_t>& bucket : buckets_of(weights_, bytes_, parameters, options_.real("bucket_mb")))
      launch(bucket);
  }

  void discard_passes() override {
    wait_until(0);
    launched_ = 0;
    finite_ = true;
    ready_.assign(ready_.size(), false);
    used_.assign(used_.size(), false);
    own_sums_.assign(own_sums_.size(), {});
  }

  bool step(Worker& worker) override {
    begin_pass(false, worker.rate(0));
    const LossSum own = worker.gradient(own_share());
    worker.count(own);
    for (size_t i = 0; i < weights_.size() && worker.exhausted; ++i) parameters_[i].value.mutable_grad().reset();
    std::vector<double> report = {static_cast<double>(own.terms)};
    for (size_t i = 0; i < weights_.size(); ++i)
      report.push_back(used_[i] || parameters_[i].value.grad().defined() ? 1 : 0);
    // Asked before the last buckets leave, since it would queue behind them. But where buckets leave from this thread,
    // another rank may be waiting in one.
    const bool sent = group_.is_connected() && stage_ < 2;
    while (sent && launched_ < buckets_.size()) launch(buckets_[launched_++]);
    const at::Tensor reports = group_.all_gather(report).sum(0);
    const auto sums = reports.accessor<double, 1>();
    if (sums[0] == 0 && sent) {
      discard_passes();
      compressor_.discard();
      for (const Parameter& p : parameters_) p.value.mutable_grad().reset();
    }
    if (sums[0] == 0) return false;
    if (stage_ < 2 || launched_ == buckets_.size()) flush();
    if (!std::exchange(finite_, true) && worker.fault.empty()) worker.fault = "the gradient";
    for (const auto& [shard, origin, first_row] : parameter_shards()) {
      at::Tensor gradient = stage_ >= 2 ? own_sums_[origin] : own_rows(parameters_[origin].value.grad(), origin);
      // Decay and momentum must not move a parameter that no rank has used.
      if (sums[static_cast<int64_t>(origin) + 1] == 0) gradient.reset();
      if (options_.flag("sign") && gradient.defined())
        gradient.copy_(gradient.sign().where(gradient.isfinite(), gradient));
      shard.value.mutable_grad() = gradient;
    }
    discard_passes();
    const auto whole = [&](const at::Tensor& squares) {
      return shards_ ? sharers().all_gather(squares).sum() : squares;
    };
    worker.apply(0, options_.flag("sign") ? 1 : static_cast<int64_t>(sums[0]), whole);
    if (!shards_) return false;
    shards_->share_updates();
    for (const at::Tensor& weight : weights_) weight.unsafeGetTensorImpl()->bump_version();
    return false;
  }

 private:
  void split_group(int size) {
    if (size == 0 || size >= group_.size()) return;
    require(group_.size() % size == 0, "{}.shard_ranks is {}, which does not divide the {} replicas", options_.prefix(),
            size, group_.size());
    std::vector<int> sharers, twins;
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (rank / size == group_.rank() / size) sharers.push_back(rank);
      if (rank % size == group_.rank() % size) twins.push_back(rank);
    }
    sharers_ = std::make_unique<ProcessGroup>(group_, sharers);
    twins_ = std::make_unique<ProcessGroup>(group_, twins);
  }

  /// The ranks that hold one whole set of the shards.
  [[nodiscard]] ProcessGroup& sharers() const { return sharers_ ? *sharers_ : group_; }

  void sum_across_twins(const std::vector<size_t>& bucket, const Tensors& gradients) {
    Tensors own;
    for (size_t i = 0; i < bucket.size(); ++i) own.push_back(own_rows(gradients[i], bucket[i]));
    std::erase_if(own, [](const at::Tensor& rows) { return rows.numel() == 0; });
    twins_->all_reduce(own);
  }

  [[nodiscard]] at::Tensor own_rows(const at::Tensor& x, size_t parameter) const {
    return shards_ ? shards_->rows(x, parameter, sharers().rank()) : x;
  }

  void reduce(const std::vector<size_t>& bucket, const Tensors& gradients) {
    if (group_.size() > 1 && !ops::traits_of(gradients[0].device()).queued)  // So that the rank can be named.
      finite_ &= at::stack(at::_foreach_norm(gradients)).isfinite().all().item<bool>();
    if (intake_ != 1) at::_foreach_mul_(gradients, intake_);
    if (shards_ && compressor_.exact()) {
      shards_->reduce_scatter(gradients, bucket);
      if (twins_) sum_across_twins(bucket, gradients);
    } else {
      compressor_.sum(group_, gradients, bucket);
    }
    for (size_t i = 0; i < bucket.size() && stage_ >= 2; ++i) {
      at::Tensor& sum = own_sums_[bucket[i]];
      sum = sum.defined() ? sum.add_(own_rows(gradients[i], bucket[i])) : own_rows(gradients[i], bucket[i]).clone();
    }
  }

  /// Every rank sends every bucket, in order, whichever gradients it has.
  void launch(const std::vector<size_t>& bucket) {
    Tensors gradients;
    for (const size_t i : bucket) {
      at::Tensor& gradient = parameters_[i].value.mutable_grad();
      require(!gradient.defined() || gradient.layout() == at::kStrided, "the gradient of '{}' is sparse",
              parameters_[i].name);
      used_[i] = used_[i] || gradient.defined();
      if (!gradient.defined()) gradient = at::zeros(weights_[i].sizes(), weights_[i].options());
      gradients.push_back(stage_ >= 2 ? std::exchange(gradient, {}) : gradient);
    }
    in_flight_.push_back(
        group_.later([this, bucket, gradients]() mutable { reduce(bucket, std::exchange(gradients, {})); }));
    if (stage_ == 2) wait_until(2);  // Whole gradients would otherwise pile up before a slow link.
  }

  void wait_until(size_t left) {
    group_.await([&] {
      while (in_flight_.size() > left) {
        std::future<void> job = std::move(in_flight_.front());
        in_flight_.pop_front();
        job.get();
      }
    });
  }

  void flush() {
    while (launched_ < buckets_.size()) launch(buckets_[launched_++]);
    wait_until(0);
    compressor_.commit();
    launched_ = 0;
    ready_.assign(ready_.size(), false);
  }

  int64_t stage_;
  Compressor compressor_;
  std::unique_ptr<ProcessGroup> sharers_, twins_;  // Null if all the ranks share one set of shards.
  std::optional<Shards> shards_;
  Buckets buckets_;
  std::vector<double> bytes_;
  std::vector<bool> ready_, used_;
  Tensors own_sums_;  // From stage 2 on.
  bool streams_, finite_ = true;
  size_t launched_ = 0;
  double intake_ = 1;
  std::deque<std::future<void>> in_flight_;
};

}  // namespace

SyncKind every_step_sync() {
  return {
      .options = {count_option("shard", 0,
                               "ZeRO's stage: 1 shares out the optimizer, 2 also gradients, 3 also weights.", 0, 3),
                  count_option("shard_ranks", 0,
                               "Neighbouring replicas that share one set of shards, as those of a node; 0 for all.", 0,
                               1 << 20),
                  real_option("bucket_mb", 0, "Of the gradients that leave together; 0 to choose by the model's size."),
                  flag_option("sign", false, "Send the gradient times the rate, and step along the sign of the sum.")},
      .make = [](const SyncSetup& setup) { return std::make_unique<EveryStep>(setup); },
      .traits = {.every_step = true, .needs_gradients = true}};
}

}  // namespace palmette::distributed
