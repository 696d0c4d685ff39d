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

/// grouped_linear by tiles. The backward pass copies each tile's weight again, since all the copies are three times as
/// large as the weights.
struct TiledLinear : torch::autograd::Function<TiledLinear> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weights,
                            const at::Tensor& ends) {
    context->save_for_backward({x, weights, ends});
    const RowTiles tiles(x.size(0), ends);
    return tiles.untiled(tiles.tiled(x).bmm(weights.index_select(0, tiles.groups).mT()));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &x = saved[0], &weights = saved[1];
    const RowTiles tiles(x.size(0), saved[2]);
    const at::Tensor gradient = tiles.tiled(gradients[0]);
    variable_list result(3);
    if (context->needs_input_grad(0)) result[0] = tiles.untiled(gradient.bmm(weights.index_select(0, tiles.groups)));
    if (context->needs_input_grad(1)) {
      const at::Tensor parts = gradient.mT().bmm(tiles.tiled(x)).to(at::promote_types(x.scalar_type(), at::kFloat));
      result[1] = parts.new_zeros(weights.sizes()).index_add_(0, tiles.groups, parts).to(weights.scalar_type());
    }
    return result;
  }
};

}  // namespace

bool has_grouped_linear(c10::Device device) { return has_kernel(DeviceKernel::kGroupedLinear, device); }

at::Tensor grouped_linear(const at::Tensor& x, const at::Tensor& weights, const at::Tensor& ends) {
  const bool suits_torch = x.scalar_type() == at::kBFloat16 && weights.size(1) % kGroupedAlignment == 0 &&
                           weights.size(2) % kGroupedAlignment == 0 &&
                           module_of(x.device())->groups_products(x.device());
  return suits_torch ? at::_grouped_mm(x, weights.mT(), ends) : TiledLinear::apply(x, weights, ends);
}

at::Tensor grouped_linear_reference(const at::Tensor& x, const at::Tensor& weights, const at::Tensor& ends) {
  std::vector<at::Tensor> parts = x.tensor_split(ends.slice(0, 0, -1).to(at::kCPU, at::kLong));
  std::ranges::transform(parts, weights.unbind(), parts.begin(),
                         [](const at::Tensor& rows, const at::Tensor& weight) { return at::linear(rows, weight); });
  return at::cat(parts);
}

}  // namespace palmette::ops
