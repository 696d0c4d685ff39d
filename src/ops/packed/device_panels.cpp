#include "ops/packed/device_panels.h"

#include <ATen/ATen.h>

#include <bit>

#include "ops/device_kernels.h"
#include "ops/packed/coded_panels.h"
#include "ops/packed/rounding.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

/// The first value of each panel's runs of inputs, which lets the runs be read side by side.
at::Tensor run_starts(const PanelMatrix& matrix) {
  const int64_t inputs = matrix.parts().inputs, runs = divide_up(inputs, gpu::kWarp);
  at::Tensor starts = at::empty({matrix.panels(), runs}, at::kLong);
  parallel_tasks(matrix.panels(), [&](int64_t panel) {
    const uint64_t* masks = matrix.panel(panel).masks;
    int64_t next = matrix.parts().offsets.const_data_ptr<int64_t>()[panel];
    for (int64_t input = 0; input < inputs; next += std::popcount(masks[input++])) {
      if (input % gpu::kWarp == 0) starts.data_ptr<int64_t>()[panel * runs + input / gpu::kWarp] = next;
    }
  });
  return starts;
}

}  // namespace

bool DevicePanels::reads(const PanelMatrix& matrix) { return matrix.parts().group % gpu::kWarp == 0; }

bool DevicePanels::takes(const PanelMatrix& matrix, at::Device device) {
  const PanelMatrix::Parts& p = matrix.parts();
  return (p.masks.defined() || p.group > 0) && reads(matrix) && has_kernel(DeviceKernel::kPanels, device);
}

int64_t DevicePanels::bytes_of(const PanelMatrix& matrix) {
  if (matrix.is_coded())
    return matrix.parts().masks.defined() ? spread_code_bytes(matrix.parts()) : matrix.size().bytes;
  return matrix.size().bytes +
         matrix.panels() * divide_up(matrix.parts().inputs, gpu::kWarp) * int64_t{sizeof(int64_t)};
}

DevicePanels::DevicePanels(const PanelMatrix& matrix, at::Device device) : parts_(matrix.parts()) {
  if (matrix.is_coded() && parts_.masks.defined()) parts_ = spread_codes(parts_).parts();
  parts_.offsets = parts_.negative_zeros = at::Tensor();
  if (parts_.masks.defined()) starts_ = run_starts(matrix);
  for (at::Tensor* part : {&parts_.values, &parts_.masks, &parts_.scales, &parts_.steps, &parts_.levels,
                           &parts_.input_scales, &parts_.leading, &starts_}) {
    if (part->defined()) *part = part->to(device);
  }
}

gpu::Panels DevicePanels::memory() const {
  return {buffer_of(parts_.values),
          buffer_of(parts_.masks),
          buffer_of(parts_.scales),
          buffer_of(starts_),
          parts_.outputs,
          parts_.inputs,
          parts_.group,
          buffer_of(parts_.steps),
          buffer_of(parts_.levels),
          buffer_of(parts_.input_scales),
          parts_.steps.defined() ? code_bits(parts_) : 0,
          buffer_of(parts_.leading),
          parts_.leading.defined() ? parts_.leading.size(0) * kernels::kCodedStrip : 0};
}

at::Tensor DevicePanels::multiply(const at::Tensor& x, const at::Tensor& bias) const {
  const gpu::Panels weight = memory();
  const int64_t rows = x.size(0);
  if (rows > (weight.bits > 0 ? gpu::CodedProduct::kMostRows : gpu::PanelProduct::kMostRows)) {
    at::Tensor seen = weight.bits > 0 ? at::constant_pad_nd(x, {0, -parts_.inputs & (parts_.group - 1)}) : x;
    if (parts_.input_scales.defined()) seen = hadamard(seen * parts_.input_scales).to(x.scalar_type());
    const at::Tensor dense = x.new_empty({seen.size(1), parts_.outputs});
    launch(x.device(), &gpu::Kernels::expand_panels, gpu::PanelExpansion{weight, buffer_of(dense)});
    return bias.defined() ? bias.to(x.scalar_type()).addmm(seen, dense) : seen.mm(dense);
  }
  const at::Tensor inputs = x.contiguous();
  at::Tensor out = x.new_empty({rows, parts_.outputs});
  if (rows > gpu::PanelProduct::kMostRows) {
    const at::Tensor bytes = x.new_empty({rows, parts_.steps.size(1), parts_.group}, at::kChar);
    const at::Tensor steps = x.new_empty({rows, parts_.steps.size(1)}, at::kFloat);
    launch(x.device(), &gpu::Kernels::multiply_codes,
           gpu::CodedProduct{weight, buffer_of(inputs), buffer_of(bias), buffer_of(out), buffer_of(bytes),
                             buffer_of(steps), rows});
    return out;
  }
  const at::Tensor partials =
      x.new_empty({divide_up(parts_.inputs, gpu::Panels::kSplit), rows, parts_.outputs}, at::kFloat);
  launch(x.device(), &gpu::Kernels::multiply_panels,
         gpu::PanelProduct{weight, buffer_of(inputs), buffer_of(bias), buffer_of(out), buffer_of(partials), rows});
  return out;
}

bool RoutedPanels::runs_on(at::Device device) {
  return has_kernel(DeviceKernel::kPanels, device) && has_kernel(DeviceKernel::kRoutedPanels, device);
}

RoutedPanels::RoutedPanels(std::vector<DevicePanels> matrices) : matrices_(std::move(matrices)) {
  std::vector<gpu::Panels> table(matrices_.size());
  std::ranges::transform(matrices_, table.begin(), &DevicePanels::memory);
  table_ = at::from_blob(table.data(), {std::ssize(table), sizeof(gpu::Panels)}, at::kByte)
               .to(matrices_[0].parts_.values.device());
}

at::Tensor RoutedPanels::multiply(const at::Tensor& x, const at::Tensor& chosen) const {
  const PanelMatrix::Parts& shape = matrices_[0].parts_;
  const int64_t rows = x.size(0);
  const at::Tensor inputs = x.contiguous(), numbers = chosen.contiguous();
  const at::Tensor partials =
      x.new_empty({divide_up(shape.inputs, gpu::Panels::kSplit), rows, shape.outputs}, at::kFloat);
  at::Tensor out = x.new_empty({rows, shape.outputs});
  launch(x.device(), &gpu::Kernels::multiply_routed,
         gpu::RoutedProduct{buffer_of(table_), buffer_of(numbers), buffer_of(inputs), buffer_of(out),
                            buffer_of(partials), rows, shape.outputs, shape.inputs});
  return out;
}

}  // namespace palmette::ops
