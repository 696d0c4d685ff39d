#include "domains/language/text/lm_task.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "domains/language/model/fresh.h"
#include "domains/language/model/language_model.h"
#include "domains/language/text/language_kind.h"
#include "domains/language/text/overlap.h"
#include "domains/language/text/pass_memory.h"
#include "domains/language/text/token_data.h"
#include "domains/language/text/tokenizing.h"
#include "io/sha256.h"
#include "io/tensors/safetensors_writer.h"
#include "ops/device.h"
#include "ops/parallel.h"
#include "ops/sparse/masks.h"
#include "palmette/core/options.h"

namespace palmette::language {
namespace {

constexpr int64_t kHeldOutTokens = 131072;

std::vector<OptionInfo> lm_model_options() {
  return training::concatenated({shape_options(), training::source_options()});
}

/// The keys of [task], with the two defaults that depend on the model.
std::vector<OptionInfo> lm_task_options(int64_t window, int64_t most_held_out) {
  return training::concatenated(
      {{file_option("text", "Texts or token shards: a file, a wildcard or a list."),
        text_option("text_field", "Their JSON field or column."),
        file_option("tokenizer", "char, byte, a tokenizer.json or a model."),
        file_option("validation", "Held-out text, given like `text`. By default the end of that is held out."),
        real_option("validation_fraction", 0.1, "The share to hold out.", 1e-9, 0.9),
        count_option("validation_tokens", most_held_out,
                     "The most held-out tokens: 16384 with model.from, and no limit with validation_fraction.", 2,
                     1e15),
        training::overlap_option(),
        count_option("window", window, "Tokens in a sample: the model's context, or at most 512 with model.from.", 1,
                     HUGE_VAL)},
       io::Reading::keys(false)});
}

Options model_section(const TaskSetup& setup) {
  Options model = training::section("model", lm_model_options(), setup);
  if (model.text("from").empty()) return model;
  for (const OptionInfo& option : shape_options()) model.forbid(option.name, "model.from sets the shape");
  return {"model", training::source_options(), setup.settings, setup.defaults};
}

/// A resumed run has its weights in its checkpoint and the rest in its notes, so it does not need the source again.
bool keeps_source(const Options& model, const TaskSetup& setup) {
  return setup.resumes && setup.resumed_settings.at("model.from") == model.text("from") &&
         fs::exists(setup.model_notes / "config.json");
}

std::unique_ptr<io::ModelSource> open_source(const Options& model, const TaskSetup& setup) {
  if (model.text("from").empty()) return nullptr;
  if (keeps_source(model, setup)) return std::make_unique<io::ModelSource>(setup.model_notes.string(), setup.sink);
  return io::reading("model.from", [&] {
    return std::make_unique<io::ModelSource>(folder_or_hub_name("model.from", model.text("from"), setup), setup.sink);
  });
}

at::Tensor sample_of(const LanguageModel& model) { return model.load(model.block_matrices(0).back().name); }

std::string fingerprint(const std::string& config, const LanguageModel& model) {
  const at::Tensor sample = sample_of(model);
  return io::sha256(config + io::sha256({static_cast<const char*>(sample.const_data_ptr()), sample.nbytes()}));
}

Blueprint blueprint_of(const std::shared_ptr<LanguageModel>& model) {
  return {model->config(), model->tied(),
          [model](const TensorSpec& spec) { return model->load(spec.name, spec.transposed); }};
}

class LanguageTask final : public Task, public CutLanguage {
 public:
  LanguageTask(const TaskSetup& setup, Options model, io::ModelSource* source, const DecoderConfig* pretrained)
      : model_(std::move(model)),
        task_(language_section(setup, pretrained != nullptr ? pretrained->context : model_.integer("context"),
                               pretrained != nullptr)),
        window_(task_.integer("window")),
        seed_(setup.seed),
        device_(setup.device),
        data_(task_, setup, source),
        hashes_(data_.hashes()),
        cut_(setup.cut),
        blueprint_(source != nullptr ? load(*source, setup) : create(setup)),
        network_(build(setup)),
        taught_(training::distillation_of(model_)) {
    if (taught_ > 0) io::reading("model.teacher", [&] { load_teacher(setup); });
    data_.limit_to(network_.config().vocabulary);
    emit(setup.sink, Event::Kind::kNote,
         fmt::format("{} tokens for training and {} for validation, from a vocabulary of {}", data_.training_tokens(),
                     data_.validation_tokens(), network_.config().vocabulary));
  }

  [[nodiscard]] const std::vector<Parameter>& parameters() const override { return network_.parameters(); }
  [[nodiscard]] std::vector<Options> sections() const override { return {task_, model_}; }
  [[nodiscard]] Settings hashes() const override { return hashes_; }
  [[nodiscard]] int64_t usual_micro_batch() const override { return language::usual_micro_batch(window_, device_); }

  [[nodiscard]] std::vector<std::vector<size_t>> blocks() const override { return network_.blocks(); }
  void watch_blocks(const std::function<void(size_t)>& enter) override { network_.on_block = enter; }

