// A rank's part of a language model, as the layers of a pipeline. The steppers of a mesh and of a swarm share it.
#pragma once

#include "distributed/pipeline/executor.h"
#include "distributed/pipeline/mesh.h"
#include "domains/language/parallel/subspace.h"
#include "domains/language/plan/workload.h"
#include "domains/language/text/lm_task.h"
#include "train/steppers/stepper.h"

namespace palmette::language {

/// What is known before any weight is made.
struct CutSetup : training::StepperSetup {
  explicit CutSetup(const training::StepperSetup& setup);

  [[nodiscard]] distributed::RankMesh mesh() const;
  /// Returns the number of micro-batches in a replica's share of the batch.
  [[nodiscard]] int micro_batches(int length, int replicas) const;
  /// Each rank's times, which all measure at once unless parallel.speeds is given.
  [[nodiscard]] std::vector<ByKind<LayerTime>> times(int slices, int64_t samples) const;
  /// Returns each replica's cuts in the run that is resumed, if it had any.
  [[nodiscard]] std::vector<distributed::Cuts> earlier_cuts() const;
  /// Returns the model's blueprint, with its first values, or zeros if a checkpoint will replace them.
  [[nodiscard]] Blueprint blueprint() const;
  [[nodiscard]] std::vector<OptimizerRoute> routes() const;
  void announce(const std::string& whose, const distributed::Cuts& cuts) const;

  const CutLanguage& task;
  Workload workload;

 private:
  [[nodiscard]] std::vector<ByKind<LayerTime>> times_on_text(int slices, int64_t samples) const;
};

class CutModel final : public distributed::Layers {
 public:
  CutModel(const CutSetup& setup, const Blueprint& blueprint, distributed::Cuts stage_cuts,
           const std::vector<int>& stages, distributed::ProcessGroup& slices);

  distributed::Tensors run(int layer, int micro, const distributed::Tensors& inputs, bool again) override;
  void enter(int layer) override { on_enter(layer); }
  void reduce(int layer) override { on_reduce(layer); }
  void update(int batch) override { on_update(batch); }

  /// Sets the source of samples: micro-batch i is part i % count of what `samples` gives for i / count.
  void feed(int count, std::function<Samples(int batch)> samples);
  [[nodiscard]] distributed::StageWork stage_work(const std::vector<distributed::TiedWeight>& tied_weights);
  /// The summed loss of the pipeline's share of the held-out text, on the ranks of its last stage.
  double validation_loss(distributed::ProcessGroup& pipeline, const distributed::Schedule& forwards,
                         const std::vector<distributed::TiedWeight>& tied_weights, const Share& share,
                         int64_t micro_batch, const std::function<void()>& heartbeat);

  distributed::Cuts cuts;
  ModelPart part;
  std::map<int, distributed::RecomputePlan> recompute_plans;
  std::optional<ActivationSubspace> subspace;
  std::function<void(int)> on_enter = [](int) {}, on_reduce = on_enter, on_update = on_enter;

 private:
  [[nodiscard]] const Network::Batch& batch_of(int micro);

  const CutSetup& setup_;
  int count_ = 1;
  std::function<Samples(int)> samples_;
  std::map<int, Network::Batch> batches_;
};

}  // namespace palmette::language
