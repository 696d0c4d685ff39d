// Averaging gradients and clipping their norm.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace palmette::optim {

/// Turns the sum of the squares of some gradients, a float64 scalar, into that of all.
using WholeSquares = std::function<at::Tensor(const at::Tensor&)>;

/// Divides the weights' grad() by `terms`, and shortens them to the norm `clip` unless that is zero. Returns the norm
/// between the two; if that is not finite, nothing has changed. `whole` is for gradients that are only a part.
double average_and_clip(const std::vector<at::Tensor>& weights, int64_t terms, double clip,
                        const WholeSquares& whole = {});

/// Averages and clips without waiting for the device, where the norm stays. If the norm is not finite, neither are the
/// gradients.
at::Tensor average_and_clip_in_queue(const std::vector<at::Tensor>& weights, int64_t terms, double clip,
                                     at::Device device, const WholeSquares& whole);

/// The two steps of average_and_clip, for a caller that finds the sum of squares elsewhere.
double gradient_squares(const std::vector<at::Tensor>& weights);
double scale_gradients(const std::vector<at::Tensor>& weights, double squares, int64_t terms, double clip);
/// The two steps of average_and_clip_in_queue, on float64 scalars that stay on the device.
at::Tensor gradient_squares(const std::vector<at::Tensor>& weights, at::Device device);
at::Tensor scale_gradients_in_queue(const std::vector<at::Tensor>& weights, const at::Tensor& squares, int64_t terms,
                                    double clip);

}  // namespace palmette::optim