  [[nodiscard]] bool starts_pruned() const override { return cut_ ? pruned_sample_ : Task::starts_pruned(); }
  [[nodiscard]] RecordedLoss* recorded_loss() override { return this; }
  [[nodiscard]] SparseLoss* sparse_loss() override { return this; }
  [[nodiscard]] bool has_sparse_form(size_t parameter) const override { return network_.in_block(parameter); }
  void keep_only(size_t parameter, const at::Tensor& mask, const at::Tensor& values) override {
    network_.keep_only(parameter, mask, values);
  }

  [[nodiscard]] const Blueprint& blueprint() const override { return blueprint_; }
  [[nodiscard]] int64_t window() const override { return window_; }
  [[nodiscard]] int64_t validation_terms() const override { return data_.validation_tokens() - 1; }
  [[nodiscard]] int64_t validation_samples() const override { return ops::divide_up(validation_terms(), window_); }
  [[nodiscard]] Network::Batch batch(const Network& part, const Samples& samples, bool held_out) const override {
    const Windows windows = held_out ? validation(samples) : training(samples);
    return part.batch_of(windows.ids, windows.targets);
  }

  [[nodiscard]] int64_t terms(const Samples& samples) const override {
    return data_.training_terms(samples, window_, seed_);
  }

  [[nodiscard]] BatchLoss loss(const Samples& samples) const override {
    const Windows windows = training(samples);
    return {network_.loss(windows.ids, windows.targets, teacher_.get(), taught_), windows.terms};
  }

  [[nodiscard]] BatchInputs inputs(const Samples& samples) const override {
    // Without the device's grouped product, the host shares the tokens among the experts.
    if (network_.config().mixture || (teacher_ && teacher_->config().mixture)) return {};
    const Windows windows = training(samples);
    return {{windows.ids, windows.targets}, windows.terms};
  }

  [[nodiscard]] at::Tensor loss_of(const std::vector<at::Tensor>& inputs) const override {
    return network_.loss(inputs[0], inputs[1], teacher_.get(), taught_);
  }

  [[nodiscard]] Metrics validate(const std::function<void()>& heartbeat) const override {
    const c10::NoGradGuard no_grad;
    const int64_t terms = validation_terms();
    double sum = 0;
    for (int64_t first = 0; first * window_ < terms; first += validation_batch_) {
      const Windows windows = validation({first, validation_batch_});
      sum += network_.loss(windows.ids, windows.targets).item<double>();
      heartbeat();
    }
    return {{"validation_loss", sum / static_cast<double>(terms)}};
  }

  void write_model(const fs::path& folder, bool /*for_report*/) const override {
    if (!cut_) io::write_safetensors(folder / "model.safetensors", network_.stored_tensors(), {{"format", "pt"}});
    write_notes(folder);
  }

  void write_notes(const fs::path& folder) const override {
    for (const auto& [name, contents] : companions_) {
      fs::create_directories((folder / name).parent_path());
      if (name != "config.json") write_file_atomically(folder / name, contents);
    }
    write_file_atomically(folder / "config.json",
                          companions_.at("config.json"));  // Last: it marks the folder as whole.
  }

 private:
  [[nodiscard]] Windows training(const Samples& samples) const { return data_.training(samples, window_, seed_); }
  [[nodiscard]] Windows validation(const Samples& samples) const { return data_.validation(samples, window_); }

  void keep_config(io::Json config) {
    config.erase("torch_dtype");
    config["dtype"] = "float32";
    companions_["config.json"] = io::to_text(config);
  }

  [[nodiscard]] double teacher_weights(const TaskSetup& setup) const {
    if (model_.text("teacher").empty()) return 0;
    return io::reading("model.teacher", [&] {
      io::ModelSource source(folder_or_hub_name("model.teacher", model_.text("teacher"), setup), setup.sink);
      const DecoderConfig config = read_config(source);
      return weight_count(config, config.tied);
    });
  }

  Network build(const TaskSetup& setup) {
    blueprint_.sharded = setup.sharded;
    const auto tokens = static_cast<double>(window_);
    const int64_t usual = language::usual_micro_batch(window_, device_), samples = samples_in_pass(setup, usual);
    // A GPU's usual pass is large, and only this one is known to fit.
    validation_batch_ = ops::traits_of(device_).main_memory ? usual : samples;
    const bool by_context = !task_.given("window") && model_.text("from").empty();
    require_pass_fits(blueprint_, setup,
                      {.samples = samples,
                       .tokens = tokens,
                       .most_tokens = tokens,
                       .shorter = by_context ? "Lower model.context or task.window" : "Lower task.window"},
                      teacher_weights(setup));
    if (cut_) return {shapes_like(blueprint_), {.device = at::kMeta}};
    return {std::exchange(blueprint_, {}), {setup.product_type, setup.recompute, setup.device}};
  }

