#include "compress/blocks/prune_verdict.h"
#include <fmt/format.h>

namespace palmette::compress {
namespace {

PruneVerdict verdict_on(bool passed, const std::string& finding, bool rounded) {
  if (passed) return {true, fmt::format("After {}, {}.", rounded ? "rounding" : "pruning", finding)};
  if (rounded) return {false, fmt::format("The compressed model is badly damaged: {}. Give it more bits.", finding)};
  return {false, fmt::format("The pruned model is badly damaged: {}. Remove fewer weights, or prune by the default "
                             "method with block recovery, on data like those that the model will get.",
                             finding)};
}

}  // namespace

PruneVerdict perplexity_verdict(double dense, double pruned, bool rounded) {
  constexpr double kWorstRatio = 3;
  return verdict_on(pruned <= kWorstRatio * dense,
                    fmt::format("the perplexity is {:.2f} times the dense model's ({:.2f} for {:.2f})", pruned / dense,
                                pruned, dense),
                    rounded);
}

PruneVerdict output_verdict(double error, bool rounded) {
  constexpr double kWorstError = 0.5;  // A constant output scores 1.
  return verdict_on(error <= kWorstError,
                    fmt::format("the outputs' squared error is {:.1f}% of the dense outputs' variance", 100 * error),
                    rounded);
}

}  // namespace palmette::compress
