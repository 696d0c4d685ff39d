#pragma once

#include "compress/blocks/calibrated_block.h"
#include "domains/language/compress/window_streams.h"
#include "domains/language/model/language_model.h"

namespace palmette::language {

/// A decoder's block, with its streams.
class DecoderBlock : public compress::CalibratedBlock {
 public:
  /// Names the file of a stream at a depth.
  using Paths = std::function<fs::path(int64_t, Stream)>;

  struct Plan {
    std::vector<size_t> layers;  ///< Those to change, as places among the block's linear_specs.
    int64_t samples, held_out;
    bool last;
  };

  DecoderBlock(const LanguageModel& model, int64_t depth, const Plan& plan, WindowStreams& streams, Paths paths);

  void observe(Stream stream, int64_t window, const std::set<size_t>& inputs, const Observer& observer) override;
  void advance(Stream stream, const std::function<void()>& tick) override;
  at::Tensor output(int64_t window) override;
  at::Tensor target(int64_t window) override;
  void train_in(at::ScalarType type) override;

 private:
  WindowStreams& streams_;
  Paths paths_;
  Block block_;
};

/// A layer's name within its block, which the same layer of all the experts shares.
std::string kind_of(const LinearSpec& spec);

}  // namespace palmette::language
