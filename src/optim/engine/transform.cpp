#include "optim/engine/transform.h"

#include <ATen/ATen.h>

namespace palmette::optim {

void Slot::wait() const {
  if (pending.valid()) pending.wait();
  for (const Slot& matrix : matrices) matrix.wait();
}

void MatrixTransform::prepare(Slot& slot) const {
  if (slot.matrices.empty()) return prepare_matrix(slot);
  Slot first{.name = slot.name, .role = slot.role, .weight = slot.matrices[0].weight};
  prepare_matrix(first);
  slot.constants.merge(first.constants);
  for (const auto& [key, tensor] : first.state) {
    const at::Tensor& all = slot.state[key] = at::stack(Tensors(slot.matrices.size(), tensor));
    for (int64_t i = 0; i < all.size(0); ++i) slot.matrices[i].state[key] = all[i];
  }
}

void MatrixTransform::apply(Slots slots) const {
  std::map<std::pair<std::vector<int64_t>, at::ScalarType>, std::vector<Slot*>> alike;
  for (Slot* slot : slots) {
    slot->matrices.empty() ? alike[{slot->weight.sizes().vec(), slot->weight.scalar_type()}].push_back(slot)
                           : apply_to_stack(*slot);
  }
  for (const auto& [kind, members] : alike) members.size() == 1 ? apply_to(*members[0]) : apply_to_alike(members);
}

void MatrixTransform::apply_to_stack(Slot& stack) const {
  const at::Tensor result = stack.direction.new_empty(stack.direction.sizes());
  for (int64_t i = 0; i < result.size(0); ++i) {
    Slot& matrix = stack.matrices[i];
    std::tie(matrix.step, matrix.rate, matrix.shrink, matrix.gain) =
        std::tie(stack.step, stack.rate, stack.shrink, stack.gain);
    matrix.gradient = stack.gradient[i];
    matrix.direction = stack.direction[i];
    apply_to(matrix);
    result[i].copy_(matrix.direction);
    matrix.gradient = matrix.direction = at::Tensor();
  }
  const Slot& any = stack.matrices[0];  // These factors depend only on the shape and the step, which all share.
  std::tie(stack.rate, stack.shrink, stack.gain) = std::tie(any.rate, any.shrink, any.gain);
  stack.direction = result;
}

}  // namespace palmette::optim
