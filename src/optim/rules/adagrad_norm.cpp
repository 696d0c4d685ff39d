// AdaGrad with one step size for all the parameters: lr / sqrt(v), where v sums |g|^2.
#include <ATen/ATen.h>

#include "optim/engine/method.h"

namespace palmette::optim {
namespace {

class OverSummedNorms final : public Transform {
 public:
  explicit OverSummedNorms(double first) : first_(first) {}

  [[nodiscard]] bool joint() const override { return true; }

  void prepare(Slot& slot) const override { slot.state["squares"] = slot.weight.new_full({}, first_, at::kDouble); }

  void apply(Slots slots) const override {
    const at::Tensor norms = at::stack(at::_foreach_norm(directions(slots), 2, at::kDouble));
    const at::Tensor squares = (*slots[0])["squares"] + norms.square().sum();
    for (const Slot* slot : slots) (*slot)["squares"].copy_(squares);
    set_directions(slots, at::_foreach_mul(directions(slots), squares.rsqrt()));
  }

 private:
  double first_;
};

const bool kAdagradNorm = register_optimizer(
    {.name = "adagrad-norm",
     .summary = "Divides the whole gradient by the root of its summed squared norms.",
     .paper = "Ward, Wu and Bottou 2019, arXiv:1806.01811",
     .options = with_decay(
         {rate_option(1), real_option("initial_accumulator_value", 0.01, "Where the sum starts.", 1e-30)}, 0, kCoupled),
     .fidelity = Fidelity::kInvariant,
     .evidence = "Matches its formula, written out in PyTorch."},
    [](const Options& o, Role role) -> Rule {
      return {"adagrad-norm",
              o.real("lr"),
              {decay_for(o, role, Decay::kCoupled),
               std::make_shared<OverSummedNorms>(o.real("initial_accumulator_value"))}};
    });

}  // namespace
}  // namespace palmette::optim
