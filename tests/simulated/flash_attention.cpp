#include "simulated/flash_attention.h"

#include <ATen/ATen.h>
#include "simulated/simulated.h"

namespace palmette::simulated {

void flash_attention(const c10::OperatorHandle& operation, torch::jit::Stack& stack) {
  std::map<std::string, c10::IValue> given;
  for (size_t i = 0; i < stack.size(); ++i) given[operation.schema().arguments()[i].name()] = stack[i];
  const auto tensor = [&](const char* name) { return given.at(name).toTensor(); };
  const at::Tensor q = tensor("query"), k = tensor("key"), v = tensor("value");
  const at::Tensor query_bounds = tensor("cum_seq_q"), key_bounds = tensor("cum_seq_k");
  TORCH_CHECK(q.dim() == 3 && q.element_size() == 2 && q.size(2) % 8 == 0 && query_bounds.scalar_type() == at::kInt &&
                  key_bounds[-1].item<int>() == k.size(0),
              "FlashAttention does not take these tensors");
  const double scale = given["scale"].toDouble();
  const bool backward = given.contains("grad_out");
  if (!backward) count(kPackedAttention);
  const int64_t sharing = q.size(1) / k.size(1);
  const at::Tensor out = at::empty_like(q), of_k = at::empty_like(k), of_v = at::empty_like(v);
  for (int64_t i = 0; i + 1 < query_bounds.numel(); ++i) {
    const auto own = [&](const at::Tensor& x, const at::Tensor& bounds) {
      return x.slice(0, bounds[i].item<int>(), bounds[i + 1].item<int>()).transpose(0, 1);
    };
    const auto as_keys = [&](const at::Tensor& x) {
      return own(x, key_bounds).to(at::kFloat).repeat_interleave(sharing, 0);
    };
    const at::Tensor queries = own(q, query_bounds).to(at::kFloat), keys = as_keys(k), values = as_keys(v);
    TORCH_CHECK(queries.size(1) <= given["max_q"].toInt() && keys.size(1) <= given["max_k"].toInt(),
                "a sequence is too long");
    const at::Tensor age =
        at::arange(keys.size(1) - queries.size(1), keys.size(1)).unsqueeze(1) - at::arange(keys.size(1));
    const at::Tensor scores = queries.bmm(keys.mT()) * scale;
    if (given["is_causal"].toBool()) scores.masked_fill_(age < 0, -INFINITY);
    if (!given["window_size_left"].isNone()) scores.masked_fill_(age > given["window_size_left"].toInt(), -INFINITY);
    const at::Tensor weights = scores.softmax(2);
    if (!backward) {
      own(out, query_bounds).copy_(weights.bmm(values));
      continue;
    }
    const at::Tensor gradient = own(tensor("grad_out"), query_bounds).to(at::kFloat),
                     of_weights = gradient.bmm(values.mT());
    const at::Tensor of_scores = weights * (of_weights - (of_weights * weights).sum(2, true)) * scale;
    own(out, query_bounds).copy_(of_scores.bmm(keys));
    own(of_k, key_bounds).copy_(of_scores.mT().bmm(queries).unflatten(0, {-1, sharing}).sum(1));
    own(of_v, key_bounds).copy_(weights.mT().bmm(gradient).unflatten(0, {-1, sharing}).sum(1));
  }
  stack = backward ? torch::jit::Stack{out, of_k, of_v}
                   : torch::jit::Stack{out, at::empty({0}), at::empty({0}), at::empty({0}), at::empty({0})};
}

}  // namespace palmette::simulated
