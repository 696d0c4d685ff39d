// A GGUF file, as llama.cpp names and orders a model's tensors.
#include <ATen/ATen.h>

#include "compress/rounding/ggml_blocks.h"
#include "core/text.h"
#include "domains/language/rounding/gguf_tokenizer.h"
#include "domains/language/rounding/model_format.h"

namespace palmette::language {
namespace {

constexpr uint32_t kGgmlFloat = 0;

std::string architecture_of(const DecoderConfig& c) {
  static const std::map<std::string, std::string> kByFamily = {{"llama", "llama"},     {"mistral", "llama"},
                                                               {"qwen2", "qwen2"},     {"qwen3", "qwen3"},
                                                               {"granite", "granite"}, {"gpt2", "gpt2"}};
  require(
      kByFamily.contains(c.family),
      "a GGUF file is written for Llama, Mistral, Qwen 2, Qwen 3, Granite and GPT-2 without experts, and this model "
      "is {}. Write a folder instead.",
      c.family);
  const bool is_gpt2 = c.family == "gpt2";
  const bool usual_scales = std::ranges::all_of(c.attention_scales, [&](double scale) {
    return c.family == "granite" || std::abs(scale * std::sqrt(c.head_width) - 1) < 1e-6;
  });
  require(usual_scales && c.activation == (is_gpt2 ? ops::Activation::kGeluTanh : ops::Activation::kSilu),
          "llama.cpp runs {} only with its usual activation and scale of attention. Write a folder instead.", c.family);
  return kByFamily.at(c.family);
}

/// llama.cpp's name for each module.
std::map<std::string, std::string> module_names(const DecoderConfig& c) {
  const ModuleNames& n = c.names;
  std::map<std::string, std::string> all = {{n.base + n.tokens, "token_embd"},
                                            {n.base + n.positions, "position_embd"},
                                            {n.base + n.final_norm, "output_norm"},
                                            {n.head, "output"}};
  std::map<std::string, std::string> own = {{n.attention_norm, "attn_norm"},  {n.mlp_norm, "ffn_norm"},
                                            {n.query_norm, "attn_q_norm"},    {n.key_norm, "attn_k_norm"},
                                            {n.attention_out, "attn_output"}, {n.mlp_in.back(), "ffn_up"},
                                            {n.mlp_out, "ffn_down"}};
  own.emplace(n.mlp_in[0], "ffn_gate");
  for (size_t i = 0; i < n.attention_in.size(); ++i)
    own[n.attention_in[i]] = n.attention_in.size() == 1 ? "attn_qkv" : std::array{"attn_q", "attn_k", "attn_v"}.at(i);
  for (int64_t block = 0; block < c.layers; ++block) {
    for (const auto& [name, theirs] : own) all[module_name(c, block, name)] = fmt::format("blk.{}.{}", block, theirs);
  }
  return all;
}

class GgufFormat final : public ModelFormat {
 public:
  GgufFormat(io::ModelSource& source, const LanguageModel& model)
      : model_(model), architecture_(architecture_of(model.config())) {
    start_.set("general.architecture", architecture_);
    start_.set("general.quantized_by", std::string("Palmette"));
    start_.set("general.name", fs::weakly_canonical(source.name()).filename().string());
    start_.set("general.quantization_version", uint32_t{2});
    describe_shape();
    if (!model.config().rotaries.empty()) describe_rotary(io::read_json(source.get("config.json")));
    describe_tokenizer(source, model.config(), start_);
    for (const ModelMatrix& matrix : matrices_of(model)) matrices_.emplace(matrix.name, matrix);
  }

  [[nodiscard]] std::vector<compress::Grid> grids_for(const ModelMatrix& matrix) const override {
    return fitting_grids(compress::Grid::Home::kGguf, matrix.inputs);
  }

  [[nodiscard]] int64_t bytes_of(const ModelMatrix& matrix, const compress::Grid& grid) const override {
    return io::GgufWriter::padded(block_bytes(matrix, grid));
  }

  [[nodiscard]] int64_t other_bytes() const override {
    RoundedStore any("");
    int64_t rounded = 0;
    for (const auto& [name, matrix] : matrices_) {
      if (const auto grids = grids_for(matrix); !grids.empty()) rounded += bytes_of(matrix, any.grids[name] = grids[0]);
    }
    return file_of(any).bytes() - rounded;
  }

  [[nodiscard]] fs::path write(const fs::path& folder, const RoundedStore& store,
                               const EventSink& sink) const override {
    file_of(store).write(folder / "model.gguf", sink);
    return folder / "model.gguf";
  }

 private:
  static int64_t block_bytes(const ModelMatrix& matrix, const compress::Grid& grid) {
    return matrix.outputs * matrix.inputs / grid.span * compress::ggml_type_of(grid).block_bytes;
  }

  void set_size(const char* key, int64_t size) { start_.set(architecture_ + "." + key, static_cast<uint32_t>(size)); }
  void set_factor(const char* key, double factor) { start_.set(architecture_ + "." + key, static_cast<float>(factor)); }

