// Each step is routed afresh from the peers' speeds. If one is lost meanwhile, the survivors drop what they have and
// take the step again, so every micro-batch counts once.
#include "domains/language/parallel/swarm_stepper.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <numeric>

#include "distributed/pipeline/action_trace.h"
#include "distributed/pipeline/swarm.h"
#include "domains/language/parallel/cut_model.h"
#include "domains/language/parallel/sliced_optimizer.h"
#include "ops/parallel.h"
#include "optim/engine/clip.h"

namespace palmette::language {
namespace {

using distributed::Action;
using distributed::ProcessGroup;
using distributed::Tensors;

enum SwarmColumn : uint8_t { kLossSum, kSquares, kMicroBatches, kBusySeconds };

/// A peer's stage and its optimizer.
struct PeerStage {
  PeerStage(const CutSetup& setup, const Blueprint& blueprint, const distributed::Cuts& cuts, int stage,
            ProcessGroup& alone)
      : model(setup, blueprint, cuts, {stage}, alone),
        optimizer(setup.plan.optimizer_name, setup.plan.optimizer, model.part.parameters) {
    for (const Parameter& p : model.part.parameters) weights.push_back(p.value);
  }

  /// Every peer saves its own, so that a checkpoint is whole whoever is lost.
  [[nodiscard]] distributed::RankState state() {
    distributed::RankState all;
    for (const Parameter& p : model.part.parameters)
      all["weights/" + p.name] = {p.value.detach(), distributed::StateTensor::Scope::kShard};
    hold(all, "optimizer/", optimizer.state(), distributed::StateTensor::Scope::kShard);
    return all;
  }

  CutModel model;
  optim::GroupOptimizer optimizer;
  Tensors weights;
};

class SwarmStepper final : public training::Stepper {
 public:
  explicit SwarmStepper(const training::StepperSetup& setup)
      : training::Stepper(setup.objective.parameters()), group_(setup.group), alone_(distributed::solo(), 0) {
    int stages = 0;
    group_.together([&] {
      setup_ = std::make_unique<CutSetup>(setup);
      stages = setup_->mesh().length(0);
      cuts_ = distributed::given_cuts(setup.plan.cutting, stages, setup_->workload.layers());
      if (const auto earlier = setup_->earlier_cuts();
          cuts_.empty() && !earlier.empty() && std::ssize(earlier[0]) == stages + 1)
        cuts_ = earlier[0];
    });
    micro_batches_ = setup_->micro_batches(group_.size(), 1);
    form_swarm(stages);
    group_.together([&] { stage_ = serve(swarm_->stage_of(group_.name()), setup_->blueprint()); });
    setup_->announce("the model runs", cuts_);
    group_.tolerate_losses();
    group_.on_loss = [this] { count_survivors(); };
  }

  SwarmStepper(const SwarmStepper&) = delete;
  SwarmStepper& operator=(const SwarmStepper&) = delete;
  ~SwarmStepper() override { group_.on_loss = nullptr; }

  Step step(const Request& request) override {
    const int64_t every = setup_->plan.cutting.integer("rebalance_every");
    if (every > 0 && (std::exchange(shrunk_, false) || request.step % every == every - 1)) rebalance();
    at::Tensor table;
    group_.surviving([&] { table = gradient(request.batch); });
    const auto rows = table.accessor<double, 2>();
    for (int rank = 0; rank < group_.size() && setup_->plan.cutting.text("speeds").empty(); ++rank)
      swarm_->observe(group_.name_of(rank), static_cast<int>(rows[rank][kMicroBatches]), rows[rank][kBusySeconds]);
    const at::Tensor sums = table.sum(0);
    const auto loss = sums[kLossSum].item<double>();
    const int64_t terms = setup_->task.terms(request.batch);
    const double norm =
        optim::scale_gradients(stage_->weights, sums[kSquares].item<double>(), terms, setup_->plan.train.real("clip"));
    if (!std::isfinite(loss + norm)) return {.fault = std::isfinite(loss) ? distributed::kBadNorm : "the loss"};
    Tensors gradients;
    for (const at::Tensor& weight : stage_->weights) gradients.push_back(weight.grad());
    stage_->optimizer.step(gradients, request.pace(0).factor);
    request.heartbeat();
    return {norm,
            group_.leads() ? loss : 0,
            group_.leads() ? terms : 0,
            "",
            1,
            "",
            training::bytes_held(state(), {stage_->weights})};
  }

  [[nodiscard]] distributed::RankState state() override { return stage_->state(); }
  [[nodiscard]] std::vector<OptimizerRoute> routes() override { return setup_->routes(); }
  [[nodiscard]] io::Json choices() const override { return {{"cuts", {cuts_}}}; }

  [[nodiscard]] Metrics validate(const Objective& /*objective*/, const std::function<void()>& heartbeat) override {
    double total = 0;
    group_.surviving([&] {
      distributed::Schedule forwards = swarm_->schedule(std::max(micro_batches_, group_.size()));
      for (distributed::Actions& list : forwards.lists)
        std::erase_if(list, [](const Action& action) { return action.kind != Action::Kind::kForward; });
      const double sum = stage_->model.validation_loss(group_, forwards, tied_weights(), {}, micro_batch(), heartbeat);
      total = group_.all_gather(std::vector{sum}).sum().item<double>();
    });
    return {{"validation_loss", total / static_cast<double>(setup_->task.validation_terms())}};
  }

  void write_parts(const fs::path& folder) override {
    export_weights(group_, stage_->model.part, setup_->workload.tied, folder / "model.safetensors");
    trace_.write(group_, folder / "trace.json", fmt::format("stage {}", swarm_->stage_of(group_.name())));
  }

