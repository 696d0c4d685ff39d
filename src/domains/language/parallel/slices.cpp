#include "domains/language/parallel/slices.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/parallel.h"

namespace palmette::language {
namespace {

using distributed::ProcessGroup;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Slices : torch::CustomClassHolder {
  explicit Slices(ProcessGroup& ranks) : group(ranks) {}

  ProcessGroup& group;
};

struct ForkFunction : torch::autograd::Function<ForkFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, ProcessGroup* group) {
    context->saved_data["slices"] = c10::IValue::make_capsule(c10::make_intrusive<Slices>(*group));
    return x.view_as(x);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::Tensor sum = gradients[0].clone(at::MemoryFormat::Contiguous);
    dynamic_cast<Slices&>(*context->saved_data["slices"].toCapsule()).group.all_reduce(sum);
    return {sum, {}};
  }
};

}  // namespace

std::vector<int64_t> Slice::shape_of(std::vector<int64_t> shape) const {
  if (!whole()) shape[axis] = 0;
  for (const auto& [first, count] : runs) shape[axis] += count;
  return shape;
}

at::Tensor Slice::cut(const at::Tensor& tensor) const {
  std::vector<at::Tensor> pieces;
  pieces.reserve(runs.size());
  for (const auto& [first, count] : runs) pieces.push_back(tensor.narrow(axis, first, count));
  return whole() ? tensor : at::cat(pieces, axis);
}

void Slice::paste(const at::Tensor& part, const at::Tensor& tensor) const {
  if (whole()) tensor.copy_(part);
  for (int64_t offset = 0; const auto& [first, count] : runs)
    tensor.narrow(axis, first, count).copy_(part.narrow(axis, std::exchange(offset, offset + count), count));
}

Slice slice_of(const DecoderConfig& config, const TensorSpec& spec, int rank, int ranks) {
  const Share share{rank, rank + 1, ranks};
  const bool by_outputs = spec.reads == kAttentionIn || spec.reads == kMlpIn || spec.name == head_name(config) ||
                          spec.name == tokens_name(config);
  if (ranks == 1 || (!by_outputs && (!spec.reads || spec.shape.size() == 1))) return {};
  if (!by_outputs) return {1, {share.of(spec.shape[1])}};
  Slice slice;
  for (int64_t first = 0; const int64_t length : spec.parts.empty() ? std::vector{spec.shape[0]} : spec.parts)
    slice.runs.emplace_back(std::exchange(first, first + length) + share.of(length).first, share.of(length).second);
  return slice;
}

std::shared_ptr<const TensorParallelHooks> tensor_parallel_hooks(ProcessGroup& group, const DecoderConfig& config) {
  if (group.size() == 1) return nullptr;
  const auto join = [&group](const at::Tensor& x) {
    group.all_reduce(x.detach());  // Autograd does not see it, which gives each term the sum's gradient.
    return x;
  };
  return std::make_shared<TensorParallelHooks>(TensorParallelHooks{
      .fork = [&group](const at::Tensor& x) { return ForkFunction::apply(x, &group); },
      .join = join,
      .tokens = {.first = Share{group.rank(), group.rank() + 1, group.size()}.of(config.vocabulary).first,
                 .most = ops::divide_up(config.vocabulary, group.size()),
                 .gather = [&group](const at::Tensor& x) { return group.all_gather(x); }}});
}

}  // namespace palmette::language
