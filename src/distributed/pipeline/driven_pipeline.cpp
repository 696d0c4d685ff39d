#include "distributed/pipeline/driven_pipeline.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "core/require.h"
#include "optim/engine/clip.h"

namespace palmette::distributed {

DrivenPipeline::DrivenPipeline(ProcessGroup& group, const Options& cutting, Setup setup)
    : group_(group),
      setup_(std::move(setup)),
      shape_(schedule_shape(cutting, group.size(), setup_.micro_batches, false)),
      schedule_(make_schedule(shape_)) {
  Tensors read_only;
  for (const TiedWeight& tie : setup_.tied_weights) {
    if (tie.reader == group.rank()) read_only.push_back(tie.weight);
  }
  if (shape_.traits().delayed)
    versions_ = std::make_unique<WeightVersions>(setup_.trained, read_only, cutting.flag("correction"));
}

StageWork DrivenPipeline::stage_work() {
  StageWork made{this, {}, setup_.tied_weights, setup_.device, c10::GradMode::is_enabled() ? versions_.get() : nullptr};
  for (int stage = group_.rank(); stage < schedule_.stages; stage += group_.size())
    made.recompute_plans[stage] = recompute_plan_of(stage, {setup_.recompute});
  return made;
}

void DrivenPipeline::with(const Calls& calls, const std::function<void()>& work) {
  calls_ = calls;
  const auto forget = c10::make_scope_exit([&] { calls_ = {}; });
  try {
    work();
  } catch (...) {
    if (versions_) versions_->discard();
    executor_.reset();
    batches_ = 0;
    throw;
  }
}

void DrivenPipeline::move(double squares) {
  norm = optim::scale_gradients(setup_.trained, squares, 1, setup_.clip);
  if (!std::isfinite(norm + loss_))
    throw AgreedRunError("the loss or its gradient is not finite, so the weights are left as they were");
  calls_.move();
}

void DrivenPipeline::update(int batch) {
  const at::Tensor sums = executor_->take_sums(batch)[0];
  loss_ = sums[0].item<double>();
  versions_->update([&] { move(sums[1].item<double>()); });
}

void DrivenPipeline::run_delayed(const Actions& actions) {
  versions_->swap_unfinished();
  for (const Action& action : actions) {
    executor_->run({&action, 1});
    if (action.kind != Action::Kind::kClose) continue;
    executor_->give_sums(
        action.micro / shape_.micro_batches,
        {at::tensor({executor_->take_loss().item<double>(), optim::gradient_squares(setup_.trained)}, at::kDouble)});
    versions_->put_aside();
  }
  versions_->swap_unfinished();
  executor_->log.clear();
}

double DrivenPipeline::step(const Calls& calls) {
  require(calls.move || (!versions_ && setup_.clip == 0), "{} needs step(..., optimizer)", versions_ ? "2bw" : "clip");
  with(calls, [&] {
    const c10::AutoGradMode record(true);
    for (const at::Tensor& weight : calls.move ? setup_.trained : Tensors()) weight.mutable_grad().reset();
    if (!executor_) executor_ = std::make_unique<Executor>(group_, schedule_, stage_work());
    if (versions_) return run_delayed(delayed_batch(shape_, group_.rank(), batches_++));
    executor_->run(schedule_.lists[group_.rank()]);
    executor_->close();
    const at::Tensor sums =
        group_.all_gather(std::vector{executor_->take_loss().item<double>(), optim::gradient_squares(setup_.trained)})
            .sum(0);
    executor_.reset();
    loss_ = sums[0].item<double>();
    norm = std::sqrt(sums[1].item<double>());
    if (calls.move) move(sums[1].item<double>());
  });
  return loss_;
}

void DrivenPipeline::finish(const Calls& calls) {
  with(calls, [&] {
    if (!executor_) return;
    const c10::AutoGradMode record(true);
    run_delayed(delayed_drain(shape_, group_.rank(), std::exchange(batches_, 0)));
    std::exchange(executor_, nullptr)->close();
    versions_->restart();
  });
  for (const auto& [owner, reader, weight] : setup_.tied_weights) {
    if (owner == group_.rank()) group_.send(reader, weight, ProcessGroup::kHub);
    if (reader == group_.rank()) group_.receive(owner, weight, ProcessGroup::kHub);
  }
}

void DrivenPipeline::evaluate(const Calls& calls, int micro_batches) {
  require(!executor_, "batches are still on their way under 2bw. Call finish() first.");
  with(calls, [&] {
    const c10::NoGradGuard no_grad;
    const Schedule forwards = forward_schedule(shape_.ranks, shape_.chunks, micro_batches);
    Executor executor(group_, forwards, stage_work());
    executor.run(forwards.lists[group_.rank()]);
    executor.close();
  });
}

}  // namespace palmette::distributed
