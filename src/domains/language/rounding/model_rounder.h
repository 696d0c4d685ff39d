#pragma once

#include "domains/language/compress/window_streams.h"
#include "domains/language/rounding/allocation.h"

namespace palmette::language {

/// Carries the calibration windows through the model, rounding one block at a time into a store. The windows at each
/// depth are files in a scratch folder: one stream through the rounded blocks, and one through the dense ones.
class ModelRounder {
 public:
  ModelRounder(const CompressPlan& plan, const LanguageModel& model, const Allocation& allocation, fs::path scratch,
               EventSink sink);

  /// The most that its files take.
  [[nodiscard]] int64_t scratch_bytes() const;

  /// Measures what each grid would cost each matrix, on the first few windows.
  [[nodiscard]] Allocation::Losses measure(const at::Tensor& tokens, uint64_t seed) const;
  /// Gives each matrix its grid.
  void choose(const Allocation::Choices& choices);
  /// Rounds the embedding and the output layer, after `measure`.
  void round_tables() const;
  /// Writes the inputs of the first block. `rounded` has the rounded embedding.
  void embed(const at::Tensor& tokens, const LanguageModel& rounded);
  /// Rounds a block, and writes the next one's inputs. Calls `report` with the share that is done.
  void round(int64_t index, const std::function<void(double)>& report);
  void discard_inputs(int64_t index);
  [[nodiscard]] WindowStreams& streams() { return streams_; }

  [[nodiscard]] const RoundedStore& store() const { return store_; }

 private:
  [[nodiscard]] fs::path stream_path(int64_t depth, bool dense) const;
  [[nodiscard]] fs::path emphases_path(int64_t block) const;

  const CompressPlan& plan_;
  const LanguageModel& model_;
  const Allocation& allocation_;
  fs::path scratch_;
  EventSink sink_;
  WindowStreams streams_;
  RoundedStore store_;
};

}  // namespace palmette::language
