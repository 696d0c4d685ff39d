// Masks as a constraint on a gradient step. Every rank holds all the masks, and applies them to the rows that it
// updates.
#include <ATen/ATen.h>

#include "ops/sparse/masks.h"
#include "train/steppers/sparse_layers.h"

namespace palmette::training {
namespace {

class MaskConstraint final : public Constraint {
 public:
  MaskConstraint(const StepperSetup& setup, StepContext& context, GradientSource* source, SparseLoss* loss)
      : context_(context),
        source_(source),
        masks_(setup, context.parameters, context.group, context.holders),
        layers_(context, masks_, loss),
        sharded_(setup.plan.shard() > 0),
        encoded_(!distributed::is_exact(setup.plan.parallel)),
        mask_of_(context.parameters.size()) {
    for (size_t k = 0; k < masks_.numbers.size(); ++k) mask_of_[masks_.numbers[k]] = masks_.masks()[k];
  }

  void begin() override {
    if (!layers_.chosen.any().item<bool>()) layers_.choose();
  }

  void before_step(const Stepper::Request& request) override {
    if (const double next = request.pace(1).spent; masks_.due(next)) prune(next);
    layers_.read_entries();
  }

  /// A codec must not spend its bits, or its error feedback, on entries that are masked.
  void before_sync(size_t parameter) override {
    if (encoded_) mask(context_.leaves[parameter].grad(), parameter, std::nullopt);
  }

  void before_clip(double spent) override {
    for (size_t i = 0; i < context_.shards.size() && sharded_; ++i)
      mask(context_.trained[i].grad(), context_.shards[i].origin, context_.shards[i].first_row);
    if (sharded_) return;
    Tensors dense;
    for (const size_t i : masks_.numbers)
      dense.push_back(layers_.is_thin(i) ? at::Tensor() : context_.leaves[i].grad());
    masks_.before_update(dense, spent);
  }

  void before_update(Tensors& gradients) override {
    for (const size_t i : masks_.numbers) {
      if (layers_.is_thin(i) && !layers_.is_compact(i)) gradients[i] = layers_.spread(i, gradients[i]);
    }
  }

  /// Momentum and matrix methods leak into entries that have no gradient.
  void after_update() override {
    if (sharded_) return mask_shards();
    std::vector<bool> resting;
    resting.reserve(masks_.numbers.size());
    for (const size_t i : masks_.numbers) resting.push_back(layers_.is_compact(i));
    masks_.after_update(resting);
  }

  void write_back() override { layers_.write_back(); }

  void constrain(Tensors& averages) const override {
    for (size_t i = 0; i < averages.size(); ++i) {
      if (averages[i].defined() && mask_of_[i].defined()) averages[i] = ops::keep_masked(averages[i], mask_of_[i]);
    }
  }

  [[nodiscard]] bool finished() const override { return masks_.finished(); }

  [[nodiscard]] Metrics counters() const override {
    return {{"sparsity", masks_.sparsity()},
            {"sparse_layers",
             static_cast<double>(std::ranges::count_if(masks_.numbers, [&](size_t i) { return layers_.is_thin(i); }))},
            {"optimizer_bytes", static_cast<double>(context_.optimizer->state_bytes())}};
  }

  void add_state(distributed::RankState& all) const override {
    for (const size_t i : masks_.numbers) {
      if (layers_.is_compact(i)) all["weights/" + context_.parameters[i].name] = {context_.leaves[i].detach()};
    }
    all.merge(shapes());
  }

  void restore_shapes(const Stepper::Fill& fill) override {
    layers_.widen();
    fill(shapes());
    layers_.thin();
  }

 private:
  /// The state from which the shapes of the rest follow.
  [[nodiscard]] distributed::RankState shapes() const {
    distributed::RankState all = {{"sparse/thin", {.tensor = layers_.chosen, .optional = true}}};
    masks_.add_state(all);
    return all;
  }

  /// Zeroes the masked entries of x, which stands for a whole parameter or for its rows from `first_row` on.
  void mask(const at::Tensor& x, size_t parameter, std::optional<int64_t> first_row) const {
    const at::Tensor& whole = mask_of_[parameter];
    if (x.defined() && whole.defined())
      ops::keep_masked(x, first_row ? whole.narrow(0, *first_row, x.size(0)) : whole, x);
  }

  void mask_shards() const {
    for (const auto& [own, origin, first_row] : context_.shards) mask(own.value.detach(), origin, first_row);
  }

  /// Does the rounds that are due, on whole and dense weights.
  void prune(double spent) {
    layers_.widen();
    context_.sync->make_whole(true);
    context_.optimizer->discount([&] {
      masks_.advance(spent, [&](const Samples& samples) { return source_->private_gradient(samples); });
      for (const auto& [own, origin, first_row] : context_.shards) {  // From stage 3 on a shard is a copy.
        const at::Tensor whole = context_.parameters[origin].value.detach();
        if (mask_of_[origin].defined() && !own.value.is_alias_of(whole))
          own.value.detach().copy_(first_row ? whole.narrow(0, *first_row, own.value.size(0)) : whole);
      }
    });
    context_.sync->make_whole(false);
    layers_.choose();
  }

  StepContext& context_;
  GradientSource* source_;
  RunMasks masks_;
  SparseLayers layers_;
  bool sharded_, encoded_;
  Tensors mask_of_;  // For each parameter; undefined if it has none.
};

}  // namespace

std::unique_ptr<Constraint> mask_constraint(const StepperSetup& setup, StepContext& context, GradientSource* source,
                                            SparseLoss* loss) {
  return std::make_unique<MaskConstraint>(setup, context, source, loss);
}

}  // namespace palmette::training
