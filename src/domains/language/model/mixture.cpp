#include "domains/language/model/mixture.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/device.h"
#include "ops/parallel.h"

namespace palmette::language {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Passes x on, and adds a fixed term to its gradient. A loss can so begin within a block, on whichever rank runs that.
struct AddedGradient : torch::autograd::Function<AddedGradient> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& term) {
    context->save_for_backward({term});
    return x.view_as(x);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    return {gradients[0] + context->get_saved_variables()[0], {}};
  }
};

/// The choices of all tokens, sorted by expert.
struct Assignments {
  std::vector<int64_t> experts, counts;  ///< Those that run, and their numbers of rows.
  at::Tensor tokens, gates;              ///< For each row.
};

/// In training an idle expert gets one row with a gate of 0, so that every weight has a gradient.
Assignments assignments_of(const Routing& routing, size_t experts) {
  const at::Tensor choices = routing.experts.cpu().contiguous();
  const int64_t all = choices.numel(), each = choices.size(1);
  const bool trains = c10::GradMode::is_enabled();
  std::vector<std::vector<int64_t>> places_of(experts);
  for (int64_t place = 0; const int64_t expert : std::span(choices.const_data_ptr<int64_t>(), all))
    places_of[expert].push_back(place++);
  Assignments sorted;
  std::vector<int64_t> places, tokens;
  for (int64_t expert = 0; expert < std::ssize(places_of); ++expert) {
    std::vector<int64_t>& own = places_of[expert];
    if (own.empty() && trains) own = {all};
    if (own.empty()) continue;
    sorted.experts.push_back(expert);
    sorted.counts.push_back(std::ssize(own));
    places.insert(places.end(), own.begin(), own.end());
    for (const int64_t place : own) tokens.push_back(place % all / each);
  }
  const at::Tensor gates = routing.gates.reshape({-1, 1});
  sorted.tokens = ops::upload(at::tensor(tokens), gates.device());
  sorted.gates = (trains ? at::constant_pad_nd(gates, {0, 0, 0, 1}) : gates)
                     .index_select(0, ops::upload(at::tensor(places), gates.device()));
  return sorted;
}

/// Every expert's first, second or third layer.
std::vector<const nn::Linear*> alike(std::span<const nn::Linear> layers, size_t which) {
  std::vector<const nn::Linear*> all;
  for (size_t i = which; i < layers.size(); i += 3) all.push_back(&layers[i]);
  return all;
}

/// Sorts the rows by expert on the device, so that the host need not know how many each one has.
at::Tensor run_in_groups(std::span<const nn::Linear> layers, ops::Activation activation, const at::Tensor& x,
                         const Routing& routing) {
  const auto [experts, places] = routing.experts.flatten().sort(/*stable=*/std::optional(true));
  const at::Tensor ends = at::searchsorted(experts, at::arange(std::ssize(layers) / 3, experts.options()),
                                           /*out_int32=*/true, /*right=*/true);
  const auto layer = [&](size_t which, const at::Tensor& rows) {
    return nn::Linear::grouped(alike(layers, which), rows, ends);
  };
  const at::Tensor tokens = places.div(routing.experts.size(1), "floor"), rows = x.index_select(0, tokens);
  const at::Tensor gates = routing.gates.reshape({-1, 1}).index_select(0, places).to(x.scalar_type());
  return at::zeros_like(x).index_add_(0, tokens,
                                      layer(2, ops::activate(layer(0, rows), activation, layer(1, rows)) * gates));
}

}  // namespace

Routing route(const Mixture& mixture, int64_t layers, const at::Tensor& router, const at::Tensor& x, int64_t terms) {
  at::Tensor probabilities = at::linear(x.to(at::kFloat), router).softmax(1);
  const at::Tensor experts = std::get<1>(probabilities.detach().topk(mixture.chosen, 1));
  if (mixture.balance > 0 && probabilities.requires_grad()) {
    const auto blocks = static_cast<double>(layers - std::ssize(mixture.dense_blocks));
    const at::Tensor shares =
        at::zeros_like(probabilities).scatter_(1, experts, 1).mean(0) * (terms > 0 ? terms : x.size(0)) / x.size(0);
    probabilities =
        AddedGradient::apply(probabilities, shares * (mixture.balance * static_cast<double>(mixture.experts) / blocks));
  }
  const at::Tensor gates = probabilities.gather(1, experts);
  return {experts, mixture.renormalises ? gates / gates.sum(1, true) : gates};
}

at::Tensor run_experts(std::span<const nn::Linear> layers, ops::Activation activation, const at::Tensor& x,
                       const Routing& routing, const Block::Observer& observer) {
  const auto groups = [&](size_t which) { return nn::Linear::can_group(alike(layers, which), x.device()); };
  if (c10::GradMode::is_enabled() && !observer && groups(0) && groups(1) && groups(2))
    return run_in_groups(layers, activation, x, routing);
  const Assignments sorted = assignments_of(routing, layers.size() / 3);
  const std::vector<at::Tensor> inputs = x.index_select(0, sorted.tokens).split_with_sizes(sorted.counts),
                                gates = sorted.gates.to(x.scalar_type()).split_with_sizes(sorted.counts);
  std::vector<at::Tensor> outputs(inputs.size());
  const auto run = [&](int64_t i) {
    const int64_t expert = sorted.experts[i];
    const std::span own = layers.subspan(3 * expert, 3);
    const at::Tensor inner = ops::activate(own[0](inputs[i]), activation, own[1](inputs[i])) * gates[i];
    if (observer) {
      observer(LinearSpec{.input = kMlpIn, .expert = expert}.input_number(), inputs[i]);
      observer(LinearSpec{.input = kMlpOut, .expert = expert}.input_number(), inner);
    } else {
      outputs[i] = own[2](inner);
    }
  };
  for (int64_t i = 0; observer && i < std::ssize(inputs); ++i) run(i);
  if (!observer) ops::run_side_by_side(std::ssize(inputs), x, run);
  return observer ? at::Tensor() : at::zeros_like(x).index_add_(0, sorted.tokens, at::cat(outputs));
}

at::Tensor run_experts(std::span<const ops::RoutedMatrices> layers, ops::Activation activation, const at::Tensor& x,
                       const Routing& routing) {
  const int64_t each = routing.experts.size(1);
  const at::Tensor chosen = routing.experts.flatten(), rows = x.unsqueeze(1).expand({-1, each, -1}).flatten(0, 1);
  const at::Tensor inner =
      ops::activate(layers[0].multiply(rows, chosen), activation, layers[1].multiply(rows, chosen));
  return (layers[2].multiply(inner, chosen).unflatten(0, {-1, each}) * routing.gates.unsqueeze(2))
      .sum(1)
      .to(x.scalar_type());
}

std::vector<ops::RoutedMatrices> routed_layers(std::span<const nn::Linear> layers, at::Device device) {
  std::array<std::vector<ops::DeviceMatrix>, 3> matrices;
  for (size_t i = 0; const nn::Linear& layer : layers) {
    const std::optional<ops::DeviceMatrix> packed = layer.device_matrix();
    if (!packed) return {};
    matrices.at(i++ % 3).push_back(*packed);
  }
  return {{matrices[0], device}, {matrices[1], device}, {matrices[2], device}};
}

}  // namespace palmette::language
