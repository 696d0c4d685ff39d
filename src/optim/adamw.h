#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "core/state.h"

namespace palmette::optim {

struct Parameter {
  std::string name;
  at::Tensor value;  ///< Updated in place.
  at::Tensor mask;   ///< Optional. Entries where it is false get no gradient, so zeros there stay zeros.
  double rate_scale = 1;
};

struct AdamWOptions {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;
};

/// AdamW (Loshchilov and Hutter 2019), in one pass over memory:
///   m <- b1 m + (1 - b1) g,   v <- b2 v + (1 - b2) g^2
///   w <- (1 - rate decay) w - rate m' / (sqrt(v') + epsilon),   with m' and v' corrected for their zero start.
class AdamW {
 public:
  AdamW(std::vector<Parameter> parameters, const AdamWOptions& options);

  /// One gradient for each parameter, in order.
  void step(const std::vector<at::Tensor>& gradients, double rate);

  [[nodiscard]] NamedState state() const;

 private:
  std::vector<Parameter> parameters_;
  AdamWOptions options_;
  std::vector<at::Tensor> first_moments_;
  std::vector<at::Tensor> second_moments_;
  at::Tensor steps_;
};

/// The share of the peak rate at `step` of `total`: a linear rise over `warmup` steps, then half a cosine to zero.
double cosine_schedule(int64_t step, int64_t warmup, int64_t total);

}  // namespace palmette::optim
