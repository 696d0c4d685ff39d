#include "domains/language/chat/post_training.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <fmt/ranges.h>
#include "core/random.h"
#include "distributed/pipeline/partition.h"
#include "domains/language/chat/answers_report.h"
#include "domains/language/chat/chat_cost.h"
#include "domains/language/chat/chat_format.h"
#include "domains/language/chat/chat_model.h"
#include "domains/language/chat/chat_objective.h"
#include "domains/language/chat/chat_set.h"
#include "domains/language/text/lm_task.h"
#include "domains/language/text/overlap.h"
#include "domains/language/text/pass_memory.h"
#include "io/tensors/safetensors_writer.h"
#include "palmette/core/options.h"

namespace palmette::language {
namespace {

OptionInfo stage_option() {
  return choice_option("stage", {"sft", "align", "dpo", "grpo"}, "What is trained, and on which loss.");
}

/// The keys of [task]. Some defaults depend on the stage, and on whether screens are drawn in place of data.
std::vector<OptionInfo> options_of_stage(const std::string& stage, bool draws, const std::string& reward) {
  OptionInfo rewards = choice_option("reward", {"none", "click", "exact", "function"}, "What scores an answer.");
  rewards.default_value = reward;
  return {
      stage_option(),
      rewards,
      file_option("data", "Conversations: a file, a wildcard or a list."),
      count_option("screens", 0, "So many screens are drawn in their place.", 0, 1e7),
      file_option("validation", "Like data; by default the end of that is held out."),
      count_option("validation_samples", draws ? 500 : 64, "The most held-out samples; 500 for screens."),
      flag_option("skip_bad", false, "Leave out the samples that cannot be used."),
      text_option("ignore_fields", "Fields of the records to leave out: a name or a list."),
      io::Reading::keys(false)[0],
      training::overlap_option(),
      count_option("window", 0, "The most tokens in a sample; 0 is the model's context.", 0),
      count_option("image_size", 0, "An image's longer side is scaled to this; 0 for the model's own.", 0, 4096),
      file_option("tokenizer", "byte, a tokenizer.json or a model.", "byte"),
      file_option(
          "template",
          fmt::format("The chat template: auto, a file of Jinja, or one of {}.", fmt::join(ChatFormat::names(), ", ")),
          "auto"),
      text_option("date",
                  "The day that a template shows, such as 2026-12-31. By default it is that on which the run began."),
      flag_option("start_token", true, "A new template opens with the token that the tokenizer puts first."),
      real_option("beta", stage == "dpo" ? 0.1 : 0, "How strongly the model is held to its start.",
                  stage == "dpo" ? 1e-9 : 0),
      count_option("group", 8, "Answers drawn for each prompt.", 2, 4096),
      count_option("new_tokens", draws ? 8 : 64, "The most in an answer.", 1, 1 << 20),
      real_option("temperature", 1, "Of the draws.", 1e-3, 1e3),
      file_option("cache", "A folder that keeps a frozen encoder's features; by default the run's own."),
      real_option("cache_gb", 50, "The most that it holds; 0 for none."),
      flag_option("balance", true, "Share out a batch by cost, and not by count."),
      flag_option("bubbles", true, "Let a pipeline's idle ranks run a frozen encoder for the next batch.")};
}

Options post_training_section(const TaskSetup& setup) {
  const Options first("task", {stage_option(), count_option("screens", 0, "", 0, 1e7)}, setup.settings, setup.defaults);
  const std::string stage = first.text("stage");
  const bool draws = first.integer("screens") > 0;
  const char* reward = setup.reward ? "function" : (draws && !setup.cut ? "click" : "none");
  std::vector<OptionInfo> declared = options_of_stage(stage, draws, reward);
  std::ranges::find(declared, "date", &OptionInfo::name)->default_value = today();
  Options task = training::section("task", declared, setup);
  const std::string reason = "task.stage is " + stage;
  const bool compares = stage == "dpo" || stage == "grpo";
  if (!compares) task.forbid("beta", reason);
  for (const char* key : {"group", "temperature"}) {
    if (stage != "grpo") task.forbid(key, reason);
  }
  if (task.text("reward") == "none") task.forbid("new_tokens", "there is no task.reward, so nothing is answered");
  if (task.real("cache_gb") == 0) task.forbid("cache", "task.cache_gb is 0");
  if (!setup.cut) task.forbid("bubbles", "there are no parallel.stages");
  require(stage != "grpo" || task.text("reward") != "none",
          "grpo needs a task.reward: click, exact, or a function from Python");
  require(!compares || !setup.settings.contains("train.tokens"), "{} counts samples, so it takes no train.tokens",
          stage);
  require(!setup.cut || (!compares && task.text("reward") == "none"),
          "a model that is cut takes the stages align and sft, without a task.reward. Take parallel.shard instead.");
  return task;
}

class PostTraining final : public Task, public CutLanguage {
 public:
  explicit PostTraining(const TaskSetup& setup)
      : task_(post_training_section(setup)),
        stage_(task_.text("stage")),
        seed_(setup.seed),
        cut_(setup.cut),
        reward_(task_.text("reward"), setup.reward),
        model_(task_, setup),
        set_(task_, setup, model_.codec(), model_.config().context, reward_),
        blueprint_(model_.load(setup)),
        cost_(blueprint_, task_, model_.codec().patches_in_tile()),
        micro_batch_(fitting_micro_batch(setup)),
        frozen_(freeze(setup)),
        network_(build(setup)),
        objective_(task_, {network_, model_.codec(), reward_, set_.images.get(), frozen_.get()}) {
    const auto count = static_cast<double>(set_.training.size());
    double blocks = 0;
    int64_t images = 0;
    for (const Chat& chat : set_.training) {
      blocks += cost_.blocks(chat);
      tokens_ += cost_.tokens(chat) / count;
      emphasis_.scored += cost_.targets(chat) / count;
      emphasis_.encoder += frozen_ ? 0 : cost_.encoder(chat);
      images += std::ssize(chat.images);
    }
    emphasis_ = {emphasis_.scored / tokens_, emphasis_.encoder / blocks};
    require(images > 0 || blueprint_.rate_of(Part::kLanguage) + blueprint_.rate_of(Part::kAdapter) > 0,
            "task.data has no images, and the decoder is frozen, so there is nothing to train");
    if (blueprint_.keeps_zeros) {
      emit(setup.sink, Event::Kind::kNote,
           "model.from is pruned, so the adapters act only on the weights that it kept. PEFT cannot, so there will be "
           "no adapter/. To let the zeros fill in, set sparse.method = \"none\".");
    }
    emit(setup.sink, Event::Kind::kNote,
         fmt::format("{} samples for training, with {} images and {:.0f} tokens each on average, and {} for validation",
                     set_.training.size(), images, tokens_, set_.validation.size()));
  }

