// Token shards: nanoGPT's bare uint16, and llm.c's uint16 or uint32 after a header of 256 int32.
#pragma once

#include <span>
#include <vector>

#include "core/file.h"

namespace palmette::language {

/// Where a shard's tokens lie in its file.
struct ShardLayout {
  int64_t offset;
  int64_t width;  ///< Bytes in a token.
  int64_t tokens;
};

/// Reads the layout from a file's first bytes and its size.
ShardLayout parse_shard_header(std::string_view head, int64_t size, const std::string& origin);

/// The tokens from `begin` up to `end`.
struct TokenRange {
  int64_t begin, end;
};

/// Shards end to end. Tokens are read when asked for, so the files may be larger than memory.
class TokenFiles {
 public:
  explicit TokenFiles(const std::vector<fs::path>& paths);

  [[nodiscard]] int64_t size() const { return pieces_.empty() ? 0 : pieces_.back().end; }
  /// Returns a view of the files with only the tokens in `ranges`, which are in order.
  [[nodiscard]] TokenFiles only(const std::vector<TokenRange>& ranges) const;

  /// Reads the tokens from `first` on, and refuses one that is not below `vocabulary`.
  void read(int64_t first, std::span<int64_t> tokens, int64_t vocabulary = INT64_MAX) const;

  /// A hash of the length and of up to 4M tokens, spread evenly.
  [[nodiscard]] std::string fingerprint() const;

 private:
  struct Shard {
    fs::path path;
    ShardLayout layout;
  };

  /// Some consecutive tokens of a shard.
  struct Piece {
    size_t shard;
    int64_t last;  ///< The place in the shard at which it ends.
    int64_t end;   ///< The place among all the pieces at which it ends.
  };

  std::vector<Shard> shards_;
  std::vector<Piece> pieces_;
};

/// Writes llm.c's layout.
class TokenWriter {
 public:
  TokenWriter(const fs::path& path, int64_t vocabulary);

  void add(std::span<const int64_t> tokens);
  void finish();

 private:
  void flush();

  File file_;
  int64_t width_;
  int64_t written_bytes_ = 0;
  std::string pending_;
};

}  // namespace palmette::language
