#include "models/modules.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "ops/layers.h"

namespace palmette::models {

template <class Layout>
const Layout& Linear::packed() const {
  const Layout* kept = std::get_if<Layout>(&packed_);
  if (kept != nullptr && (!weight_.defined() || packed_version_ == weight_._version())) return *kept;
  packed_version_ = weight_._version();
  return packed_.emplace<Layout>(weight_.detach().t());
}

at::Tensor Linear::operator()(const at::Tensor& x) const {
  const bool frozen = !weight_.defined();
  if (!frozen && c10::GradMode::is_enabled()) {
    packed_ = {};
    return ops::linear(x, weight_, bias_, training_type_);
  }
  if (!frozen && ops::StrassenMatrix::pays(weight_, x.size(0))) return packed<ops::StrassenMatrix>().multiply(x, bias_);
  return ops::matmul(x, packed<ops::PackedMatrix>(), bias_);
}

void Linear::freeze() {
  packed<ops::PackedMatrix>();
  weight_.reset();
}

at::Tensor Norm::operator()(const at::Tensor& x) const {
  return rms ? at::rms_norm(x, {x.size(-1)}, weight, epsilon) : at::layer_norm(x, {x.size(-1)}, weight, bias, epsilon);
}

}  // namespace palmette::models
