#pragma once

#include <memory>
#include <string>

#include "core/file.h"

namespace palmette::io {

/// The bytes of a user's file or pipe, in pieces. It may be compressed by gzip, zstd, xz, bzip2 or lz4, or be the only
/// file of a zip or tar archive.
class Input {
 public:
  struct Options {
    size_t piece = size_t{1} << 20;
    int64_t prefix = INT64_MAX;  ///< Reading stops with the first piece that goes beyond so many bytes.
    std::string
        several;  ///< An archive that opens with a file of this ending may hold more, for next_member; "*" is any.
  };

  /// Refuses the formats that no reader takes, such as workbooks, by their names.
  Input(const fs::path& path, Options options);
  explicit Input(const fs::path& path) : Input(path, {}) {}
  Input(const Input&) = delete;
  Input& operator=(const Input&) = delete;
  ~Input();

  [[nodiscard]] const fs::path& path() const { return path_; }
  /// The file's name within its archive; empty if there is no archive.
  [[nodiscard]] const std::string& member() const { return member_; }
  /// Returns the input's name, for messages.
  [[nodiscard]] std::string name() const;
  /// Returns the ending of the unpacked file's name, in lower case, such as ".csv".
  [[nodiscard]] std::string ending() const;
  [[nodiscard]] bool is_parquet() const { return parquet_; }

  /// The first piece, as long as nothing has been read.
  [[nodiscard]] std::string_view head() const { return piece_; }
  /// The next piece, which is whole unless it is the last. It is empty at the end.
  std::string_view read();
  /// All that is left, which may be at most `limit` bytes.
  std::string read_all(int64_t limit);
  /// Appends all that is read from now on to `copy`, which may reach `limit` bytes.
  void copy_into(std::string& copy, int64_t limit) { std::tie(copy_, copy_limit_) = std::pair(&copy, limit); }
  /// Whether reading has stopped at the prefix, and not at the end.
  [[nodiscard]] bool is_cut_short() const { return unpacked_ > options_.prefix && !ended_; }
  /// How much of the file has been read, from 0 to 1.
  [[nodiscard]] double share() const;

  /// Moves to the archive's next file. Returns false if there is none.
  bool next_member();

 private:
  struct Handles;

  void fill();
  bool next_entry();
  [[noreturn]] void fail() const;

  fs::path path_;
  Options options_;
  std::unique_ptr<Handles> handles_;
  std::string member_, piece_;
  std::string* copy_ = nullptr;
  int64_t unpacked_ = 0, copy_limit_ = 0;
  bool started_ = false, ended_ = false, several_ = false, parquet_ = false;
};

}  // namespace palmette::io
