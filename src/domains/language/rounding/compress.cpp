#include "palmette/jobs/compress.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "core/device.h"
#include "core/plain_tensors.h"
#include "domains/language/compress/given_texts.h"
#include "domains/language/compress/packing.h"
#include "domains/language/inference/generation.h"
#include "domains/language/rounding/compress_report.h"
#include "domains/language/rounding/judging.h"
#include "domains/language/rounding/model_rounder.h"
#include "io/tensors/window_file.h"
#include "ops/choice.h"
#include "ops/precision.h"
#include "outputs/workspace.h"
#include "palmette/core/version.h"
#include "report/html.h"
#include "verbs/verb.h"

namespace palmette {
namespace language {
namespace {

/// What a run has found so far. It is the checkpoint.
struct CompressState {
  Allocation::Losses losses;
  Allocation::Choices choices;
  int64_t blocks_done = -1;  ///< It is -1 until the tables are rounded.
  int64_t attempts = 1;      ///< Under --max-kl, a model that exceeds it is made again.
  std::map<std::string, double> stage_seconds;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CompressState, losses, choices, blocks_done, attempts, stage_seconds)

/// A folder, or a GGUF file with its report beside it.
struct CompressOutput {
  CompressOutput(const CompressOptions& o, const CompressPlan& plan, const fs::path& model) {
    const std::vector<fs::path> inputs = {model, o.calibration, o.eval};
    if (!plan.writes_a_file()) {
      path = outputs::checked_output(o.output, inputs, o.force);
      return;
    }
    file.emplace(o.output, "GGUF file", inputs, o.force, is_own_gguf);
    report.emplace(report_path(o.output), "report", inputs, o.force, report::is_page);
    path = outputs::resolved(o.output);
  }

  fs::path path;
  std::optional<outputs::OutputFile> file, report;
};

/// The steps of one run, from the checked inputs to the published model.
class CompressRun {
 public:
  CompressRun(const CompressOptions& options, const CompressPlan& plan, const CompressOutput& output,
              io::ModelSource& source, const LanguageModel& model, GivenTexts texts, const EventSink& sink,
              Stopwatch clock)
      : options_(options),
        plan_(plan),
        output_(output),
        source_(source),
        model_(model),
        texts_(std::move(texts)),
        sink_(sink),
        clock_(clock),
        format_(plan.format_for(source, model)),
        allocation_(plan, *format_, model),
        mix_(source, model.config(), options.chat_template),
        workspace_(output.path,
                   {{"settings", plan.describe(options)},
                    {"hashes", {{"model", stamp_of(source, model.weights())}, {"calibration", texts_.hash()}}}},
                   options.force),
        rounder_(plan, model, allocation_, workspace_.folder(), sink) {}

  CompressResult run() {
    if (workspace_.resumed().is_null()) {
      begin();
    } else {
      state_ = io::reading(workspace_.folder().string(), [&] { return workspace_.resumed().get<CompressState>(); });
      emit(sink_, Event::Kind::kNote,
           fmt::format("resuming an earlier run after {} of {} blocks", std::max<int64_t>(state_.blocks_done, 0),
                       model_.config().layers));
    }
    for (const std::vector<JudgedText> texts = judged_texts();;) {
      round_model();
      const fs::path folder = workspace_.fresh_folder("packed"), file = format_->write(folder, rounder_.store(), sink_);
      TORCH_CHECK(std::cmp_equal(fs::file_size(file), allocation_.file_bytes(state_.choices)),
                  "the file is not of the size that was planned");
      charge("files");
      const LanguageModel rounded = plan_.home == compress::Grid::Home::kPacked ? model_in(folder) : rounded_model();
      const std::vector<Divergence> found = judge(rounded, model_, texts, sink_, "scoring");
      charge("scoring");
      if (found.back().kl <= plan_.max_kl.value_or(INFINITY)) return finish(file, rounded, texts, found);
      choose_again(found.back().kl);
    }
  }

 private:
  static constexpr int64_t kJudgedOpenings = 8;

  void charge(const char* stage) { state_.stage_seconds[stage] += clock_.lap(); }
  [[nodiscard]] bool writes_its_text() const { return !texts_.calibration.ids.defined(); }
  [[nodiscard]] std::vector<Opening> judged_openings() const {
    return mix_.to_judge(writes_its_text() ? plan_.held_out : kJudgedOpenings);
  }
  [[nodiscard]] int64_t judged_length() const { return std::min<int64_t>(plan_.scored_window, 256); }

