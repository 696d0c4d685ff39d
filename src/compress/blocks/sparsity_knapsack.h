// Gives each layer its own sparsity, by what its zeros would cost the model.
#pragma once

#include <map>

#include "compress/blocks/sensitivity.h"
#include "compress/layer/pattern.h"
#include "core/registry.h"

namespace palmette::compress {

class SparsityKnapsack {
 public:
  /// The pattern has the sparsity of all the layers together.
  SparsityKnapsack(const Pattern& pattern, const Options& options);

  /// Measures a layer. Those of one `group` get the same sparsity.
  void add(const std::string& name, const std::string& group, int64_t weights, const Sensitivity& matrix);

  /// By the layers' names. A group that has met too few tokens gets the pattern's.
  [[nodiscard]] std::map<std::string, double> sparsities() const;

 private:
  struct Group {
    std::vector<std::string> names;
    int64_t weights = 0;
    std::vector<double> losses;  // For each sparsity that is tried, or empty.
  };

  Pattern pattern_;
  std::vector<double> tried_;  // Evenly spaced from 0.
  std::map<std::string, Group> groups_;
};

}  // namespace palmette::compress
