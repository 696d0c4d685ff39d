#include "jobs/block_pruner.h"

#include <ATen/ATen.h>

#include <cfloat>

#include "io/window_file.h"
#include "jobs/block_statistics.h"
#include "ops/linear.h"
#include "prune/owl.h"
#include "prune/recovery.h"
#include "prune/spread.h"

namespace palmette::jobs {
namespace {

/// The two streams are the same until the first block.
fs::path stream_path(const fs::path& scratch, int64_t depth, bool dense) {
  return scratch / fmt::format("{}-{}.bin", dense && depth > 0 ? "dense" : "pruned", depth);
}

io::WindowFile open_stream(const PrunePlan& plan, const models::LanguageModel& model, const fs::path& path,
                           File::Mode mode) {
  return {File(path, mode), {1, plan.window, model.config().hidden}, at::device(model.device()).dtype(at::kFloat)};
}

/// Rounds to the stored type. A kept weight must not round to zero, or the sparsity would not be exact.
at::Tensor rounded(const at::Tensor& weight, at::ScalarType type, const std::string& name) {
  if (type == at::kFloat) return weight;
  constexpr double kSmallestHalf = 0x1p-24;
  const at::Tensor result = weight.to(type).to(at::kFloat);
  if (!result.abs().amax().isfinite().item<bool>()) {
    throw RunError(
        fmt::format("the pruned {} overflows the model's dtype; try more damping or a mask-only method", name));
  }
  return at::where(result == 0, weight.sign() * kSmallestHalf, result);
}

}  // namespace

/// The stages of one block.
class BlockPruner::BlockRun {
 public:
  BlockRun(BlockPruner& owner, int64_t index, const std::function<void(double)>& report)
      : owner_(owner),
        plan_(owner.plan_),
        index_(index),
        report_(report),
        block_(owner.model_.load_block(index)),
        inputs_(stream(index, false, File::Mode::kRead)) {}

  std::map<std::string, at::Tensor> run() {
    const bool last = index_ + 1 == std::ssize(plan_.layers);
    const bool selected = !plan_.layers[index_].empty();
    // Rough costs in passes over the windows, for the progress report.
    const double solving = plan_.chain.needs_gram() ? 3 : 0.2;
    const double recovering = plan_.recovery ? 3.5 * static_cast<double>(plan_.recovery->integer("epochs")) : 0;
    total_ = (plan_.recovery ? 1 : 0) + (selected ? 1.5 + solving + recovering : 0) + (last ? 0 : 1);

    if (plan_.recovery) {
      const io::WindowFile dense_inputs = stream(index_, true, File::Mode::kRead);
      if (plan_.recovery->flag("spread")) dense_moments_ = attention_moments(dense_inputs);
      forward(dense_inputs, true);
    }
    if (selected) solve(1.5, solving);
    if (selected && plan_.recovery) recover(*plan_.recovery, recovering);
    std::map<std::string, at::Tensor> changed = store();
    if (!last) forward(inputs_, false);
    return changed;
  }

 private:
  [[nodiscard]] io::WindowFile stream(int64_t depth, bool dense, File::Mode mode) const {
    return open_stream(plan_, owner_.model_, stream_path(owner_.scratch_, depth, dense), mode);
  }

  [[nodiscard]] std::string name_of(size_t layer) const {
    return module_name(owner_.model_.config(), index_, plan_.specs[layer].name);
  }

  void advance(double cost) { report_((done_ += cost) / total_); }

  double charge(const char* stage) {
    const double seconds = clock_.lap();
    owner_.state_.stage_seconds[stage] += seconds;
    return seconds;
  }

  void forward(const io::WindowFile& from, bool dense) {
    const io::WindowFile to = stream(index_ + 1, dense, File::Mode::kReplace);
    for (int64_t i = 0; i < plan_.windows(); ++i) {
      to.write(i, block_.forward(from.read(i)));
      advance(1 / static_cast<double>(plan_.windows()));
    }
    to.sync();
    charge("forward");
  }

