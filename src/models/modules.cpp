#include "models/modules.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "ops/layers.h"

namespace palmette::models {

at::Tensor Linear::operator()(const at::Tensor& x) const {
  const bool frozen = !weight_.defined();
  if (!frozen && c10::GradMode::is_enabled()) {
    packed_.reset();
    return ops::linear(x, weight_, bias_, training_type_);
  }
  if (!packed_ || (!frozen && (packed_version_ != weight_._version() || !packed_->suits(x.size(0))))) {
    packed_.emplace(weight_.detach().t(), x.size(0));
    packed_version_ = weight_._version();
  }
  return packed_->multiply(x, bias_);
}

void Linear::freeze() {
  packed_.emplace(weight_.detach().t(), 1);
  weight_.reset();
}

at::Tensor Norm::operator()(const at::Tensor& x) const {
  return rms ? at::rms_norm(x, {x.size(-1)}, weight, epsilon) : at::layer_norm(x, {x.size(-1)}, weight, bias, epsilon);
}

}  // namespace palmette::models
