#pragma once

#include <span>
#include <string>
#include <vector>

#include "domains/language/model/block.h"
#include "palmette/learned/cache.h"

namespace palmette::language {

/// The keys and values of prompts that one model has read, in blocks of tokens. Each block is named by all the tokens
/// up to its end, so prompts that start alike share it.
class PrefixCache {
 public:
  static constexpr int64_t kBlock = 16;
  static constexpr int64_t kUsualBytes = 500'000'000;
  static constexpr const char* kUsualPolicy = "lru";

  using Names = std::vector<std::string>;

  explicit PrefixCache(int64_t bytes = kUsualBytes, const std::string& policy = kUsualPolicy);

  /// Returns the names of the whole blocks before the last token, which must be read for its logits.
  static Names names_of(std::span<const int64_t> prompt);

  /// How many of the first blocks it has.
  [[nodiscard]] int64_t known(const Names& names) const;
  /// Writes the known blocks into a single sequence's store, from the place `first`. Returns their tokens.
  [[nodiscard]] int64_t restore(const Names& names, const Sequences& store, int64_t first) const;
  /// Counts as a use of each block, and copies those that it lacks.
  void keep(const Names& names, const Sequences& store, int64_t first);

 private:
  Cache<std::string, at::Tensor> blocks_;  // Each is [keys and then values of each layer, 1, heads, kBlock, width].
};

}  // namespace palmette::language
