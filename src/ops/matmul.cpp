#include "ops/matmul.h"

#include <ATen/ATen.h>

#include "kernels/gemm.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using kernels::kTileColumns;
using kernels::kTileRows;

kernels::Packed layout(const PackedMatrix& b) {
  return {.data = b.storage().data_ptr<float>(), .depth = b.depth(), .columns = b.columns()};
}

/// Tall tiles reuse a block of B for longer; several tiles a thread even out the load.
int64_t rows_per_tile(int64_t rows, int64_t column_tiles) {
  constexpr int64_t kTallest = 528;
  constexpr int64_t kShortest = 96;
  const int64_t threads = available_threads();
  const int64_t wanted = threads == 1 ? 1 : std::min(divide_up(8 * threads, column_tiles), rows / kShortest);
  return divide_up(divide_up(rows, std::max(wanted, divide_up(rows, kTallest))), kTileRows) * kTileRows;
}

}  // namespace

PackedMatrix::PackedMatrix(const at::Tensor& matrix) : depth_(matrix.size(0)), columns_(matrix.size(1)) {
  if (!is_cpu_float(matrix)) {
    storage_ = matrix;
    return;
  }
  const at::Tensor source = matrix.stride(0) == 1 || matrix.stride(1) == 1 ? matrix : matrix.contiguous();
  storage_ = at::empty({kernels::packed_size(depth_, columns_)}, at::kFloat);
  const kernels::Packed packed = layout(*this);
  parallel_tasks(divide_up(columns_, kTileColumns), [&](int64_t tile) {
    kernels::pack(source.const_data_ptr<float>(), source.stride(0), source.stride(1), tile * kTileColumns,
                  std::min(columns_, (tile + 1) * kTileColumns), packed);
  });
}

void matmul_into(const at::Tensor& out, const at::Tensor& a, const PackedMatrix& b, const Product& product) {
  TORCH_CHECK(a.dim() == 2 && a.size(1) == b.depth() && out.size(0) == a.size(0) && out.size(1) == b.columns(),
              "matmul: cannot multiply ", a.sizes(), " by [", b.depth(), ", ", b.columns(), "] into ", out.sizes());
  const bool biased = product.bias.defined() && !product.accumulate;
  if (!is_cpu_float(a)) {
    out.addmm_(a, b.storage(), product.accumulate ? 1 : 0, product.alpha);
    if (biased) out.add_(product.bias);
    return;
  }
  if (out.numel() == 0) return;
  TORCH_CHECK(b.depth() > 0 && (out.stride(1) == 1 || out.size(1) == 1), "matmul: unsupported layout");
  const at::Tensor left = a.stride(1) == 1 ? a : row_major(a);
  const at::Tensor bias = biased ? product.bias.contiguous() : at::Tensor();
  const int64_t column_tiles = divide_up(b.columns(), kTileColumns);
  const int64_t rows = a.size(0);
  const int64_t height = rows_per_tile(rows, column_tiles);
  const int64_t row_tiles = divide_up(rows, height);
  const kernels::GemmTile whole{.a = left.const_data_ptr<float>(),
                                .a_stride = left.stride(0),
                                .b = layout(b),
                                .c = out.data_ptr<float>(),
                                .c_stride = out.stride(0),
                                .depth = b.depth(),
                                .alpha = product.alpha,
                                .accumulate = product.accumulate,
                                .bias = biased ? bias.const_data_ptr<float>() : nullptr};
  parallel_tasks(row_tiles * column_tiles, [&](int64_t index) {
    const int64_t first_row = index % row_tiles * height;
    kernels::GemmTile tile = whole;
    tile.a += first_row * tile.a_stride;
    tile.c += first_row * tile.c_stride;
    tile.rows = std::min(height, rows - first_row);
    tile.begin = index / row_tiles * kTileColumns;
    tile.end = std::min(b.columns(), tile.begin + kTileColumns);
    if (product.lower) tile.diagonal = first_row;
    kernels::gemm(tile);
  });
}

at::Tensor matmul(const at::Tensor& a, const PackedMatrix& b, const at::Tensor& bias) {
  at::Tensor out = at::empty({a.size(0), b.columns()}, a.options());
  matmul_into(out, a, b, {.bias = bias});
  return out;
}

at::Tensor matmul(const at::Tensor& a, const at::Tensor& b) { return matmul(a, PackedMatrix(b)); }

at::Tensor row_major(const at::Tensor& matrix) {
  if (!is_cpu_float(matrix) || matrix.is_contiguous() || matrix.stride(0) != 1) return matrix.contiguous();
  constexpr int64_t kBand = 64;
  at::Tensor out = at::empty(matrix.sizes(), at::kFloat);
  const int64_t rows = matrix.size(0);
  const int64_t columns = matrix.size(1);
  parallel_tasks(divide_up(rows, kBand), [&](int64_t band) {
    const int64_t first = band * kBand;
    kernels::transpose(matrix.const_data_ptr<float>() + first, matrix.stride(1), columns, std::min(kBand, rows - first),
                       out.data_ptr<float>() + first * columns, columns);
  });
  return out;
}

void GramSum::add(const at::Tensor& x) {
  if (!lower_.defined()) lower_ = at::zeros({x.size(1), x.size(1)}, x.options());
  matmul_into(lower_, x.t(), PackedMatrix(x), {.accumulate = true, .lower = true});
}

at::Tensor GramSum::finish() {
  const at::Tensor lower = std::exchange(lower_, {}).tril_();
  return lower.size(0) == 1 ? lower : lower.add_(row_major(lower.t()).triu_(1));  // For 1 x 1, row_major makes no copy.
}

}  // namespace palmette::ops
