#include "ops/twins.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/autograd.h>

#include <numbers>

#include "backend/cuda/kernels.h"
#include "ops/dense/cholesky.h"
#include "ops/dense/linear.h"
#include "ops/dense/normal_equations.h"
#include "ops/dense/spectral.h"
#include "ops/dense/strassen.h"
#include "ops/fields/jets.h"
#include "ops/fields/trust_box.h"
#include "ops/nn/attention.h"
#include "ops/nn/cross_entropy.h"
#include "ops/nn/grouped_linear.h"
#include "ops/nn/layers.h"
#include "ops/nn/next_attention.h"
#include "ops/packed/coded_panels.h"
#include "ops/packed/device_matrix.h"
#include "ops/packed/panel_product.h"
#include "ops/packed/rounding.h"
#include "ops/precision.h"
#include "ops/sparse/frank_wolfe.h"
#include "ops/sparse/masks.h"
#include "ops/sparse/sparse_matrix.h"
#include "ops/sparse/sparse_pattern.h"
#include "ops/sparse/swaps.h"
#include "ops/updates.h"

namespace palmette::ops {
namespace {

using Tensors = std::vector<at::Tensor>;

/// Makes inputs, which are the same on every device.
class Inputs {
 public:
  Inputs(c10::Device on, Extent extent) : device(on), extent_(extent) {}

  /// A length for each extent. The CPU is timed on a quarter of it, where it is long.
  [[nodiscard]] int64_t length(int64_t small, int64_t large) const {
    return extent_ == Extent::kSmall ? small : (device.is_cpu() && large >= 1024 ? large / 4 : large);
  }

  at::Tensor on_host(at::IntArrayRef shape) { return at::randn(shape, generator_, at::kFloat); }
  at::Tensor normal(at::IntArrayRef shape, at::ScalarType type = at::kFloat) { return on_host(shape).to(device, type); }
  /// Small whole numbers, whose sums are exact in any order and which have many ties.
  at::Tensor whole(at::IntArrayRef shape) { return on_host(shape).mul_(2).round_().to(device); }

  at::Tensor positive_definite(int64_t size) {
    const at::Tensor x = normal({2 * size, size});
    return x.t().mm(x) / size;
  }

  c10::Device device;

