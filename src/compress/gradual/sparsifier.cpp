#include "compress/gradual/sparsifier.h"

#include <ATen/ATen.h>

#include <cfloat>
#include "compress/gradual/inverse_fisher.h"
#include "core/require.h"
#include "core/text.h"
#include "ops/sparse/masks.h"
#include "palmette/core/options.h"

namespace palmette::compress {
namespace {

/// The entries of each tensor that are not zero, on the first tensor's device, for which nothing waits.
at::Tensor unread_counts(const Tensors& tensors) {
  Tensors counts;
  for (const at::Tensor& x : tensors) counts.push_back(x.count_nonzero().to(tensors[0].device()));
  return at::stack(counts);
}

int64_t share_of(int64_t size, double density) {
  return std::max<int64_t>(1, static_cast<int64_t>(density * static_cast<double>(size) + 1e-6));
}

const bool kGradualMagnitude = register_method(
    {.name = "gradual-magnitude",
     .family = kGradualFamily,
     .summary = "Drops the smallest weights during training, fast at first and then slowly.",
     .paper = "Zhu and Gupta 2017, arXiv:1710.01878",
     .options = with_target(0.1, 0.6,
                            {count_option("rounds", 32, "Evenly spaced.", 1, 1e6),
                             choice_option("scope", {"layer", "model"}, "Within which the weights compete.")}),
     .fidelity = Fidelity::kInvariant,
     .evidence = "Its sparsity follows the paper's cubic, round by round."});

}  // namespace

std::vector<OptionInfo> with_target(double start, double end, std::vector<OptionInfo> own) {
  own.insert(own.begin(),
             {real_option("sparsity", 0.9, "The share of zeros in the hidden matrices at the end.", 1e-6, 0.9999),
              real_option("start", start, "The share of the run before pruning begins.", 0, 1),
              real_option("end", end, "The share after which the masks stay; 0 for one shot.", 0, 1)});
  return own;
}

Options sparse_options(const Settings& settings, const Settings& earlier) {
  const bool has_target = settings.contains("sparse.sparsity");
  OptionInfo choice = choice_option("method", {"fixed", "none", "magnitude"}, "");
  for (const MethodInfo& info : methods()) {
    if (info.family == kGradualFamily) choice.choices.push_back(info.name);
  }
  if (has_target) choice.default_value = "magnitude";
  const std::string name = Options("sparse", {choice}, settings, earlier).text("method");
  std::vector<OptionInfo> declared;
  if (name != "fixed" && name != "none") declared = method(name == "magnitude" ? "gradual-magnitude" : name).options;
  for (const auto& [key, value] : settings) {
    require(!declared.empty() || !key.starts_with("sparse.") || key == "sparse.method" || key == "sparse.kernels",
            "'{}' is unknown, or would have no effect: sparse.method is {}. Pruning needs sparse.sparsity.", key, name);
  }
  declared.insert(declared.end(), {choice, flag_option("kernels", true, "Skip a layer's zeros once that is faster.")});
  require_declared(settings, "sparse", declared);
  Options options("sparse", declared, settings, earlier);
  if (name == "none") options.forbid("kernels", "sparse.method is none");
  require(!options.given("start") || options.real("start") <= options.real("end"), "sparse.start is after sparse.end");
  return options;
}

Sparsifier::Sparsifier(Options options, std::vector<Parameter> weights, Holders holders)
    : o_(std::move(options)), holders_(std::move(holders)), rounds_done_(at::zeros({}, at::kLong)) {
  require(!weights.empty(), "there is no hidden matrix to keep sparse");
  for (Parameter& p : weights) {
    const at::Tensor& w = weights_.emplace_back(p.value.detach());
    const bool is_pruned = holders_.sum(ops::is_pruned(w, ops::kBeyondChance) ? 1 : 0) > 0;
    masks_.push_back((is_pruned ? w != 0 : at::ones_like(w, at::kBool)).contiguous());
    names_.push_back(std::move(p.name));
    size_ += sizes_.emplace_back(holders_.sum(w.numel()));
  }
  const int64_t kept = c10::sum_integers(counts_of(masks_));
  first_density_ = at::full({}, static_cast<double>(kept) / static_cast<double>(size_), at::kDouble);
  if (!is_gradual(o_)) return;
  const bool aims = o_.text("method") != "autosparse" || o_.real("decay") == 0;
  require(!aims || share_of(size_, 1 - o_.real("sparsity")) < kept,
          "sparse.sparsity is {}, and the model has {:.4f} already", o_.real("sparsity"), sparsity());
  // A model that waits for its checkpoint is all zeros.
  if (o_.text("method") == "mfac-prune" && c10::sum_integers(counts_of(weights_)) > 0)
    require_memory_for_gradients(o_, kept);
  if (o_.text("method") == "autosparse") thresholds_.emplace(o_, weights_);
}

int64_t Sparsifier::rounds() const { return !is_gradual(o_) ? 0 : (thresholds_ ? 1 : o_.integer("rounds")); }

bool Sparsifier::due(double spent) const {
  if (rounds_done() >= rounds()) return false;
  const double end = o_.real("end"), next = static_cast<double>(rounds_done() + 1) / static_cast<double>(rounds());
  return spent >= std::lerp(std::min(o_.real("start"), end), end, next);
}

double Sparsifier::density_at(double progress) const {
  const double first = first_density_.item<double>(), last = 1 - o_.real("sparsity");
  if (o_.real("start") >= o_.real("end")) return last * std::pow(first / last, 1 - progress);
  return last + (first - last) * std::pow(1 - progress, 3);
}

std::vector<int64_t> Sparsifier::counts_of(const Tensors& tensors) const {
  const at::Tensor counts = holders_.sum(unread_counts(tensors).cpu());
  return {counts.const_data_ptr<int64_t>(), counts.const_data_ptr<int64_t>() + counts.numel()};
}

double Sparsifier::common_density(double keep) const {
  std::multimap<double, double> sizes;  // By density.
  for (size_t i = 0; i < masks_.size(); ++i) {
    const auto size = static_cast<double>(sizes_[i]);
    sizes.emplace(static_cast<double>(kept_[i]) / size, size);
  }
  auto rest = static_cast<double>(size_);
  for (const auto& [density, size] : sizes) {
    if (density * rest >= keep) return keep / rest;
    keep -= density * size;
    rest -= size;
  }
  return 1;
}

void Sparsifier::narrow(size_t first, size_t count, int64_t keep) {
  Tensors scores;  // A weight that is kept and happens to be 0 still comes before those that are masked.
  for (size_t i = first; i < first + count; ++i) {
    const at::Tensor magnitudes = weights_[i].abs().to(at::kFloat).clamp_min_(FLT_MIN).contiguous();
    scores.push_back(ops::keep_masked(magnitudes, masks_[i], magnitudes).flatten());
  }
  const at::Tensor stay = holders_.largest(at::cat(std::exchange(scores, {})), keep);
  for (int64_t offset = 0; const at::Tensor& mask : std::span(masks_).subspan(first, count))
    mask.logical_and_(stay.narrow(0, std::exchange(offset, offset + mask.numel()), mask.numel()).view_as(mask));
}

void Sparsifier::keep_largest(double density) {
  if (thresholds_ || o_.text("scope") == "model") return narrow(0, weights_.size(), share_of(size_, density));
  if (std::exchange(kept_before_, rounds_done() + 1) != rounds_done()) kept_ = counts_of(masks_);
  density = common_density(density * static_cast<double>(size_));
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (const int64_t keep = share_of(sizes_[i], density); keep < kept_[i]) narrow(i, 1, kept_[i] = keep);
  }
}

