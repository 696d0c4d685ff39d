#include "domains/language/chat/chat_model.h"

#include <ATen/ATen.h>

#include <fmt/ranges.h>
#include "core/text.h"
#include "domains/language/chat/chat_format.h"
#include "domains/language/model/fresh.h"
#include "domains/language/text/tokenizing.h"
#include "io/sha256.h"
#include "ops/sparse/masks.h"
#include "palmette/core/options.h"

namespace palmette::language {
namespace {

std::vector<OptionInfo> encoder_shape_options() {
  return {count_option("vision_layers", 2, "Blocks of a new encoder; 0 for a model of text alone.", 0, 4096),
          count_option("vision_width", 64, "Its width.", 1, 1 << 16),
          count_option("tile", 64, "The side of its images, in pixels.", 1, 4096),
          count_option("patch", 8, "The side of their patches.", 1, 4096)};
}

std::unique_ptr<io::ModelSource> opened(const Options& model, const std::string& name, const TaskSetup& setup) {
  if (model.text(name).empty()) return nullptr;
  return io::reading("model." + name, [&] {
    return std::make_unique<io::ModelSource>(folder_or_hub_name("model." + name, model.text(name), setup), setup.sink);
  });
}

std::string hash_of(const io::Weights& weights) {
  std::string all;
  for (const File& shard : weights.shards()) all += io::sha256(shard);
  return io::sha256(all);
}

}  // namespace

std::vector<OptionInfo> chat_model_options() {
  std::vector<OptionInfo> declared = {
      file_option("from", "The model to start from."),
      file_option("vision", "A pretrained encoder to join to it."),
      count_option("shuffle", 0, "Patches a side that become one token; 0 takes 2 if that divides them.", 0, 64),
      real_option("vision_rate", -1, "The factor of the encoder's rate; 0 freezes it.", -1),
      real_option("connector_rate", 1, "The same for the connector."),
      real_option("language_rate", -1, "The same for the decoder, or its adapters.", -1),
      count_option("lora_rank", 0, "Train adapters of this rank in place of the decoder.", 0, 4096),
      real_option("lora_alpha", 0, "They count alpha / rank times; 0 is the rank."),
      text_option("lora_targets", "The layers that get them, such as q_proj; by default all but those of experts."),
      real_option("lora_dropout", 0, "The share of an adapter's inputs that training drops.", 0, 0.99),
      real_option("dropout", 0, "The same for what attention and the MLP add to the residual stream.", 0, 0.99),
      choice_option("dtype", {"source", "float32", "bfloat16", "float16"}, "The type in which the result is stored.")};
  return training::concatenated({declared, shape_options(), encoder_shape_options()});
}

ChatModel::ChatModel(const Options& task, const TaskSetup& setup)
    : options_(training::section("model", chat_model_options(), setup)),
      seed_(setup.seed),
      source_(opened(options_, "from", setup)) {
  if (const auto encoder = opened(options_, "vision", setup))
    encoder_ = io::reading("model.vision", [&] { return std::make_unique<EncoderSource>(*encoder); });
  for (const OptionInfo& option : shape_options()) {
    if (source_) options_.forbid(option.name, "model.from sets the shape");
  }
  for (const OptionInfo& option : encoder_shape_options()) {
    if (source_ || encoder_) options_.forbid(option.name, "it is for a new encoder, on a new decoder");
    if (options_.integer("vision_layers") == 0 && option.name != "vision_layers")
      options_.forbid(option.name, "model.vision_layers is 0");
  }
  describe(task, setup);
  choose_rates(task);
  const auto given = [&](const char* key, const char* idle) {
    return setup.settings.contains(key) && setup.settings.at(key) != idle;
  };
  require(config_.adapters.rank == 0 || (!given("parallel.tensor", "1") && !given("sparse.sparsity", "")),
          "adapters are neither sliced by parallel.tensor nor pruned");
}

std::pair<ChatTemplate, bool> ChatModel::choose_template(const Options& task, bool sees, const TaskSetup& setup) {
  const std::string& choice = task.text("template");
  const bool is_auto = lower_case(choice) == "auto";
  std::optional<ChatTemplate> found = source_ && is_auto ? ChatTemplate::of(*source_) : std::nullopt;
  const bool is_own = found.has_value();
  const ChatFormat* named = is_own ? nullptr : ChatFormat::named(is_auto ? (sees ? "smolvlm" : "chatml") : choice);
  if (!source_ || named == nullptr)
    task.forbid("start_token", "it is for a model.from that gets a new template by name");
  if (named != nullptr) {
    if (source_ && is_auto)
      emit(setup.sink, Event::Kind::kNote, "model.from has no chat template, so it gets that of " + named->name);
    const ChatFormat format = source_ ? named->suited_to(files_->vocabulary(), task.flag("start_token")) : *named;
    for (const std::string& token : format.special_tokens) files_->add_token(token);
    found.emplace(format.jinja(), "the chat template " + format.name, nullptr);
  } else if (!is_own) {
    const fs::path file = setup.base_of("task.template") / choice;
    require(fs::exists(file), "task.template is '{}', and must be auto, a file of Jinja, or one of {}", choice,
            fmt::join(ChatFormat::names(), ", "));
    found = ChatTemplate::read(file, source_.get());
  }
  for (const std::string& token : assembled_ ? ChatCodec::image_tokens() : std::vector<std::string>())
    files_->add_token(token);
  if (!source_ && lower_case(task.text("tokenizer")) == "byte" && named != nullptr && named->inline_roles) {
    for (const char* role : {"user", "assistant"}) files_->add_token(named->header(role), false);
  }
  io::reading("task.date", [&] { found->fix_date(task.text("date")); });
  return {*found, is_own};
}

void ChatModel::describe(const Options& task, const TaskSetup& setup) {
  const bool saw = source_ && read_config(*source_).vision;
  require(!saw || !encoder_, "model.from has an encoder already, so it takes no model.vision");
  assembled_ = encoder_ || (!source_ && options_.integer("vision_layers") > 0);
  if (!assembled_) options_.forbid("shuffle", "there is no new connector");
  require(lower_case(task.text("tokenizer")) != "char", "task.tokenizer may be byte, a tokenizer.json or a model");
  const std::optional<Vocabulary> words = choose_vocabulary(task, setup, {}, source_.get());
  if (!words) refuse("the model has no tokenizer.json");
  files_ = std::make_unique<ChatFiles>(source_.get(), *words);
  known_tokens_ = words->size;

  const auto [chat_template, is_own] = choose_template(task, saw || assembled_, setup);
  const std::set<int64_t> stops = source_ ? end_tokens_of(*source_) : std::set<int64_t>();
  const std::string end = ChatCodec(files_->vocabulary().file, chat_template, stops, {}, {}).end_text();
  if (!is_own || files_->vocabulary().size > known_tokens_) files_->use_template(chat_template.text(), end);
  if (!end.empty()) files_->stop_at(end);
  if (end.empty())
    emit(setup.sink, Event::Kind::kWarning,
         "the chat template puts no token after a last answer, so the model learns to stop only from earlier ones");

  const int64_t tokens = files_->vocabulary().size;
  json_ = source_ ? io::read_json(source_->get("config.json"))
                  : fresh_config(options_, tokens, end.empty() ? files_->vocabulary().end_id : files_->add_token(end));
  if (tokens > known_tokens_ && tokens > parse_config(json_).vocabulary) {
    json_["vocab_size"] = tokens;
    if (saw) json_["text_config"]["vocab_size"] = tokens;
  }
  io::Json processor = saw ? ImageProcessor::settings_in(*source_) : io::Json::object();
  if (assembled_) add_encoder(processor);
  config_ = io::reading("[model]", [&] { return parse_config(json_); });
  if (const int64_t size = task.integer("image_size"); size > 0) {
    require(config_.vision != nullptr, "task.image_size would have no effect: the model reads only text");
    processor.update({{"do_resize", true}, {"size", {{"longest_edge", size}}}});
  }
  codec_ = io::reading("[model]", [&] {
    return std::make_unique<ChatCodec>(files_->vocabulary().file, chat_template, stops, config_, processor);
  });
  if (config_.vision) files_->use_processor(processor, codec_->tokens_in_tile());
}

void ChatModel::add_encoder(io::Json& processor) {
  const io::Json vision = encoder_
                              ? encoder_->config
                              : fresh_vision_config(options_.integer("vision_layers"), options_.integer("vision_width"),
                                                    options_.integer("tile"), options_.integer("patch"));
  const auto size = io::value_or<int64_t>(vision, "image_size", 0);
  const int64_t side = size / std::max<int64_t>(1, io::value_or<int64_t>(vision, "patch_size", 1));
  json_ = {{"architectures", {"Idefics3ForConditionalGeneration"}},
           {"model_type", "idefics3"},
           {"text_config", json_},
           {"vision_config", vision},
           {"scale_factor", options_.integer("shuffle") > 0 ? options_.integer("shuffle") : 2 - side % 2},
           {"image_token_id", files_->add_token(std::string(kImageMarker))},
           {"pad_token_id", nullptr},
           {"tie_word_embeddings", parse_config(json_).tied}};
  if (encoder_) processor = encoder_->processor;
  processor["size"] = processor["max_image_size"] = {{"longest_edge", size}};
}

void ChatModel::choose_adapters(bool frozen) {
  if (!source_) options_.forbid("lora_rank", "there is no model.from to adapt");
  if (frozen) options_.forbid("lora_rank", "the decoder is frozen; set model.language_rate");
  const int64_t rank = options_.integer("lora_rank");
  for (const char* key : {"lora_alpha", "lora_targets", "lora_dropout"}) {
    if (rank == 0) options_.forbid(key, "there is no model.lora_rank");
  }
  if (rank == 0) return;
  const double alpha = options_.real("lora_alpha");
  config_.adapters = {rank, alpha > 0 ? alpha / static_cast<double>(rank) : 1, options_.real("lora_dropout"),
                      options_.list("lora_targets")};
  std::erase(config_.adapters.targets, "all-linear");  // PEFT's word for the default.
  for (DecoderConfig alone = config_; const std::string& target : config_.adapters.targets) {
    alone.adapters.targets = {target};
    std::set<std::string> known;
    bool found = false;
    for (const int64_t block : {int64_t{0}, alone.layers - 1}) {
      for (const LinearSpec& layer : linear_specs(alone, block)) {
        known.insert(layer.name.substr(layer.name.rfind('.') + 1));
        found |= is_adapted(alone, layer);
      }
    }
    require(found, "model.lora_targets names '{}', and this model's layers are {}", target, fmt::join(known, ", "));
  }
}

void ChatModel::choose_rates(const Options& task) {
  const bool aligns = task.text("stage") == "align";
  require(config_.vision || !aligns, "task.stage is align, which trains a connector, and the model reads only text");
  const auto rate = [&](const char* key, bool frozen) {
    require(!options_.given(key) || options_.real(key) >= 0, "model.{} must not be negative", key);
    return options_.real(key) >= 0 ? options_.real(key) : (frozen ? 0.0 : 1.0);
  };
  const double language = rate("language_rate", aligns);
  require(source_ || language > 0, "a new decoder cannot be frozen. Give model.from, or a model.language_rate.");
  choose_adapters(language == 0);
  config_.dropout = options_.real("dropout");
  const bool compares = task.text("stage") == "dpo" || task.text("stage") == "grpo";
  if (compares && config_.mixture) config_.mixture->balance = 0;
  for (const char* key : {"dropout", "lora_dropout"}) {
    if (compares) options_.forbid(key, "this stage compares probabilities, which dropout would disturb");
  }
  for (const char* key : {"vision_rate", "connector_rate"}) {
    if (!config_.vision) options_.forbid(key, "the model reads only text");
  }
  rates_ = {{Part::kLanguage, config_.adapters.rank > 0 ? 0 : language},
            {Part::kAdapter, config_.adapters.rank > 0 ? language : 0},
            {Part::kVision, config_.vision ? rate("vision_rate", aligns || source_ || encoder_) : 0},
            {Part::kConnector, config_.vision ? options_.real("connector_rate") : 0}};
  require(std::ranges::any_of(rates_, [](const auto& part) { return part.second > 0; }),
          "every part of [model] is frozen");
}

void ChatModel::write_adapter(const Network& network, const fs::path& folder) const {
  if (config_.adapters.rank == 0 || assembled_ || keeps_zeros_ ||
      rates_.at(Part::kVision) + rates_.at(Part::kConnector) > 0)
    return;
  const auto adapts_an_expert = [&](const LinearSpec& layer) {
    return layer.expert >= 0 && is_adapted(config_, layer);
  };
  if (std::ranges::any_of(linear_specs(config_, config_.layers - 1), adapts_an_expert))
    return;  // PEFT has them in one tensor.
  std::error_code is_hub_name;
  const fs::path base = fs::canonical(source_->name(), is_hub_name);
  files_->write_adapter(network, is_hub_name ? source_->name() : base.string(),
                        files_->vocabulary().size > known_tokens_, folder);
}

/// A new token starts near the mean of the others.
at::Tensor ChatModel::with_new_tokens(const at::Tensor& rows, int64_t count) const {
  const int64_t known = std::min(known_tokens_, rows.size(0)), added = files_->vocabulary().size - known_tokens_;
  if (added == 0) return rows;
  const at::Tensor old = rows.narrow(0, 0, known);
  at::Tensor all = at::constant_pad_nd(rows, {0, 0, 0, count - rows.size(0)});
  const at::Tensor noise = fresh_tensor({"new tokens", {added, rows.size(1)}, Role::kEmbedding}, seed_);
  all.narrow(0, known_tokens_, added).copy_(old.mean(0) + 0.1 * old.std(0) * noise);
  return all;
}

at::Tensor ChatModel::first_value(const TensorSpec& spec) const {
  if (spec.part == Part::kVision && encoder_) return io::reading("model.vision", [&] { return encoder_->load(spec); });
  if (spec.part == Part::kAdapter || (assembled_ && spec.part != Part::kLanguage)) return fresh_tensor(spec, seed_);
  if (!stored_) return fresh_.make(spec);
  const at::Tensor value =
      stored_->load(replaced(spec.name, config_.names.base, stored_->config().names.base), spec.transposed);
  const bool by_token = spec.name == tokens_name(config_) || spec.name == head_name(config_);
  return by_token ? with_new_tokens(value, spec.shape[0]) : value;
}

Blueprint ChatModel::load(const TaskSetup& setup) {
  at::ScalarType type = at::kFloat;
  if (source_) {
    stored_ = std::make_unique<LanguageModel>(*source_, at::kCPU, setup.sink);
    for (int64_t block = 0; block < config_.layers; ++block) {
      for (const auto& matrix : stored_->block_matrices(block))
        pruned = pruned || ops::is_pruned(stored_->load(matrix.name), ops::kBeyondRounding);
    }
    keeps_zeros_ = pruned && config_.adapters.rank > 0 && lower_case(setup.value_of("sparse.method")) != "none";
    if (keeps_zeros_) options_.forbid("lora_dropout", "the adapters of a pruned model act as part of its weights");
    json_["tie_word_embeddings"] = config_.tied = stored_->tied();
    type = stored_->weights().dtype(stored_->block_matrices(0)[0].name);
  } else {
    fresh_ = fresh_blueprint(options_, text_only(config_), seed_);
  }
  if (assembled_) json_["text_config"]["tie_word_embeddings"] = config_.tied;
  if (options_.text("dtype") != "source") type = c10::getStringToDtypeMap().at(options_.text("dtype"));
  files_->use_config(json_, type);
  hashes = {{"model.from", stored_ ? hash_of(stored_->weights()) : ""},
            {"model.vision", encoder_ ? hash_of(encoder_->weights()) : ""},
            {"task.tokenizer", io::sha256(files_->vocabulary().file.dump())}};
  return {config_,       config_.tied, [this](const TensorSpec& spec) { return first_value(spec); },
          setup.sharded, rates_,       keeps_zeros_,
          type};
}

}  // namespace palmette::language
