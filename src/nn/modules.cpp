#include "nn/modules.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "ops/dense/linear.h"
#include "ops/device.h"
#include "ops/nn/grouped_linear.h"
#include "ops/nn/layers.h"
#include "ops/packed/panel_product.h"
#include "ops/sparse/sparse_pattern.h"

namespace palmette::nn {

at::Tensor Linear::with_bias(const at::Tensor& x, const at::Tensor& bias) const {
  if (!adapter_.down.defined()) return unadapted(x, bias);
  const at::ScalarType type = c10::GradMode::is_enabled() ? training_type_ : at::kFloat;
  if (adapter_.masked) return ops::linear(x, merged_weight(), bias, type);
  // The first block's input is the same at every step, so the adapter salts the choice.
  const bool drops = adapter_.dropout > 0 && c10::GradMode::is_enabled();
  const at::Tensor input = drops ? ops::dropout(x, adapter_.dropout, adapter_.up.detach()[0].sum()) : x;
  return unadapted(x, bias).add_(
      ops::linear(ops::linear(input, adapter_.down, {}, type) * adapter_.scale, adapter_.up, {}, type));
}

bool Linear::can_group(std::span<const Linear* const> layers, c10::Device device) {
  const Adapter& first = layers[0]->adapter_;
  return ops::has_grouped_linear(device) && std::ranges::all_of(layers, [&](const Linear* layer) {
           const Adapter& own = layer->adapter_;
           return layer->weight_.defined() && !layer->bias_.defined() && !layer->pattern_ &&
                  own.masked == first.masked && own.down.defined() == first.down.defined();
         });
}

at::Tensor Linear::grouped(std::span<const Linear* const> layers, const at::Tensor& x, const at::Tensor& ends) {
  const auto each = [&](const auto& matrix_of) {
    std::vector<at::Tensor> matrices(layers.size());
    std::ranges::transform(layers, matrices.begin(), matrix_of);
    return matrices;
  };
  const Adapter& first = layers[0]->adapter_;
  if (!first.down.defined() || first.masked) return ops::grouped_linear(x, each(&Linear::merged_weight), ends);
  const int64_t padding = -first.down.size(0) & (ops::kGroupedAlignment - 1);
  const at::Tensor down = at::stack(each([](const Linear* layer) { return layer->adapter_.down; })),
                   up = at::stack(each([](const Linear* layer) { return layer->adapter_.up; }));
  const at::Tensor input = first.dropout > 0 ? ops::dropout(x, first.dropout, first.up.detach()[0].sum()) : x;
  const at::Tensor inner =
      ops::grouped_linear(input, at::constant_pad_nd(down, {0, 0, 0, padding}).unbind(), ends) * first.scale;
  return ops::grouped_linear(x, each(&Linear::weight_), ends) +
         ops::grouped_linear(inner, at::constant_pad_nd(up, {0, padding}).unbind(), ends);
}

at::ScalarType Linear::input_type(const at::Tensor& x) const {
  return ops::activation_type(
      x, c10::GradMode::is_enabled() || !weight_.defined() ? training_type_ : weight_.scalar_type());
}

at::Tensor Linear::merged_weight() const {
  if (!adapter_.down.defined()) return weight_;
  const at::Tensor sum = at::addmm(weight_, adapter_.up, adapter_.down, 1, adapter_.scale);
  return adapter_.masked ? at::where(weight_ != 0, sum, 0) : sum;
}

at::Tensor Linear::unadapted(const at::Tensor& x, const at::Tensor& bias) const {
  if (panels_) return ops::multiply(x, *panels_, bias);
  if (device_matrix_) return device_matrix_->multiply(x, bias);
  if (c10::GradMode::is_enabled()) {
    if (packed_) packed_.reset();  // Threads that train side by side then write nothing.
    if (!pattern_) return ops::linear(x, weight_, bias, training_type_);
    const at::Tensor values = values_.defined() ? values_ : weight_.flatten().index_select(0, kept_);
    return sparse_linear(x.to(values.scalar_type()), *pattern_, values, bias).to(x.scalar_type());
  }
  return prepared(x.size(0)).multiply(x, bias);
}

const ops::RightFactor& Linear::prepared(int64_t rows) const {
  if (packed_ && packed_version_ == weight_._version() && packed_->suits(rows)) return *packed_;
  packed_version_ = weight_._version();
  return packed_.emplace(weight_.detach().t(), rows);
}

void Linear::train_only(const at::Tensor& mask) {
  if (!ops::trains_faster_sparse(mask, training_type_)) return;
  pattern_.emplace(mask);
  kept_ = mask.flatten().nonzero().flatten();
}

void Linear::keep_only(const at::Tensor& mask, const at::Tensor& values) {
  pattern_ = mask.defined() ? std::optional(SparsePattern(mask)) : std::nullopt;
  values_ = values;
}

}  // namespace palmette::nn
