#include "domains/language/chat/chat_files.h"

#include "io/tensors/safetensors_writer.h"
#include "io/text/encoding.h"

namespace palmette::language {

ChatFiles::ChatFiles(io::ModelSource* source, Vocabulary words)
    : vocabulary_(std::move(words)), new_tokens_(source == nullptr) {
  if (source == nullptr) return;
  for (const fs::path& path : source->companions())
    files_[path.lexically_relative(source->folder())] = read_file(path, int64_t{256} << 20);
}

io::Json ChatFiles::parsed(const std::string& name) const {
  const auto found = files_.find(name);
  if (found == files_.end()) return io::Json::object();
  io::Json value = io::parse_json(io::decode_text(found->second, name), name);
  require(value.is_object(), "{} holds no JSON object", name);
  return value;
}

int64_t ChatFiles::add_token(const std::string& text, bool special) {
  io::Json& added = vocabulary_.file["added_tokens"];
  for (const io::Json& token : added) {
    if (io::member(token, "content") == text) return token.at("id");
  }
  const io::Json& known = io::member(vocabulary_.file["model"]["vocab"], text);
  const uint64_t id = known.is_null() ? vocabulary_.size++ : known.get<uint64_t>();
  added.push_back({{"id", id},
                   {"content", text},
                   {"single_word", false},
                   {"lstrip", false},
                   {"rstrip", false},
                   {"normalized", false},
                   {"special", special}});
  new_tokens_ = true;
  return static_cast<int64_t>(id);
}

io::Json ChatFiles::configured(const std::string& key) const {
  const io::Json config = parsed("config.json");
  return io::member(io::member(config, key).is_null() ? io::member(config, "text_config") : config, key);
}

io::Json ChatFiles::portable_settings() const {
  io::Json own = parsed("special_tokens_map.json"), settings = io::Json::object();
  own.update(parsed("tokenizer_config.json"));
  for (const auto& item : own.items()) {
    const std::string& key = item.key();
    if (key.ends_with("_token") && vocabulary_.has(token_text(item.value()))) settings[key] = token_text(item.value());
    if (key == "model_max_length" || key.ends_with("_side")) settings[key] = item.value();
  }
  // A class such as GPT-2's has its start token as a default, so that only config.json names it.
  const io::Json start = own.contains("bos_token") ? io::Json() : configured("bos_token_id");
  for (const io::Json& token : io::member(vocabulary_.file, "added_tokens")) {
    if (!start.is_null() && io::member(token, "id") == start) settings["bos_token"] = token.at("content");
  }
  settings.update({{"tokenizer_class", "PreTrainedTokenizerFast"}, {"clean_up_tokenization_spaces", false}});
  return settings;
}

void ChatFiles::use_template(const std::string& text, const std::string& end) {
  io::Json settings = new_tokens_ ? portable_settings() : parsed("tokenizer_config.json");
  settings.erase("chat_template");
  files_.erase("chat_template.json");
  files_.erase("additional_chat_templates/tool_use.jinja");
  if (new_tokens_) {  // The other files would contradict it.
    for (const char* name :
         {"special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model"})
      files_.erase(name);
    files_["tokenizer.json"] = io::to_text(vocabulary_.file);
    if (!end.empty()) settings.emplace("pad_token", end);
  }
  if (vocabulary_.start_id >= 0) settings["bos_token"] = vocabulary_.start_token;
  if (!end.empty()) settings["eos_token"] = end;
  if (io::Json named = parsed("special_tokens_map.json"); named.contains("eos_token") && !end.empty()) {
    named["eos_token"] = end;
    files_["special_tokens_map.json"] = io::to_text(named);
  }
  files_["tokenizer_config.json"] = io::to_text(settings);
  files_["chat_template.jinja"] = text;
}

// Once there is a generation_config.json, transformers takes none of these tokens from config.json.
void ChatFiles::stop_at(const std::string& token) {
  const io::Json end = static_cast<uint64_t>(add_token(token));
  io::Json generation = parsed("generation_config.json");
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (!generation.contains(key) && !configured(key).is_null()) generation[key] = configured(key);
  }
  io::Json ends = io::Json::array();
  for (const io::Json& id : io::member(generation, "eos_token_id")) ends.push_back(id);
  if (std::find(ends.begin(), ends.end(), end) == ends.end()) ends.push_back(end);
  generation["eos_token_id"] = ends.size() == 1 ? end : ends;
  generation.erase("_from_model_config");
  files_["generation_config.json"] = io::to_text(generation);
}