  [[nodiscard]] const std::vector<Parameter>& parameters() const override { return network_.parameters(); }
  [[nodiscard]] std::vector<Options> sections() const override { return {task_, model_.options()}; }
  [[nodiscard]] int64_t usual_micro_batch() const override { return micro_batch_; }
  [[nodiscard]] int64_t samples_in_epoch() const override { return std::ssize(set_.training); }
  [[nodiscard]] int64_t frozen_weights() const override { return frozen_weights_; }
  [[nodiscard]] std::map<std::string, Mean> take_means() const override { return objective_.take_means(); }

  [[nodiscard]] std::vector<fs::path> named_files() const override {
    return set_.images ? set_.images->files() : std::vector<fs::path>();
  }

  [[nodiscard]] Settings hashes() const override {
    Settings all = set_.hashes();
    all.insert(model_.hashes.begin(), model_.hashes.end());
    return all;
  }

  [[nodiscard]] std::vector<std::vector<size_t>> blocks() const override { return network_.blocks(); }
  void watch_blocks(const std::function<void(size_t)>& enter) override {
    require(stage_ != "grpo" && blueprint_.rate_of(Part::kLanguage) > 0,
            "parallel.shard is 3, which is for a decoder that is trained whole and draws no answers. Take 2.");
    network_.on_block = enter;
  }

  [[nodiscard]] bool starts_pruned() const override { return model_.pruned && blueprint_.rate_of(Part::kLanguage) > 0; }
  [[nodiscard]] RecordedLoss* recorded_loss() override { return this; }
  [[nodiscard]] SparseLoss* sparse_loss() override { return this; }
  // Rollouts read the whole matrices.
  [[nodiscard]] bool has_sparse_form(size_t parameter) const override {
    return stage_ != "grpo" && network_.in_block(parameter);
  }
  void keep_only(size_t parameter, const at::Tensor& mask, const at::Tensor& values) override {
    network_.keep_only(parameter, mask, values);
  }

