#include "distributed/sync/stepwise.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "distributed/sync/presets.h"

namespace palmette::distributed {

Stepwise::Stepwise(const SyncSetup& setup)
    : group_(setup.group),
      traits_(sync_traits(setup.options)),
      lockstep_(traits_.every_step && setup.options.integer("shard") >= 2),

      steps_(at::zeros({}, at::kLong)) {
  align(group_, setup.options, setup.parameters);
  sync_ = make_sync(setup);
}

void Stepwise::announce(const std::string& what) { group_.require_same(what, "what they do next"); }

void Stepwise::open() {
  if (!std::exchange(open_, true)) sync_->begin(sync_->span());
}

bool Stepwise::close(Worker& worker) {
  if (traits_.overlaps) announce("a step");
  sync_->end(worker);
  open_ = false;
  const bool active = std::exchange(worker.loss_sum, {}).terms > 0;
  const std::string fault = std::exchange(worker.fault, "");
  const at::Tensor reports =
      group_.all_gather(std::vector<double>{active ? 1.0 : 0.0, fault.empty() ? 0.0 : 1.0}).amax(0);
  if (reports[1].item<bool>()) throw AgreedRunError(first_fault(group_, group_.all_gather(fault)) + " is not finite");
  const bool any = reports[0].item<bool>();
  if (any) steps_ += sync_->span();
  return any;
}

bool Stepwise::take_step(Worker& worker) {
  if (traits_.every_step || traits_.chooses_samples) announce("a step");
  open();
  return sync_->step(worker);
}

void Stepwise::step(Worker& worker) {
  bool more = take_step(worker);
  while (more && traits_.chooses_samples) more = sync_->step(worker);
  if (!more) close(worker);
  if (!traits_.overlaps) return;
  open();
  // A device's library would pair that exchange with whatever the caller asks of it next.
  if (!group_.is_connected()) sync_->anticipate();
}

void Stepwise::idle(Worker& worker) {
  worker.exhausted = true;
  const auto restore = c10::make_scope_exit([&] { worker.exhausted = false; });
  do {
    while (take_step(worker)) {
    }
  } while (close(worker));
}

void Stepwise::finish(Worker& worker) {
  if (!lockstep_ && !traits_.chooses_samples) idle(worker);
  announce("the end");
  sync_->make_whole(true);
  const Tensors mean = sync_->consensus();
  for (size_t i = 0; i < mean.size(); ++i) worker.trained[i].detach().copy_(mean[i]);
}

void Stepwise::settle(Worker& worker, bool overwrites) {
  if (traits_.central) idle(worker);
  announce(overwrites ? "load_state_dict" : "state_dict");
  if (traits_.overlaps) open();  // Their place in the span is part of the state.
  if (!overwrites) return;
  sync_->forget_exchanges();
  sync_->make_whole(false);
}

RankState Stepwise::state() const {
  RankState all = sync_->state();
  all["steps"] = {steps_};
  return all;
}

}  // namespace palmette::distributed
