#include "domains/language/rounding/compress_plan.h"

#include <fmt/ranges.h>

#include "compress/rounding/packed_grids.h"
#include "core/text.h"
#include "domains/language/compress/given_texts.h"
#include "domains/language/model/memory_use.h"
#include "domains/language/text/windows.h"
#include "io/option_json.h"

namespace palmette::language {
namespace {

using compress::Grid;

/// In the order of Grid::Home.
constexpr std::array kFormatNames = {"packed", "gguf", "compressed-tensors"};

const char* name_of(Grid::Home home) { return kFormatNames.at(static_cast<size_t>(home)); }

Grid::Home home_of(const CompressOptions& o, const Grid* type) {
  const bool is_file = lower_case(o.output.extension().string()) == ".gguf";
  Grid::Home home = is_file ? Grid::Home::kGguf : Grid::Home::kPacked;
  if (!o.format.empty()) {
    const auto* found = std::ranges::find(kFormatNames, lower_case(o.format));
    require(found != kFormatNames.end(), "unknown --format '{}'. There are {}.", o.format,
            fmt::join(kFormatNames, ", "));
    home = static_cast<Grid::Home>(found - kFormatNames.begin());
  } else if (type != nullptr && !is_file && type->home != Grid::Home::kGguf) {
    home = type->home;
  }
  require(is_file == (home == Grid::Home::kGguf), "--format {} writes a {}, and the output is {}", name_of(home),
          is_file ? "folder" : "file that ends in .gguf", o.output.string());
  if (type == nullptr || type->home == home) return home;
  std::vector<std::string> names;
  for (const Grid& grid : compress::all_grids()) {
    if (grid.home == home) names.push_back(grid.name);
  }
  refuse("--type {} belongs to the format {}, and this output is {}, whose types are {}.{}", type->name,
         name_of(type->home), name_of(home), fmt::join(names, ", "),
         type->home == Grid::Home::kGguf ? " Name the output FILE.gguf, or take one of those." : "");
}

}  // namespace

CompressPlan::CompressPlan(const CompressOptions& o)
    : RoundingRecipe(compress::RoundingChain(o.method, o.settings, o.pattern, o.sparsity), o.settings, o.recover),
      size(parsed_size(o.size, "--size")),
      bits(o.bits),
      max_kl(o.max_kl),
      type(o.type.empty() ? nullptr : &compress::grid_named(o.type)),
      home(home_of(o, type)),
      samples(o.samples),
      held_out(o.held_out.value_or(8)) {
  constexpr int64_t kMostWindows = 100'000;
  require(std::ranges::count(std::array{size.has_value(), bits.has_value(), max_kl.has_value(), type != nullptr},
                             true) == 1,
          "give exactly one of --size, --bits, --max-kl and --type");
  require(bits.value_or(1) > 0 && bits.value_or(1) <= 1e6, "--bits is {}; it must be a positive number",
          bits.value_or(0));
  require(max_kl.value_or(1) > 0, "--max-kl is {}; it must be above 0", max_kl.value_or(0));
  require(samples >= 1 && samples <= kMostWindows, "--samples is {}, outside [1, {}]", samples, kMostWindows);
  require(held_out >= 1 && held_out <= kMostWindows, "--held-out is {}, outside [1, {}]", held_out, kMostWindows);
  require(!o.eval_windows || !o.eval.empty(), "--eval-windows would have no effect without --eval");
  require(!chain.pattern() || (type != nullptr ? type->holds_zeros() : home == Grid::Home::kPacked),
          "pruning needs a budget for a packed folder, or a --type that holds exact zeros: M2 to M6, P8, INT4, INT8, "
          "Q3_K, Q4_0, Q5_0, Q6_K or Q8_0");
  require(!chain.pattern() || chain.pattern()->sparsity > 0, "the sparsity is 0. Leave it out to prune nothing.");
  memory_bytes = memory_bytes_of(o.memory);
}

void CompressPlan::fit_to(const DecoderConfig& config, const CompressOptions& options, at::Device device) {
  scored_window = window = window_length(config, options.window);
  require(samples * window >= 8, "--samples {} of --window {} are too few tokens to measure by. Give at least 8.",
          samples, window);
  require_memory(std::max(2 * activation_bytes(config, window), cache_bytes(config, window)), device,
                 fmt::format("--window {}", window), "Lower it.");
  // A block is held dense and rounded, with five copies of the widest Gram matrix and one for each expert.
  const double widest = std::pow(std::max(config.hidden, config.mixture ? config.mixture->width : config.mlp_width), 2);
  const double experts = config.mixture ? static_cast<double>(config.mixture->experts) : 0;
  require_memory(4 * (3 * static_cast<double>(block_weights(config)) + 5 * widest +
                      experts * (widest + std::pow(config.hidden, 2))),
                 device, "compressing a block", "Take a device with more.");
  const auto slice = static_cast<double>(std::min(LanguageModel::kHeadSlice, config.vocabulary) * config.hidden);
  require_memory(4 * 12 * slice, device, "compressing the output layer", "Take a device with more.");
  require_memory_for_windows(samples, held_out, window);
  // A text keeps to its subject, so many short ones tell more than as many tokens of long ones, even about long texts.
  // A table of positions, though, has rows that only long ones reach.
  constexpr int64_t kShortWindow = 128;
  const bool may_shorten = options.calibration.empty() && !options.window && !config.rotaries.empty();
  if (const int64_t parts = window / kShortWindow; may_shorten && parts > 1) {
    samples *= parts;
    window = kShortWindow;
  }
  if (const std::optional<compress::Pattern>& pattern = chain.pattern()) {
    for (const LinearSpec& spec : linear_specs(config, config.layers - 1))
      pattern->require_fits(spec.name, spec.inputs);
  }
}

std::unique_ptr<ModelFormat> CompressPlan::format_for(io::ModelSource& source, const LanguageModel& model) const {
  return std::array{packed_format, gguf_format, compressed_tensors_format}.at(static_cast<size_t>(home))(source, model);
}

// As in llama.cpp, the output layer keeps six bits under one type, and a matrix that the type does not fit takes the
// next.
std::vector<Grid> CompressPlan::grids_for(const ModelFormat& format, const LanguageModel& model,
                                          const ModelMatrix& matrix) const {
  std::vector<Grid> grids = format.grids_for(matrix);
  const bool is_table = matrix.block == ModelMatrix::kTable;
  if (home == Grid::Home::kPacked && is_table && type == nullptr)
    std::ranges::move(compress::two_tier_grids(matrix.outputs), std::back_inserter(grids));
  if (home == Grid::Home::kPacked && !is_table && (type == nullptr || type->is_masked())) {
    std::vector<Grid> masked = masked_grids(model.weights().view(matrix.stored.name), chain, type);
    if (type != nullptr) return {*std::ranges::find(masked, type->name, &Grid::name)};
    if (chain.pattern()) return masked;
    std::ranges::move(masked, std::back_inserter(grids));
  }
  const auto next = std::ranges::find_if(grids, [&](const Grid& grid) {
    return type != nullptr && &compress::grid_named(grid.name) >= type && (!matrix.is_head() || grid.bits() >= 6) &&
           (is_table || grid.holds_zeros() || !type->holds_zeros());
  });
  require(!chain.pattern() || next != grids.end() || is_table, "{} has {} inputs, and this type needs a multiple of 32",
          matrix.name, matrix.inputs);
  if (type == nullptr || grids.empty()) return grids;
  return {next != grids.end() ? *next : grids.back()};
}

std::optional<int64_t> CompressPlan::most_bytes(int64_t parameters) const {
  return bits ? static_cast<int64_t>(*bits * static_cast<double>(parameters) / 8) : size;
}

io::Json CompressPlan::describe(const CompressOptions& options) const {
  std::vector<Options> resolved;
  for (const std::string& name : active_methods()) resolved.emplace_back(name, options.settings);
  io::Json all = {{"command", "compress"},
                  {"format", name_of(home)},
                  {"method", fmt::to_string(fmt::join(chain.names(), "+"))},
                  {"recover", aim.has_value()},
                  {"options", io::values_of(resolved)},
                  {"samples", samples},
                  {"held_out", held_out},
                  {"window", window},
                  {"seed", options.seed}};
  if (size) all["size"] = *size;
  if (bits) all["bits"] = *bits;
  if (max_kl) all["max_kl"] = *max_kl;
  if (type != nullptr) all["type"] = type->name;
  if (!options.chat_template.empty()) all["template"] = options.chat_template;
  if (const auto& pattern = chain.pattern())
    all.update({{"sparsity", pattern->sparsity}, {"pattern", pattern->name()}});
  return all;
}

}  // namespace palmette::language
