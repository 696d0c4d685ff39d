#include "fuzz/targets.h"

#include "io/corpus.h"
#include "io/safetensors.h"
#include "io/tokenizer.h"
#include "models/config.h"
#include "prune/pattern.h"

namespace palmette::testing {
namespace {

using namespace std::string_literals;

void safetensors(const std::string& bytes) { io::parse_safetensors_header(bytes, std::ssize(bytes) + 8 + 20, "fuzz"); }

void corpus(const std::string& bytes, const std::string& name) {
  for (const bool partial : {true, false}) io::parse_corpus(bytes, name, "", partial);
}

void tokenizer(const std::string& bytes) {
  const io::Json json = io::parse_json(bytes, "fuzz");
  io::reading("fuzz", [&] { return io::Tokenizer(json).encode(" ab <s> abab 12 e\u0301\n\U0001F333"); });
}

void config(const std::string& bytes) {
  const io::Json json = io::parse_json(bytes, "fuzz");
  io::reading("fuzz", [&] { return models::parse_config(json); });
}

}  // namespace

const std::vector<FuzzTarget>& fuzz_targets() {
  static const std::vector<FuzzTarget> kTargets = {
      {"safetensors", safetensors,
       R"({"a":{"dtype":"F16","shape":[2,3],"data_offsets":[8,20]},"b":{"dtype":"I64","shape":[],"data_offsets":[0,8]}})"},
      {"text", [](const std::string& bytes) { corpus(bytes, "a.txt"); }, "\xFF\xFEh\0i\0\r\0\n\0\x3C\xD8\x33\xDF"s},
      {"jsonl", [](const std::string& bytes) { corpus(bytes, "a.jsonl"); },
       "{\"text\":\"a\\n\",\"id\":[1,NaN,-Infinity]}\r\n\n{\"Text\":\"b\"}\n"},
      {"csv", [](const std::string& bytes) { corpus(bytes, "a.csv"); },
       "Title\nid;text\n1;\"a;\"\"b\"\"\nc\"\n;\n2; d\n"},
      {"tokenizer", tokenizer,
       R"({"added_tokens":[{"id":4,"content":"<s>","lstrip":true,"rstrip":true,"single_word":true,"normalized":true}],
"normalizer":{"type":"Sequence","normalizers":[{"type":"NFC"},{"type":"Prepend","prepend":"a"},
{"type":"Replace","pattern":{"String":"b"},"content":"ab"}]},
"pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"Digits"},{"type":"Metaspace","replacement":"_"},
{"type":"Split","pattern":{"Regex":"\\s+|[ab]+"},"behavior":"Isolated"},{"type":"ByteLevel"}]},
"post_processor":{"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"s"}},{"Sequence":{}}],
"special_tokens":{"s":{"ids":[4]}}},"model":{"vocab":{"a":0,"b":1,"ab":2,"abab":3,"<0x31>":5},
"merges":["a b",["ab","ab"]],"unk_token":"b","byte_fallback":true}})"},
      {"config", config,
       R"({"model_type":"qwen2","num_hidden_layers":2,"hidden_size":16,"num_attention_heads":2,"num_key_value_heads":1,
"use_sliding_window":true,"layer_types":["full_attention","sliding_attention"],"eos_token_id":[1],
"rope_scaling":{"type":"yarn","factor":4.0,"beta_fast":32}})"},
      {"pattern", [](const std::string& bytes) { prune::Pattern::parse(bytes, std::nullopt, prune::Scope::kRow); },
       "2:4"}};
  return kTargets;
}

}  // namespace palmette::testing
