#include "ops/packed/device_matrix.h"

#include <ATen/ATen.h>

#include <bit>

#include "ops/device_kernels.h"
#include "ops/nn/gates.h"
#include "ops/packed/coded_panels.h"
#include "ops/packed/rounding.h"
#include "ops/packed/row_packets.h"
#include "ops/parallel.h"

namespace palmette::ops {
namespace {

using gpu::RowProduct;

bool has_room_for(int64_t inputs, at::Device device) {
  return inputs % gpu::kQuad == 0 && inputs <= RowPackets::kMostInputs &&
         RowProduct::shared_bytes(static_cast<int>(inputs)) <= shared_bytes(device);
}

int64_t padded_row_bytes(const PanelMatrix::Parts& p) {
  return divide_up(p.inputs * p.values.element_size(), gpu::kAlignment) * gpu::kAlignment;
}

int64_t sparse_bytes(const PanelMatrix& matrix) {
  const PanelMatrix::Parts& p = matrix.parts();
  return packet_bytes(p.outputs, p.inputs, matrix.density(), p.values.element_size());
}

bool goes_in_packets(const PanelMatrix& matrix) {
  const PanelMatrix::Parts& p = matrix.parts();
  return p.masks.defined() && (p.group == 0 || p.group >= 256) &&
         sparse_bytes(matrix) < p.outputs * padded_row_bytes(p);
}

gpu::Buffer floats_of(const at::Tensor& x) {
  TORCH_CHECK(!x.defined() || x.scalar_type() == at::kFloat, "a product's other terms must be float32");
  return buffer_of(x);
}

RowProduct product_of(const at::Tensor& x, std::span<const DeviceLayer> layers, const at::Tensor& out) {
  TORCH_CHECK(layers.size() <= RowProduct::kMostLayers, "too many layers for one launch");
  RowProduct product{.layer_count = static_cast<int>(layers.size()),
                     .x = buffer_of(x),
                     .out = buffer_of(out),
                     .rows = out.numel() / out.size(-1)};
  for (size_t i = 0; i < layers.size(); ++i) {
    product.layers[i] = layers[i].weight.memory();
    product.biases[i] = floats_of(layers[i].bias);
  }
  return product;
}

}  // namespace

bool DeviceMatrix::takes(const PanelMatrix& matrix, at::Device device) {
  const auto group = static_cast<uint64_t>(matrix.parts().group);
  return (group > 0 ? group >= 16 && std::has_single_bit(group) : goes_in_packets(matrix)) &&
         has_kernel(DeviceKernel::kRowProducts, device) && has_room_for(matrix.parts().inputs, device);
}

int64_t DeviceMatrix::bytes_of(const PanelMatrix& matrix) {
  const PanelMatrix::Parts& p = matrix.parts();
  if (matrix.is_coded()) return p.masks.defined() ? spread_code_bytes(p) : matrix.size().bytes;
  return (goes_in_packets(matrix) ? sparse_bytes(matrix) : p.outputs * padded_row_bytes(p)) +
         (p.scales.defined() ? static_cast<int64_t>(p.scales.nbytes()) : 0);
}

std::optional<DeviceMatrix> DeviceMatrix::viewing(const at::Tensor& weight) {
  if (!weight.defined() || !suits_kernels(weight) || weight.size(1) * weight.element_size() % gpu::kAlignment != 0 ||
      !has_kernel(DeviceKernel::kRowProducts, weight.device()) || !has_room_for(weight.size(1), weight.device()))
    return std::nullopt;
  return DeviceMatrix({.outputs = weight.size(0), .inputs = weight.size(1), .values = aligned(weight)});
}

DeviceMatrix::DeviceMatrix(const PanelMatrix& matrix, at::Device device) : parts_(matrix.parts()) {
  PanelMatrix::Parts& p = parts_;
  if (matrix.is_coded()) {
    if (p.masks.defined()) p = spread_codes(p).parts();
  } else {
    p.negative_zeros = at::Tensor();  // Packets would store them.
    const at::Tensor rows = PanelMatrix(p).stored_rows(0, p.outputs);
    if (p.scales.defined()) p.scales = matrix.row_scales(0, p.outputs).contiguous();
    if (goes_in_packets(matrix)) {
      const RowPackets packets = pack_rows(rows);
      std::tie(p.values, gaps_, starts_) = std::tie(packets.values, packets.gaps, packets.starts);
    } else {
      p.values = at::constant_pad_nd(rows, {0, padded_row_bytes(p) / rows.element_size() - p.inputs});
    }
  }
  p.masks = p.offsets = at::Tensor();
  for (at::Tensor* part : {&p.values, &p.scales, &p.steps, &p.levels, &p.input_scales, &p.leading, &gaps_, &starts_}) {
    if (part->defined()) *part = part->to(device);
  }
}

gpu::Matrix DeviceMatrix::memory() const {
  using enum gpu::Matrix::Form;
  const PanelMatrix::Parts& p = parts_;
  return {.form = p.steps.defined() ? kCodes : (gaps_.defined() ? kSparse : kDense),
          .outputs = static_cast<int>(p.outputs),
          .inputs = static_cast<int>(p.inputs),
          .values = buffer_of(p.values),
          .scales = buffer_of(p.scales),
          .group_bits = p.group > 0 ? std::countr_zero(static_cast<uint64_t>(p.group)) : 0,
          .gaps = buffer_of(gaps_),
          .starts = buffer_of(starts_),
          .steps = buffer_of(p.steps),
          .levels = buffer_of(p.levels),
          .input_scales = buffer_of(p.input_scales),
          .bits = p.steps.defined() ? code_bits(p) : 0,
          .leading = buffer_of(p.leading),
          .leading_outputs = p.leading.defined() ? static_cast<int>(p.leading.size(0) * kernels::kCodedStrip) : 0};
}

at::Tensor DeviceMatrix::multiply_unpacked(const at::Tensor& x, const at::Tensor& bias) const {
  const int64_t padded = divide_up(parts_.inputs, kernels::kCodedGroup) * kernels::kCodedGroup;
  const at::Tensor dense = x.new_empty({parts_.outputs, padded});
  launch(x.device(), &gpu::Kernels::expand, gpu::Expansion{memory(), buffer_of(dense)});
  const at::Tensor seen =
      parts_.input_scales.defined()
          ? hadamard(at::constant_pad_nd(x, {0, padded - parts_.inputs}) * parts_.input_scales).to(x.scalar_type())
          : x;
  return at::linear(seen, dense.narrow(1, 0, seen.size(1)), bias.defined() ? bias.to(x.scalar_type()) : bias);
}

at::Tensor DeviceMatrix::multiply(const at::Tensor& x, const at::Tensor& bias) const {
  const int64_t rows = x.size(0);
  const bool coded = parts_.steps.defined();
  if (rows > (coded ? gpu::CodedProduct::kMostRows : RowProduct::kMostRows)) return multiply_unpacked(x, bias);
  const at::Tensor inputs = aligned(x);
  at::Tensor out = x.new_empty({rows, parts_.outputs});
  if (coded && rows > 1) {
    const at::Tensor bytes =
        x.new_empty({parts_.steps.size(1), gpu::CodedProduct::padded(rows), parts_.group}, at::kChar);
    const at::Tensor steps = x.new_empty(bytes.sizes().slice(0, 2), at::kFloat);
    launch(x.device(), &gpu::Kernels::multiply_codes,
           gpu::CodedProduct{memory(), buffer_of(inputs), buffer_of(bias), buffer_of(out), buffer_of(bytes),
                             buffer_of(steps), rows});
    return out;
  }
  launch(x.device(), &gpu::Kernels::multiply_rows, product_of(inputs, std::array{DeviceLayer{*this, bias}}, out));
  return out;
}

at::Tensor normalise_and_multiply(const at::Tensor& x, const Norm& norm, std::span<const DeviceLayer> layers) {
  TORCH_CHECK(!norm.from_one, "the norm is not plain");
  int64_t outputs = 0;
  for (const DeviceLayer& layer : layers) outputs += layer.weight.outputs();
  const at::Tensor row = aligned(x), weight = aligned(norm.weight), bias = aligned(norm.bias);
  at::Tensor out = x.new_empty({1, outputs}, at::kFloat);
  RowProduct product = product_of(row, layers, out);
  product.entry = norm.rms ? RowProduct::Entry::kRmsNorm : RowProduct::Entry::kLayerNorm;
  std::tie(product.norm_weight, product.norm_bias) = std::pair(floats_of(weight), floats_of(bias));
  product.epsilon = static_cast<float>(norm.epsilon);
  launch(x.device(), &gpu::Kernels::multiply_rows, product);
  return out;
}

void add_product(const at::Tensor& sum, double scale, const at::Tensor& x, const DeviceLayer& layer,
                 std::optional<Activation> activation) {
  const at::Tensor row = aligned(x);
  RowProduct product = product_of(row, {&layer, 1}, sum);
  if (activation) {
    const int64_t inputs = product.layers[0].inputs;
    const bool gated = x.numel() > inputs;
    if (!is_gate(*activation))
      return add_product(
          sum, scale, activate(x.slice(1, 0, inputs), *activation, gated ? x.slice(1, inputs) : at::Tensor()), layer);
    product.entry = gated ? RowProduct::Entry::kGate : RowProduct::Entry::kActivation;
    std::tie(product.linear, product.cubic) = std::pair(gate_of(*activation).linear, gate_of(*activation).cubic);
  }
  std::tie(product.onto, product.scale) = std::pair(floats_of(sum), static_cast<float>(scale));
  launch(x.device(), &gpu::Kernels::multiply_rows, product);
}

bool RoutedMatrices::runs_on(at::Device device) {
  return has_kernel(DeviceKernel::kRowProducts, device) && has_kernel(DeviceKernel::kRoutedProducts, device);
}

RoutedMatrices::RoutedMatrices(std::vector<DeviceMatrix> matrices, at::Device device) : matrices_(std::move(matrices)) {
  std::vector<gpu::Matrix> table(matrices_.size());
  std::ranges::transform(matrices_, table.begin(), &DeviceMatrix::memory);
  for (const gpu::Matrix& matrix : table) kinds_ |= 1U << matrix.kind();
  table_ = at::from_blob(table.data(), {std::ssize(table), sizeof(gpu::Matrix)}, at::kByte).to(device);
}

at::Tensor RoutedMatrices::multiply(const at::Tensor& x, const at::Tensor& chosen) const {
  const at::Tensor inputs = aligned(x), numbers = chosen.contiguous();
  at::Tensor out = x.new_empty({x.size(0), matrices_[0].outputs()});
  RowProduct product = product_of(inputs, std::array{DeviceLayer{matrices_[0]}}, out);
  product.choices = buffer_of(table_);
  product.chosen = buffer_of(numbers);
  product.chosen_kinds = kinds_;
  launch(x.device(), &gpu::Kernels::multiply_rows, product);
  return out;
}

}  // namespace palmette::ops
