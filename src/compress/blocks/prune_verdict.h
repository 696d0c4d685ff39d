// A pruned model is judged against the dense one, on data that the run did not fit.
#pragma once

#include <string>

namespace palmette::compress {

struct PruneVerdict {
  bool passed;       ///< False if the model is badly damaged.
  std::string text;  ///< Whole sentences, with the remedy if it is.
};

PruneVerdict perplexity_verdict(double dense, double pruned, bool rounded = false);

/// The verdict on a network whose outputs have this squared error, as a share of the dense outputs' variance.
PruneVerdict output_verdict(double error, bool rounded = false);

}  // namespace palmette::compress
