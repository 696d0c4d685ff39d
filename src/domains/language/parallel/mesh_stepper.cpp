// To a sync policy, a pipeline is one more way to get a gradient. The policy runs among the ranks that hold the same
// part of each replica. Clipping, the update and the constraint are those of any gradient step, on that part.
#include "domains/language/parallel/mesh_stepper.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "distributed/pipeline/action_trace.h"
#include "distributed/sync/presets.h"
#include "domains/language/parallel/bubble_filler.h"
#include "domains/language/parallel/part_masks.h"
#include "domains/language/parallel/placement.h"
#include "domains/language/parallel/replica_groups.h"
#include "domains/language/parallel/sliced_optimizer.h"
#include "ops/device.h"
#include "optim/engine/clip.h"

namespace palmette::language {
namespace {

using distributed::Action;
using distributed::BatchShare;
using distributed::LossSum;
using distributed::ProcessGroup;
using distributed::StateTensor;
using distributed::Tensors;

class MeshStepper final : public training::Stepper, public distributed::Worker {
 public:
  explicit MeshStepper(const training::StepperSetup& setup)
      : training::Stepper(setup.objective.parameters()),
        setup_(prepared(setup)),
        plan_(setup.plan),
        placement_(setup_) {
    setup.group.together([&] { make_model(); });
    replica_groups_ =
        form_replica_groups(setup_.group, weights_, [&](size_t i) { return placement_.holders_of(layer_of(i)); });
    if (replica_groups_.empty()) {  // A frozen stage takes its steps with the others.
      const std::vector<int> ranks = placement_.holders_of(placement_.own_cuts()[placement_.coordinates.place]);
      replica_groups_.emplace_back(ReplicaGroup{ranks}).group = std::make_unique<ProcessGroup>(setup_.group, ranks);
    }
    masks_ = std::make_unique<PartMasks>(setup_, placement_, part(), *replica_groups_[0].group, trained);
    setup.group.together([&] { make_syncs(); });
    masks_->begin(*replica_groups_[0].sync, parameter_shards_, optimizer_->own());
    if (ops::traits_of(setup.device).queued && plan_.sync_traits().queues()) queue = setup.device;
    if (!plan_.memory().empty()) choose_recompute_plans();
    for (size_t replica = 0; replica < (placement_.mesh->listed() ? placement_.cuts.size() : 1); ++replica)
      setup_.announce(placement_.mesh->listed() ? fmt::format("replica {} runs", replica) : "the model runs",
                      placement_.cuts[replica]);
  }

  Step step(const Request& request) override {
    request_ = &request;
    trace_.restart();
    const int64_t span = replica_groups_[0].sync->span();
    const bool joins_spans = versions_ && plan_.sync_traits().every_step;
    const int64_t steps = std::min(joins_spans ? plan_.cutting.integer("drain_every") : span, request.most_steps);
    if (model_->subspace) model_->subspace->refresh(*placement_.pipeline, model_->part);
    constraint().before_step(request);
    if (versions_) begin_delayed(steps);
    for (earlier_ = 0; earlier_ < steps; earlier_ += span) {
      run_span(replica_groups_, *this, std::min(span, steps - earlier_), [&] {
        if (versions_ && earlier_ + span >= steps) drain();
      });
    }
    const LossSum seen = std::exchange(loss_sum, {});
    const bool reports = placement_.reports_loss();
    Step done{norm,        reports ? seen.loss : 0, reports ? seen.terms : 0, "", steps, std::exchange(fault, ""),
              state_bytes_};
    if (!queue) return done;
    const at::Tensor none = at::zeros({}, at::device(*queue).dtype(at::kDouble));  // A replica may have had no samples.
    done.unread =
        at::stack({reports && seen.unread.defined() ? seen.unread : none, unread_norm.defined() ? unread_norm : none});
    return done;
  }

  [[nodiscard]] bool may_stop() const override { return constraint().finished(); }
  [[nodiscard]] Metrics counters() const override {
    Metrics all = constraint().counters();
    all.erase("optimizer_bytes");  // They are only this rank's.
    return all;
  }