void ChatFiles::use_processor(io::Json settings, int64_t tokens_in_tile) {
  io::Json whole = parsed("processor_config.json");
  whole.erase("image_processor");
  whole.emplace("processor_class", "Idefics3Processor");
  whole["image_seq_len"] = tokens_in_tile;
  settings.emplace("image_processor_type", "Idefics3ImageProcessor");
  settings["processor_class"] = whole["processor_class"];
  files_["processor_config.json"] = io::to_text(whole);
  files_["preprocessor_config.json"] = io::to_text(settings);
}

void ChatFiles::use_config(io::Json config, at::ScalarType type) {
  const auto in_type = [&](io::Json& part) {
    part.erase("torch_dtype");
    part["dtype"] = c10::getDtypeNames(type).first;
  };
  in_type(config);
  for (const char* key : {"text_config", "vision_config"}) {
    if (io::member(config, key).is_object()) in_type(config[key]);
  }
  files_["config.json"] = io::to_text(config);
}

void ChatFiles::write(const fs::path& folder) const {
  for (const auto& [name, contents] : files_) {
    fs::create_directories((folder / name).parent_path());
    if (name != "config.json") write_file_atomically(folder / name, contents);
  }
  write_file_atomically(folder / "config.json", files_.at("config.json"));  // Last: it marks the folder as whole.
}

void ChatFiles::write_adapter(const Network& network, const std::string& base, bool added_tokens,
                              const fs::path& folder) const {
  const DecoderConfig& c = network.config();
  NamedState tensors;
  std::vector<std::string> modules;
  for (int64_t block = 0; block < c.layers; ++block) {
    for (const LinearSpec& spec : linear_specs(c, block)) {
      if (!is_adapted(c, spec)) continue;
      modules.push_back(module_name(c, block, spec.name));
      for (const char factor : {'A', 'B'}) {
        const std::string name = adapter_name(modules.back() + ".weight", factor);
        tensors["base_model.model." + name] = network.merged(name);
      }
    }
  }
  if (added_tokens) {
    tensors["base_model.model." + tokens_name(c)] = network.merged(tokens_name(c));
    if (!c.tied) tensors["base_model.model." + head_name(c)] = network.merged(head_name(c));
  }
  io::Json settings = {{"peft_type", "LORA"},
                       {"task_type", "CAUSAL_LM"},
                       {"base_model_name_or_path", base},
                       {"r", c.adapters.rank},
                       {"lora_alpha", c.adapters.scale * static_cast<double>(c.adapters.rank)},
                       {"lora_dropout", c.adapters.dropout},
                       {"fan_in_fan_out", c.transposed},
                       {"target_modules", modules}};
  if (c.vision) {  // PEFT has no task for a model that sees, so AutoPeftModel is told its class.
    settings["task_type"] = nullptr;
    settings["auto_mapping"] = {{"parent_library", "transformers"},
                                {"base_model_class", "AutoModelForImageTextToText"}};
  }
  fs::create_directories(folder);
  io::write_safetensors(folder / "adapter_model.safetensors", tensors, {{"format", "pt"}});
  // PEFT makes room for new tokens by the tokenizer that it finds here. A config.json would pass for a whole model.
  for (const auto& [name, contents] : files_) {
    fs::create_directories((folder / name).parent_path());
    if (name != "config.json") write_file_atomically(folder / name, contents);
  }
  write_file_atomically(folder / "adapter_config.json", io::to_text(settings));
}

}  // namespace palmette::language
