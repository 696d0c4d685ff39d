#pragma once

#include <map>
#include <vector>

#include "io/json.h"
#include "ops/choice.h"

namespace palmette::tuning {

/// The seconds of each of the site's choices; NaN where one does not apply.
struct Timing {
  ops::Work work;
  std::vector<double> seconds;
};

/// A few small networks for one site. Each predicts, for every choice, the logarithm of its time for a multiply-add.
struct SiteModel {
  static constexpr int64_t kMembers = 6, kFeatures = 16, kWidth = 24;
  using Features = std::array<float, kFeatures>;

  static Features raw_features(const ops::Work& work);
  /// Returns the features scaled to [-1, 1]. Beyond the measured range a feature keeps its last value, so the time
  /// grows with the work alone.
  [[nodiscard]] Features features(const ops::Work& work) const;
  /// Returns the predicted logarithms of the times, as [members][choices].
  [[nodiscard]] std::array<std::vector<double>, kMembers> log_times(const ops::Work& work) const;

  /// The choice whose gain over the built-in rule is largest by the most doubtful network, and that gain.
  [[nodiscard]] std::pair<ops::Choice, double> favourite(const ops::Work& work) const;

  Features low{}, high{};
  std::vector<float> hidden;  ///< [members, features + 1, width]; each last row is a bias.
  std::vector<float> out;     ///< [members, width + 1, choices]
  /// The gain that each choice must promise to replace the built-in rule, as a logarithm.
  std::vector<float> margins;
};

/// Chooses kernels by the models that `palmette tune` has fitted on this machine.
class CostModel final : public ops::Chooser {
 public:
  CostModel() = default;
  /// Reads a stored model. Throws InputError for one that is damaged, or of another version.
  explicit CostModel(const io::Json& json);
  [[nodiscard]] io::Json to_json() const;

  [[nodiscard]] ops::Choice choose(const ops::Work& work) const override;
  [[nodiscard]] std::optional<double> seconds(const ops::Work& work) const override;

  /// Returns the model for this work, or null if its site or number of threads was not measured.
  [[nodiscard]] const SiteModel* site_for(const ops::Work& work) const;

  std::string processor;
  int threads = 0;  ///< The most that were measured. With more, the rules apply.
  std::map<ops::Site, SiteModel> sites;
};

/// The choice's place in choices_at.
size_t number_of(const ops::Choice& choice, ops::Site site);

}  // namespace palmette::tuning