  Blueprint load(io::ModelSource& source, const TaskSetup& setup) {
    for (const fs::path& path : source.companions())
      companions_[path.lexically_relative(source.folder())] = read_file(path, int64_t{256} << 20);
    if (keeps_source(model_, setup)) {
      hashes_["model.from"] = setup.resumed_hashes.at("model.from");
      const DecoderConfig kept = read_config(source);
      return zeros_like({kept, kept.tied});
    }
    const auto held = std::make_shared<LanguageModel>(source, at::kCPU, setup.sink);
    const LanguageModel& stored = *held;
    io::Json config = io::read_json(source.get("config.json"));
    config["tie_word_embeddings"] = stored.tied();
    keep_config(config);
    hashes_["model.from"] = fingerprint(companions_["config.json"], stored);
    pruned_sample_ = ops::is_pruned(sample_of(stored), ops::kBeyondRounding);
    return blueprint_of(held);
  }

  void load_teacher(const TaskSetup& setup) {
    require(!cut_,
            "a model that is cut, or has a train.memory, cannot be distilled. Take parallel.shard or train.recompute.");
    io::ModelSource source(folder_or_hub_name("model.teacher", model_.text("teacher"), setup), setup.sink);
    const auto stored = std::make_shared<LanguageModel>(source, at::kCPU, setup.sink);
    const DecoderConfig& config = stored->config();
    require(config.vocabulary == network_.config().vocabulary, "it has {} tokens, and the student {}",
            config.vocabulary, network_.config().vocabulary);
    require(config.context >= window_, "its context of {} is shorter than task.window", config.context);
    for (const fs::path& path : source.companions()) {
      if (path.filename() != "tokenizer.json" || !companions_.contains("tokenizer.json")) continue;
      const auto words = [](const io::Json& file) { return io::member(io::member(file, "model"), "vocab"); };
      require(words(io::read_json(path)) == words(io::parse_json(companions_["tokenizer.json"], "tokenizer.json")),
              "its tokenizer is not the student's");
    }
    hashes_["model.teacher"] = fingerprint("", *stored);
    teacher_ = std::make_unique<Network>(frozen(blueprint_of(stored)),
                                         Network::Passes{.type = setup.product_type, .device = device_});
  }

  Blueprint create(const TaskSetup& setup) {
    const std::optional<Vocabulary>& vocabulary = data_.vocabulary();
    if (vocabulary) {
      io::Json settings = {{"tokenizer_class", "PreTrainedTokenizerFast"}, {"clean_up_tokenization_spaces", false}};
      if (vocabulary->end_id >= 0) settings["eos_token"] = vocabulary->end_token;
      if (vocabulary->start_id >= 0) settings["bos_token"] = vocabulary->start_token;
      companions_ = {{"tokenizer.json", io::to_text(vocabulary->file)},
                     {"tokenizer_config.json", io::to_text(settings)}};
    } else {
      emit(setup.sink, Event::Kind::kWarning,
           "the model will have no tokenizer, so it cannot read or write text. Name the shards' with task.tokenizer.");
    }
    io::Json config = vocabulary ? fresh_config(model_, vocabulary->size, vocabulary->end_id)
                                 : fresh_config(model_, data_.count_symbols(setup.sink), -1);
    if (vocabulary && vocabulary->start_id >= 0) config["bos_token_id"] = static_cast<uint64_t>(vocabulary->start_id);
    keep_config(config);
    hashes_["model.from"] = "";
    return fresh_blueprint(model_, parse_config(config), setup.seed);
  }

  Options model_, task_;
  int64_t window_;
  uint64_t seed_;
  at::Device device_;
  int64_t validation_batch_ = 1;
  TokenData data_;
  Settings hashes_;
  std::map<std::string, std::string> companions_;  // The files beside the weights.
  bool cut_, pruned_sample_ = false;
  Blueprint blueprint_;
  Network network_;
  double taught_;
  std::unique_ptr<Network> teacher_;
};

std::unique_ptr<Task> make_lm(const TaskSetup& setup) {
  const Options model = model_section(setup);
  const std::unique_ptr<io::ModelSource> source = open_source(model, setup);
  if (!source) return std::make_unique<LanguageTask>(setup, model, nullptr, nullptr);
  const DecoderConfig config = read_config(*source);
  return std::make_unique<LanguageTask>(setup, model, source.get(), &config);
}

training::DomainTaskKind lm_kind() {
  training::DomainTaskKind kind = language_kind("lm", "A language model, trained to predict the next token of a text.");
  kind.make = make_lm;
  kind.task_options = lm_task_options(128, kHeldOutTokens);
  kind.model_options = lm_model_options();
  kind.traits.reseedable = kind.is_default = true;
  return kind;
}

const bool kLmRegistered = training::register_task(lm_kind());

}  // namespace

Options language_section(const TaskSetup& setup, int64_t context, bool pretrained) {
  int64_t most_held_out = pretrained ? 16384 : kHeldOutTokens;
  if (setup.settings.contains("task.validation_fraction")) most_held_out = 1'000'000'000'000'000;
  const int64_t window = pretrained ? std::min<int64_t>(context, 512) : context;
  Options task = training::section("task", lm_task_options(window, most_held_out), setup);
  require(task.integer("window") <= context, "task.window is {}, beyond the model's context of {}",
          task.integer("window"), context);
  return task;
}

}  // namespace palmette::language
