#include "palmette/jobs/pack.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "core/plain_tensors.h"
#include "core/text.h"
#include "domains/language/compress/packing.h"
#include "io/hub/model_files.h"
#include "outputs/provenance.h"
#include "outputs/workspace.h"

namespace palmette {
namespace language {

std::vector<std::string> copy_other_files(io::ModelSource& source, const io::Weights& weights, const fs::path& folder,
                                          const EventSink& sink) {
  source.companions();  // Fetches them.
  Progress unreported(nullptr, "", 1);
  const bool trained_here = outputs::is_run(source.folder());
  std::vector<std::string> left_out;
  for (fs::recursive_directory_iterator entry(source.folder()), end; entry != end; ++entry) {
    const fs::path name = entry->path().lexically_relative(source.folder());
    if (name == "additional_chat_templates" || std::ranges::count(weights.shards(), entry->path(), &File::path) > 0)
      continue;
    entry.disable_recursion_pending();
    const bool own = io::is_companion_file(name) || name == "model.safetensors.index.json" ||
                     (io::is_model_document(name) && !(trained_here && outputs::is_run_file(name)));
    if (own && entry->is_regular_file()) {
      fs::create_directories((folder / name).parent_path());
      copy_contents(*entry, folder / name, unreported);
    } else {
      left_out.push_back(name);
    }
  }
  std::ranges::sort(left_out);
  if (!left_out.empty()) emit(sink, Event::Kind::kNote, fmt::format("left out: {}", fmt::join(left_out, ", ")));
  return left_out;
}

std::vector<std::string> unread_masks(const LanguageModel& model) {
  std::vector<std::string> names;
  if (model.weights().files().size() > 1) return names;  // An index would still list them.
  for (int64_t i = 0; model.config().family == "gpt2" && i < model.config().layers; ++i) {
    const std::string name = model.stored_name(module_name(model.config(), i, "attn.bias"));
    if (model.weights().contains(name)) names.push_back(name);
  }
  return names;
}

int64_t weight_file_bytes(const io::Weights& weights) {
  int64_t bytes = 0;
  for (const File& shard : weights.shards()) bytes += shard.size();
  return bytes;
}

/// A sparse matrix takes no more than a dense one, but for its padding.
int64_t most_packed_bytes(const LanguageModel& model, std::optional<at::ScalarType> type) {
  int64_t bytes = weight_file_bytes(model.weights());
  if (!type) return bytes;
  for (const io::MatrixName& matrix : model.matrices()) {
    const int64_t count = c10::multiply_integers(model.weights().shape(matrix.name));
    bytes +=
        count * static_cast<int64_t>(at::elementSize(*type)) + count / 16 - model.weights().stored_bytes(matrix.name);
  }
  return bytes;
}

PackResult write_packed(io::ModelSource& source, const LanguageModel& model, const fs::path& folder,
                        std::optional<at::ScalarType> type, const EventSink& sink) {
  const io::Weights& weights = model.weights();
  const std::vector<io::MatrixName> matrices = model.matrices();
  PackResult result{.input_bytes = weight_file_bytes(weights)};
  result.exact =
      std::ranges::all_of(matrices, [&](const io::MatrixName& m) { return !type || weights.dtype(m.name) == type; });
  require_space(folder, most_packed_bytes(model, type), "the packed model");
  result.left_out = copy_other_files(source, weights, folder, sink);

  const std::vector<ops::PanelMatrix::Size> sizes =
      io::write_packed_file(folder / io::kPackedFileName, weights.shards(), matrices, type,
                            result.exact ? std::vector<std::string>() : unread_masks(model), sink);
  for (size_t i = 0; i < matrices.size(); ++i) {
    result.layers.push_back({.name = matrices[i].name,
                             .weights = c10::multiply_integers(weights.shape(matrices[i].name)),
                             .stored = sizes[i].stored,
                             .original_bytes = weights.stored_bytes(matrices[i].name),
                             .bytes = sizes[i].bytes});
  }
  result.bytes = static_cast<int64_t>(fs::file_size(folder / io::kPackedFileName));
  return result;
}

}  // namespace language

PackResult pack_model(const PackOptions& options, const EventSink& sink) {
  const Stopwatch clock;
  const PlainTensors plain;
  const std::optional<at::ScalarType> type = ops::weight_type(options.weights);
  outputs::checked_output(options.output, {options.model}, options.force);
  io::ModelSource source(options.model, sink);
  const fs::path output = outputs::checked_output(options.output, {source.folder()}, options.force);
  const language::LanguageModel model(source, at::kCPU, sink);
  require(model.weights().packed() == nullptr, "{} is already packed. To change its type, unpack it first.",
          options.model);
  outputs::Workspace workspace(output, {{"settings", {{"command", "pack"}}}}, options.force);
  PackResult result = language::write_packed(source, model, workspace.staged(), type, sink);
  workspace.publish(workspace.staged());
  result.seconds = clock.seconds();
  return result;
}

PackResult unpack_model(const UnpackOptions& options, const EventSink& sink) {
  const Stopwatch clock;
  const PlainTensors plain;
  // An unpacked folder may bear no mark of Palmette, so its files are judged at the end, beside the new ones.
  if (!options.force) outputs::checked_output(options.output, {options.model}, false);
  io::ModelSource source(options.model, sink);
  const fs::path output = outputs::located_folder(options.output, {source.folder()});
  outputs::require_no_run(output);
  require(source.has(io::kPackedFileName), "{} is not a packed model: it has no {}", options.model,
          io::kPackedFileName);
  const language::LanguageModel model(source, at::kCPU, sink);
  const io::Weights& weights = model.weights();
  const io::PackedFile* packed = weights.packed();
  require(packed != nullptr, "{} holds model.safetensors beside {}. Move one of them.", options.model,
          io::kPackedFileName);
  PackResult result{.input_bytes = language::weight_file_bytes(weights), .exact = packed->converted_to().empty()};
  for (const io::PackedFile::Original& original : packed->originals()) result.bytes += original.bytes;
  outputs::Workspace workspace(output, {{"settings", {{"command", "unpack"}}}}, options.force);
  require_space(workspace.folder(), result.bytes, "the unpacked model");
  if (!result.exact) {
    emit(sink, Event::Kind::kNote,
         fmt::format("the matrices get their original type back, with the values that they had in {}",
                     packed->converted_to()));
  }
  result.left_out = language::copy_other_files(source, weights, workspace.staged(), sink);
  packed->restore(weights.shards()[0], workspace.staged(), sink);
  workspace.publish(workspace.staged());
  result.seconds = clock.seconds();
  return result;
}

}  // namespace palmette
