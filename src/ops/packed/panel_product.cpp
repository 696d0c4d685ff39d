#include "ops/packed/panel_product.h"

#include <ATen/ATen.h>
#include <c10/core/CPUAllocator.h>

#include "backend/cpu/fixed_point.h"
#include "backend/cpu/gemm.h"
#include "backend/cpu/sparse_gemm.h"
#include "ops/dense/matmul.h"
#include "ops/packed/coded_panels.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using kernels::kPanelWidth;
using kernels::kSparseDepth;
using kernels::kSparseRows;

/// Row-major matrices.
struct Operands {
  const PanelMatrix& weight;
  const float* x;
  const float* bias;
  float* out;
  int64_t rows;
  int64_t inputs = weight.parts().inputs;
  int64_t outputs = weight.parts().outputs;

  [[nodiscard]] const float* bias_from(int64_t output) const { return bias != nullptr ? bias + output : nullptr; }
};

/// Scratch memory that a thread keeps between calls. Each `kUse` has its own.
template <class T, int kUse = 0>
T* scratch(int64_t size) {
  thread_local c10::DataPtr room;
  thread_local int64_t capacity = 0;
  if (size > capacity) {
    room = c10::GetCPUAllocator()->allocate(size * sizeof(T));
    capacity = size;
  }
  return static_cast<T*>(room.get());
}

/// A product that converts the weights in registers, as tasks that each take a panel and some rows. A run of tasks is
/// one stream from memory.
class FusedProduct {
 public:
  /// The inputs in the form that the weights take. It outlives the product, so that its memory serves again.
  struct Inputs {
    kernels::FixedPointRow fixed;
    std::vector<kernels::CodedInputs> coded;
  };

  FusedProduct(const Operands& o, Inputs& inputs)
      : o_(o), inputs_(inputs), panels_(o.weight.panels()), is_coded_(o.weight.is_coded()) {
    const int64_t most = is_coded_ ? kMostCodedRows : kernels::most_fused_rows(), group = o.weight.parts().group;
    step_ = divide_up(o.rows, divide_up(o.rows, most));
    if (is_coded_) {
      step_ = divide_up(step_, 8) * 8;
      code_rows(o.weight.parts(), o.x, o.rows, inputs.coded);
    } else {
      is_fixed_ = o.rows == 1 && group > 0 && kernels::to_fixed_point(o.x, o.inputs, group, inputs.fixed);
    }
  }

  [[nodiscard]] int64_t tasks() const { return panels_ * (is_coded_ ? divide_up(o_.rows, step_) : 1); }

  void operator()(int64_t task) const {
    if (!is_coded_) return multiply_panel(task);
    const int64_t row = task / panels_ * step_;
    multiply_codes(o_.weight.parts(), task % panels_, &inputs_.coded[row * divide_up(o_.inputs, kernels::kCodedGroup)],
                   std::min(step_, o_.rows - row), o_.bias, o_.out + row * o_.outputs);
  }

 private:
  /// If a panel takes several passes, they share the fetching of the next.
  void multiply_panel(int64_t index) const {
    float* sums = scratch<float>(step_ * kPanelWidth);
    const kernels::Panel panel = o_.weight.panel(index);
    const auto* next = static_cast<const char*>(o_.weight.panel(std::min(index + 1, panels_ - 1)).values);
    const int64_t share =
        step_ < o_.rows ? (next - static_cast<const char*>(panel.values)) / divide_up(o_.rows, step_) : 0;
    const int64_t first = index * kPanelWidth;
    const int64_t width = std::min(kPanelWidth, o_.outputs - first);
    for (int64_t row = 0; row < o_.rows; row += step_) {
      const int64_t rows = std::min(step_, o_.rows - row);
      std::fill_n(sums, rows * kPanelWidth, 0.0F);
      for (int64_t i = 0; o_.bias != nullptr && i < rows; ++i)
        std::copy_n(o_.bias + first, width, sums + i * kPanelWidth);
      if (is_fixed_) {
        kernels::multiply_fixed_point(panel, inputs_.fixed, sums);
      } else {
        kernels::multiply_panel(panel, o_.x + row * o_.inputs, rows, o_.inputs, sums,
                                {share > 0 ? next + row / step_ * share : panel.values, share / o_.inputs});
      }
      for (int64_t i = 0; i < rows; ++i)
        std::copy_n(sums + i * kPanelWidth, width, o_.out + (row + i) * o_.outputs + first);
    }
  }

  Operands o_;
  const Inputs& inputs_;
  int64_t panels_, step_;
  bool is_coded_, is_fixed_ = false;
};

/// Runs some products as one loop.
void multiply_fused(std::span<const Operands> all) {
  thread_local std::vector<FusedProduct::Inputs> inputs;
  inputs.resize(std::max(inputs.size(), all.size()));
  c10::SmallVector<FusedProduct, 3> products;
  int64_t tasks = 0;
  for (const Operands& o : all) tasks += products.emplace_back(o, inputs[products.size()]).tasks();
  parallel_runs(tasks, [&](int64_t task) {
    const FusedProduct* own = products.data();
    for (; task >= own->tasks(); ++own) task -= own->tasks();
    (*own)(task);
  });
}

Choice choice_for(const PanelMatrix& weight, int64_t rows) {
  const PanelMatrix::Parts& p = weight.parts();
  if (weight.is_coded()) return {Kernel::kFused};
  return choose({.site = Site::kDecoding,
                 .rows = rows,
                 .depth = p.inputs,
                 .columns = p.outputs,
                 .type = p.values.scalar_type(),
                 .density = static_cast<float>(weight.density()),
                 .irregular = p.masks.defined()});
}

