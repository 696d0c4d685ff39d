// Keeps weights sparse while they are trained, and makes them sparser round by round.
#pragma once

#include <functional>
#include <optional>

#include "compress/gradual/autosparse.h"
#include "compress/gradual/holders.h"
#include "core/registry.h"
#include "palmette/core/parameter.h"

namespace palmette::compress {

inline constexpr const char* kGradualFamily = "gradual";

/// The options of every gradual method, and then `own`.
std::vector<OptionInfo> with_target(double start, double end, std::vector<OptionInfo> own);

/// Reads [sparse]. Its method is "none", "fixed" or a gradual one. `earlier` stands for whatever is not given.
Options sparse_options(const Settings& settings, const Settings& earlier = {});
inline bool is_gradual(const Options& sparse) { return sparse.values().contains("sparsity"); }

class Sparsifier {
 public:
  /// The weights' gradients on a small batch, which depends on its number alone.
  using Sampler = std::function<Tensors(int64_t number)>;

  /// Prepares to prune `weights` in place. Weights that are pruned already keep their zeros. With several `holders`, it
  /// prunes only by magnitude, and all holders must call each function together.
  Sparsifier(Options options, std::vector<Parameter> weights, Holders holders = {});

  /// Whether a round of pruning is due, once this share of the run is spent.
  [[nodiscard]] bool due(double spent) const;
  [[nodiscard]] bool finished() const { return !due(1); }
  /// Does all the rounds that are due.
  void prune(double spent, const Sampler& sample);

  /// Call before_update and after_update around the optimizer's step. Gradients are changed in place, and may be
  /// undefined.
  void before_update(const Tensors& gradients, double spent);
  /// `resting` may mark weights that the step has not touched.
  void after_update(const std::vector<bool>& resting = {});

  /// Whether it is still learning thresholds. Meanwhile zeros need their gradients, and the masks are not yet those of
  /// the weights.
  [[nodiscard]] bool learns_thresholds() const { return thresholds_ && !finished(); }
  [[nodiscard]] const Tensors& masks() const { return masks_; }
  [[nodiscard]] double sparsity() const;
  /// Returns a warning about the final masks, which is usually empty.
  [[nodiscard]] std::string warning() const;
  [[nodiscard]] NamedState state() const;

 private:
  [[nodiscard]] int64_t rounds() const;
  [[nodiscard]] int64_t& rounds_done() const { return *rounds_done_.data_ptr<int64_t>(); }
  /// Returns the density to reach when this share of the pruning is done.
  [[nodiscard]] double density_at(double progress) const;
  void keep_largest(double density);
  /// Leaves the `keep` largest weights in some neighbouring masks, without a wait for their device.
  void narrow(size_t first, size_t count, int64_t keep);
  /// The entries of each weight or mask that are not zero, on all the holders.
  [[nodiscard]] std::vector<int64_t> counts_of(const Tensors& tensors) const;
  /// The name of the first weight or mask that is all zeros, or nothing.
  [[nodiscard]] std::string first_empty(const Tensors& tensors) const;
  /// The density to which the denser masks must fall, for all of them to keep so many weights.
  [[nodiscard]] double common_density(double keep) const;

  Options o_;
  Holders holders_;
  std::vector<std::string> names_;
  std::vector<int64_t> sizes_;  // Of the whole matrices.
  Tensors weights_, masks_;
  int64_t size_ = 0;
  // What each mask keeps before the round `kept_before_`. It is counted again only if a state of another round is
  // loaded.
  std::vector<int64_t> kept_;
  int64_t kept_before_ = -1;
  at::Tensor first_density_, rounds_done_;
  std::optional<Thresholds> thresholds_;
};

}  // namespace palmette::compress
