#include "io/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "core/require.h"

namespace palmette::io {
namespace {

/// To PCRE2, \s includes U+180E; to the Oniguruma engine that tokenizers are made with, it does not.
std::string translate(const std::string& pattern) {
  std::string result;
  for (size_t i = 0; i < pattern.size(); ++i) {
    result += pattern[i];
    if (pattern[i] != '\\' || i + 1 == pattern.size()) continue;
    ++i;
    if (pattern[i] == 's' || pattern[i] == 'S') {
      result += pattern[i] == 's' ? "p{White_Space}" : "P{White_Space}";
    } else {
      result += pattern[i];
    }
  }
  return result;
}

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

Regex::Regex(const std::string& pattern, bool literal) {
  const std::string source = literal ? pattern : translate(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                            PCRE2_UTF | (literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C), &error,
                            &offset, nullptr),
              pcre2_code_free);
  if (!code_) refuse("the pattern '{:.200}' is not supported: {}", pattern, describe(error));
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // If this fails, matching is only slower.
}

void Regex::split(std::string_view text, const std::function<void(std::string_view)>& visit) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  pcre2_match_data_free);
  const PCRE2_SIZE* range = pcre2_get_ovector_pointer(match.get());
  size_t position = 0;
  const auto search = [&](uint32_t options) {
    return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), position,
                       PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY | options, match.get(), nullptr);
  };
  while (position < text.size()) {
    int status = search(0);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = search(PCRE2_NO_JIT);
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) refuse("the tokenizer's pattern failed on this text: {}", describe(status));
    if (range[0] > position) visit(text.substr(position, range[0] - position));
    visit(text.substr(range[0], range[1] - range[0]));
    position = range[1];
  }
  if (position < text.size()) visit(text.substr(position));
}

}  // namespace palmette::io
