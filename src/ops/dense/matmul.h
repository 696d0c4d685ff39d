// Matrix products without autograd. The twin of each is at::mm.
#pragma once

#include <ATen/core/Tensor.h>

namespace palmette::ops {

/// The right factor of a product, laid out once for many products.
class PackedMatrix {
 public:
  /// Packs a matrix. With `bfloat16`, products round both factors to that type, if the matrix holds CPU floats and the
  /// processor multiplies bfloat16.
  explicit PackedMatrix(const at::Tensor& matrix, bool bfloat16 = false);

  [[nodiscard]] int64_t depth() const { return depth_; }
  [[nodiscard]] int64_t columns() const { return columns_; }
  [[nodiscard]] bool bfloat16() const { return bfloat16_; }
  /// The kernel's layout for CPU floats; otherwise the matrix itself.
  [[nodiscard]] const at::Tensor& storage() const { return storage_; }

 private:
  int64_t depth_;
  int64_t columns_;
  bool bfloat16_;
  at::Tensor storage_;
};

/// How matmul_into scales and stores its product.
struct Product {
  double alpha = 1;
  bool accumulate = false;  ///< Add to `out`,
  double keep = 1;          ///< times this.
  at::Tensor bias;          ///< Added to every row, unless accumulating.
  bool lower = false;       ///< Only the lower triangle of `out` is needed; the rest is left undefined.
};

/// out = alpha a b, and what `product` adds. The rows of `out` are contiguous and do not overlap `a`.
void matmul_into(const at::Tensor& out, const at::Tensor& a, const PackedMatrix& b, const Product& product = {});

at::Tensor matmul(const at::Tensor& a, const PackedMatrix& b, const at::Tensor& bias = {});
at::Tensor matmul(const at::Tensor& a, const at::Tensor& b);

/// alpha a b, at half the cost, where that is known to be symmetric. It is added to `onto` if that is given.
at::Tensor symmetric_product(const at::Tensor& a, const PackedMatrix& b, double alpha = 1, const at::Tensor& onto = {});

/// Completes what a `lower` product left.
void mirror_lower(const at::Tensor& square);

/// matrix.contiguous(), faster for a transposed view.
at::Tensor row_major(const at::Tensor& matrix);

/// Sums x^T x over batches of rows, at half the cost of the full product.
class GramSum {
 public:
  void add(const at::Tensor& x);
  /// The symmetric sum. The object is empty afterwards.
  at::Tensor finish();

 private:
  at::Tensor lower_;
};

}  // namespace palmette::ops