/// Calls task(the band's panels, its first output, its width) for bands of up to `most` panels.
template <class Task>
void for_each_band(const Operands& o, int64_t most, const Task& task) {
  const int64_t threads = available_threads();
  const int64_t size = divide_up(o.weight.panels(), threads * divide_up(o.weight.panels(), threads * most));
  parallel_tasks(divide_up(o.weight.panels(), size), [&](int64_t band) {
    std::vector<kernels::Panel> panels;
    for (int64_t i = band * size; i < std::min(o.weight.panels(), (band + 1) * size); ++i) {
      panels.push_back(o.weight.panel(i));
    }
    const int64_t first = band * size * kPanelWidth;
    task(panels, first, std::min(size * kPanelWidth, o.outputs - first));
  });
}

/// Converts a block at a time for the dense product.
void multiply_dense(const Operands& o) {
  const bool tall = o.rows > kSparseRows / 2;
  const int64_t step = tall ? kernels::kDepthBlock : 128;  // A block stays in the L2 cache, or in L1.
  const int64_t strip = kernels::packed_strip();
  for_each_band(o, tall ? 2 : 1, [&](std::vector<kernels::Panel>& panels, int64_t first, int64_t width) {
    float* block = scratch<float>(step * std::ssize(panels) * kPanelWidth);
    for (int64_t k = 0; k < o.inputs; k += step) {
      const int64_t depth = std::min(step, o.inputs - k);
      for (int64_t i = 0; i < std::ssize(panels); ++i) {
        kernels::expand_panel(panels[i], depth, strip, block + i * depth * kPanelWidth);
      }
      // Only fetched, never read: the values that come next arrive while this block is multiplied.
      const kernels::Packed upcoming{static_cast<float*>(const_cast<void*>(panels[0].values)), depth, width};
      kernels::gemm({.a = o.x + k,
                     .a_stride = o.inputs,
                     .b = {block, depth, width},
                     .to = {{{.c = o.out + first, .accumulate = k > 0, .bias = o.bias_from(first)}}},
                     .c_stride = o.outputs,
                     .rows = o.rows,
                     .depth = depth,
                     .end = width,
                     .upcoming = &upcoming});
    }
  });
}

void multiply_sparse(const Operands& o) {
  constexpr int64_t kWidestBand = 8;  // Each band transposes x again.
  for_each_band(o, kWidestBand, [&](std::vector<kernels::Panel>& panels, int64_t first, int64_t width) {
    const int64_t columns = std::ssize(panels) * kPanelWidth;
    const int64_t room = columns * o.inputs + kPanelWidth;  // Pages that no entry reaches are never touched.
    int64_t* starts = scratch<int64_t>(divide_up(o.inputs, kSparseDepth) * columns + 1);
    uint8_t* depths = scratch<uint8_t>(room);
    float* values = scratch<float, 1>(room);
    float* sums = scratch<float>(columns * kSparseRows);
    int64_t* next = starts;
    *next = 0;
    for (int64_t k = 0; k < o.inputs; k += kSparseDepth) {
      const int64_t depth = std::min(kSparseDepth, o.inputs - k);
      for (kernels::Panel& panel : panels) {
        kernels::expand_panel(panel, depth, kPanelWidth, sums);
        kernels::list_entries(sums, depth, std::exchange(next, next + kPanelWidth), depths, values);
      }
    }
    for (int64_t row = 0; row < o.rows; row += kSparseRows) {
      kernels::sparse_gemm({.a = o.x + row * o.inputs,
                            .b = {starts, depths, values, o.inputs, columns},
                            .bias = o.bias_from(first),
                            .c = o.out + row * o.outputs + first,
                            .c_stride = o.outputs,
                            .rows = std::min(kSparseRows, o.rows - row),
                            .begin = 0,
                            .end = width,
                            .sums = sums});
    }
  });
}

}  // namespace

at::Tensor multiply(const at::Tensor& x, const PanelMatrix& weight, const at::Tensor& bias,
                    std::optional<Kernel> kernel) {
  const int64_t outputs = weight.parts().outputs;
  TORCH_CHECK(is_cpu_float(x) && x.dim() == 2 && x.size(1) == weight.parts().inputs, "packed product: bad input");
  TORCH_CHECK(!bias.defined() || (bias.is_contiguous() && bias.numel() == outputs), "packed product: bad bias");
  const at::Tensor left = row_major(x);
  at::Tensor out = at::empty({x.size(0), outputs}, x.options());
  if (x.size(0) == 0) return out;
  const Operands operands{.weight = weight,
                          .x = left.const_data_ptr<float>(),
                          .bias = bias.defined() ? bias.const_data_ptr<float>() : nullptr,
                          .out = out.data_ptr<float>(),
                          .rows = x.size(0)};
  const Choice choice = kernel && !weight.is_coded() ? Choice{*kernel} : choice_for(weight, x.size(0));
  const ThreadLimit limit(choice.threads());
  if (choice.kernel == Kernel::kFused) multiply_fused({&operands, 1});
  if (choice.kernel == Kernel::kDense) multiply_dense(operands);
  if (choice.kernel == Kernel::kSparse) multiply_sparse(operands);
  return out;
}

void multiply_row(const float* x, std::span<const RowLayer> layers, float* out) {
  c10::SmallVector<Operands, 3> all;
  for (const auto& [weight, bias] : layers)
    all.push_back({*weight, x, bias, std::exchange(out, out + weight->parts().outputs), 1});
  const ThreadLimit limit(choice_for(*layers[0].weight, 1).threads());
  multiply_fused(all);
}

}  // namespace palmette::ops
