#include "models/modules.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "ops/layers.h"

namespace palmette::models {

const ops::PackedMatrix& Linear::packed() const {
  if (packed_ && (!weight_.defined() || packed_version_ == weight_._version())) return *packed_;
  packed_version_ = weight_._version();
  return packed_.emplace(weight_.detach().t());
}

at::Tensor Linear::operator()(const at::Tensor& x) const {
  if (!c10::GradMode::is_enabled() || !weight_.defined()) return ops::matmul(x, packed(), bias_);
  packed_.reset();
  return ops::linear(x, weight_, bias_);
}

void Linear::freeze() {
  packed();
  weight_.reset();
}

at::Tensor Norm::operator()(const at::Tensor& x) const {
  return rms ? at::rms_norm(x, {x.size(-1)}, weight, epsilon) : at::layer_norm(x, {x.size(-1)}, weight, bias, epsilon);
}

}  // namespace palmette::models
