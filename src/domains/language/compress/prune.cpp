#include "palmette/jobs/prune.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "compress/blocks/prune_verdict.h"
#include "compress/rounding/packed_grids.h"
#include "core/device.h"
#include "core/plain_tensors.h"
#include "core/text.h"
#include "domains/language/compress/block_pruner.h"
#include "domains/language/compress/given_texts.h"
#include "domains/language/compress/model_matrices.h"
#include "domains/language/compress/narrowing.h"
#include "domains/language/compress/packing.h"
#include "domains/language/compress/prune_report.h"
#include "domains/language/inference/generation.h"
#include "domains/language/inference/perplexity.h"
#include "domains/language/text/windows.h"
#include "io/tensors/window_file.h"
#include "ops/device.h"
#include "ops/precision.h"
#include "outputs/workspace.h"
#include "palmette/core/version.h"
#include "tuning/tuning.h"
#include "verbs/verb.h"

namespace palmette {
namespace language {
namespace {

constexpr int kRecordVersion = 1;
constexpr double kSecondsBetweenSaves = 60;  // A GPU may prune a block in less time than saving its activations takes.

/// The steps of one run, from the checked inputs to the published folder.
class PruneRun {
 public:
  PruneRun(const PruneOptions& options, const PrunePlan& plan, const fs::path& output, io::ModelSource& source,
           const LanguageModel& model, GivenTexts texts, const EventSink& sink, Stopwatch clock)
      : options_(options),
        plan_(plan),
        source_(source),
        model_(model),
        texts_(std::move(texts)),
        sink_(sink),
        clock_(clock),
        workspace_(output, identity(), options.force),
        tuning_(workspace_.resumed().is_null()
                    ? tuning::stored_tuning(sink)
                    : tuning::continued_tuning(io::member(workspace_.resumed(), "tuning"), sink)),
        tuned_(tuning::chooser_of(tuning_)),
        pruner_(plan, model, workspace_.folder(), state_, sink) {}

  PruneResult run() {
    if (workspace_.resumed().is_null()) {
      begin();
    } else {
      state_ =
          io::reading(workspace_.folder().string(), [&] { return workspace_.resumed().get<compress::PruneState>(); });
      emit(sink_, Event::Kind::kNote,
           fmt::format("resuming an earlier run after {} of {} blocks", state_.blocks_done, plan_.layers.size()));
      if (!tuning_.is_null() && io::member(workspace_.resumed(), "threads") != at::get_num_threads()) {
        emit(sink_, Event::Kind::kNote,
             "on other threads the tuned kernels may differ, and with them the last bits of the result");
      }
      charge("files");
    }
    prune_blocks();
    return finish();
  }

 private:
  [[nodiscard]] io::Json identity() const {
    return {{"settings", plan_.describe(options_)},
            {"hashes", {{"model", stamp_of(source_, model_.weights())}, {"calibration", texts_.hash()}}}};
  }

  void checkpoint() {
    pruner_.streams().save();
    io::Json state = state_;
    state.update({{"tuning", tuning_}, {"threads", at::get_num_threads()}});
    workspace_.checkpoint(state);
  }

  void charge(const char* stage) { state_.stage_seconds[stage] += clock_.lap(); }

  [[nodiscard]] io::WindowFile token_file(File::Mode mode) const {
    return {File(workspace_.folder() / "tokens.bin", mode), {plan_.windows(), plan_.window}, at::kLong};
  }

  /// The output starts as a copy of the model, in which each block's tensors are then overwritten. So it keeps the
  /// dtypes, shards and names, and a disk that is too small shows now.
  void copy_model() {
    std::vector<fs::path> files = source_.companions();
    files.insert(files.end(), model_.weights().files().begin(), model_.weights().files().end());
    int64_t bytes = 0;
    for (const fs::path& file : files) bytes += static_cast<int64_t>(fs::file_size(file));
    const int64_t final_bytes =
        (plan_.removes_channels() ? bytes : 0) + (options_.pack ? most_packed_bytes(model_, plan_.packed_type) : 0);
    require_space(workspace_.folder(), bytes + final_bytes + pruner_.scratch_bytes(),
                  "the pruned model with its activations");
    Progress progress(sink_, "copying the model", static_cast<double>(bytes));
    for (const fs::path& file : files) copy_contents(file, source_.place_in(workspace_.staged(), file), progress);
  }

  void warn_if_singular() const {
    const Mixture* mixture = model_.config().mixture_in(model_.config().layers - 1);  // An expert sees only its share.
    const int64_t tokens = plan_.samples * plan_.window * (mixture != nullptr ? mixture->chosen : 1) /
                           (mixture != nullptr ? mixture->experts : 1);
    const int64_t widest = std::ranges::max(plan_.specs.back(), {}, &LinearSpec::inputs).inputs;
    if (!plan_.chain.needs_gram() || tokens >= widest) return;
    emit(
        sink_, Event::Kind::kWarning,
        fmt::format("{} calibration tokens for layers of {} inputs make the Gram matrix singular. The run goes on, but "
                    "will overfit; raise --samples or --window.",
                    tokens, widest));
  }

