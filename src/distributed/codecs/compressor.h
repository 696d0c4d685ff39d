// A codec with its state on some parameters: error feedback, and the tensors that go as they are.
#pragma once

#include "distributed/codecs/codec.h"
#include "palmette/core/parameter.h"

namespace palmette::distributed {

class Compressor {
 public:
  Compressor(const Options& options, const std::vector<Parameter>& parameters, uint64_t seed = 0);

  [[nodiscard]] bool exact() const { return codec_ == nullptr; }

  /// Replaces each tensor by its sum over the ranks. `which` are their parameters' numbers, by default all in order.
  /// If any rank has a value that is not finite, so has the result.
  void sum(ProcessGroup& group, const Tensors& tensors, std::vector<size_t> which = {});

  /// bytes, encode and decode serve an exchange between two ranks: all the parameters' tensors travel as one payload of
  /// bytes().
  [[nodiscard]] int64_t bytes() const;
  [[nodiscard]] at::Tensor encode(const ProcessGroup& group, const Tensors& tensors);
  [[nodiscard]] Tensors decode(const at::Tensor& received) const;

  /// Lets the exchanges since the last call change the state. Until then they can be repeated.
  void commit();
  void discard();

  [[nodiscard]] NamedState state() const;

 private:
  [[nodiscard]] bool coded(const CodecSlot& slot) const;
  /// Copies a tensor into its slot. Returns whether it is finite, as a scalar on its device. If not, zeros go in its
  /// place.
  at::Tensor load(const ProcessGroup& group, size_t index, const at::Tensor& tensor);
  void unload(CodecSlot& slot) const;

  std::unique_ptr<Codec> codec_;
  double feedback_ = 0;
  int64_t dense_below_ = 0;
  uint64_t seed_;
  std::vector<CodecSlot> slots_;
  std::vector<at::ScalarType> types_;
  at::Device device_;
};

/// The options that a codec adds to [parallel].
std::vector<OptionInfo> compressor_options(const std::string& codec);

}  // namespace palmette::distributed
