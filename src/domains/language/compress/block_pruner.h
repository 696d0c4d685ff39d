#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <string>

#include "compress/blocks/prune_state.h"
#include "core/progress.h"
#include "domains/language/compress/prune_plan.h"
#include "domains/language/compress/window_streams.h"
#include "domains/language/model/language_model.h"

namespace palmette::language {

/// Carries the calibration windows through the model, pruning one block at a time. The windows at each depth are files
/// in a scratch folder: one stream through the pruned blocks and, for recovery, one through the dense ones.
class BlockPruner {
 public:
  BlockPruner(const PrunePlan& plan, const LanguageModel& model, fs::path scratch, compress::PruneState& state,
              EventSink sink);

  /// The most that the streams take on disk.
  [[nodiscard]] int64_t scratch_bytes() const;

  /// Writes the inputs of the first block.
  void embed(const at::Tensor& tokens);

  /// Each block's sparsity. For OWL this takes a pass through the dense model.
  [[nodiscard]] std::vector<double> allocate();

  /// Prunes a block, adds to the state's records, and writes the next block's inputs. Returns the tensors that changed,
  /// named and shaped as in the model's files. Calls `report` with the share of the block that is done.
  std::map<std::string, at::Tensor> prune(int64_t index, const std::function<void(double)>& report);

  /// Gives up the inputs of a block that is finished. Their files stay if a stopped run `would_resume` from them.
  void discard_inputs(int64_t index, bool would_resume = false);
  [[nodiscard]] WindowStreams& streams() { return streams_; }

 private:
  const PrunePlan& plan_;
  const LanguageModel& model_;
  fs::path scratch_;
  compress::PruneState& state_;
  EventSink sink_;
  WindowStreams streams_;
};

}  // namespace palmette::language
