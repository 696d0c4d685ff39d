#include "domains/language/compress/narrowing.h"

#include <ATen/ATen.h>

#include "io/tensors/safetensors_writer.h"

namespace palmette::language {
namespace {

struct Cut {
  int64_t dim;
  at::Tensor kept;
};

std::map<std::string, Cut> cuts_of(const LanguageModel& model, int64_t width) {
  const DecoderConfig& c = model.config();
  const int64_t output_dim = c.transposed ? 1 : 0;
  std::map<std::string, Cut> cuts;
  for (int64_t block = 0; block < c.layers; ++block) {
    const auto name = [&](const std::string& part) { return model.stored_name(module_name(c, block, part)); };
    const at::Tensor read = model.weights().view(name(c.names.mlp_out + ".weight")).ne(0).any(output_dim);
    TORCH_CHECK(read.sum().item<int64_t>() <= width, "block ", block, " reads more channels than are kept");
    const at::Tensor kept =
        std::get<0>(read.argsort(/*stable=*/true, 0, /*descending=*/true).narrow(0, 0, width).sort());
    cuts[name(c.names.mlp_out + ".weight")] = {1 - output_dim, kept};
    for (const std::string& layer : c.names.mlp_in) {
      cuts[name(layer + ".weight")] = {output_dim, c.joins_gate_and_up ? at::cat({kept, kept + c.mlp_width}) : kept};
      if (c.mlp_bias) cuts[name(layer + ".bias")] = {0, kept};
    }
  }
  return cuts;
}

}  // namespace

void write_narrowed(io::ModelSource& source, const LanguageModel& model, int64_t width, const fs::path& folder,
                    const EventSink& sink) {
  const io::Weights& weights = model.weights();
  const std::map<std::string, Cut> cuts = cuts_of(model, width);
  Progress progress(sink, "removing the channels", static_cast<double>(cuts.size()));
  std::map<std::string, int64_t> removed;  // By the names of an index's totals.
  for (const File& shard : weights.shards()) {
    const std::string header = io::read_safetensors_header(shard);
    const io::TensorTable table = io::read_safetensors_table(shard);
    io::SafetensorsWriter writer(folder / shard.path().filename(), std::ssize(header) + 32 * std::ssize(table));
    for (const auto& [name, entry] : io::widest_first(table)) {
      const auto cut = cuts.find(name);
      if (cut == cuts.end()) {
        writer.add_copy(name, shard, entry);
        continue;
      }
      const at::Tensor narrow = weights.view(name).index_select(cut->second.dim, cut->second.kept);
      writer.add(name, narrow);
      removed["total_size"] += entry.bytes - static_cast<int64_t>(narrow.nbytes());
      removed["total_parameters"] += c10::multiply_integers(entry.shape) - narrow.numel();
      progress.advance();
    }
    writer.finish(io::member(io::parse_json(header, shard.path().string()), "__metadata__"));
  }
  Progress unreported(nullptr, "", 1);
  for (const fs::path& file : source.companions()) copy_contents(file, source.place_in(folder, file), unreported);
  io::Json config = io::read_json(source.get("config.json"));
  (model.config().vision ? config["text_config"] : config)[model.config().mlp_width_key] = width;
  write_file_atomically(folder / "config.json", io::to_text(config));
  if (weights.files().size() == weights.shards().size()) return;
  io::Json index = io::read_json(weights.files().back());
  for (const auto& [key, amount] : removed) {
    const io::Json& total = io::member(io::member(index, "metadata"), key);
    if (total.is_number_unsigned()) index["metadata"][key] = total.get<int64_t>() - amount;
  }
  write_file_atomically(folder / weights.files().back().filename(), io::to_text(index));
}

}  // namespace palmette::language