  void begin() {
    warn_if_singular();
    copy_model();
    charge("files");
    const at::Tensor tokens = texts_.calibration.ids.defined() ? texts_.calibration.ids
                                                               : written_windows(model_, plan_.windows(), plan_.window,
                                                                                 plan_.seed, plan_.memory_bytes, sink_);
    const io::WindowFile file = token_file(File::Mode::kReplace);
    file.write(0, tokens);
    file.sync();
    state_.tokens_sha256 = hash_of(tokens);
    pruner_.embed(tokens);
    charge("calibration");
    state_.block_sparsities = pruner_.allocate();
    charge("statistics");
    checkpoint();
  }

  void prune_blocks() {
    const int64_t blocks = std::ssize(plan_.layers);
    Progress progress(sink_, fmt::format("pruning {} blocks", blocks), static_cast<double>(blocks),
                      static_cast<double>(state_.blocks_done));
    int64_t saved = state_.blocks_done;
    Stopwatch since_saved;
    while (state_.blocks_done < blocks) {
      const int64_t index = state_.blocks_done;
      const auto changed =
          pruner_.prune(index, [&](double share) { progress.set(static_cast<double>(index) + 0.999 * share); });
      clock_.lap();  // The pruner has charged its own stages.
      model_.weights().write_into_copy(workspace_.staged(), changed);
      ++state_.blocks_done;
      pruner_.discard_inputs(index, index == saved);
      if (state_.blocks_done == blocks) pruner_.discard_inputs(blocks);
      if (pruner_.streams().are_saved() || since_saved.seconds() > kSecondsBetweenSaves) {
        checkpoint();
        pruner_.discard_inputs(std::exchange(saved, state_.blocks_done));
        since_saved.lap();
      }
      charge("files");
      progress.set(static_cast<double>(state_.blocks_done));
    }
  }

  /// The staged folder, or one made from it, which leaves a stopped run able to go on.
  fs::path final_form() {
    fs::path folder = workspace_.staged();
    if (plan_.removes_channels()) {
      io::ModelSource masked(std::exchange(folder, workspace_.fresh_folder("narrow")), sink_);
      write_narrowed(masked, {masked, at::kCPU}, plan_.pattern.kept_channels(model_.config().mlp_width), folder, sink_);
    }
    if (options_.pack) {
      io::ModelSource unpacked(std::exchange(folder, workspace_.fresh_folder("packed")), sink_);
      write_packed(unpacked, {unpacked, at::kCPU}, folder, plan_.packed_type, sink_);
    }
    charge("files");
    return folder;
  }

  /// Only for an output that can be smaller and faster. Timing holds a whole model, so it needs the memory.
  [[nodiscard]] io::Json size_and_speed(io::ModelSource& written, const LanguageModel& pruned) const {
    if (!options_.pack && !plan_.removes_channels()) return io::Json::object();
    const auto speed = [&](io::ModelSource& source, const LanguageModel& model, const char* activity) -> io::Json {
      if (weight_file_bytes(model.weights()) > available_memory() / 2) return nullptr;
      if (ops::traits_of(model.device()).main_memory) return measure_tokens_per_second(model, sink_, activity);
      return measure_tokens_per_second({source, at::kCPU}, sink_, activity);
    };
    return {{"dense_bytes", weight_file_bytes(model_.weights())},
            {"bytes", weight_file_bytes(pruned.weights())},
            {"dense_tokens_per_second", speed(source_, model_, "timing the dense model")},
            {"tokens_per_second", speed(written, pruned, "timing the pruned model")}};
  }

  /// The perplexity if each matrix of the dense model were only rounded, to the finest type that is no larger than it
  /// is in the packed one. There is none if some matrix is smaller than any type.
  [[nodiscard]] std::optional<double> rounded_perplexity(const LanguageModel& packed, const at::Tensor& windows) const {
    Grids grids;
    for (const ModelMatrix& matrix : matrices_of(model_)) {
      const io::PackedFile::Matrix* own = packed.weights().find_packed(matrix.stored.name);
      for (const compress::Grid& grid : compress::fitting_grids(compress::Grid::Home::kPacked, matrix.inputs)) {
        if (own != nullptr && compress::packed_bytes(grid, matrix.outputs, matrix.inputs) <= own->panels.size().bytes)
          grids[matrix.name] = grid;
      }
      if (!grids.contains(matrix.name)) return std::nullopt;
    }
    LanguageModel plain(source_, model_.device());
    plain.show(texts_.images);
    substitute_plain_rounding(plain, model_, grids);
    return perplexity(plain, windows, sink_, "scoring plain rounding");
  }