 private:
  Extent extent_;
  at::Generator generator_ = at::make_generator<at::CPUGeneratorImpl>(0);
};

/// Returns a form that gives a function's outputs, and then the gradients of the sum of their squares.
Twins::Form with_gradients(const Tensors& inputs, std::function<Tensors(const Tensors&)> function) {
  return [inputs, function = std::move(function)] {
    Tensors leaves, seeds;
    for (const at::Tensor& x : inputs) leaves.push_back(x.detach().requires_grad_());
    Tensors results = function(leaves);
    for (const at::Tensor& y : results) seeds.push_back(y.detach());
    std::ranges::move(torch::autograd::grad(results, leaves, seeds), std::back_inserter(results));
    return results;
  };
}

/// The twins of a differentiable operation, from a function that is told which to take.
Twins differentiated(const Tensors& inputs, const std::function<Tensors(const Tensors&, bool tuned)>& function) {
  return {with_gradients(inputs, [=](const Tensors& x) { return function(x, true); }),
          with_gradients(inputs, [=](const Tensors& x) { return function(x, false); })};
}

Twins both_ways(const std::function<Tensors(bool tuned)>& function) {
  const auto form = [&](bool tuned) {
    return [=] {
      const c10::NoGradGuard no_grad;
      return function(tuned);
    };
  };
  return {form(true), form(false)};
}

Twins norm_twins(Inputs& in, bool rms, at::ScalarType type) {
  const int64_t rows = in.length(5, 8192), width = in.length(524, 768);
  Tensors inputs = {in.normal({rows, width}), in.normal({rows, width}, type), in.normal({width})};
  if (!rms) inputs.push_back(in.normal({width}));
  return differentiated(inputs, [=](const Tensors& x, bool tuned) -> Tensors {
    const Norm norm{x[2], rms ? at::Tensor() : x[3], rms, 1e-5};
    const Normalised y = (tuned ? add_and_normalise : add_and_normalise_reference)(x[0], x[1].clone(), norm, type);
    return {y.sum, y.normalised};
  });
}

Twins rotation_twins(Inputs& in, at::ScalarType type) {
  const int64_t positions = in.length(7, 1024), width = in.length(24, 64);
  const at::Tensor cosine = in.normal({positions, 1, width}), sine = in.normal({positions, 1, width});
  return differentiated({in.normal({in.length(2, 8), positions, in.length(3, 12), width}, type)},
                        [=](const Tensors& x, bool tuned) -> Tensors {
                          return {(tuned ? rotate : rotate_reference)(x[0], cosine, sine)};
                        });
}

Twins gate_twins(Inputs& in, at::ScalarType type) {
  const std::vector<int64_t> shape = {in.length(3, 8192), in.length(364, 2048)};
  return differentiated({in.normal(shape, type), in.normal(shape, type)}, [](const Tensors& x, bool tuned) -> Tensors {
    const auto form = tuned ? activate : activate_reference;
    return {form(x[0], Activation::kSilu, x[1]), form(x[0], Activation::kGeluTanh, {}),
            form(x[1], Activation::kReluSquared, {})};
  });
}

Twins cross_entropy_twins(Inputs& in, at::ScalarType type) {
  const int64_t rows = in.length(6, 4096), width = in.length(8, 768), classes = in.length(523, 50257);
  const at::Tensor targets = (at::arange(rows) * 131 % classes - 1).to(in.device);  // The first is kNoTarget.
  return differentiated({in.normal({rows, width}), in.normal({classes, width}) / std::sqrt(width)},
                        [=](const Tensors& x, bool tuned) -> Tensors {
                          if (tuned) return {cross_entropy(x[0], x[1], targets, type)};
                          if (type == at::kFloat) return {cross_entropy_reference(x[0], x[1], targets)};
                          const at::Tensor logits = linear(x[0], x[1], {}, type);
                          return {at::cross_entropy_loss(logits, targets, {}, at::Reduction::Sum, kNoTarget)};
                        });
}

Twins packed_attention_twins(Inputs& in, at::ScalarType type) {
  const int64_t unit = in.length(5, 256), width = in.length(16, 64), tokens = 6 * unit + 1;
  const Segments segments({{1, 0, 1}, {4 * unit, 1, 4 * unit}, {2 * unit, 4 * unit + 1, 2 * unit, 1, 4 * unit}});
  const auto heads = [&](int64_t count) { return in.normal({1, tokens, count, width}, type); };
  return differentiated({heads(4), heads(2), heads(2)}, [=](const Tensors& x, bool tuned) -> Tensors {
    const auto form = tuned ? packed_attention : packed_attention_reference;
    return {form(x[0], x[1], x[2], segments, 0.25, tokens, 0), form(x[0], x[1], x[2], segments, 0.25, unit, 0)};
  });
}

/// The small form has two caches, of which one is long enough to be split.
Twins decoding_twins(Inputs& in, at::ScalarType type, int64_t window, double cap) {
  const int64_t heads = in.length(2, 32), key_heads = in.length(1, 8), width = in.length(24, 64);
  const at::Tensor qkv = in.normal({3, 1, heads + 2 * key_heads, width});
  NextTokens next{.positions = at::tensor({in.length(37, 2000), 9L, 9L}).to(in.device),
                  .frequencies = in.normal({width / 4}).abs() / 64,
                  .rotary_scale = 1.1,
                  .scale = 0.125,
                  .window = window,
                  .cap = cap};
  for (const auto& [batch, capacity] : {std::pair(1, in.length(1024, 2048)), std::pair(2, int64_t{16})})
    next.caches.push_back(
        {in.normal({batch, key_heads, capacity, width}, type), in.normal({batch, key_heads, capacity, width}, type)});
  return both_ways([=](bool tuned) -> Tensors {
    NextTokens own = next;
    for (auto& [keys, values] : own.caches) std::tie(keys, values) = std::pair(keys.clone(), values.clone());
    const Tensors x = qkv.split_with_sizes({heads, key_heads, key_heads}, 2);
    const ChangingLengths changing;
    return {(tuned ? attend_next : attend_next_reference)(x[0], x[1], x[2], own), own.caches[0].keys,
            own.caches[1].values};
  });
}

Twins adamw_twins(Inputs& in) {
  const at::Tensor start = in.normal({4, in.length(301, 1 << 22)}).abs();
  return both_ways([=](bool tuned) -> Tensors {
    constexpr AdamWStep kStep{0.1F, 0.05F, 0.3F, 1.5F, 1e-3F, 0.9F};
    Tensors x = start.clone().unbind();
    const at::Tensor &g = x[0], &m = x[1], &v = x[2], &w = x[3];
    if (tuned) return fused_adamw(kStep, g, m, v, w) ? x : Tensors();
    m.lerp_(g, kStep.first_intake);
    v.lerp_(g.square(), kStep.second_intake);
    w.mul_(kStep.shrink).addcdiv_(m, v.sqrt().mul_(kStep.second_correction).add_(kStep.epsilon), -kStep.step_size);
    return x;
  });
}

Twins selection_twins(Inputs& in) {
  const int64_t width = in.length(1100, 2048);
  const at::Tensor x = in.normal({in.length(16, 2048), width}), tied = in.whole(x.sizes());
  return both_ways([=](bool tuned) -> Tensors {
    const auto form = tuned ? largest_magnitudes : largest_magnitudes_reference;
    return {form(x, x.numel(), 2 * x.numel() / 5), form(tied, x.numel(), x.numel() / 2), form(x[0], width, width / 3),
            form(tied[0], 4, 2)};
  });
}

Twins compensation_twins(Inputs& in) {
  const int64_t size = in.length(12, 128);
  const at::Tensor weight = in.normal({in.length(35, 2048), size}), given = in.normal(weight.sizes()) > 0;
  const at::Tensor upper = in.normal({size, size}).triu(1) / size + at::eye(size, weight.options());
  const at::Tensor scale = in.normal({size}).abs() + 1;
  const int64_t group = in.length(4, 0);  // Among many groups, rounding would turn some choice.
  return both_ways([=](bool tuned) -> Tensors {
    Tensors results;
    for (const int64_t each : {int64_t{0}, group}) {
      results.insert(results.end(), {weight.clone(), given.clone()});
      (tuned ? compensate : compensate_reference)({upper, scale, each, 2}, results.end()[-2], results.back());
    }
    return results;
  });
}

Twins swaps_twins(Inputs& in) {
  const int64_t rows = in.length(3, 16), size = in.length(76, 1024), group = in.length(4, size);
  const at::Tensor x = in.whole({16, size}), gram = x.t().mm(x), weight = in.whole({rows, size});
  const at::Tensor start = largest_magnitudes_reference(weight, 4, 2);
  const at::Tensor correlation = weight.masked_fill(start, 0).mm(gram);
  const SwapSearch search{gram, swap_reach(gram), weight, weight.new_full({rows}, 0.5),
                          weight.new_full({rows}, 5, at::kLong)};
  return both_ways([=](bool tuned) -> Tensors {
    Tensors results;
    for (const int64_t each : std::set{size, group}) {
      SwapSearch own = search;
      own.group = each;
      const at::Tensor c = correlation.clone(), mask = start.clone();
      results.insert(results.end(), {(tuned ? apply_best_swaps : apply_best_swaps_reference)(own, c, mask), c, mask});
    }
    return results;
  });
}

/// A few outputs that repeat, since among many the last bits would turn some choice.
Twins rounding_twins(Inputs& in) {
  const int64_t inputs = in.length(9, 64), trials = in.length(35, 64), repeats = in.length(1, 1024);
  const auto columns = [&](int64_t rows) { return in.normal({rows, 3}).repeat({1, repeats}); };
  const GroupRounding group{{},
                            in.normal({inputs, inputs}) / inputs,
                            in.normal({inputs}).abs(),
                            columns(inputs),
                            (columns(inputs) > -1).to(at::kFloat),
                            columns(trials) / 8,
                            columns(trials) / 8};
  const Tensors grids = {at::arange(-8, 8, group.costs.options()), at::tensor({-32.F, -11.F, 5.F, 24.F}).to(in.device)};
  return both_ways([=](bool tuned) {
    Tensors results;
    for (GroupRounding own = group; const at::Tensor& levels : grids) {
      own.levels = levels;
      const RoundedGroup found = (tuned ? round_group : round_group_reference)(own);
      results.insert(results.end(), {found.levels, found.trial});
    }
    return results;
  });
}

/// Codes for normal values: rotated ones, or with masks for the share of them that is `zeros`. With three bits and no
/// zeros, it has two tiers.
PanelMatrix coded(const at::Tensor& normal, int bits, double zeros) {
  const int64_t half = 1 << (bits - 1), width = divide_up(normal.size(1), 64) * 64;
  const at::Tensor values = normal.masked_fill(normal.div(std::numbers::sqrt2).erf().abs() < zeros, 0);
  const at::Tensor codes = at::constant_pad_nd(values, {0, width - normal.size(1)}).mul(half / 2).add(half);
  CodedWeights w{normal.size(1),
                 codes.clamp(0, 2 * half - 1).to(at::kByte),
                 at::arange(-half, half) * (bits > 4 ? 1 : 3),
                 (normal.slice(1, 0, width / 64) * 20).to(at::kChar),
                 normal.slice(1, 0, 1) / 1000,
                 zeros > 0 ? at::Tensor() : normal.flatten().slice(0, 0, width),
                 zeros > 0 ? values.count_nonzero().item<int64_t>() : 0};
  if (bits == 3 && zeros == 0)
    std::tie(w.leading, w.codes) = std::pair(w.codes.slice(0, 0, 64) * 9, w.codes.slice(0, 64));
  return pack_codes(w);
}

/// `bits` are those of codes, or 0 for values of the `stored` type.
Twins panels_twins(Inputs& in, at::ScalarType stored, double zeros, int bits, bool is_prompt) {
  const at::Tensor weight = in.on_host({in.length(70, 8192), in.length(300, 2048)});
  const PanelMatrix packed =
      bits > 0 ? coded(weight, bits, zeros)
               : PanelMatrix::pack(weight.masked_fill(in.on_host(weight.sizes()).erf().abs() < zeros, 0), stored);
  const at::ScalarType type = in.device.is_cpu() ? at::kFloat : at::kBFloat16;
  const at::Tensor dense = packed.unpack().to(in.device, type), bias = in.normal({weight.size(0)}),
                   rounded_bias = bias.to(type);
  const auto resident = in.device.is_cpu() ? nullptr : std::make_shared<DeviceMatrix>(packed, in.device);
  Tensors inputs;
  for (const int64_t rows : is_prompt ? std::set{in.length(19, 64), in.length(gpu::CodedProduct::kMostRows + 1, 64)}
                                      : std::set<int64_t>{1, in.length(2, 1), in.length(9, 1)})
    inputs.push_back(in.normal({rows, weight.size(1)}, type));
  return both_ways([=](bool tuned) {
    Tensors results;
    for (const at::Tensor& x : inputs) {
      results.push_back(!tuned     ? at::linear(x, dense, rounded_bias)
                        : resident ? resident->multiply(x, bias)
                                   : multiply(x, packed, bias));
    }
    return results;
  });
}

/// An MLP for one token. With `rms` it is gated. `pack` gives each of its layers in turn.
Twins token_twins(Inputs& in, bool rms, int64_t inner, PanelMatrix (*pack)(const at::Tensor&, size_t layer)) {
  const int64_t width = in.length(40, 2048);
  inner = in.length(inner, 14336);
  const at::Tensor x = in.normal({1, width});
  const Norm norm{in.normal({width}), rms ? at::Tensor() : in.normal({width}), rms, 1e-5};
  const Activation activation = rms ? Activation::kSilu : Activation::kGeluTanh;
  std::vector<DeviceLayer> layers;
  Tensors dense;
  for (size_t i = 0, last = rms ? 2 : 1; i <= last; ++i) {
    const PanelMatrix packed = pack(in.on_host({i < last ? inner : width, i < last ? width : inner}), i);
    layers.push_back({{packed, in.device}, in.normal({packed.parts().outputs})});
    dense.push_back(packed.unpack().to(x.options()));
  }
  return both_ways([=](bool tuned) -> Tensors {
    const at::Tensor sum = x.clone();
    if (tuned) {
      add_product(sum, 0.5, normalise_and_multiply(x, norm, std::span(layers).first(layers.size() - 1)), layers.back(),
                  activation);
      return {sum};
    }
    const at::Tensor y = add_and_normalise_reference(x, {}, norm, at::kFloat).normalised;
    const auto layer = [&](size_t i, const at::Tensor& input) { return at::linear(input, dense[i], layers[i].bias); };
    return {sum.add_(
        layer(layers.size() - 1, activate_reference(layer(0, y), activation, rms ? layer(1, y) : at::Tensor())), 0.5)};
  });
}

PanelMatrix dense_layer(const at::Tensor& normal, size_t layer) {
  return PanelMatrix::pack(normal / std::sqrt(normal.size(1)), std::array{at::kFloat, at::kHalf, at::kChar}.at(layer));
}

PanelMatrix sparse_layer(const at::Tensor& normal, size_t layer) {
  return dense_layer(normal * (normal.abs() > 1.2), layer);
}

PanelMatrix coded_layer(const at::Tensor& normal, size_t layer) {
  return coded(normal, std::array{2, 6, 4}.at(layer), 0);
}

Twins routed_twins(Inputs& in) {
  const at::Tensor weights = in.on_host({3, in.length(70, 2048), in.length(300, 2048)});
  const at::Tensor x = in.normal({5, weights.size(2)}, at::kBFloat16),
                   chosen = at::tensor({2L, 0L, 1L, 3L, 2L}).to(in.device);
  std::vector<DeviceMatrix> matrices;
  Tensors dense;
  for (const PanelMatrix& packed :
       {PanelMatrix::pack(weights[0], at::kBFloat16), PanelMatrix::pack(weights[1].relu(), at::kBFloat16),
        PanelMatrix::pack(weights[2], at::kChar), coded(weights[0] * 3, 5, 0)}) {
    matrices.emplace_back(packed, in.device);
    dense.push_back(packed.unpack().to(x.options()));
  }
  return both_ways([=, routed = RoutedMatrices(matrices, in.device), stack = at::stack(dense)](bool tuned) -> Tensors {
    return {tuned ? routed.multiply(x, chosen) : stack.index_select(0, chosen).bmm(x.unsqueeze(2)).squeeze(2)};
  });
}

Twins grouped_twins(Inputs& in, at::ScalarType type, int64_t misalignment) {
  const int64_t unit = in.length(3, 1021), width = in.length(24, 1024) + misalignment;
  const at::Tensor ends = at::tensor({1, 1, 3, 4, 8, 8}, at::kInt).mul(unit).to(in.device);  // Two groups are empty.
  return differentiated({in.normal({8 * unit, width}, type), in.normal({6, 2 * width, width}, type)},
                        [=](const Tensors& x, bool tuned) -> Tensors {
                          return {(tuned ? grouped_linear : grouped_linear_reference)(x[0], x[1].unbind(), ends)};
                        });
}

Twins spectral_twins(Inputs& in) {
  const at::Tensor matrix = in.positive_definite(in.length(43, 2048)),
                   rows = in.normal({in.length(5, 2048), matrix.size(0)});
  return both_ways([=, solver = SpectralSolver(matrix)](bool tuned) -> Tensors {
    const at::Tensor solved = rows.clone();
    tuned ? solver.solve(solved, 0.25) : CholeskySolver(ops::cholesky(matrix, 0.25).value_or(matrix)).solve(solved);
    return {solved};
  });
}

// The rest have tuned forms on the CPU alone.

Twins linear_twins(Inputs& in) {
  const int64_t rows = in.length(37, 2048), depth = in.length(53, 768), columns = in.length(67, 768);
  return differentiated({in.normal({rows, depth}), in.normal({columns, depth}), in.normal({columns})},
                        [](const Tensors& x, bool tuned) -> Tensors {
                          return {tuned ? linear(x[0], x[1], x[2]) : at::linear(x[0], x[1], x[2])};
                        });
}

template <class Layout>
Twins right_factor_twins(Inputs& in, double zeros) {
  const at::Tensor a = in.normal({in.length(37, 2048), in.length(54, 768)}),
                   dense = in.normal({a.size(1), in.length(66, 768)});
  const at::Tensor b = dense.masked_fill(dense.erf().abs() < zeros, 0), bias = in.normal({b.size(1)});
  const auto laid_out = std::make_shared<Layout>(b);
  return both_ways([=](bool tuned) -> Tensors { return {tuned ? laid_out->multiply(a, bias) : bias.addmm(a, b)}; });
}

Twins sparse_layer_twins(Inputs& in) {
  const at::Tensor mask = in.normal({in.length(67, 768), in.length(53, 768)}) > 1.3;
  const SparsePattern pattern(mask);
  return differentiated(
      {in.normal({in.length(37, 2048), mask.size(1)}), in.normal({pattern.size()})},
      [=](const Tensors& x, bool tuned) -> Tensors {
        return {tuned ? sparse_linear(x[0], pattern, x[1], {}) : at::linear(x[0], pattern.dense(x[1]))};
      });
}

Twins gram_twins(Inputs& in) {
  const at::Tensor x = in.normal({in.length(91, 4096), in.length(53, 768)});
  return both_ways([=](bool tuned) -> Tensors {
    if (!tuned) return {x.t().mm(x)};
    GramSum sum;
    sum.add(x);
    return {sum.finish()};
  });
}

Twins cholesky_twins(Inputs& in) {
  const at::Tensor matrix = in.positive_definite(in.length(203, 768)),
                   rows = in.normal({in.length(5, 768), matrix.size(0)});
  return both_ways([=](bool tuned) -> Tensors {
    const at::Tensor lower = tuned ? ops::cholesky(matrix, 0.0).value_or(matrix) : at::linalg_cholesky(matrix);
    if (!tuned) return {lower, at::cholesky_solve(rows.t(), lower).t()};
    const at::Tensor solved = rows.clone();
    CholeskySolver(lower).solve(solved);
    return {lower, solved};
  });
}

Twins normal_equations_twins(Inputs& in) {
  const at::Tensor a = in.normal({in.length(43, 512), in.length(91, 4096)}, at::kDouble),
                   b = a.select(1, 0).contiguous();
  return both_ways([=](bool tuned) -> Tensors {
    if (!tuned) return {at::cholesky_solve(b.unsqueeze(1), at::linalg_cholesky(a.mm(a.t()))).squeeze(1)};
    NormalEquations equations(a);
    return {equations.factor(0) ? equations.solve(b) : b};
  });
}

Twins frank_wolfe_twins(Inputs& in) {
  const at::Tensor gram = in.positive_definite(in.length(44, 256)),
                   weight = in.normal({in.length(5, 256), gram.size(0)});
  const at::Tensor start = largest_magnitudes_reference(weight, gram.size(0), gram.size(0) / 2);
  const MaskRelaxation problem{gram, weight, start, at::zeros_like(start), gram.size(0), 4, 0};
  return both_ways([=](bool tuned) -> Tensors { return {(tuned ? relax_mask : relax_mask_reference)(problem).mask}; });
}

Twins jets_twins(Inputs& in) {
  const int64_t width = in.length(7, 32);
  const auto layers =
      std::make_shared<std::vector<JetOp>>(std::vector<JetOp>{{JetOp::Kind::kLinear, 2, width},
                                                              {JetOp::Kind::kSin, width, width},
                                                              {JetOp::Kind::kLinear, width, 1, 3 * width}});
  const auto jet = std::make_shared<Jet>(std::set<Derivative>{{2, 0, 0, 0}, {0, 2, 0, 0}});
  const at::Tensor weights = in.normal({4 * width + 1}, at::kDouble);
  const at::Tensor points = in.normal({2, jet->size(), in.length(37, 8192)}, at::kDouble);
  return both_ways([=](bool tuned) -> Tensors {
    const std::unique_ptr<Pass> pass = (tuned ? run_jets : run_jets_reference)(*layers, *jet, weights, points, true);
    return {pass->outputs, pass->gradient(pass->outputs)};
  });
}

Twins trust_box_twins(Inputs& in) {
  const Tensors x = in.normal({3, in.length(301, 1 << 20)}, at::kDouble).unbind();
  return both_ways([=](bool tuned) -> Tensors {
    const at::Tensor weights = x[2].abs();
    return {(tuned ? trust_box : trust_box_reference)(x[0], x[1], weights, x[0] - 1, x[0] + 1, 0.5).step, weights};
  });
}

/// An operation whose inputs `make` draws, given these further arguments.
template <class Make, class... Arguments>
auto drawn(Make make, Arguments... arguments) {
  return [=](c10::Device device, Extent extent) {
    const c10::InferenceMode plain(false);
    const FullPrecision precision;
    Inputs inputs(device, extent);
    return make(inputs, arguments...);
  };
}

}  // namespace

std::span<const TunedOperation> tuned_operations() {
  using enum DeviceKernel;
  constexpr double kSingle = 2e-4, kHalf = 4e-2, kDouble = 1e-9;
  static const std::vector<TunedOperation> kAll = {
      {"RMSNorm", kSingle, drawn(norm_twins, true, at::kFloat), kNorm},
      {"LayerNorm, bfloat16", kHalf, drawn(norm_twins, false, at::kBFloat16), kNorm, false},
      {"rotary", kSingle, drawn(rotation_twins, at::kFloat), kRotation},
      {"rotary, float16", kHalf, drawn(rotation_twins, at::kHalf), kRotation, false},
      {"gated activation", kSingle, drawn(gate_twins, at::kFloat), kGate},
      {"gated activation, bfloat16", kHalf, drawn(gate_twins, at::kBFloat16), kGate, false},
      {"cross-entropy", kSingle, drawn(cross_entropy_twins, at::kFloat), kSoftmaxLoss},
      {"cross-entropy, bfloat16", kHalf, drawn(cross_entropy_twins, at::kBFloat16), kSoftmaxLoss, false},
      {"packed attention", kSingle, drawn(packed_attention_twins, at::kFloat), {}, true, true},
      {"packed attention, bfloat16", kHalf, drawn(packed_attention_twins, at::kBFloat16), kPackedAttention, false},
      {"decoding attention, bfloat16", kHalf, drawn(decoding_twins, at::kBFloat16, 4096, 0), kNextAttention, false},
      {"decoding attention, float16", kHalf, drawn(decoding_twins, at::kHalf, 16, 0), kNextAttention, false},
      {"decoding attention, windowed and capped", kSingle, drawn(decoding_twins, at::kFloat, 7, 0.5), kNextAttention,
       false},
      {"AdamW", kSingle, drawn(adamw_twins), kAdamW},
      {"largest magnitudes", 0, drawn(selection_twins), kSelection},
      {"SparseGPT's sweep", kSingle, drawn(compensation_twins), kCompensation},
      {"SparseSwaps", 0, drawn(swaps_twins), kSwaps},
      {"rounding with feedback", 0, drawn(rounding_twins), kRounding},
      {"packed product, 60% zeros", kHalf, drawn(panels_twins, at::kBFloat16, 0.45, 0, false), kRowProducts},
      {"packed product, int8", kHalf, drawn(panels_twins, at::kChar, 0, 0, false), kRowProducts},
      {"packed product, int8 with 60% zeros", kHalf, drawn(panels_twins, at::kChar, 0.45, 0, false), kRowProducts},
      {"packed product, 3 bits after a tier of 6", kHalf, drawn(panels_twins, at::kByte, 0, 3, false), kRowProducts},
      {"packed product, 4 bits", kHalf, drawn(panels_twins, at::kByte, 0, 4, false), kRowProducts},
      {"packed product, 6 bits with 60% zeros", kHalf, drawn(panels_twins, at::kByte, 0.6, 6, false), kRowProducts},
      {"packed product, 5 bits, for a short prompt", kHalf, drawn(panels_twins, at::kByte, 0, 5, true), kRowProducts},
      {"a token's MLP, after a LayerNorm", kSingle, drawn(token_twins, false, 24, dense_layer), kRowProducts, false},
      {"a token's MLP, sparse", kSingle, drawn(token_twins, true, 72, sparse_layer), kRowProducts, false},
      {"a token's MLP, in codes", kHalf, drawn(token_twins, true, 24, coded_layer), kRowProducts, false},
      {"experts' products for a token", kHalf, drawn(routed_twins), kRoutedProducts, false},
      {"experts' products in groups, bfloat16", kHalf, drawn(grouped_twins, at::kBFloat16, 0), kGroupedLinear, false},
      {"experts' products in tiles, bfloat16", kHalf, drawn(grouped_twins, at::kBFloat16, 4), kGroupedLinear, false},
      {"experts' products in tiles, float32", kSingle, drawn(grouped_twins, at::kFloat, 0), kGroupedLinear, false},
      {"shifted solves, float16", 4e-3, drawn(spectral_twins), {}, false},
      {"linear layer", kSingle, drawn(linear_twins)},
      {"Strassen's product", kSingle, drawn(right_factor_twins<StrassenMatrix>, 0)},
      {"sparse product", kSingle, drawn(right_factor_twins<SparseMatrix>, 0.9)},
      {"sparse layer", kSingle, drawn(sparse_layer_twins)},
      {"Gram matrix", kSingle, drawn(gram_twins)},
      {"Cholesky", kSingle, drawn(cholesky_twins), {}, true, true},
      {"normal equations", kDouble, drawn(normal_equations_twins), {}, true, true},
      {"Frank-Wolfe", kSingle, drawn(frank_wolfe_twins)},
      {"jets", kDouble, drawn(jets_twins)},
      {"trust box", kDouble, drawn(trust_box_twins)}};
  return kAll;
}

std::vector<at::Tensor> results_of(const Twins::Form& form) {
  const c10::InferenceMode plain(false);  // It also turns gradients on.
  const FullPrecision precision;
  return form();
}

double disagreement(const Twins& twins) {
  const Tensors found = results_of(twins.tuned), expected = results_of(twins.twin);
  if (!std::ranges::equal(found, expected, {}, &at::Tensor::sizes, &at::Tensor::sizes)) return INFINITY;
  double worst = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    const at::Tensor wanted = expected[i].detach().cpu().to(at::kDouble), own = found[i].detach().cpu();
    const at::Tensor error = (wanted - own.to(at::kDouble)).abs().max() / wanted.abs().max().clamp_min(1e-30);
    worst = std::max(worst, error.nan_to_num(INFINITY, INFINITY).item<double>());
  }
  return worst;
}

}  // namespace palmette::ops