  [[nodiscard]] const Blueprint& blueprint() const override { return blueprint_; }
  [[nodiscard]] int64_t window() const override { return std::llround(tokens_); }
  [[nodiscard]] Emphasis emphasis() const override { return emphasis_; }
  [[nodiscard]] int64_t validation_samples() const override { return std::ssize(set_.validation); }
  [[nodiscard]] int64_t validation_terms() const override { return terms_of(set_.held_out({0, validation_samples()})); }
  [[nodiscard]] FrozenEncoder* encoder_for_bubbles() const override {
    return task_.flag("bubbles") ? frozen_.get() : nullptr;
  }
  [[nodiscard]] std::vector<int64_t> images_in(const Samples& samples) const override {
    return images_of(set_.drawn(samples));
  }

  [[nodiscard]] Network::Batch batch(const Network& part, const Samples& samples, bool held_out) const override {
    return part.batch_of(objective_.supervised(held_out ? set_.held_out(samples) : set_.drawn(samples)));
  }

  [[nodiscard]] int64_t terms(const Samples& samples) const override { return terms_of(set_.drawn(samples)); }

  [[nodiscard]] Samples share_of(const Samples& samples, const Share& share) const override {
    if (share.end - share.first == share.parts || !task_.flag("balance")) return CutLanguage::share_of(samples, share);
    std::vector<double> costs;
    for (const Chat* chat : set_.drawn(samples)) {
      // Every rank must find the same, so it goes by the epoch and not by what a cache holds.
      const bool made =
          frozen_ && ((cut_ && task_.flag("bubbles")) ||
                      (task_.real("cache_gb") > 0 && samples[std::ssize(costs)] >= std::ssize(set_.training)));
      costs.push_back(cost_.blocks(*chat) + cost_.head(*chat) + (made ? 0 : cost_.encoder(*chat)));
    }
    const std::vector<int64_t> bins = distributed::balanced_bins(costs, share.parts);
    const auto own = std::make_shared<std::vector<int64_t>>();
    for (int64_t i = 0; i < samples.count; ++i) {
      if (bins[i] >= share.first && bins[i] < share.end) own->push_back(samples[i]);
    }
    return {0, std::ssize(*own), own};
  }

  void expect(const Samples& samples) const override {
    if (set_.images) set_.images->expect(frozen_ ? frozen_->unseen(images_in(samples)) : images_in(samples));
  }

  [[nodiscard]] BatchLoss loss(const Samples& samples) const override {
    const Chats chats = set_.drawn(samples);
    std::vector<uint64_t> seeds;
    for (int64_t i = 0; i < samples.count && stage_ == "grpo"; ++i)
      seeds.push_back(Random(Random(~seed_).next() + samples[i]).next());
    const at::Tensor sum = stage_ == "grpo" ? objective_.group_loss(chats, seeds) : given_loss(chats).first;
    return {sum.requires_grad() ? sum : sum.detach().requires_grad_(),
            terms_of(chats)};  // These may reach no trained weight.
  }

  [[nodiscard]] Metrics validate(const std::function<void()>& heartbeat) const override {
    const c10::NoGradGuard no_grad;
    const Chats all = set_.held_out({0, validation_samples()}), others = with_other_images(all);
    const auto count = static_cast<double>(all.size());
    const auto terms = static_cast<double>(terms_of(all));
    Metrics metrics;
    for (int64_t first = 0; first < std::ssize(all); first += micro_batch_) {
      const auto part = [&](const Chats& x) {
        return Chats(x.begin() + first, x.begin() + std::min(std::ssize(x), first + micro_batch_));
      };
      const auto score = [&](const char* name, const Chats& shown) {
        for (const ChatObjective::Answer& answer : objective_.answers(part(all), part(shown)))
          metrics[name] += answer.reward;
      };
      if (stage_ != "grpo") {
        const auto [sum, preferred] = given_loss(part(all));
        metrics["validation_loss"] += sum.item<double>();
        if (stage_ == "dpo") metrics["preferred"] += preferred.item<double>();
      }
      if (reward_.given()) score("validation_reward", all);
      if (!others.empty()) score("shuffled_accuracy", others);
      heartbeat();
    }
    for (auto& [name, value] : metrics) value /= name == "validation_loss" ? terms : count;
    if (stage_ == "grpo") metrics["validation_loss"] = -metrics["validation_reward"];
    if (reward_.given() && reward_.name() != "function")
      metrics["accuracy"] = metrics.extract("validation_reward").mapped();
    if (task_.flag("skip_bad")) metrics["skipped"] = static_cast<double>(set_.skipped);
    return metrics;
  }

