#include "domains/language/parallel/cut_model.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "domains/language/plan/profile.h"
#include "ops/parallel.h"
#include "optim/engine/optimizer.h"

namespace palmette::language {

using distributed::Tensors;

CutSetup::CutSetup(const training::StepperSetup& setup)
    : training::StepperSetup(setup),
      task(dynamic_cast<const CutLanguage&>(objective)),
      workload(text_only(task.blueprint().config), task.blueprint().tied, task.window(), plan.optimizer_name,
               plan.optimizer) {}

distributed::RankMesh CutSetup::mesh() const { return {plan.cutting, group.size(), workload.divisible()}; }

int CutSetup::micro_batches(int length, int replicas) const {
  return distributed::micro_batches_for(plan.cutting, length, ops::divide_up(plan.train.integer("batch"), replicas),
                                        plan.train.integer("micro_batch"), task.usual_micro_batch());
}

std::vector<ByKind<LayerTime>> CutSetup::times(int slices, int64_t samples) const {
  const auto [scored, encoder] = task.emphasis();
  std::vector<ByKind<LayerTime>> all = times_on_text(slices, samples);
  for (ByKind<LayerTime>& own : all) {
    for (const auto pass : {&LayerTime::forward, &LayerTime::input_gradient, &LayerTime::weight_gradient}) {
      own[kHeadLayer].*pass *= scored;
      own[kEmbeddingLayer].*pass +=
          encoder * static_cast<double>(workload.config.layers) * (own[kAttentionLayer].*pass + own[kMlpLayer].*pass);
    }
  }
  return all;
}

std::vector<ByKind<LayerTime>> CutSetup::times_on_text(int slices, int64_t samples) const {
  std::vector<ByKind<LayerTime>> all;
  std::vector<double> own;
  group.together([&] {
    for (const double speed : distributed::speeds_in(plan.cutting, group.size()))
      all.push_back(workload.times_at({1e11 * speed, 1e10 * speed}, slices, static_cast<double>(samples)));
  });
  if (!all.empty()) return all;
  group.together([&] { own = flattened(time_passes(workload, {slices, samples, plan.product_type(), device})); });
  // Ranks within a quarter of the usual time differ by chance, and their mean is the better guess for each.
  const at::Tensor table = group.all_gather(own), totals = table.sum(1, true);
  const at::Tensor alike = (totals / totals.median()).log().abs() < std::log(1.25);
  for (const at::Tensor& row : at::where(alike, (table * alike).sum(0) / alike.sum(), table).unbind())
    all.push_back(unflattened(row.const_data_ptr<double>()));
  return all;
}

std::vector<distributed::Cuts> CutSetup::earlier_cuts() const {
  const io::Json& saved = io::member(io::member(resumed, "choices"), "cuts");
  return saved.is_array() ? saved.get<std::vector<distributed::Cuts>>() : std::vector<distributed::Cuts>();
}

Blueprint CutSetup::blueprint() const { return resumed.is_null() ? task.blueprint() : zeros_like(task.blueprint()); }

std::vector<OptimizerRoute> CutSetup::routes() const {
  return training::routes_of(optim::GroupOptimizer(plan.optimizer_name, plan.optimizer, objective.parameters()), plan);
}

void CutSetup::announce(const std::string& whose, const distributed::Cuts& cuts) const {
  if (cuts.size() <= 2) return;
  emit(sink, Event::Kind::kNote,
       fmt::format("{} by {}, with its {} layers cut at {}", whose, plan.cutting.text("schedule"), cuts.back(),
                   std::vector(cuts.begin() + 1, cuts.end() - 1)));
}

CutModel::CutModel(const CutSetup& setup, const Blueprint& blueprint, distributed::Cuts stage_cuts,
                   const std::vector<int>& stages, distributed::ProcessGroup& slices)
    : cuts(std::move(stage_cuts)),
      part(blueprint,
           [&](int layer) { return std::ranges::count(stages, distributed::stage_of_layer(cuts, layer)) > 0; }, slices,
           {.type = setup.plan.product_type(), .device = setup.device}),
      setup_(setup) {
  require(!part.parameters.empty() || !part.frozen.empty(),
          "the stage from layer {} has no weights of its own. Give other parallel.cuts.", cuts[stages[0]]);
  for (const int stage : stages) {
    std::vector<bool> recomputed;
    for (int layer = cuts[stage]; layer < cuts[stage + 1]; ++layer)
      recomputed.push_back(setup.plan.train.flag("recompute") && in_block(setup.workload.kind_of(layer)));
    recompute_plans[stage] = distributed::recompute_plan_of(cuts[stage], recomputed);
  }
}

void CutModel::feed(int count, std::function<Samples(int)> samples) {
  count_ = count;
  samples_ = std::move(samples);
  batches_.clear();
}

const Network::Batch& CutModel::batch_of(int micro) {
  batches_.erase(batches_.begin(), batches_.lower_bound(micro - 2 * count_));
  if (batches_.contains(micro)) return batches_.at(micro);
  const Samples all = samples_(micro / count_);
  const Share share{micro % count_, micro % count_ + 1, count_};
  const bool held_out = !c10::GradMode::is_enabled();
  const Samples own = held_out ? setup_.task.RecordedLoss::share_of(all, share) : setup_.task.share_of(all, share);
  // Every rank must make every pass, so an empty micro-batch is one sample without targets.
  const Network::Batch batch = setup_.task.batch(part.network(), own.count > 0 ? own : Samples{0, 1}, held_out);
  if (own.count == 0) batch.targets.fill_(ops::kNoTarget);
  return batches_.emplace(micro, batch).first->second;
}

Tensors CutModel::run(int layer, int micro, const Tensors& inputs, bool /*again*/) {
  const Network::Batch& batch = batch_of(micro);
  const auto compressed_before = [&](int next) {
    return subspace && c10::GradMode::is_enabled() && next > 0 && next < cuts.back() &&
           std::ranges::binary_search(cuts, next);
  };
  at::Tensor x = inputs.empty() ? at::Tensor() : inputs[0];
  if (subspace && compressed_before(layer)) x = subspace->expand(x, batch);
  x = part.network().run_layer(layer, x, batch);
  return {subspace && compressed_before(layer + 1) ? subspace->compress(x) : x};
}

distributed::StageWork CutModel::stage_work(const std::vector<distributed::TiedWeight>& tied_weights) {
  return {this, recompute_plans, tied_weights, setup_.device};
}

double CutModel::validation_loss(distributed::ProcessGroup& pipeline, const distributed::Schedule& forwards,
                                 const std::vector<distributed::TiedWeight>& tied_weights, const Share& share,
                                 int64_t micro_batch, const std::function<void()>& heartbeat) {
  const c10::NoGradGuard no_grad;
  const auto [first, count] = share.of(setup_.task.validation_samples());
  const int64_t round = forwards.micro_batches * micro_batch;  // Bounds what a fast stage can send ahead.
  double sum = 0;
  for (int64_t done = 0; done < count; done += round) {
    feed(forwards.micro_batches, [own = Samples{first + done, std::min(round, count - done)}](int) { return own; });
    distributed::Executor executor(pipeline, forwards,
                                   stage_work(done == 0 ? tied_weights : std::vector<distributed::TiedWeight>()));
    executor.run(forwards.lists[pipeline.rank()]);
    executor.close();
    sum += executor.take_loss().item<double>();
    heartbeat();
  }
  return sum;
}

}  // namespace palmette::language
