#include "distributed/pipeline/stage_pass.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include "ops/device.h"
#include "ops/nn/split_backward.h"

namespace palmette::distributed {
namespace {

std::vector<at::Generator> generators_of(at::Device device) {
  std::vector<at::Generator> all = {at::globalContext().defaultGenerator(at::kCPU)};
  if (device.is_cuda()) all.push_back(at::globalContext().defaultGenerator(device));
  return all;
}

Tensors random_state(at::Device device) {
  Tensors states;
  for (const at::Generator& generator : generators_of(device)) states.push_back(generator.get_state());
  return states;
}

void set_random_state(at::Device device, const Tensors& states) {
  for (size_t i = 0; i < states.size(); ++i) generators_of(device)[i].set_state(states[i]);
}

bool has_gradient(const at::Tensor& x) { return x.is_floating_point() || x.is_complex(); }

Tensors detached(Tensors tensors) {
  for (at::Tensor& x : tensors) x = x.detach();
  return tensors;
}

}  // namespace

RecomputePlan recompute_plan_of(int first, const std::vector<bool>& recomputed) {
  const int count = static_cast<int>(recomputed.size());
  RecomputePlan recompute_plan{.turn = recomputed.size()};
  for (int i = 0; i < count; ++i)
    recompute_plan.moves.push_back({recomputed[i] ? Move::Kind::kRun : Move::Kind::kRecord, first + i});
  for (int i = count - 1; i >= 0; --i) {
    if (recomputed[i]) recompute_plan.moves.push_back({Move::Kind::kRecord, first + i});
    recompute_plan.moves.push_back({Move::Kind::kBack, first + i});
  }
  return recompute_plan;
}

bool StagePass::needs_input(int layer) const {
  for (const Move& move : std::span(recompute_plan_.moves).subspan(next_)) {
    if (move.kind != Move::Kind::kBack && (move.layer == layer || move.layer == layer - 1)) return move.layer == layer;
  }
  return false;
}

Tensors StagePass::replayed(int layer, const Tensors& inputs) {
  const auto restore = c10::make_scope_exit([&, now = random_state(device_)] { set_random_state(device_, now); });
  set_random_state(device_, random_states_.at(layer));
  return layers_.run(layer, micro_, inputs, true);
}

Tensors StagePass::run(const Move& move) {
  const int layer = move.layer;
  const bool again = next_ > recompute_plan_.turn;
  const Tensors inputs = detached(inputs_.at(layer));
  if (!needs_input(layer)) inputs_.erase(layer);
  // A pass that is not kept records too: other kernels would run otherwise, and round differently.
  for (const at::Tensor& x : inputs) x.requires_grad_(has_gradient(x) && c10::GradMode::is_enabled());
  const auto repeats = [&](const Move& later) { return later.layer == layer && later.kind != Move::Kind::kBack; };
  if (!again && std::ranges::any_of(std::span(recompute_plan_.moves).subspan(next_), repeats))
    random_states_[layer] = random_state(device_);
  layers_.enter(layer);
  const Tensors outputs = again ? replayed(layer, inputs) : layers_.run(layer, micro_, inputs, false);
  if (move.kind == Move::Kind::kRecord && c10::GradMode::is_enabled()) graphs_[layer] = {inputs, outputs};
  if (needs_input(layer + 1)) inputs_[layer + 1] = detached(outputs);
  return detached(outputs);
}

Tensors StagePass::forward(const Tensors& inputs) {
  Tensors& first = inputs_[recompute_plan_.moves[0].layer];
  for (const at::Tensor& x : inputs) first.push_back(ops::upload(x, device_));
  Tensors outputs;
  while (next_ < recompute_plan_.turn) outputs = run(recompute_plan_.moves[next_++]);
  return outputs;
}

Tensors StagePass::back(int layer, const Tensors& gradients, bool split) {
  const Graph graph = std::move(graphs_.extract(layer).mapped());
  Tensors roots, seeds;
  size_t taken = 0;
  for (const at::Tensor& y : graph.outputs) {
    if (!has_gradient(y)) continue;
    const at::Tensor seed = gradients.empty() ? at::ones_like(y) : ops::upload(gradients.at(taken++), y.device());
    if (!y.requires_grad()) continue;
    roots.push_back(y);
    seeds.push_back(seed);
  }
  layers_.enter(layer);
  if (split)
    deferred_[layer] = roots.empty() ? std::function([] {}) : ops::backward_to_inputs(roots, seeds, graph.inputs);
  if (!roots.empty() && !split) torch::autograd::backward(roots, seeds);
  Tensors found;
  for (const at::Tensor& x : graph.inputs) {
    if (has_gradient(x)) found.push_back(x.grad().defined() ? std::exchange(x.mutable_grad(), {}) : at::zeros_like(x));
  }
  return found;
}

Tensors StagePass::backward(Tensors gradients, bool split, bool reduces) {
  while (next_ < recompute_plan_.moves.size()) {
    const Move& move = recompute_plan_.moves[next_++];
    if (move.kind == Move::Kind::kBack) {
      gradients = back(move.layer, gradients, split);
      if (reduces) layers_.reduce(move.layer);
    } else {
      run(move);
    }
  }
  return gradients;
}

void StagePass::finish(bool reduces) {
  for (const auto& [layer, work] : deferred_) {
    work();
    if (reduces) layers_.reduce(layer);
  }
}

}  // namespace palmette::distributed