  void write_notes(const fs::path& folder) const override { model_.files().write(folder); }

  void write_model(const fs::path& folder, bool for_report) const override {
    if (!cut_) io::write_safetensors(folder / "model.safetensors", network_.stored_tensors(), {{"format", "pt"}});
    if (!cut_) model_.write_adapter(network_, folder / "adapter");
    model_.files().write(folder);
    if (for_report && reward_.given()) write_answers(folder / kAnswersFolder);
  }

 private:
  [[nodiscard]] int64_t terms_of(const Chats& chats) const {
    int64_t sum = 0;
    for (const Chat* chat : chats) sum += stage_ == "dpo" || stage_ == "grpo" ? 1 : chat->terms();
    return sum;
  }

  /// On the answers that the data give.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> given_loss(const Chats& chats) const {
    if (stage_ == "dpo") return objective_.preference_loss(chats);
    return {network_.loss(network_.batch_of(objective_.supervised(chats))), {}};
  }

  /// For clicks: each chat's neighbour among those with as many tiles and other images. Empty unless most have one.
  [[nodiscard]] Chats with_other_images(const Chats& chats) const {
    Chats others = chats;
    size_t changed = 0;
    for (size_t i = 0; i < chats.size() && reward_.name() == "click"; ++i) {
      for (size_t step = 1; step < std::min<size_t>(chats.size(), 256) && others[i] == chats[i]; ++step) {
        const Chat* other = chats[(i + step) % chats.size()];
        if (other->tiles == chats[i]->tiles && other->images != chats[i]->images) others[i] = other;
      }
      changed += others[i] == chats[i] ? 0 : 1;
    }
    return 10 * changed >= 9 * chats.size() ? others : Chats();
  }

  /// The bytes that a sample takes outside the decoder's recorded pass: its pixels and features, a tile's way through a
  /// block of the encoder, and the keys, values and logits of the answers that are written.
  [[nodiscard]] double side_bytes(double tiles, double prompt) const {
    const DecoderConfig& c = blueprint_.config;
    double floats = 0;
    if (c.vision) {
      const DecoderConfig& encoder = c.vision->encoder;
      const int64_t patches = model_.codec().patches_in_tile(), pixels = 3 * c.vision->patch * c.vision->patch;
      floats += static_cast<double>(patches) *
                (tiles * static_cast<double>(2 * (pixels + encoder.hidden)) +
                 std::min(tiles, 1.0) * static_cast<double>(4 * encoder.hidden + 2 * encoder.mlp_width));
    }
    if (reward_.given()) {
      const auto answers = static_cast<double>(stage_ == "grpo" ? task_.integer("group") : 1);
      floats += (prompt + answers * static_cast<double>(task_.integer("new_tokens"))) *
                    static_cast<double>(2 * c.layers * c.key_heads * c.head_width) +
                4 * answers * static_cast<double>(c.vocabulary);
    }
    return 4 * floats;
  }

  /// The samples that run at once, also in validation. Refuses them, or the model, if they do not fit in memory.
  [[nodiscard]] int64_t fitting_micro_batch(const TaskSetup& setup) const {
    const auto count = static_cast<double>(set_.training.size());
    double usual = 0, tiles = 0, prompt = 0, reference = 0;
    PassLoad load{.tokens = 0, .most_tokens = 0};
    for (const Chat& chat : set_.training) {
      usual += cost_.memory(chat) / count;
      tiles += static_cast<double>(chat.tiles) / count;
      prompt += static_cast<double>(chat.prompt) / count;
      load.tokens += cost_.most_memory(chat) / count;
      load.most_tokens = std::max(load.most_tokens, cost_.most_memory(chat));
    }
    for (const TensorSpec& spec : tensor_specs(blueprint_.config, blueprint_.tied)) {
      if (task_.real("beta") > 0 && blueprint_.rate_of(spec.part) > 0)
        reference += static_cast<double>(c10::multiply_integers(spec.shape));
    }
    const int64_t chosen = language::usual_micro_batch(std::llround(usual), setup.device);
    load.samples = samples_in_pass(setup, chosen);
    load.sample_bytes = side_bytes(tiles, prompt);
    load.shorter =
        stage_ == "grpo" ? "Lower task.group or task.new_tokens" : "Lower task.window, with task.skip_bad = true";
    if (tiles > 0) load.shorter += ", or lower task.image_size";
    require_pass_fits(blueprint_, setup, load, reference);
    return setup.micro_batch > 0 ? std::min(setup.micro_batch, std::max(chosen, setup.batch)) : chosen;
  }

