#include "distributed/pipeline/executor.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include "ops/device.h"

namespace palmette::distributed {
namespace {

using Kind = Action::Kind;

enum Subject : uint8_t { kInput, kGradient, kWeight, kWeightsGradient, kPartialSums, kTotalSums };

std::set<int> peers_of(int rank, const Routes& routes, const std::vector<TiedWeight>& tied_weights) {
  std::set<int> peers;
  const auto join = [&](int a, int b) {
    if (a == rank || b == rank) peers.insert({a, b});
  };
  for (int stage = 1; stage < routes.stages(); ++stage) {
    for (int micro = 0; micro < routes.micro_batches(); ++micro)
      join(routes.rank_of(stage - 1, micro), routes.rank_of(stage, micro));
  }
  for (const TiedWeight& tie : tied_weights) join(tie.owner, tie.reader);
  return peers;
}

}  // namespace

Executor::Executor(ProcessGroup& group, const Schedule& schedule, StageWork stage_work)
    : group_(group),
      routes_(schedule),
      stage_work_(std::move(stage_work)),
      channel_(group, peers_of(group.rank(), routes_, stage_work_.tied_weights)) {}

void Executor::send_tied_weights(int batch) {
  for (int64_t i = 0; i < std::ssize(stage_work_.tied_weights); ++i) {
    const TiedWeight& tie = stage_work_.tied_weights[i];
    if (tie.owner == group_.rank()) channel_.send(tie.reader, {kWeight, i, batch}, {tie.weight.detach().clone()});
  }
}

void Executor::return_tied_gradients(int batch) {
  for (int64_t i = 0; i < std::ssize(stage_work_.tied_weights); ++i) {
    const TiedWeight& tie = stage_work_.tied_weights[i];
    if (tie.reader != group_.rank()) continue;
    const at::Tensor gradient = std::exchange(tie.weight.mutable_grad(), {});
    channel_.send(tie.owner, {kWeightsGradient, i, batch}, gradient.defined() ? Tensors{gradient} : Tensors());
  }
  for (int64_t i = 0; i < std::ssize(stage_work_.tied_weights); ++i) {
    const TiedWeight& tie = stage_work_.tied_weights[i];
    if (tie.owner != group_.rank()) continue;
    at::Tensor& sum = tie.weight.mutable_grad();
    for (const at::Tensor& more : channel_.take(tie.reader, {kWeightsGradient, i, batch}))
      sum = sum.defined() ? sum.add_(ops::upload(more, sum.device())) : ops::upload(more, tie.weight.device());
  }
}

Tensors Executor::take_between_idle_work(int peer, const Channel::Key& key) {
  while (stage_work_.idle_work && !channel_.has(peer, key) && stage_work_.idle_work()) {
  }
  return channel_.take(peer, key);
}

Tensors Executor::awaited(const Action& action) {
  const auto& [kind, stage, micro, reduces] = action;
  if (kind == Kind::kForward)
    return stage == 0 ? Tensors() : take_between_idle_work(routes_.rank_of(stage - 1, micro), {kInput, stage, micro});
  if (kind > Kind::kInputGradient || stage + 1 == routes_.stages()) return {};
  return take_between_idle_work(routes_.rank_of(stage + 1, micro), {kGradient, stage, micro});
}

void Executor::compute(const Action& action, const Tensors& received) {
  const auto& [kind, stage, micro, reduces] = action;
  StagePass& pass = passes_
                        .try_emplace({stage, micro}, *stage_work_.layers, stage_work_.recompute_plans.at(stage), micro,
                                     stage_work_.device)
                        .first->second;
  if (kind == Kind::kForward) {
    const Tensors outputs = pass.forward(received);
    if (stage + 1 < routes_.stages()) {
      channel_.send(routes_.rank_of(stage + 1, micro), {kInput, stage + 1, micro}, outputs);
    } else if (!outputs.empty()) {
      losses_.push_back(outputs[0].detach().squeeze());
    }
  } else if (kind == Kind::kWeightGradient) {
    pass.finish(reduces);
  } else {
    const Tensors gradients = pass.backward(received, kind == Kind::kInputGradient, reduces);
    if (stage > 0) channel_.send(routes_.rank_of(stage - 1, micro), {kGradient, stage - 1, micro}, gradients);
  }
  if (action.ends_weights() || !c10::GradMode::is_enabled()) passes_.erase({stage, micro});
}

void Executor::run(std::span<const Action> actions) {
  for (const Action& action : actions) {
    const int batch = action.micro / routes_.micro_batches();
    if (stage_work_.versions != nullptr && action.computes()) stage_work_.versions->select(batch);
    const bool begins = begun_ < batch;
    if (begins) send_tied_weights(begun_ = batch);
    for (int64_t i = 0; i < std::ssize(stage_work_.tied_weights) && begins; ++i) {
      const TiedWeight& tie = stage_work_.tied_weights[i];
      if (tie.reader == group_.rank())
        tie.weight.variable_data().copy_(
            ops::upload(channel_.take(tie.owner, {kWeight, i, batch})[0], tie.weight.device()));
    }
    const Tensors received = awaited(action);
    const double start = clock_.seconds();
    if (stage_work_.look_ahead && action.reads_weights())
      stage_work_.look_ahead(next_stage(actions.subspan(&action - actions.data())));
    if (action.computes()) compute(action, received);
    if (action.kind == Kind::kClose) return_tied_gradients(batch);
    if (action.kind == Kind::kUpdate) stage_work_.layers->update(batch);
    log.push_back({action, start, clock_.seconds()});
  }
  if (stage_work_.versions != nullptr) stage_work_.versions->select_latest();
}

at::Tensor Executor::take_loss() {
  at::Tensor sum = at::zeros({}, at::device(stage_work_.device).dtype(at::kDouble));
  for (const at::Tensor& loss : std::exchange(losses_, {})) sum += loss.to(sum.options());
  return sum;
}

// The last rank closes first, so the sums follow the gradients to the first rank, and the totals follow the inputs.
void Executor::give_sums(int batch, Tensors numbers) {
  const int rank = group_.rank();
  const Tensors earlier = rank + 1 < group_.size() ? channel_.take(rank + 1, {kPartialSums, 0, batch}) : Tensors();
  for (size_t i = 0; i < earlier.size(); ++i) numbers[i] = numbers[i] + ops::upload(earlier[i], numbers[i].device());
  channel_.send(std::max(0, rank - 1), {rank == 0 ? kTotalSums : kPartialSums, 0, batch}, numbers);
}

Tensors Executor::take_sums(int batch) {
  const int rank = group_.rank();
  Tensors totals = channel_.take(std::max(0, rank - 1), {kTotalSums, 0, batch});
  if (rank + 1 < group_.size()) channel_.send(rank + 1, {kTotalSums, 0, batch}, totals);
  return totals;
}

}  // namespace palmette::distributed
