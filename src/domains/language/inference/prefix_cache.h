#pragma once

#include <memory>
#include <optional>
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
  static constexpr const char* kUsualPolicy = "lru";

  using Names = std::vector<std::string>;

  /// Without `bytes` it takes 0.5 GB, or an eighth of what the device has free at its first use if that is less.
  explicit PrefixCache(std::optional<int64_t> bytes = {}, std::string policy = kUsualPolicy)
      : bytes_(bytes), policy_(std::move(policy)) {}

  /// Returns the names of the whole blocks before the last token, which must be read for its logits.
  static Names names_of(std::span<const int64_t> prompt);

  /// How many of the first blocks it has.
  [[nodiscard]] int64_t known(const Names& names) const;
  /// Writes the known blocks into a single sequence's store, from the place `first`. Returns their tokens.
  [[nodiscard]] int64_t restore(const Names& names, const Sequences& store, int64_t first) const;
  /// Counts as a use of each block, and copies those that it lacks.
  void keep(const Names& names, const Sequences& store, int64_t first);

 private:
  using Blocks =
      Cache<std::string, at::Tensor>;  // Each is [keys and then values of each layer, 1, heads, kBlock, width].

  std::optional<int64_t> bytes_;
  std::string policy_;
  std::unique_ptr<Blocks> blocks_;  // Null until its first use.
};

}  // namespace palmette::language