  void solve(double statistics_cost, double solving_cost) {
    const BlockStatistics statistics = gather_statistics(plan_, block_, inputs_, plan_.chain.needs_gram(), [&] {
      advance(statistics_cost / static_cast<double>(plan_.windows()));
    });
    charge("statistics");
    prune::Pattern pattern = plan_.pattern;
    pattern.sparsity = owner_.state_.block_sparsities[index_];
    const std::vector<size_t> solved =
        plan_.removes_channels() ? std::vector{plan_.specs.size() - 1} : plan_.layers[index_];
    for (const size_t layer : solved) {
      const InputStatistics& input = statistics[plan_.specs[layer].input];
      const at::Tensor& weight = block_.linears[layer].weight();
      const prune::LayerProblem problem{
          .weight = weight, .gram = input.gram, .input_norms = input.norms, .pattern = pattern, .heartbeat = [this] {
            advance(0);
          }};
      const PrunedLayer pruned = plan_.chain.solve(problem);
      LayerRecord& record = records_[layer] = {.name = name_of(layer),
                                               .kind = plan_.specs[layer].name,
                                               .block = index_,
                                               .weights = weight.numel(),
                                               .seconds = charge("solve"),
                                               .notes = pruned.notes};
      measure(problem, pruned.weight, input.held_out, record);
      for (const std::string& note : pruned.notes) emit(owner_.sink_, Event::Kind::kWarning, record.name + ": " + note);
      weight.copy_(pruned.weight);
      masks_[layer] = pruned.mask;
      charge("report");
      advance(solving_cost / static_cast<double>(solved.size()));
    }
    if (plan_.removes_channels()) drop_unread_outputs(solved[0]);
  }

  /// The layers that feed the MLP's last lose the channels that it no longer reads, and share its error.
  void drop_unread_outputs(size_t last) {
    for (const size_t layer : plan_.layers[index_]) {
      if (layer == last) continue;
      const at::Tensor& weight = block_.linears[layer].weight();
      masks_[layer] = masks_[last][0].unsqueeze(1).expand_as(weight).contiguous();
      weight.masked_fill_(~masks_[layer], 0);
      records_[layer] = {.name = name_of(layer),
                         .kind = plan_.specs[layer].name,
                         .block = index_,
                         .weights = weight.numel(),
                         .error = records_[last].error,
                         .wanda_error = records_[last].wanda_error};
    }
  }

  static void measure(const prune::LayerProblem& problem, const at::Tensor& pruned, const at::Tensor& inputs,
                      LayerRecord& record) {
    const auto energy = [&](const at::Tensor& weight) {
      return ops::matmul(inputs, weight.t()).square_().sum().item<double>();
    };
    prune::Pattern pattern = problem.pattern;
    if (pattern.scope == prune::Scope::kMatrix) pattern.scope = prune::Scope::kRow;  // As Wanda is published.
    const at::Tensor wanda_mask = pattern.select(prune::wanda_scores(problem.weight, problem.input_norms));
    const double whole = std::max(energy(problem.weight), DBL_MIN);
    record.error = energy(problem.weight - pruned) / whole;
    record.wanda_error = energy(problem.weight.masked_fill(wanda_mask, 0)) / whole;
  }

  /// Of the outputs of the query, key and value layers that are pruned and have a bias.
  [[nodiscard]] std::map<size_t, prune::Moments> attention_moments(const io::WindowFile& inputs) const {
    constexpr int64_t kTokens = 4096;
    std::map<size_t, prune::Moments> moments;
    for (const size_t layer : plan_.layers[index_]) {
      if (plan_.specs[layer].input != models::kAttentionIn || !plan_.specs[layer].biased) continue;
      for (int64_t i = 0; i < plan_.samples && i * plan_.window < kTokens; ++i) {
        moments[layer].add(block_.linears[layer](block_.attention_input(inputs.read(i))));
      }
    }
    return moments;
  }

  void recover(const Options& options, double cost) {
    const io::WindowFile targets = stream(index_ + 1, true, File::Mode::kRead);
    prune::RecoveryProblem problem{.forward = [this](const at::Tensor& x) { return block_.forward(x); },
                                   .input = [this](int64_t i) { return inputs_.read(i); },
                                   .target = [&](int64_t i) { return targets.read(i); },
                                   .windows = plan_.samples,
                                   .held_out = plan_.held_out,
                                   .seed = plan_.seed + index_,
                                   .on_progress = [&](double share) { report_((done_ + share * cost) / total_); }};
    for (const auto& [layer, mask] : masks_) {
      models::Linear& linear = block_.linears[layer];
      linear.train_only(mask);
      problem.parameters.push_back({.name = name_of(layer) + ".weight", .value = linear.weight(), .mask = mask});
      if (linear.bias().defined())
        problem.parameters.push_back({.name = name_of(layer) + ".bias", .value = linear.bias()});
    }
    for (models::Linear& linear : block_.linears) linear.train_in(owner_.recovery_type());
    const prune::RecoverySummary summary = prune::recover_block(problem, options);
    owner_.state_.recovery.push_back(
        {.block = index_, .loss_before = summary.loss_before, .loss_after = summary.loss_after, .kept = summary.kept});
    if (!dense_moments_.empty() && summary.kept) {
      for (const auto& [layer, moments] : attention_moments(inputs_)) {
        prune::restore_spread(block_.linears[layer].weight(), block_.linears[layer].bias(), moments,
                              dense_moments_.at(layer));
      }
    }
    advance(cost);
    charge("recovery");
  }

