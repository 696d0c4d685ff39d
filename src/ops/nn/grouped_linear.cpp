#include "ops/nn/grouped_linear.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/device_kernels.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// The rows in tiles of one height, each of one group, so that a batched product takes them all. A group's last tile is
/// filled with zeros. Tiles half as high as the mean group add at most half as many rows again, wherever the groups
/// end.
class RowTiles {
 public:
  RowTiles(int64_t rows, const at::Tensor& ends) : height_(std::max<int64_t>(1, divide_up(rows, 2 * ends.numel()))) {
    const at::Tensor last = ends.to(at::kLong), first = at::constant_pad_nd(last, {1, -1});
    const at::Tensor tiles = (last - first + (height_ - 1)).div(height_, "floor"), tile_ends = tiles.cumsum(0);
    const auto group_of = [&](const at::Tensor& bounds, int64_t count) {
      return at::searchsorted(bounds, at::arange(count, last.options()), /*out_int32=*/false, /*right=*/true);
    };
    groups = group_of(tile_ends, (rows + ends.numel() * (height_ - 1)) / height_).clamp_max_(ends.numel() - 1);
    places_ = at::arange(rows, last.options()) +
              ((tile_ends - tiles) * height_ - first).index_select(0, group_of(last, rows));
  }

  [[nodiscard]] at::Tensor tiled(const at::Tensor& x) const {
    return x.new_zeros({groups.numel() * height_, x.size(1)}).index_copy_(0, places_, x).unflatten(0, {-1, height_});
  }
  [[nodiscard]] at::Tensor untiled(const at::Tensor& tiles) const {
    return tiles.flatten(0, 1).index_select(0, places_);
  }

  at::Tensor groups;  ///< Of each tile.

 private:
  int64_t height_;
  at::Tensor places_;  // Of each row.
};

/// grouped_linear by tiles, whose inputs are the weights and then x. The backward pass copies each tile's weight again,
/// since all those copies are three times as large as the weights.
struct TiledLinear : torch::autograd::Function<TiledLinear> {
  static at::Tensor forward(AutogradContext* context, at::TensorList inputs, const at::Tensor& ends) {
    context->save_for_backward(inputs.vec());
    context->saved_data["ends"] = ends;
    const RowTiles tiles(inputs.back().size(0), ends);
    return tiles.untiled(tiles.tiled(inputs.back()).bmm(weights_of(tiles, inputs).mT()));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list inputs = context->get_saved_variables();
    const at::Tensor& x = inputs.back();
    const int64_t groups = std::ssize(inputs) - 1;
    const RowTiles tiles(x.size(0), context->saved_data["ends"].toTensor());
    const at::Tensor gradient = tiles.tiled(gradients[0]);
    variable_list result(groups);
    if (std::any_of(inputs.begin(), inputs.end() - 1,
                    [](const at::Tensor& weight) { return weight.requires_grad(); })) {
      const at::Tensor parts = gradient.mT().bmm(tiles.tiled(x)).to(inputs[0].scalar_type());
      result = parts.new_zeros({groups, parts.size(1), parts.size(2)}).index_add_(0, tiles.groups, parts).unbind();
    }
    result.push_back(x.requires_grad() ? tiles.untiled(gradient.bmm(weights_of(tiles, inputs))) : at::Tensor());
    result.emplace_back();
    return result;
  }

 private:
  static at::Tensor weights_of(const RowTiles& tiles, at::TensorList inputs) {
    return at::stack(inputs.slice(0, inputs.size() - 1)).to(inputs.back().scalar_type()).index_select(0, tiles.groups);
  }
};

}  // namespace

bool has_grouped_linear(c10::Device device) { return has_kernel(DeviceKernel::kGroupedLinear, device); }

at::Tensor grouped_linear(const at::Tensor& x, std::vector<at::Tensor> weights, const at::Tensor& ends) {
  if (x.scalar_type() == at::kBFloat16 && weights[0].size(0) % kGroupedAlignment == 0 &&
      weights[0].size(1) % kGroupedAlignment == 0 && module_of(x.device())->groups_products(x.device()))
    return at::_grouped_mm(x, at::stack(weights).to(at::kBFloat16).mT(), ends);
  weights.push_back(x);
  return TiledLinear::apply(at::TensorList(weights), ends);
}

at::Tensor grouped_linear_reference(const at::Tensor& x, std::vector<at::Tensor> weights, const at::Tensor& ends) {
  std::vector<at::Tensor> parts = x.tensor_split(ends.slice(0, 0, -1).to(at::kCPU, at::kLong));
  for (size_t i = 0; i < parts.size(); ++i) parts[i] = at::linear(parts[i], weights[i].to(x.scalar_type()));
  return at::cat(parts);
}

}  // namespace palmette::ops
