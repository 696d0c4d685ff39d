// For next tokens that are drawn from the model itself, the gradients g of their loss have the Fisher matrix as their
// covariance. So errors e in a layer's outputs add (g . e)^2 / 2 to the divergence, on average. Of that, this keeps the
// squares of g, as the product of a factor for each token and one for each output.
#include "domains/language/rounding/sensitivities.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "core/device.h"
#include "core/random.h"
#include "domains/language/compress/window_streams.h"
#include "domains/language/model/sampling.h"
#include "ops/device.h"

namespace palmette::language {
namespace {

using compress::Observations;

/// The importance of a table's rows, with this sum. A part is spread evenly, since other texts have other rare tokens.
at::Tensor table_importance(const at::Tensor& found, const at::Tensor& sum) {
  constexpr double kSpread = 0.05;
  return (found / found.sum().clamp_min(1e-30))
             .lerp(found.new_full({1}, 1.0 / static_cast<double>(found.numel())), kSpread) *
         sum;
}

class BackwardPass {
 public:
  using Visit = std::function<void(const ModelMatrix&, compress::Sensitivity&)>;

  BackwardPass(const LanguageModel& model, const at::Tensor& windows, fs::path scratch, const EventSink& sink,
               const Visit& visit)
      : model_(model),
        windows_(windows),
        scratch_(std::move(scratch)),
        visit_(visit),
        matrices_(matrices_of(model)),
        streams_(windows.size(0), {1, windows.size(1), model.config().hidden}, model.device()),
        progress_(sink, "measuring each matrix",
                  static_cast<double>((5 * model.config().layers + 8) * windows.size(0))) {}

  void run(uint64_t seed) {
    const c10::NoGradGuard no_grad;
    const int64_t layers = model_.config().layers;
    streams_.write(path(0), [&](int64_t i) { return model_.embed(windows_.narrow(0, i, 1)); });
    for (int64_t depth = 0; depth < layers; ++depth) {
      const Block block = model_.load_block(depth);
      streams_.write(path(depth + 1), [&](int64_t i) {
        progress_.advance();
        return block.forward(streams_.read(path(depth), i));
      });
    }
    Observations head = through_head(seed), embedding;
    for (int64_t depth = layers - 1; depth >= 0; --depth) through_block(depth);
    // A tied matrix has the sum of both losses.
    Observations& table = model_.tied() ? head : embedding;
    head.importance = table_importance(head.importance, at::cat(head.inputs).square().sum());
    const at::Tensor read = at::zeros_like(head.importance);
    const ModuleNames& n = model_.config().names;
    for (int64_t i = 0; i < windows_.size(0); ++i) {
      const at::Tensor is_rounded = streams_.read(path(0), i)[0].ne(0).any(1, true);  // A row of zeros stays exact.
      const at::Tensor rows = gradients_[i][0] * is_rounded * model_.config().embedding_scale;
      table.inputs.push_back(n.project_in.empty() ? rows : rows.mm(model_.load(n.base + n.project_in + ".weight")));
      table.influence.push_back(rows.new_ones({rows.size(0)}));
      const at::Tensor ids = ops::upload(windows_[i].contiguous(), rows.device());  // Those of images are negative.
      read.index_put_({ids.clamp_min(0)}, table.inputs.back().square().sum(1) * (ids >= 0), /*accumulate=*/true);
    }
    streams_.remove(path(0));
    table.add_importance(table_importance(read, read.sum()));
    for (const ModelMatrix& matrix : matrices_) {
      if (matrix.block == ModelMatrix::kTable) report(matrix, matrix.is_head() ? head : embedding);
    }
  }

 private:
  [[nodiscard]] fs::path path(int64_t depth) const { return scratch_ / fmt::format("allocation-{}.bin", depth); }

  /// The gradient at a part's input, from that at its output.
  static at::Tensor pulled_back(const at::Tensor& x, const std::function<at::Tensor(const at::Tensor&)>& part,
                                const std::function<at::Tensor(const at::Tensor&)>& gradient_at) {
    const at::Tensor leaf = x.detach().requires_grad_(true), y = (c10::AutoGradMode(true), part(leaf));
    return torch::autograd::grad({y}, {leaf}, {gradient_at(y.detach())})[0];
  }