  /// Leaves the block as it will be saved, so that later blocks are calibrated on the real thing.
  std::map<std::string, at::Tensor> store() {
    const models::LanguageModel& model = owner_.model_;
    std::map<std::string, at::Tensor> changed;
    for (auto& [layer, record] : records_) {
      const std::string name = model.stored_name(record.name + ".weight");
      const at::Tensor& weight = block_.linears[layer].weight();
      weight.copy_(rounded(weight, model.weights().dtype(name), name));
      record.zeros = weight.numel() - weight.count_nonzero().item<int64_t>();
      owner_.state_.layers.push_back(record);
      changed[name] = model.config().transposed ? ops::row_major(weight.t()) : weight;
      if (const at::Tensor& bias = block_.linears[layer].bias(); bias.defined() && plan_.recovery) {
        const std::string bias_name = model.stored_name(record.name + ".bias");
        changed[bias_name] = bias.copy_(rounded(bias, model.weights().dtype(bias_name), bias_name));
      }
    }
    charge("files");
    return changed;
  }

  BlockPruner& owner_;
  const PrunePlan& plan_;
  int64_t index_;
  const std::function<void(double)>& report_;
  Stopwatch clock_;
  models::Block block_;
  io::WindowFile inputs_;
  std::map<size_t, prune::Moments> dense_moments_;
  std::map<size_t, at::Tensor> masks_;
  std::map<size_t, LayerRecord> records_;
  double done_ = 0;
  double total_ = 1;
};

BlockPruner::BlockPruner(const PrunePlan& plan, const models::LanguageModel& model, fs::path scratch, PruneState& state,
                         EventSink sink)
    : plan_(plan), model_(model), scratch_(std::move(scratch)), state_(state), sink_(std::move(sink)) {}

int64_t BlockPruner::scratch_bytes() const {
  return (plan_.recovery ? 4 : 2) * plan_.windows() * plan_.window * model_.config().hidden * int64_t{sizeof(float)};
}

at::ScalarType BlockPruner::recovery_type() const {
  return plan_.recovery && !plan_.recovery->flag("float32") ? ops::fastest_product_type(model_.device()) : at::kFloat;
}

void BlockPruner::embed(const at::Tensor& tokens) const {
  const io::WindowFile inputs = open_stream(plan_, model_, stream_path(scratch_, 0, false), File::Mode::kReplace);
  for (int64_t i = 0; i < plan_.windows(); ++i) inputs.write(i, model_.embed(tokens.narrow(0, i, 1)));
  inputs.sync();
}

std::vector<double> BlockPruner::allocate() const {
  const int64_t blocks = std::ssize(plan_.layers);
  std::vector<double> uniform(blocks, plan_.pattern.sparsity);
  if (!plan_.owl) return uniform;
  const fs::path path = scratch_ / "allocation.bin";
  fs::copy_file(stream_path(scratch_, 0, false), path, fs::copy_options::overwrite_existing);
  const io::WindowFile stream = open_stream(plan_, model_, path, File::Mode::kUpdate);
  Progress progress(sink_, "allocating sparsity", static_cast<double>(2 * blocks * plan_.windows()));
  std::vector<double> shares(blocks);
  std::vector<int64_t> sizes(blocks);
  for (int64_t index = 0; index < blocks; ++index) {
    const models::Block block = model_.load_block(index);
    const BlockStatistics statistics = gather_statistics(plan_, block, stream, false, [&] { progress.advance(); });
    std::vector<at::Tensor> scores;
    for (const size_t layer : plan_.layers[index]) {
      scores.push_back(prune::wanda_scores(block.linears[layer].weight(), statistics[plan_.specs[layer].input].norms));
      sizes[index] += scores.back().numel();
    }
    shares[index] = prune::outlier_share(scores, *plan_.owl);
    for (int64_t i = 0; i < plan_.windows(); ++i) {
      if (index + 1 < blocks) stream.write(i, block.forward(stream.read(i)));
      progress.advance();
    }
  }
  fs::remove(path);
  return prune::allocate_by_outliers(shares, sizes, plan_.pattern.sparsity, *plan_.owl);
}

std::map<std::string, at::Tensor> BlockPruner::prune(int64_t index, const std::function<void(double)>& report) {
  return BlockRun(*this, index, report).run();
}

void BlockPruner::discard_inputs(int64_t index) const {
  for (const bool dense : {false, true}) fs::remove(stream_path(scratch_, index, dense));
}

}  // namespace palmette::jobs