  [[nodiscard]] distributed::RankState state() override {
    distributed::RankState all;
    size_t shard = 0;
    for (const ReplicaGroup& replicas : replica_groups_) {
      hold_sync(all, replicas);
      for (size_t i = 0; i < replicas.sync->parameter_shards().size(); ++i, ++shard) {
        const StateTensor like{.scope = replicas.sync->optimizer_scope(), .among = replicas.group.get()};
        optimizer_->hold(all, shard, like);
        if (versions_) hold_versions(all, shard, like);
      }
    }
    masks_->add_state(all);
    return all;
  }

  void restore(const Fill& fill) override {
    masks_->restore_shapes(fill);
    fill(state());
  }

  void with_final_weights(const std::function<void()>& use) override {
    distributed::Sync& sync = *replica_groups_[0].sync;
    sync.make_whole(true);
    with_swapped(sync.consensus(), use);
    sync.make_whole(false);
  }

  [[nodiscard]] Metrics validate(const Objective& /*objective*/, const std::function<void()>& heartbeat) override {
    const distributed::ScheduleShape& shape = placement_.shape;
    const Share share{placement_.coordinates.replica, placement_.coordinates.replica + 1, std::ssize(placement_.cuts)};
    fetches_ = false;
    const double sum = model_->validation_loss(
        *placement_.pipeline, distributed::forward_schedule(shape.ranks, shape.chunks, shape.micro_batches),
        tied_weights_, share, placement_.micro_batch, heartbeat);
    fetches_ = true;
    const auto total = setup_.group.all_gather(std::vector{placement_.reports_loss() ? sum : 0}).sum().item<double>();
    return {{"validation_loss", total / static_cast<double>(setup_.task.validation_terms())}};
  }

  void write_parts(const fs::path& folder) override {
    export_weights(setup_.group, model_->part, setup_.workload.tied, folder / "model.safetensors");
    trace_.write(setup_.group, folder / "trace.json", placement_.role());
  }

  [[nodiscard]] io::Json choices() const override { return {{"cuts", placement_.cuts}}; }
  [[nodiscard]] std::vector<OptimizerRoute> routes() override { return setup_.routes(); }

 private:
  static CutSetup prepared(const training::StepperSetup& setup) {
    std::unique_ptr<CutSetup> made;
    setup.group.together([&] { made = std::make_unique<CutSetup>(setup); });
    return *made;
  }

  [[nodiscard]] const ModelPart& part() const { return model_->part; }
  [[nodiscard]] training::Constraint& constraint() const { return masks_->constraint(); }

  void make_model() {
    model_ = std::make_unique<CutModel>(setup_, setup_.blueprint(), placement_.own_cuts(), placement_.own_stages(),
                                        *placement_.slices);
    if (placement_.subspace > 0)
      model_->subspace.emplace(setup_.task.blueprint(), placement_.subspace, plan_.train.integer("seed"),
                               *placement_.slices, setup_.device);
    const bool trains_tied = setup_.workload.tied && setup_.task.blueprint().rate_of(Part::kLanguage) > 0;
    if (trains_tied && placement_.shape.ranks > 1) tied_weights_ = {{0, placement_.shape.ranks - 1, part().tied}};
    weights_.clear();
    for (const Parameter& p : part().parameters) weights_.push_back(p.value);
    model_->on_enter = [this](int layer) {
      if (fetches_ && fetched_with_.contains(layer))
        replica_groups_[0].sync->enter(fetched_with_.at(layer), next_unit_);
    };
    model_->on_reduce = [this](int layer) { send([&](size_t i) { return layer_of(i) == layer && !is_tied(i); }); };
    model_->on_update = [this](int batch) { delayed_update(batch); };
    clip = plan_.train.real("clip");
  }

  [[nodiscard]] int layer_of(size_t parameter) const { return part().members[parameter].spec.layer; }
  [[nodiscard]] bool is_tied(size_t parameter) const { return weights_[parameter].is_same(part().tied); }