  std::unique_ptr<FrozenEncoder> freeze(const TaskSetup& setup) {
    if (!blueprint_.config.vision || blueprint_.rate_of(Part::kVision) > 0) {
      for (const char* key : {"cache", "cache_gb", "bubbles"}) task_.forbid(key, "there is no frozen encoder");
      return nullptr;
    }
    NamedState tensors;
    for (const TensorSpec& spec : tensor_specs(blueprint_.config, blueprint_.tied)) {
      if (spec.part == Part::kVision) tensors[spec.name] = blueprint_.make(spec).to(setup.device);
    }
    blueprint_.make = [tensors, make = blueprint_.make](const TensorSpec& spec) {
      return spec.part == Part::kVision ? tensors.at(spec.name) : make(spec);
    };
    FrozenEncoder::Cache cache{.bytes = 1e9 * task_.real("cache_gb"), .sink = setup.sink};
    if (cache.bytes > 0)
      cache.folder = task_.text("cache").empty() ? setup.scratch : setup.base_of("task.cache") / task_.text("cache");
    const auto whole = [](const fs::path& path) { return fs::weakly_canonical(fs::absolute(path)); };
    require(task_.text("cache").empty() ||
                *whole(cache.folder).lexically_relative(whole(setup.scratch).parent_path()).begin() == "..",
            "task.cache is in the run's folder, which a new run empties. Name another, or none.");
    return std::make_unique<FrozenEncoder>(blueprint_.config.vision, tensors, setup.product_type, *set_.images, cache);
  }

  Network build(const TaskSetup& setup) {
    for (const TensorSpec& spec : tensor_specs(blueprint_.config, blueprint_.tied)) {
      if (spec.part == Part::kLanguage && blueprint_.rate_of(spec.part) == 0)
        frozen_weights_ += c10::multiply_integers(spec.shape);
    }
    if (cut_) return {shapes_like(blueprint_), {.device = at::kMeta}};
    return {blueprint_, {setup.product_type, setup.recompute, setup.device}};
  }

  void write_answers(const fs::path& folder) const {
    constexpr int64_t kShown = 12, kLongestSide = 640;
    fs::create_directories(folder);
    io::Json shown = io::Json::array();
    for (const Chat* chat : set_.held_out({0, kShown})) {
      const auto [text, reward] = objective_.answers({chat}, {chat})[0];
      io::Json entry = {{"question", chat->question}, {"answer", text}, {"reward", reward}};
      if (reward_.name() == "click") entry["box"] = io::Json::parse(chat->facts).at("box");
      if (const auto click = click_in(text); click && entry.contains("box")) entry["click"] = *click;
      if (!chat->images.empty()) {
        const io::Image image = set_.images->decoded(chat->images.back());
        const int64_t longest = std::max({image.width, image.height, kLongestSide});
        const auto small = [&](int64_t side) { return std::max<int64_t>(1, side * kLongestSide / longest); };
        write_file_atomically(
            folder / fmt::format("{}.png", shown.size()),
            io::png_bytes(io::resized(image, small(image.width), small(image.height), io::Filter::kLanczos)));
        entry["size"] = {image.width, image.height};
      }
      shown.push_back(entry);
    }
    write_file_atomically(folder / "answers.json",
                          io::to_text({{"format_version", kAnswersVersion}, {"answers", shown}}));
  }

  Options task_;
  std::string stage_;
  uint64_t seed_;
  bool cut_;
  int64_t frozen_weights_ = 0;
  double tokens_ = 0;  // In a sample, on average.
  Emphasis emphasis_{0, 0};
  Reward reward_;
  ChatModel model_;
  ChatSet set_;
  Blueprint blueprint_;
  ChatCost cost_;
  int64_t micro_batch_;
  std::unique_ptr<FrozenEncoder> frozen_;
  Network network_;
  ChatObjective objective_;
};

}  // namespace

std::unique_ptr<Task> make_post_training(const TaskSetup& setup) { return std::make_unique<PostTraining>(setup); }

std::vector<OptionInfo> post_training_options() { return options_of_stage("sft", false, "none"); }

}  // namespace palmette::language