  [[nodiscard]] io::WindowFile token_file(File::Mode mode) const {
    return {File(workspace_.folder() / "tokens.bin", mode), {plan_.samples, plan_.window}, at::kLong};
  }
  [[nodiscard]] io::WindowFile judged_file(File::Mode mode) const {
    return {
        File(workspace_.folder() / "judged.bin", mode), {std::ssize(judged_openings()), judged_length()}, at::kLong};
  }

  /// Has the model write the windows that no file gives, and returns those to calibrate on.
  at::Tensor write_texts() {
    const auto written = [&](const std::vector<Opening>& openings, int64_t length, uint64_t seed) {
      std::vector<TokenIds> ids(openings.size());
      std::ranges::transform(openings, ids.begin(), &Opening::ids);
      return written_windows(model_, std::ssize(ids), length, seed, plan_.memory_bytes, sink_, ids);
    };
    at::Tensor tokens = writes_its_text() ? written(mix_.to_calibrate(plan_.samples), plan_.window, options_.seed)
                                          : texts_.calibration.ids.slice(0, 0, plan_.samples);
    const auto save = [](const io::WindowFile& file, const at::Tensor& windows) {
      file.write(0, windows.contiguous());
      file.sync();
    };
    save(token_file(File::Mode::kReplace), tokens);
    save(judged_file(File::Mode::kReplace), written(judged_openings(), judged_length(), ~options_.seed));
    return tokens;
  }

  /// --eval decides if it is given, and otherwise the kind of text that was fitted.
  [[nodiscard]] std::vector<JudgedText> judged_texts() const {
    const bool has_eval = texts_.eval.ids.defined();
    std::vector<JudgedText> all;
    if (has_eval) all.push_back({"eval", continuations_of(texts_.eval.ids), true});
    if (!writes_its_text())
      all.push_back({"held out", continuations_of(texts_.calibration.ids.slice(0, plan_.samples)), !has_eval});
    const std::vector<Continuation> written = continuations_of(judged_file(File::Mode::kRead).read(0));
    for (size_t i = 0; const Opening& opening : judged_openings()) {
      if (std::ranges::count(all, opening.kind, &JudgedText::kind) == 0)
        all.push_back({opening.kind, {}, !has_eval && writes_its_text()});
      std::ranges::find(all, opening.kind, &JudgedText::kind)->sequences.push_back(written[i++]);
    }
    return all;
  }

  void begin() {
    require_space(workspace_.folder(), rounder_.scratch_bytes() + format_->other_bytes() + model_.parameters(),
                  "the compressed model with its activations");
    const at::Tensor tokens = write_texts();
    charge("calibration");
    state_.losses = rounder_.measure(tokens, options_.seed);
    state_.choices = allocation_.choose(state_.losses, plan_.max_kl.value_or(0));
    charge("allocation");
    checkpoint();
  }

  void choose_again(double kl) {
    const double most = plan_.max_kl.value_or(0), estimated = Allocation::loss_of(state_.losses, state_.choices);
    const Allocation::Choices next =
        allocation_.choose(state_.losses, compress::lowered_loss(estimated, kl, most, state_.attempts++));
    if (next == state_.choices) {
      workspace_.discard();
      throw RunError(
          fmt::format("the finest types of this format give a KL divergence of {:.3g}, and --max-kl is {}", kl, most));
    }
    emit(sink_, Event::Kind::kNote,
         fmt::format("the KL divergence is {:.3g}, over --max-kl, so the model is made again with more bits", kl));
    std::tie(state_.choices, state_.blocks_done) = std::pair(next, -1);
    checkpoint();
  }

  [[nodiscard]] LanguageModel model_in(const fs::path& folder, std::optional<at::Device> device = {}) const {
    io::ModelSource source(folder, sink_);
    LanguageModel model(source, device.value_or(model_.device()));
    if (model.weights().packed() == nullptr) model.tie_equal_tables();
    if (!device) model.show(texts_.images);
    return model;
  }

  [[nodiscard]] LanguageModel rounded_model() const {
    LanguageModel model = model_in(source_.folder());
    for (const ModelMatrix& matrix : allocation_.matrices()) substitute_rounded(model, matrix, rounder_.store());
    return model;
  }