  /// Under zeropp a stage's blocks are fetched together, and otherwise each layer's by itself.
  std::vector<std::vector<size_t>> fetched_units() {
    std::vector<std::vector<size_t>> units(1);
    std::map<int, size_t> numbers;
    for (size_t i = 0; i < weights_.size() && plan_.shard() == 3; ++i) {
      const int layer = layer_of(i);
      if (!in_block(setup_.workload.kind_of(layer))) continue;
      const int unit =
          placement_.shape.traits().sharded ? distributed::stage_of_layer(placement_.own_cuts(), layer) : layer;
      const size_t number = fetched_with_[layer] = numbers.try_emplace(unit, numbers.size()).first->second;
      units.resize(numbers.size());
      units[number].push_back(i);
    }
    return units;
  }

  [[nodiscard]] std::optional<size_t> unit_of(int stage) const {
    const auto first = fetched_with_.lower_bound(placement_.own_cuts()[stage]);
    const bool is_own = first != fetched_with_.end() && first->first < placement_.own_cuts()[stage + 1];
    return is_own ? std::optional(first->second) : std::nullopt;
  }

  void make_syncs() {
    const std::vector<double> costs = whole_costs(part(), plan_.optimizer_name, plan_.optimizer);
    for (ReplicaGroup& replicas : replica_groups_) {
      require(
          !replicas.parameters.empty() || plan_.sync_traits().every_step,
          "a stage is wholly frozen, which only parallel.sync = \"every-step\" allows. Change that, or parallel.cuts.");
      distributed::SyncSetup made{
          *replicas.group, plan_.parallel, {}, {}, fetched_units(), static_cast<uint64_t>(plan_.train.integer("seed"))};
      for (const size_t i : replicas.parameters) {
        made.parameters.push_back(part().parameters[i]);
        made.costs.push_back(costs[i]);
        const auto& [spec, slice] = part().members[i];
        made.bytes.push_back(static_cast<double>(c10::multiply_integers(spec.shape) * weights_[i].element_size()) /
                             (slice.whole() ? 1 : placement_.slices->size()));
      }
      replicas.sync = distributed::make_sync(made);
      for (distributed::ParameterShard shard : replicas.sync->parameter_shards()) {
        shard.origin = replicas.parameters[shard.origin];
        trained.push_back(parameter_shards_.emplace_back(shard).parameter.value);
        // A tensor that every slice has counts once in the norm.
        if (placement_.slices->leads() || !part().members[shard.origin].slice.whole())
          counted_.push_back(trained.back());
      }
    }
    optimizer_ = std::make_unique<SlicedOptimizer>(plan_.optimizer_name, plan_.optimizer, part(), parameter_shards_);
    const bool reads_tied = !tied_weights_.empty() && tied_weights_[0].reader == placement_.coordinates.place;
    if (placement_.shape.traits().delayed)
      versions_ = std::make_unique<distributed::WeightVersions>(trained, reads_tied ? Tensors{part().tied} : Tensors(),
                                                                plan_.cutting.flag("correction"));
  }

  void choose_recompute_plans() {
    ProcessGroup alone(setup_.group, {setup_.group.rank()});
    model_->recompute_plans =
        placement_.recompute_plans_within(setup_, placement_.mesh->listed() ? alone : *replica_groups_[0].group);
    double repeats = 0;
    for (const auto& [stage, recompute_plan] : model_->recompute_plans)
      repeats += static_cast<double>(recompute_plan.moves.size() - 2 * recompute_plan.turn);
    emit(setup_.sink, Event::Kind::kNote,
         fmt::format("train.memory is met by running {} of the {} layers again",
                     placement_.pipeline->all_gather(std::vector{repeats}).sum().item<double>(),
                     setup_.workload.layers()));
  }

  void hold_sync(distributed::RankState& all, const ReplicaGroup& replicas) const {
    // A policy's state is only ever restored on the same slices and replica groups, so it needs no place in a whole
    // tensor.
    const std::string own = replicas.parameters.size() == weights_.size() && !placement_.mesh->listed()
                                ? ""
                                : "." + part().parameters[replicas.parameters[0]].name;
    for (auto [name, held] : replicas.sync->state()) {
      held.among = replicas.group.get();
      const auto weight =
          std::ranges::find(part().parameters, name, [](const Parameter& p) { return "weights/" + p.name; });
      if (weight != part().parameters.end()) {
        hold_pieces(all, name, held, part().members[weight - part().parameters.begin()].slice);
      } else {
        all[distributed::cuts_model(plan_.cutting) ? fmt::format("{}#{}{}", name, placement_.coordinates.slice, own)
                                                   : name] = held;
      }
    }
  }

