#include "domains/language/rounding/gguf_tokenizer.h"

#include <regex>

#include "domains/language/chat/chat_codec.h"
#include "domains/language/tokenizer/vocabulary.h"

namespace palmette::language {
namespace {

enum TokenType : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

/// A pre-tokenizer's steps, as a text that leaves out what does not change its splits.
std::string steps_of(const io::Json& step) {
  const std::string type = io::text_of(step, "type");
  std::string text;
  for (const io::Json& part : io::member(step, "pretokenizers")) text += steps_of(part);  // NOLINT(misc-no-recursion)
  if (type == "Sequence") return text;
  if (type == "Digits") return io::value_or(step, "individual_digits", false) ? "[digits]" : "[numbers]";
  if (type == "Split")
    return fmt::format("[{} {}]", io::text_of(step, "behavior"), io::text_of(step.at("pattern"), "Regex"));
  if (type != "ByteLevel") return "[" + type + "]";
  return fmt::format("{}{}[bytes]", io::value_or(step, "add_prefix_space", true) ? "[space]" : "",
                     io::value_or(step, "use_regex", true) ? "[words]" : "");
}

/// llama.cpp reads no pre-tokenizer from a file, but has a name for each that it knows.
std::string pre_tokenizer_name(const io::Json& tokenizer) {
  const auto split = [](const char* digits) {
    return fmt::format(
        R"([Isolated (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+][bytes])",
        digits);
  };
  const std::map<std::string, std::string> known = {{"[words][bytes]", "gpt-2"},
                                                    {"[digits][words][bytes]", "smollm"},
                                                    {split(R"(\p{N}{1,3})"), "llama-bpe"},
                                                    {split(R"(\p{N})"), "qwen2"}};
  const auto found = known.find(steps_of(io::member(tokenizer, "pre_tokenizer")));
  require(found != known.end(),
          "llama.cpp would split a text differently from this model's tokenizer. A GGUF file is written for those of "
          "GPT-2, SmolLM, Llama, Mistral and Qwen. Write a folder instead.");
  return found->second;
}

std::pair<std::string, std::string> halves_of(const io::Json& merge) {
  if (merge.is_array()) return {merge.at(0), merge.at(1)};
  const std::string both = merge;
  return {both.substr(0, both.find(' ')), both.substr(both.find(' ') + 1)};
}

/// SentencePiece merges by the scores of the results, so each token scores by the first merge that makes it.
void describe_pieces(const io::Json& tokenizer, const std::map<std::string, uint32_t>& ids, size_t size,
                     io::GgufWriter& file) {
  std::vector<float> scores(size, -1e9F);
  for (float rank = 0; const io::Json& merge : tokenizer["model"]["merges"]) {
    const auto [left, right] = halves_of(merge);
    float& score = scores[ids.at(left + right)];
    score = std::max(score, --rank);
  }
  const io::Json& pre = io::member(tokenizer, "pre_tokenizer");
  const bool prepends = io::member(tokenizer, "normalizer").dump().find("Prepend") != std::string::npos ||
                        (io::text_of(pre, "type") == "Metaspace" && io::text_of(pre, "prepend_scheme") != "never");
  file.set("tokenizer.ggml.model", std::string("llama"));
  file.set("tokenizer.ggml.scores", scores);
  file.set("tokenizer.ggml.add_space_prefix", prepends);
}

void describe_merges(const io::Json& tokenizer, io::GgufWriter& file) {
  std::vector<std::string> merges;
  for (const io::Json& merge : tokenizer["model"]["merges"]) {
    const auto [left, right] = halves_of(merge);
    merges.push_back(fmt::format("{} {}", left, right));
  }
  file.set("tokenizer.ggml.model", std::string("gpt2"));
  file.set("tokenizer.ggml.pre", pre_tokenizer_name(tokenizer));
  file.set("tokenizer.ggml.merges", merges);
}

}  // namespace

void describe_tokenizer(io::ModelSource& source, const DecoderConfig& config, io::GgufWriter& file) {
  const Vocabulary vocabulary = Vocabulary::read(source);
  const io::Json &tokenizer = vocabulary.file, &model = tokenizer["model"];
  require(vocabulary.size <= config.vocabulary, "the tokenizer has {} tokens, and the model only {}", vocabulary.size,
          config.vocabulary);
  const bool has_pieces = io::value_or(model, "byte_fallback", false);
  std::vector<std::string> tokens(config.vocabulary);
  std::vector<int32_t> types(config.vocabulary, kUnused);
  std::map<std::string, uint32_t> ids;
  for (size_t id = 0; id < tokens.size(); ++id) tokens[id] = fmt::format("[PAD{}]", id);
  const auto add = [&](const std::string& text, uint32_t id, TokenType type) {
    tokens[ids[text] = id] = text;
    types[id] = has_pieces && text == io::text_of(model, "unk_token") ? kUnknown : type;
  };
  const std::regex byte("<0x[0-9A-F]{2}>");
  for (const auto& token : model["vocab"].items())
    add(token.key(), token.value(), has_pieces && std::regex_match(token.key(), byte) ? kByte : kNormal);
  for (const io::Json& token : io::member(tokenizer, "added_tokens"))
    add(token["content"], token["id"], io::value_or(token, "special", false) ? kControl : kUserDefined);
  has_pieces ? describe_pieces(tokenizer, ids, tokens.size(), file) : describe_merges(tokenizer, file);
  file.set("tokenizer.ggml.tokens", tokens);
  file.set("tokenizer.ggml.token_type", types);

  const auto path = source.find("tokenizer_config.json");
  const std::string start = token_text(io::member(path ? io::read_json(*path) : io::Json(), "bos_token"));
  std::set<int64_t> ends = end_tokens_of(source);
  const auto set_token = [&](const char* role, int64_t id) {
    if (id >= 0 && id < config.vocabulary)
      file.set(fmt::format("tokenizer.ggml.{}_token_id", role), static_cast<uint32_t>(id));
  };
  set_token("bos",
            vocabulary.start_id >= 0 ? vocabulary.start_id : (ids.contains(start) ? ids[start] : config.start_token));
  set_token("eos", vocabulary.end_id);
  ends.erase(vocabulary.end_id);
  if (!ends.empty()) set_token("eom", *ends.rbegin());  // llama.cpp finds the end of a turn by its text.
  file.set("tokenizer.ggml.add_bos_token", vocabulary.start_id >= 0);
  if (const std::optional<ChatTemplate> own = ChatTemplate::of(source))
    file.set("tokenizer.chat_template", own->text());
}

}  // namespace palmette::language