  void round_model() {
    rounder_.choose(state_.choices);
    if (state_.blocks_done < 0) {
      rounder_.round_tables();
      rounder_.embed(token_file(File::Mode::kRead).read(0), rounded_model());
      state_.blocks_done = 0;
      charge("tables");
      checkpoint();
    }
    const int64_t blocks = model_.config().layers;
    Progress progress(sink_, fmt::format("rounding {} blocks", blocks), static_cast<double>(blocks),
                      static_cast<double>(state_.blocks_done));
    while (state_.blocks_done < blocks) {
      const int64_t index = state_.blocks_done++;
      rounder_.round(index, [&](double share) { progress.set(static_cast<double>(index) + 0.999 * share); });
      charge("blocks");
      checkpoint();
      rounder_.discard_inputs(index);
      progress.set(static_cast<double>(state_.blocks_done));
    }
  }

  void checkpoint() {
    rounder_.streams().save();
    workspace_.checkpoint(state_);
  }

  [[nodiscard]] io::Json layer_records() const {
    io::Json all = io::Json::array();
    for (const ModelMatrix& matrix : allocation_.matrices()) {
      const compress::Grid& grid = rounder_.store().grids.at(matrix.name);
      all.push_back({{"name", matrix.name},
                     {"kind", matrix.kind},
                     {"block", matrix.block},
                     {"type", grid.name},
                     {"masked", grid.sparsity},
                     {"leading", grid.leading},
                     {"weights", matrix.outputs * matrix.inputs},
                     {"bytes", format_->bytes_of(matrix, grid)},
                     {"estimated_kl", state_.losses.at(matrix.name).at(state_.choices.at(matrix.name))}});
    }
    return all;
  }

  [[nodiscard]] io::Json answer_records(const LanguageModel& rounded) const {
    const std::vector<Opening> openings = mix_.to_show();
    const std::vector<std::string> before = answers_of(source_, model_, openings, plan_.memory_bytes / 2, sink_),
                                   after = answers_of(source_, rounded, openings, plan_.memory_bytes / 2, sink_);
    io::Json all = io::Json::array();
    for (size_t i = 0; i < openings.size(); ++i)
      all.push_back(
          {{"kind", openings[i].kind}, {"prompt", openings[i].text}, {"dense", before[i]}, {"compressed", after[i]}});
    return all;
  }

  /// Of decoding on the CPU, for a format that Palmette runs. Timing holds a whole model, so it needs the memory.
  [[nodiscard]] io::Json speed_of(const fs::path& folder) const {
    if (plan_.home != compress::Grid::Home::kPacked) return nullptr;
    const LanguageModel model = model_in(folder, at::kCPU);
    return weight_file_bytes(model.weights()) <= plan_.memory_bytes
               ? io::Json(measure_tokens_per_second(model, sink_, "timing"))
               : io::Json();
  }