  Observations through_head(uint64_t seed) {
    constexpr int64_t kLogits = int64_t{1} << 24;
    const LanguageModel::Ending ending = model_.load_ending();
    Observations seen;
    Random random(seed);
    const auto gradient_at = [&](const at::Tensor& states) {
      std::vector<at::Tensor> parts = states.split(std::max<int64_t>(1, kLogits / model_.config().vocabulary));
      for (at::Tensor& part : parts) part = head_gradient(part, random, seen);
      return at::cat(parts);
    };
    for (int64_t i = 0; i < windows_.size(0); ++i, progress_.advance(8))
      gradients_.push_back(pulled_back(streams_.read(path(model_.config().layers), i), ending, gradient_at));
    return seen;
  }

  /// For a logit, the square of the gradient has the mean p (1 - p).
  at::Tensor head_gradient(const at::Tensor& states, Random& random, Observations& seen) const {
    const DecoderConfig& c = model_.config();
    std::vector<at::Tensor> slices;
    for (int64_t token = 0; token < c.vocabulary; token += LanguageModel::kHeadSlice)
      slices.push_back(ops::soft_capped(model_.load_head_slice(token)(states), c.logit_cap));
    const at::Tensor logits = at::cat(std::exchange(slices, {}), 1), gradient = logits.softmax(1);
    const at::Tensor slopes = c.logit_cap > 0 ? 1 - (logits / c.logit_cap).square() : logits.new_ones({1});
    const at::Tensor variances = (1 - gradient).mul_(gradient).mul_(slopes.square());
    seen.inputs.push_back(states * variances.sum(1, true).sqrt());
    seen.influence.push_back(states.new_ones({states.size(0)}));
    seen.add_importance(variances.sum(0));
    const at::Tensor uniforms = at::empty({states.size(0)}, at::kDouble);
    std::generate_n(uniforms.data_ptr<double>(), uniforms.numel(), [&] { return random.uniform(); });
    const at::Tensor drawn = sample_tokens(logits, {}, uniforms).to(states.device()).unsqueeze(1);
    gradient.scatter_(1, drawn, gradient.gather(1, drawn) - 1).mul_(slopes);
    at::Tensor sum = at::zeros_like(states);
    for (int64_t token = 0; token < c.vocabulary; token += LanguageModel::kHeadSlice)
      sum.add_(ops::matmul(gradient.slice(1, token, token + LanguageModel::kHeadSlice),
                           model_.load_head_slice(token).weight()));
    return sum;
  }

  void through_block(int64_t depth) {
    streams_.remove(path(depth + 1));
    Block block = model_.load_block(depth);
    std::vector<Observations> seen(block.linears.size());
    const std::vector<LinearSpec> specs = linear_specs(model_.config(), depth);
    for (size_t i = 0; i < seen.size(); ++i) {
      if (specs[i].input == kAttentionIn) seen[i].head_width = model_.config().head_width;
      block.linears[i].tap = [&own = seen[i]](const at::Tensor& x, const at::Tensor& y) {
        own.inputs.push_back(x.detach());
        y.register_hook([&own](const at::Tensor& gradient) { own.add_gradient(gradient); });
      };
    }
    for (int64_t i = 0; i < windows_.size(0); ++i, progress_.advance(4)) {
      gradients_[i] = pulled_back(
          streams_.read(path(depth), i), [&](const at::Tensor& x) { return block.forward(x); },
          [&](const at::Tensor&) { return gradients_[i]; });
    }
    for (size_t i = 0; const ModelMatrix& matrix : matrices_) {
      if (matrix.block == depth) report(matrix, std::exchange(seen[i++], {}));
    }
  }

  void report(const ModelMatrix& matrix, Observations seen) {
    const auto rows = [&](const at::Tensor& indices) {
      return rows_of(model_, matrix, indices.cpu()).to(model_.device());
    };
    compress::Sensitivity found = seen.sensitivity(1 / static_cast<double>(2 * windows_.numel()), rows);
    seen = {};
    trim_memory();
    visit_(matrix, found);
    progress_.advance(0);
  }

  const LanguageModel& model_;
  at::Tensor windows_;
  fs::path scratch_;
  const Visit& visit_;
  std::vector<ModelMatrix> matrices_;
  WindowStreams streams_;
  Progress progress_;
  std::vector<at::Tensor> gradients_;  // Of each window, at the depth that the pass has reached.
};

}  // namespace

void visit_sensitivities(const LanguageModel& model, const at::Tensor& windows, uint64_t seed, const fs::path& scratch,
                         const EventSink& sink, const BackwardPass::Visit& visit) {
  BackwardPass(model, windows, scratch, sink, visit).run(seed);
}

}  // namespace palmette::language
