#include <ATen/ATen.h>

#include <bit>
#include <ranges>

#include "distributed/comm/process_group.h"

namespace palmette::distributed {
namespace {

at::ScalarType sum_type(const at::Tensor& x) {
  return x.is_floating_point() && x.element_size() < 4 ? at::kFloat : x.scalar_type();
}

at::Tensor added_in_order(const Tensors& terms) {
  at::Tensor total = terms[0].to(sum_type(terms[0])) + terms[1];
  for (size_t i = 2; i < terms.size(); ++i) total.add_(terms[i]);
  return total;
}

/// An all-reduce as a reduce-scatter and an all-gather.
void sum_in_two_phases(Collectives& collectives, const ProcessGroup& group, const at::Tensor& x) {
  const at::Tensor flat = x.cpu().contiguous().view({-1});
  const Tensors parts = flat.tensor_split(group.size());
  parts[group.rank()].copy_(collectives.reduce_scatter(parts));
  collectives.all_gather_into(parts);
  if (!is_plain(x)) x.copy_(flat.view(x.sizes()));
}

class AllPairs final : public Collectives {
 public:
  explicit AllPairs(ProcessGroup& group) : group_(group) {}

  void all_reduce(const at::Tensor& x) override {
    constexpr size_t kLatencyBound = 4096;
    if (x.nbytes() > kLatencyBound) return sum_in_two_phases(*this, group_, x);
    x.copy_(reduce_scatter(Tensors(group_.size(), x.cpu().contiguous())));  // One round rather than two.
  }

  [[nodiscard]] at::Tensor reduce_scatter(const Tensors& parts) override {
    const at::Tensor own = parts[group_.rank()].cpu();
    Tensors terms;
    for (int r = 0; r < group_.size(); ++r)
      terms.push_back(r == group_.rank() ? own : at::empty(own.sizes(), own.options()));
    group_.exchange(parts, terms);
    return added_in_order(terms).to(parts[group_.rank()].device());
  }

  void all_gather_into(const Tensors& parts) override {
    group_.exchange(Tensors(group_.size(), parts[group_.rank()].cpu().contiguous()), parts);
  }

  void all_to_all(const Tensors& to, const Tensors& from) override { group_.exchange(to, from); }

  void broadcast(const at::Tensor& x) override {
    group_.leads() ? group_.exchange(Tensors(group_.size(), x.detach().cpu().contiguous()), {})
                   : group_.exchange({}, {x});
  }

 private:
  ProcessGroup& group_;
};

/// Each rank holds the parts in a row that starts with its own, and in each round sends a run of them to a rank some
/// distance away. The distance is 1 on a ring. Otherwise it doubles (Bruck et al. 1997) or, for sums, halves (Traff
/// 2024), which sends the same bytes in fewer and longer messages.
class Rounds final : public Collectives {
 public:
  explicit Rounds(ProcessGroup& group) : group_(group) {}

  void all_reduce(const at::Tensor& x) override { sum_in_two_phases(*this, group_, x); }

  [[nodiscard]] at::Tensor reduce_scatter(const Tensors& parts) override {
    const at::Tensor& own = parts[group_.rank()];
    const Row row = row_of(parts, sum_type(own));
    for (int i = 0; i < group_.size(); ++i) row.run(i, 1).copy_(parts[peer(i)].detach().reshape({-1}));
    for (const Round& round : rounds_for(row) | std::views::reverse) {
      const at::Tensor sum = row.run(round.near, round.count), arriving = at::empty_like(sum);
      group_.exchange_with(peer(round.distance), row.run(round.near + round.distance, round.count),
                           peer(-round.distance), arriving);
      sum.add_(arriving);
    }
    return row.run(0, 1).view(own.sizes()).to(own.device(), /*dtype=*/row.entries.scalar_type(), false, /*copy=*/true);
  }

  void all_gather_into(const Tensors& parts) override {
    const Row row = row_of(parts, parts[0].scalar_type());
    row.run(0, 1).copy_(parts[group_.rank()].detach().reshape({-1}));
    for (const Round& round : rounds_for(row)) {
      group_.exchange_with(peer(-round.distance), row.run(round.near, round.count), peer(round.distance),
                           row.run(round.near + round.distance, round.count));
    }
    for (int i = 1; i < group_.size(); ++i) parts[peer(i)].detach().copy_(row.run(i, 1).view(parts[peer(i)].sizes()));
  }

  void all_to_all(const Tensors& to, const Tensors& from) override { group_.exchange(to, from); }

  /// Down a binomial tree.
  void broadcast(const at::Tensor& x) override {
    const int rank = group_.rank(), first = static_cast<int>(std::bit_floor(static_cast<unsigned>(rank)));
    if (rank > 0) group_.exchange_with(rank, {}, rank - first, x);
    const at::Tensor here = x.detach().cpu().contiguous();
    for (int distance = std::max(1, 2 * first); rank + distance < group_.size(); distance *= 2)
      group_.exchange_with(rank + distance, here, rank, {});
  }

 private:
  struct Row {
    [[nodiscard]] at::Tensor run(int first, int count) const {
      return entries.slice(0, starts[first], starts[first + count]);
    }

    at::Tensor entries;
    std::vector<int64_t> starts;
  };

  /// The `count` parts from `near` are, to the rank `distance` before, those from near + distance.
  struct Round {
    int distance, near, count;
  };

  [[nodiscard]] int peer(int distance) const { return (group_.rank() + distance + group_.size()) % group_.size(); }

  [[nodiscard]] Row row_of(const Tensors& parts, at::ScalarType type) const {
    std::vector<int64_t> starts = {0};
    for (int i = 0; i < group_.size(); ++i) starts.push_back(starts.back() + parts[peer(i)].numel());
    return {at::empty({starts.back()}, type), starts};
  }

  /// Those of an all-gather. On a ring most neighbours share a machine, which pays once the parts are long.
  [[nodiscard]] std::vector<Round> rounds_for(const Row& row) const {
    constexpr size_t kRingBytes = 256 << 10;
    const bool ring = row.entries.nbytes() >= kRingBytes * group_.size();
    std::vector<Round> rounds;
    for (int held = 1; held < group_.size(); held += rounds.back().count)
      rounds.push_back(ring ? Round{1, held - 1, 1} : Round{held, 0, std::min(held, group_.size() - held)});
    return rounds;
  }

  ProcessGroup& group_;
};

}  // namespace

std::unique_ptr<Collectives> collectives_by_messages(ProcessGroup& group) {
  if (group.size() <= kMostDirectRanks) return std::make_unique<AllPairs>(group);
  return std::make_unique<Rounds>(group);
}

}  // namespace palmette::distributed