std::string Sparsifier::first_empty(const Tensors& tensors) const {
  const std::vector<int64_t> counts = counts_of(tensors);
  const auto empty = std::ranges::find(counts, 0);
  return empty == counts.end() ? "" : names_[empty - counts.begin()];
}

void Sparsifier::prune(double spent, const Sampler& sample) {
  const bool begins = due(spent) && rounds_done() == 0 && !thresholds_;
  if (const std::string name = begins ? first_empty(weights_) : ""; !name.empty()) {
    require(spent < o_.real("end"),
            "'{}' is still all zeros, so nothing tells which of its weights matter. Prune later, or set model.init = "
            "\"normal\".",
            name);
    return;  // The rounds wait until it has begun to learn.
  }
  for (; due(spent); ++rounds_done()) {
    const double density = density_at(static_cast<double>(rounds_done() + 1) / static_cast<double>(rounds()));
    for (size_t i = 0; i < weights_.size() && thresholds_; ++i) masks_[i].logical_and_(weights_[i] != 0);
    if (o_.text("method") == "mfac-prune") {
      const int64_t first = rounds_done() * o_.integer("gradients");
      prune_by_fisher(o_, weights_, masks_, share_of(size_, density), [&](int64_t i) { return sample(first + i); });
    } else if (!thresholds_ || o_.real("decay") == 0) {
      keep_largest(density);
    }
    for (size_t i = 0; i < weights_.size(); ++i) ops::keep_masked(weights_[i], masks_[i], weights_[i]);
  }
}

void Sparsifier::before_update(const Tensors& gradients, double spent) {
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (gradients.at(i).defined()) ops::keep_masked(gradients[i], masks_[i], gradients[i]);
  }
  if (!learns_thresholds()) return;
  const double start = o_.real("start"), progress = std::clamp((spent - start) / (o_.real("end") - start), 0.0, 1.0);
  if (thresholds_)
    thresholds_->open(gradients, spent, unread_counts(weights_).sum(at::kDouble) / size_ / density_at(progress));
}

void Sparsifier::after_update(const std::vector<bool>& resting) {
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (resting.empty() || !resting[i]) ops::keep_masked(weights_[i], masks_[i], weights_[i]);
  }
  if (thresholds_ && !finished()) thresholds_->close();
}

double Sparsifier::sparsity() const {
  return 1 - static_cast<double>(c10::sum_integers(counts_of(learns_thresholds() ? weights_ : masks_))) /
                 static_cast<double>(size_);
}

std::string Sparsifier::warning() const {
  const std::string name = finished() ? first_empty(masks_) : "";
  if (name.empty()) return "";
  return fmt::format("pruning has left no weight in '{}'. Lower the sparsity, or prune each layer by magnitude.", name);
}

NamedState Sparsifier::state() const {
  NamedState all = thresholds_ ? thresholds_->state(names_) : NamedState();
  for (size_t i = 0; i < names_.size(); ++i) all[names_[i] + ".mask"] = masks_[i];
  all.insert({{"first_density", first_density_}, {"rounds", rounds_done_}});
  return all;
}

}  // namespace palmette::compress