  /// The pruned model is scored from the files that were written.
  PruneResult finish() {
    const fs::path folder = final_form();
    const bool own_text = texts_.eval.ids.defined();
    const at::Tensor windows =
        own_text ? texts_.eval.ids : token_file(File::Mode::kRead).read(0).slice(0, plan_.samples);
    io::ModelSource written(folder, sink_);
    LanguageModel pruned(written, model_.device());
    pruned.show(texts_.images);
    PruneResult result{.dense_perplexity = perplexity(model_, windows, sink_, "scoring the dense model"),
                       .perplexity = perplexity(pruned, windows, sink_, "scoring the pruned model")};
    const compress::PruneVerdict verdict = compress::perplexity_verdict(result.dense_perplexity, result.perplexity);
    result.passed = verdict.passed;
    result.verdict = verdict.text;
    io::Json record = size_and_speed(written, pruned);
    if (const auto rounded = options_.pack ? rounded_perplexity(pruned, windows) : std::nullopt) {
      record["rounded_perplexity"] = *rounded;
      if (*rounded < result.perplexity)
        result.verdict += fmt::format(
            " Rounding alone gives {:.2f} at no larger size, so `palmette compress` would be the better choice.",
            *rounded);
    }
    charge("scoring");
    double zeros = 0;
    for (const compress::LayerRecord& layer : state_.layers) zeros += static_cast<double>(layer.zeros);
    result.sparsity = compress::share_of_zeros(state_.layers);
    for (const auto& [stage, seconds] : state_.stage_seconds) result.seconds += seconds;

    const auto or_null = [](const std::string& text) { return text.empty() ? io::Json() : io::Json(text); };
    record.update(
        {{"verdict", result.verdict},
         {"passed", verdict.passed},
         {"format_version", kRecordVersion},
         {"palmette_version", version()},
         {"model",
          {{"name", options_.model}, {"commit", or_null(source_.commit())}, {"parameters", model_.parameters()}}},
         {"settings", plan_.describe(options_)},
         {"calibration",
          {{"file", or_null(options_.calibration)},
           {"text_sha256", or_null(texts_.calibration.sha256)},
           {"tokens_sha256", state_.tokens_sha256},
           {"protocol", "each block sees the pruned blocks before it"}}},
         {"evaluation",
          {{"file", or_null(options_.eval)},
           {"text_sha256", or_null(texts_.eval.sha256)},
           {"windows", windows.size(0)}}},
         {"sparsity", result.sparsity},
         {"model_sparsity", zeros / static_cast<double>(model_.parameters())},
         {"dense_perplexity", result.dense_perplexity},
         {"perplexity", result.perplexity},
         {"seconds", result.seconds},
         {"packed", options_.pack},
         {"weights", or_null(lower_case(options_.weights))},
         {"threads", at::get_num_threads()},
         {"tuning_sha256", io::member(tuning_, "sha256")},
         {"device", options_.device},
         {"recovery_dtype",
          plan_.recovery ? io::Json(c10::getDtypeNames(plan_.recovery_type(model_.device())).first) : io::Json()},
         {"stage_seconds", state_.stage_seconds},
         {"layers", state_.layers},
         {"recovery", state_.recovery}});
    result.record = verbs::json_text(record);
    write_file_atomically(folder / "palmette.json", result.record);
    write_file_atomically(folder / "report.html", prune_report(io::Json::parse(result.record)));
    workspace_.publish(folder);
    if (!verdict.passed) emit(sink_, Event::Kind::kWarning, verdict.text);
    return result;
  }

  const PruneOptions& options_;
  const PrunePlan& plan_;
  io::ModelSource& source_;
  const LanguageModel& model_;
  GivenTexts texts_;
  const EventSink& sink_;
  Stopwatch clock_;
  compress::PruneState state_;
  outputs::Workspace workspace_;
  io::Json tuning_;
  ops::ChooserScope tuned_;
  BlockPruner pruner_;
};

}  // namespace
}  // namespace language

PruneResult prune_model(const PruneOptions& options, const EventSink& sink) {
  const Stopwatch clock;
  const PlainTensors plain;
  const ops::FullPrecision precision;
  // Checks come in order of cost, so that the weights are fetched only for a run that can go ahead.
  language::PrunePlan plan(options);
  const CurrentDevice current(options.device);
  const at::Device device = current.device;
  outputs::checked_output(options.output, {options.model, options.calibration, options.eval}, options.force);
  io::ModelSource source(options.model, sink);
  const language::DecoderConfig config = language::read_config(source);
  const fs::path output =
      outputs::checked_output(options.output, {source.folder(), options.calibration, options.eval}, options.force);
  plan.fit_to(config, options);
  plan.require_fits(config, options, device);
  language::GivenTexts texts =
      language::read_texts(language::TextOptions::of(options), plan.windows(), plan.window, source, config, sink);
  if (texts.chats) outputs::require_apart(options.output, texts.chats->image_files());
  language::LanguageModel model(source, device, sink);
  require(model.weights().packed() == nullptr, "{} is packed. Unpack it before pruning it further.", options.model);
  const ops::ChooserScope rules(nullptr);  // Until the run knows which cost model is its own.
  if (texts.chats) model.show(texts.images = texts.chats->embeddings(model, sink));
  return language::PruneRun(options, plan, output, source, model, std::move(texts), sink, clock).run();
}

}  // namespace palmette