  void hold_versions(distributed::RankState& all, size_t shard, StateTensor like) const {
    const auto add = [&](const char* key, const at::Tensor& tensor) {
      like.tensor = tensor;
      hold_pieces(all, fmt::format("parallel/{}.{}", parameter_shards_[shard].parameter.name, key), like,
                  part().members[parameter_shards_[shard].origin].slice);
    };
    add("older", versions_->older[shard]);
    add("updates", versions_->updates);
    if (!versions_->changes.empty()) add("last_update", versions_->changes[shard]);
  }

  [[nodiscard]] Samples samples_of(int64_t step, const Share& share) const {
    return setup_.task.share_of(request_->batch_of(step), share);
  }

  /// Starts on the images of the step after this, in the bubbles if it can.
  void look_ahead(const BatchShare& turn) {
    const int64_t step = earlier_ + turn.step + 1;
    if (step >= request_->most_steps) return;
    const Samples next = samples_of(step, turn.share);
    FrozenEncoder* encoder = setup_.task.encoder_for_bubbles();
    if (encoder != nullptr && !versions_ && placement_.pipeline->size() > 1) {
      filler_ = std::make_unique<BubbleFiller>(*placement_.pipeline, *encoder, setup_.task.images_in(next));
    } else if (placement_.pipeline->leads()) {
      setup_.task.expect(next);
    }
  }

  void open_pipeline() {
    distributed::StageWork stage_work = model_->stage_work(tied_weights_);
    stage_work.versions = versions_.get();
    if (filler_) stage_work.idle_work = [this] { return filler_->advance(); };
    if (placement_.shape.traits().sharded)
      stage_work.look_ahead = [this](std::optional<int> stage) { next_unit_ = stage ? unit_of(*stage) : std::nullopt; };
    opened_ = trace_.now();
    executor_ =
        std::make_unique<distributed::Executor>(*placement_.pipeline, placement_.schedule, std::move(stage_work));
    next_ = 0;
  }

  /// Up to the end of the next batch, or of the list.
  void advance() {
    const c10::AutoGradMode record(true);
    const std::span rest = std::span(placement_.schedule.lists[placement_.coordinates.place]).subspan(next_);
    const auto count =
        std::min<size_t>(rest.size(), std::ranges::find(rest, Action::Kind::kClose, &Action::kind) - rest.begin() + 1);
    executor_->run(rest.first(count));
    next_ += count;
  }

  void close_pipeline() {
    executor_->close();
    trace_.add(executor_->log, opened_);
    executor_.reset();
  }

  void begin_delayed(int64_t steps) {
    placement_.shape.batches = static_cast<int>(steps);
    placement_.schedule = distributed::make_schedule(placement_.shape);
    const Share share{placement_.coordinates.replica, placement_.coordinates.replica + 1, std::ssize(placement_.cuts)};
    model_->feed(placement_.shape.micro_batches, [this, share](int batch) { return samples_of(batch, share); });
    versions_->restart();
    open_pipeline();
  }

  void drain() {
    advance();
    close_pipeline();
  }

  void send(const std::function<bool(size_t)>& chosen) {
    std::vector<size_t> which;
    for (size_t i = 0; i < weights_.size() && replica_groups_.size() == 1; ++i) {
      if (chosen(i)) constraint().before_sync(which.emplace_back(i));
    }
    replica_groups_[0].sync->send_gradients(which, rate(step_in_hand_));
  }

  LossSum gradient(const BatchShare& turn) override {
    step_in_hand_ = turn.step;
    Samples own = samples_of(earlier_ + turn.step, turn.share);
    for (const Tensors* all : {&weights_, &trained}) {
      for (const at::Tensor& weight : *all) weight.mutable_grad().reset();
    }
    look_ahead(turn);
    if (!versions_) {
      model_->feed(placement_.shape.micro_batches, [own](int) { return own; });
      open_pipeline();
    }
    advance();
    const at::Tensor loss = executor_->take_loss();
    send([&](size_t i) { return is_tied(i); });
    while (filler_ && filler_->advance()) {
    }
    if (!versions_) close_pipeline();
    if (filler_) std::exchange(filler_, nullptr)->hand_over();
    request_->heartbeat();
    const int64_t terms = own.count > 0 ? setup_.task.terms(own) : 0;
    return queue ? LossSum{0, terms, loss} : LossSum{loss.item<double>(), terms};
  }