 private:
  [[nodiscard]] Tensors averages() const override { return {}; }
  [[nodiscard]] int64_t micro_batch() const {
    return ops::divide_up(setup_->plan.train.integer("batch"), micro_batches_);
  }

  [[nodiscard]] std::unique_ptr<PeerStage> serve(int stage, const Blueprint& blueprint) {
    return std::make_unique<PeerStage>(*setup_, blueprint, cuts_, stage, alone_);
  }

  void form_swarm(int stages) {
    std::vector<double> usual(setup_->workload.layers()), speeds, work;
    for (const auto& times : setup_->times(1, micro_batch())) {
      const std::vector<double> seconds =
          setup_->workload.seconds_by_layer(times, setup_->plan.train.flag("recompute"));
      speeds.push_back(1 / std::reduce(seconds.begin(), seconds.end()));
      for (size_t layer = 0; layer < usual.size(); ++layer)
        usual[layer] += seconds[layer] * speeds.back() / group_.size();
    }
    if (cuts_.empty()) cuts_ = distributed::balanced_cuts({usual}, stages);
    work.reserve(stages);
    for (int stage = 0; stage < stages; ++stage)
      work.push_back(std::reduce(usual.begin() + cuts_[stage], usual.begin() + cuts_[stage + 1]));
    swarm_ = std::make_unique<distributed::Swarm>(work, speeds);
  }

  void count_survivors() {
    std::vector<int> living(group_.size());
    for (int rank = 0; rank < group_.size(); ++rank) living[rank] = group_.name_of(rank);
    shrunk_ = true;
    if (const std::optional<int> stage = swarm_->keep_only(living))
      throw distributed::RankFailure(
          fmt::format("the last peer of stage {} has ended, and its weights with it", *stage));
  }

  [[nodiscard]] std::vector<distributed::TiedWeight> tied_weights() const {
    const std::vector<int> owners = swarm_->ranks_of(0);
    std::vector<distributed::TiedWeight> all;
    for (const int reader : setup_->workload.tied ? swarm_->ranks_of(swarm_->stages() - 1) : std::vector<int>())
      all.push_back({owners[all.size() % owners.size()], reader, stage_->model.part.tied});
    return all;
  }

  /// Leaves the stage's summed gradient with each of its peers. Returns a row for each rank.
  at::Tensor gradient(const Samples& batch) {
    const c10::AutoGradMode record(true);
    trace_.restart();
    for (const Parameter& p : stage_->model.part.network().parameters()) p.value.mutable_grad().reset();
    stage_->model.feed(micro_batches_, [batch](int) { return batch; });
    const distributed::Schedule schedule = swarm_->schedule(micro_batches_);
    distributed::Executor executor(group_, schedule, stage_->model.stage_work(tied_weights()));
    executor.run(schedule.lists[group_.rank()]);
    executor.close();
    trace_.add(executor.log, 0);
    Tensors gradients;
    for (const at::Tensor& weight : stage_->weights) {
      if (!weight.grad().defined()) weight.mutable_grad() = at::zeros_like(weight);
      gradients.push_back(weight.grad());
    }
    ProcessGroup peers(group_, swarm_->ranks_of(swarm_->stage_of(group_.name())));
    peers.all_reduce(gradients);
    std::vector<double> row = {executor.take_loss().item<double>(),
                               peers.leads() ? optim::gradient_squares(stage_->weights) : 0, 0, 0};
    for (const auto& [action, start, end] : executor.log) {
      row[kMicroBatches] += action.kind == Action::Kind::kForward ? 1 : 0;
      row[kBusySeconds] += action.computes() ? end - start : 0;
    }
    return group_.all_gather(row);
  }

  /// A peer that changes its stage gets that stage's weights and optimizer from one that has them.
  void rebalance() {
    std::optional<distributed::Swarm::Transfer> transfer;
    std::unique_ptr<PeerStage> next;
    group_.surviving([&] {
      next.reset();
      transfer = swarm_->best_transfer();
      if (!transfer) return;
      int mover = 0;
      while (group_.name_of(mover) != transfer->peer) ++mover;
      const int donor = swarm_->ranks_of(transfer->stage)[0];
      group_.together([&] {
        if (group_.rank() == mover) next = serve(transfer->stage, zeros_like(setup_->task.blueprint()));
      });
      if (group_.rank() != mover && group_.rank() != donor) return;
      for (const auto& [name, held] : (next ? next : stage_)->state())
        next ? group_.receive(donor, held.tensor, ProcessGroup::kHub)
             : group_.send(mover, held.tensor, ProcessGroup::kHub);
    });
    if (!transfer) return;
    swarm_->apply(*transfer);
    if (next) stage_ = std::move(next);
    emit(setup_->sink, Event::Kind::kNote,
         fmt::format("rank {} moves to stage {}, the slowest", transfer->peer, transfer->stage));
  }

  ProcessGroup& group_;
  ProcessGroup alone_;
  std::unique_ptr<CutSetup> setup_;
  distributed::Cuts cuts_;
  int micro_batches_ = 1;
  std::unique_ptr<distributed::Swarm> swarm_;
  std::unique_ptr<PeerStage> stage_;
  bool shrunk_ = false;
  distributed::ActionTrace trace_;
};

}  // namespace

std::unique_ptr<training::Stepper> make_swarm_stepper(const training::StepperSetup& setup) {
  return std::make_unique<SwarmStepper>(setup);
}

}  // namespace palmette::language