  CompressResult finish(const fs::path& file, const LanguageModel& rounded, const std::vector<JudgedText>& texts,
                        const std::vector<Divergence>& found) {
    LanguageModel plain = model_in(source_.folder());
    substitute_plain_rounding(plain, model_, rounder_.store().grids);
    const std::vector<Divergence> baseline = judge(plain, model_, texts, sink_, "scoring plain rounding");
    const auto figures = [&](size_t i) -> io::Json {
      return {{"kl", found[i].kl},
              {"same_top_token", found[i].same_top_token},
              {"perplexity", std::exp(found[i].loss)},
              {"dense_perplexity", std::exp(found[i].reference_loss)},
              {"plain_kl", baseline[i].kl},
              {"plain_same_top_token", baseline[i].same_top_token},
              {"tokens", found[i].tokens}};
    };
    CompressResult result{.bytes = static_cast<int64_t>(fs::file_size(file)), .kl = found.back().kl};
    result.bits_per_weight = 8 * static_cast<double>(result.bytes) / static_cast<double>(model_.parameters());
    std::tie(result.passed, result.verdict) = divergence_verdict(found.back());
    for (size_t i = 0; i < texts.size(); ++i) {
      if (found[i].kl <= std::max(1.2 * baseline[i].kl, 0.01)) continue;
      result.verdict += fmt::format(
          " On the {} text it is worse than plain rounding, so calibrate on more and more varied text.", texts[i].kind);
      break;
    }
    const auto or_null = [](const std::string& text) { return text.empty() ? io::Json() : io::Json(text); };
    io::Json record = figures(texts.size());
    for (size_t i = 0; i < texts.size(); ++i)
      record["texts"].emplace_back(figures(i)).update({{"kind", texts[i].kind}, {"decides", texts[i].decides}});
    record.update(
        {{"verdict", result.verdict},
         {"passed", result.passed},
         {"format_version", 1},
         {"palmette_version", version()},
         {"model",
          {{"name", options_.model}, {"commit", or_null(source_.commit())}, {"parameters", model_.parameters()}}},
         {"settings", plan_.describe(options_)},
         {"calibration",
          {{"file", or_null(options_.calibration)}, {"text_sha256", or_null(texts_.calibration.sha256)}}},
         {"evaluation", {{"file", or_null(options_.eval)}, {"text_sha256", or_null(texts_.eval.sha256)}}},
         {"bytes", result.bytes},
         {"dense_bytes", weight_file_bytes(model_.weights())},
         {"bits_per_weight", result.bits_per_weight},
         {"tokens_per_second", speed_of(file.parent_path())},
         {"dense_tokens_per_second", speed_of(source_.folder())},
         {"answers", answer_records(rounded)},
         {"layers", layer_records()},
         {"attempts", state_.attempts},
         {"threads", at::get_num_threads()},
         {"device", options_.device}});
    charge("scoring");
    double seconds = 0;
    for (const auto& [stage, own] : state_.stage_seconds) seconds += own;
    record.update({{"seconds", seconds}, {"stage_seconds", state_.stage_seconds}});
    result.record = verbs::json_text(record);
    publish(file, result.record);
    if (!result.passed) emit(sink_, Event::Kind::kWarning, result.verdict);
    return result;
  }

  void publish(const fs::path& file, const std::string& record) {
    const std::string page = compress_report(io::Json::parse(record));
    if (output_.file && output_.report) {
      output_.report->write(page);
      output_.file->take(file);
      return workspace_.discard();
    }
    write_file_atomically(file.parent_path() / "palmette.json", record);
    write_file_atomically(file.parent_path() / "report.html", page);
    workspace_.publish(file.parent_path());
  }

  const CompressOptions& options_;
  const CompressPlan& plan_;
  const CompressOutput& output_;
  io::ModelSource& source_;
  const LanguageModel& model_;
  GivenTexts texts_;
  const EventSink& sink_;
  Stopwatch clock_;
  std::unique_ptr<ModelFormat> format_;
  Allocation allocation_;
  TextMix mix_;
  outputs::Workspace workspace_;
  ModelRounder rounder_;
  CompressState state_;
};

}  // namespace
}  // namespace language

CompressResult compress_model(const CompressOptions& options, const EventSink& sink) {
  const Stopwatch clock;
  const PlainTensors plain;
  const ops::FullPrecision precision;
  const ops::ChooserScope rules(nullptr);  // So that a run resumes to the same bits, however the machine is tuned.
  // Checks come in order of cost, so that the weights are fetched only for a run that can go ahead.
  language::CompressPlan plan(options);
  const CurrentDevice current(options.device);
  std::ignore = language::CompressOutput(options, plan, options.model);
  io::ModelSource source(options.model, sink);
  const language::DecoderConfig config = language::read_config(source);
  const language::CompressOutput output(options, plan, source.folder());
  plan.fit_to(config, options, current.device);
  language::TextOptions given = language::TextOptions::of(options);
  if (options.calibration.empty())
    given.chat_template.clear();  // It is then for the conversations that the model writes.
  language::GivenTexts texts =
      language::read_texts(given, plan.samples + plan.held_out, plan.scored_window, source, config, sink);
  if (texts.chats) outputs::require_apart(options.output, texts.chats->image_files());
  if (!plan.writes_a_file()) source.companions();  // A folder needs them at the end.
  language::LanguageModel model(source, current.device, sink);
  require(model.weights().packed() == nullptr,
          "{} is packed. Compress the model that it was made from, or unpack it first.", options.model);
  model.tie_equal_tables();
  if (texts.chats) model.show(texts.images = texts.chats->embeddings(model, sink));
  return language::CompressRun(options, plan, output, source, model, std::move(texts), sink, clock).run();
}

}  // namespace palmette
