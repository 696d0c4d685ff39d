#include "domains/language/tokenizer/vocabulary.h"

#include "domains/language/tokenizer/tokenizer.h"

namespace palmette::language {
namespace {

constexpr const char* kEnd = "<|endoftext|>";

/// A BPE without merges, which any runtime reads.
template <class Symbols>
Vocabulary of_symbols(const Symbols& symbols, const io::Json& unknown, const io::Json& pre_tokenizer,
                      const io::Json& decoder) {
  io::Json ids = io::Json::object();
  int64_t count = 0;
  for (const std::string& symbol : symbols) ids[symbol] = static_cast<uint64_t>(count++);
  ids[kEnd] = static_cast<uint64_t>(count);
  const io::Json end = {{"id", ids[kEnd]}, {"content", kEnd},     {"single_word", false}, {"lstrip", false},
                        {"rstrip", false}, {"normalized", false}, {"special", true}};
  return {.file = {{"version", "1.0"},
                   {"added_tokens", io::Json::array({end})},
                   {"pre_tokenizer", pre_tokenizer},
                   {"decoder", decoder},
                   {"model", {{"type", "BPE"}, {"unk_token", unknown}, {"vocab", ids}, {"merges", io::Json::array()}}}},
          .size = count + 1,
          .end_id = count,
          .end_token = kEnd};
}

}  // namespace

std::string token_text(const io::Json& token) {
  const io::Json& text = token.is_object() ? io::member(token, "content") : token;
  return text.is_string() ? text.get<std::string>() : "";
}

Vocabulary Vocabulary::of_characters(std::set<std::string> characters) {
  characters.insert("\uFFFD");
  return of_symbols(characters, "\uFFFD", nullptr, {{"type", "Fuse"}});
}

bool Vocabulary::has(const std::string& text) const {
  const io::Json& added = io::member(file, "added_tokens");
  return file.at("model").at("vocab").contains(text) ||
         std::any_of(added.begin(), added.end(),
                     [&](const io::Json& token) { return io::member(token, "content") == text; });
}

Vocabulary Vocabulary::of_bytes() {
  const io::Json step = {
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
  return of_symbols(byte_alphabet(), nullptr, step, step);
}

Vocabulary Vocabulary::read(const fs::path& path, const std::optional<fs::path>& config) {
  const io::Json named = config ? io::member(io::read_json(*config), "eos_token") : io::Json();
  const io::Json ends = {token_text(named), kEnd, "<|end_of_text|>", "</s>"};
  Vocabulary vocabulary{.file = io::read_json(path)};
  io::reading(path.string(), [&] {
    const TokenIds opening = Tokenizer(vocabulary.file).encode("", true, false);
    io::Json ids = vocabulary.file["model"]["vocab"];
    for (const io::Json& token : io::member(vocabulary.file, "added_tokens"))
      ids[io::text_of(token, "content")] = token.at("id");
    for (const io::Json& id : ids) vocabulary.size = std::max(vocabulary.size, int64_t{token_id(id)} + 1);
    for (const auto& item : ids.items()) {
      if (opening.empty() || item.value() != opening[0]) continue;
      vocabulary.start_id = opening[0];
      vocabulary.start_token = item.key();
    }
    for (const io::Json& end : ends) {
      if (!end.is_string() || !ids.contains(end)) continue;
      vocabulary.end_token = end;
      vocabulary.end_id = ids[vocabulary.end_token];
      break;
    }
  });
  return vocabulary;
}

Vocabulary Vocabulary::read(io::ModelSource& source) {
  return read(Tokenizer::locate(source), source.find("tokenizer_config.json"));
}

}  // namespace palmette::language