  void describe_shape() {
    const DecoderConfig& c = model_.config();
    set_size("block_count", c.layers);
    // These architectures of llama.cpp have no sliding window, and agree with one only within it.
    set_size("context_length", std::min(c.context, std::ranges::min(c.attention_windows)));
    set_size("embedding_length", c.hidden);
    set_size("feed_forward_length", c.mlp_width);
    set_size("attention.head_count", c.heads);
    set_size("attention.head_count_kv", c.key_heads);
    set_size("attention.key_length", c.head_width);
    set_size("attention.value_length", c.head_width);
    set_factor(c.rms_norm ? "attention.layer_norm_rms_epsilon" : "attention.layer_norm_epsilon", c.norm_epsilon);
    if (architecture_ != "granite") return;
    set_factor("embedding_scale", c.embedding_scale);
    set_factor("residual_scale", c.residual_scale);
    set_factor("logit_scale", 1 / c.logit_scale);
    set_factor("attention.scale", c.attention_scales[0]);
  }

  /// Any stretching of the frequencies goes into a tensor of their divisors.
  void describe_rotary(const io::Json& json) {
    const Rotary& rotary = model_.config().rotaries[0];
    const double base =
        io::value_or(io::member(json, "rope_parameters"), "rope_theta", io::value_or(json, "rope_theta", 1e4));
    const int64_t count = std::ssize(rotary.frequencies);
    at::Tensor divisors =
        at::pow(base, at::arange(count, at::kDouble) / -count).to(at::kFloat) / at::tensor(rotary.frequencies);
    const bool stretched = (divisors - 1).abs().max().item<double>() > 1e-4;
    require(rotary.scale == 1 && 2 * count == model_.config().head_width && (!stretched || turns_neighbours()),
            "this model's scaling of its rotary embeddings is not written to a GGUF file. Write a folder instead.");
    set_factor("rope.freq_base", base);
    set_size("rope.dimension_count", 2 * count);
    if (stretched) start_.add({"rope_freqs.weight", {count}, kGgmlFloat, 4 * count, [divisors] { return divisors; }});
  }

  /// Whether llama.cpp turns neighbouring channels together, where transformers takes one from each half of a head.
  [[nodiscard]] bool turns_neighbours() const { return architecture_ == "llama" || architecture_ == "granite"; }

  [[nodiscard]] at::Tensor row_order(const std::string& module, int64_t rows) const {
    at::Tensor order = at::arange(rows, at::kLong);
    if (!turns_neighbours() || !(module.ends_with(".attn_q") || module.ends_with(".attn_k"))) return order;
    return order.view({-1, 2, model_.config().head_width / 2}).transpose(1, 2).flatten();
  }

  [[nodiscard]] io::GgufWriter file_of(const RoundedStore& store) const {
    io::GgufWriter file = start_;
    const std::map<std::string, std::string> names = module_names(model_.config());
    std::map<uint32_t, int64_t> weights = {{kGgmlFloat, 0}};  // By the type of file that they would make it.
    for (const TensorSpec& spec : tensor_specs(model_.config(), model_.tied())) {
      const size_t dot = spec.name.rfind('.');
      const std::string &module = names.at(spec.name.substr(0, dot)), name = module + spec.name.substr(dot);
      const at::Tensor order = row_order(module, spec.shape[0]);
      if (!store.grids.contains(spec.name)) {
        file.add({name, spec.shape, kGgmlFloat, 4 * c10::multiply_integers(spec.shape),
                  [=, this] { return model_.load(spec.name, spec.transposed).cpu().index_select(0, order); }});
        continue;
      }
      const ModelMatrix& matrix = matrices_.at(spec.name);
      const compress::Grid& grid = store.grids.at(spec.name);
      const compress::GgmlType& type = compress::ggml_type_of(grid);
      if (matrix.block != ModelMatrix::kTable) weights[type.file_type] += matrix.outputs * matrix.inputs;
      file.add({name, spec.shape, type.number, block_bytes(matrix, grid),
                [&, order] { return compress::ggml_blocks(grid, store.read(matrix).rows(order)); }});
    }
    file.set("general.file_type",
             std::ranges::max_element(weights, {}, [](const auto& each) { return each.second; })->first);
    return file;
  }

  const LanguageModel& model_;
  std::string architecture_;
  io::GgufWriter start_;
  std::map<std::string, ModelMatrix> matrices_;
};

}  // namespace

bool is_own_gguf(const fs::path& file) {
  const File opened(file, File::Mode::kRead);
  std::string start(std::min<int64_t>(opened.size(), 160), '\0');
  opened.read(0, start.data(), std::ssize(start));
  const size_t key = start.find("general.quantized_by");
  return start.starts_with("GGUF") && key != std::string::npos && start.find("Palmette", key) != std::string::npos;
}

std::unique_ptr<ModelFormat> gguf_format(io::ModelSource& source, const LanguageModel& model) {
  return std::make_unique<GgufFormat>(source, model);
}

}  // namespace palmette::language