  int64_t train(const BatchShare& turn) override {
    const int64_t terms = Worker::train(turn);
    if (terms == 0 && versions_) apply(turn.step, 0, {});  // The schedule has an update for every batch.
    return terms;
  }

  // The ranks of a replica must all update or all leave it, so a fault travels as a NaN in the norm.
  void apply(int64_t step, int64_t terms, const optim::WholeSquares& whole) override {
    constraint().before_clip(request_->pace(earlier_ + step).spent);
    at::Tensor all = optim::gradient_squares(counted_, queue.value_or(at::kCPU));
    if (whole) all = whole(all);
    if (!fault.empty()) all.fill_(NAN);
    all = (versions_ ? placement_.slices : placement_.replica)->all_gather(all).sum();
    if (!versions_) return finish_step(earlier_ + step, terms, all);
    executor_->give_sums(static_cast<int>(earlier_ + step),
                         {all, at::scalar_tensor(placement_.pipeline->leads() ? terms : 0, at::kLong)});
    versions_->put_aside();
  }

  void delayed_update(int batch) {
    const Tensors sums = executor_->take_sums(batch);
    const auto terms = sums[1].item<int64_t>();
    versions_->update([&] {
      if (terms > 0) finish_step(batch, terms, ops::upload(sums[0], queue.value_or(at::kCPU)));
    });
  }

  void finish_step(int64_t step, int64_t terms, const at::Tensor& squares) {
    const double start = trace_.now();
    if (queue) {
      unread_norm = optim::scale_gradients_in_queue(trained, squares, terms, clip);
    } else {
      norm = optim::scale_gradients(trained, squares.item<double>(), terms, clip);
    }
    const std::string trouble =
        std::isfinite(norm) ? optimizer_->step(request_->pace(step).factor) : distributed::kBadNorm;
    if (fault.empty()) fault = trouble;
    constraint().after_update();
    if (!versions_) trace_.add({{{Action::Kind::kUpdate, placement_.coordinates.place, 0}, start, trace_.now()}}, 0);
    if (state_bytes_ == 0) state_bytes_ = training::bytes_held(state(), {weights_, trained});
  }

  void update(int64_t /*step*/) override { throw std::logic_error("a cut model is updated by apply"); }
  [[nodiscard]] double rate(int64_t step) const override { return request_->pace(earlier_ + step).factor; }
  [[nodiscard]] std::vector<NamedState> slots() override { return optimizer_->slots(); }
  [[nodiscard]] Tensors averages() const override { return {}; }

  CutSetup setup_;
  const training::TrainPlan& plan_;
  Placement placement_;
  std::unique_ptr<CutModel> model_;
  std::vector<distributed::TiedWeight> tied_weights_;
  std::vector<ReplicaGroup> replica_groups_;
  std::vector<distributed::ParameterShard> parameter_shards_;
  Tensors counted_;
  std::map<int, size_t> fetched_with_;
  std::optional<size_t> next_unit_;  // To fetch ahead.
  bool fetches_ = true;
  std::unique_ptr<SlicedOptimizer> optimizer_;
  std::unique_ptr<PartMasks> masks_;
  std::unique_ptr<distributed::WeightVersions> versions_;
  std::unique_ptr<distributed::Executor> executor_;
  std::unique_ptr<BubbleFiller> filler_;
  distributed::ActionTrace trace_;
  const Request* request_ = nullptr;
  int64_t earlier_ = 0;  // The request's steps before the span in hand.
  int64_t step_in_hand_ = 0, state_bytes_ = 0;
  size_t next_ = 0;  // In this rank's list.
  double opened_ = 0;
};

}  // namespace

std::unique_ptr<training::Stepper> make_mesh_stepper(const training::StepperSetup& setup) {
  return std::make_unique<MeshStepper>(setup);
}

}  // namespace palmette::language
