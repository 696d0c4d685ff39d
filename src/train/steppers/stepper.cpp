#include "train/steppers/stepper.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "distributed/sync/presets.h"
#include "ops/device.h"
#include "optim/engine/optimizer.h"
#include "train/steppers/gradient_stepper.h"
#include "train/steppers/solver_stepper.h"

namespace palmette::training {

Tensors values_in(const std::vector<Parameter>& parameters) {
  Tensors values;
  for (const Parameter& p : parameters) values.push_back(p.value);
  return values;
}

Stepper::Stepper(const std::vector<Parameter>& parameters) : parameters_(parameters), weights_(values_in(parameters)) {}

Stepper::Step Stepper::checked_step(const Request& request) {
  try {
    return step(request);
  } catch (const optim::BadPreconditioner& error) {
    return {.fault = error.what()};
  }
}

void Stepper::with_swapped(const Tensors& others, const std::function<void()>& use) const {
  const auto exchange = [&] {
    for (size_t i = 0; i < others.size(); ++i) {
      if (!others[i].defined()) continue;
      const at::Tensor weight = weights_[i].detach(), held = weight.clone();
      weight.copy_(others[i]);
      others[i].copy_(held);
    }
  };
  exchange();
  const auto restore = c10::make_scope_exit(exchange);
  use();
}

distributed::RankState Stepper::with_weights(const NamedState& optimizer) const {
  distributed::RankState all;
  for (const Parameter& p : parameters_) all["weights/" + p.name] = {p.value.detach()};
  hold(all, "optimizer/", optimizer, distributed::StateTensor::Scope::kReplicated);
  return all;
}

const ProblemPtr& LatestShare::operator()(const ProblemPtr& whole, const Share& share, double gain) {
  const std::tuple asked(whole, share.first, share.end, share.parts);
  if (std::exchange(asked_, asked) != asked) found_ = whole->share(share, gain);
  return found_;
}

int64_t bytes_held(const distributed::RankState& state, std::initializer_list<Tensors> weights) {
  std::map<const void*, int64_t> storages;
  const auto add = [&](const at::Tensor& x) {
    if (x.defined()) storages[x.storage().unsafeGetStorageImpl()] = static_cast<int64_t>(x.storage().nbytes());
  };
  for (const auto& [name, held] : state) add(held.tensor);
  for (const Tensors& some : weights) {
    for (const at::Tensor& weight : some) {
      add(weight);
      add(weight.grad());
    }
  }
  int64_t sum = 0;
  for (const auto& [storage, bytes] : storages) sum += bytes;
  return sum;
}

int64_t micro_batch_of(const RecordedLoss& loss, const TrainPlan& plan) {
  return plan.train.integer("micro_batch") > 0 ? plan.train.integer("micro_batch") : loss.usual_micro_batch();
}

std::vector<OptimizerRoute> routes_of(const optim::GroupOptimizer& optimizer, const TrainPlan& plan) {
  std::vector<OptimizerRoute> all;
  for (const optim::GroupOptimizer::Route& r : optimizer.routes())
    all.push_back({role_name(r.role), r.rule, r.rate * plan.rate_scale, r.tensors, r.weights, r.state_bytes});
  return all;
}

std::unique_ptr<Stepper> make_stepper(const StepperSetup& setup) {
  const TrainPlan& plan = setup.plan;
  if (plan.own_steps) return plan.kind.make_own_stepper(setup);
  const bool alone = setup.group.size() == 1;
  require(
      plan.kind.traits.held_out || (plan.is_plain() && (alone || plan.has_subdomains())),
      "the task {} has no samples to share out. Its ranks take subdomains: set optimizer.name = \"dd-adagb2\", and no "
      "method of [parallel].",
      plan.kind.name);
  RecordedLoss* recorded = setup.objective.recorded_loss();
  if (!plan.is_plain()) return make_gradient_stepper(setup, recorded, nullptr);
  // A point network's own passes suit narrow layers. Recorded ones are about twice as fast on wide layers.
  const bool wide = alone && size_of(layout_of(setup.objective.parameters())) >= 1 << 19;
  const bool takes_tensors = plan.is_rule() && plan.train.real("tolerance") == 0;
  SparseLoss* layered = takes_tensors && (setup.sparse || wide) ? setup.objective.sparse_loss() : nullptr;
  if (layered != nullptr) recorded = layered;
  // A solver's step reads its numbers at once, for which a GPU would have to stop.
  const bool queued = ops::traits_of(setup.device).queued && plan.kind.traits.held_out && !setup.sparse;
  return takes_tensors && (recorded != nullptr || queued) ? make_gradient_stepper(setup, recorded, layered)
                                                          : make_solver_stepper(setup, &setup.group);
}

}  // namespace palmette::training
