#include "optim/engine/clip.h"

#include <ATen/ATen.h>

namespace palmette::optim {
namespace {

std::vector<at::Tensor> gradients_of(const std::vector<at::Tensor>& weights) {
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& weight : weights) {
    if (weight.grad().defined()) gradients.push_back(weight.grad());
  }
  return gradients;
}

}  // namespace

at::Tensor gradient_squares(const std::vector<at::Tensor>& weights, at::Device device) {
  const std::vector<at::Tensor> gradients = gradients_of(weights);
  const at::TensorOptions like = at::device(device).dtype(at::kDouble);
  return gradients.empty() ? at::zeros({}, like) : at::stack(at::_foreach_norm(gradients)).to(like).square().sum();
}

double gradient_squares(const std::vector<at::Tensor>& weights) {
  return gradient_squares(weights, at::kCPU).item<double>();
}

double scale_gradients(const std::vector<at::Tensor>& weights, double squares, int64_t terms, double clip) {
  const double mean = 1 / static_cast<double>(terms), norm = mean * std::sqrt(squares);
  const double factor = mean * (clip > 0 ? std::min(1.0, clip / (norm + 1e-6)) : 1);
  const std::vector<at::Tensor> gradients = gradients_of(weights);
  if (std::isfinite(norm) && factor != 1 && !gradients.empty()) at::_foreach_mul_(gradients, factor);
  return norm;
}

double average_and_clip(const std::vector<at::Tensor>& weights, int64_t terms, double clip, const WholeSquares& whole) {
  const double own = gradient_squares(weights);
  return scale_gradients(weights, whole ? whole(at::scalar_tensor(own, at::kDouble)).item<double>() : own, terms, clip);
}

at::Tensor average_and_clip_in_queue(const std::vector<at::Tensor>& weights, int64_t terms, double clip,
                                     at::Device device, const WholeSquares& whole) {
  const at::Tensor own = gradient_squares(weights, device);
  return scale_gradients_in_queue(weights, whole ? whole(own) : own, terms, clip);
}

at::Tensor scale_gradients_in_queue(const std::vector<at::Tensor>& weights, const at::Tensor& squares, int64_t terms,
                                    double clip) {
  const std::vector<at::Tensor> gradients = gradients_of(weights);
  const double mean = 1 / static_cast<double>(terms);
  at::Tensor norm = squares.sqrt() * mean;
  if (gradients.empty()) return norm;
  const at::Tensor factor = clip > 0 ? (clip / (norm + 1e-6)).clamp_max(1) * mean : at::full_like(norm, mean);
  at::_foreach_mul_(gradients, factor.to(gradients[0].scalar_type()));
  return norm;
}

}  // namespace palmette::optim
