#include "io/sha256.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <array>
#include <memory>

#include "palmette/core/error.h"

namespace palmette::io {
namespace {

class Digest {
 public:
  Digest() { check(EVP_DigestInit(context_.get(), EVP_sha256())); }

  void add(const char* data, size_t size) { check(EVP_DigestUpdate(context_.get(), data, size)); }

  std::string finish() {
    std::array<unsigned char, 32> bytes{};
    check(EVP_DigestFinal(context_.get(), bytes.data(), nullptr));
    return fmt::format("{:02x}", fmt::join(bytes, ""));
  }

 private:
  static void check(int status) {
    if (status != 1) throw RunError("OpenSSL could not compute a SHA-256");
  }

  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace

std::string sha256(std::string_view bytes) {
  Digest digest;
  digest.add(bytes.data(), bytes.size());
  return digest.finish();
}

std::string sha256(const File& file) {
  constexpr int64_t kChunk = int64_t{16} << 20;
  Digest digest;
  for (int64_t offset = 0, size = file.size(); offset < size; offset += kChunk) {
    const int64_t bytes = std::min(kChunk, size - offset);
    digest.add(file.map(offset, bytes).get(), bytes);
  }
  return digest.finish();
}

}  // namespace palmette::io
