#include "bindings/compress/network.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/events.h"
#include "compress/blocks/prune_network.h"
#include "compress/blocks/prune_verdict.h"
#include "compress/blocks/round_network.h"
#include "core/device.h"
#include "core/plain_tensors.h"
#include "core/require.h"
#include "ops/nn/attention.h"
#include "ops/nn/layers.h"
#include "ops/nn/patches.h"
#include "ops/parallel.h"

namespace py = pybind11;

namespace palmette {
namespace {

using compress::CalibratedBlock;
using Sizes = const std::vector<int64_t>&;

/// A block's layers and the observer of their inputs, which Python calls while it runs the block.
struct Layers {
  [[nodiscard]] at::Tensor multiply(size_t layer, const at::Tensor& x, const std::optional<at::Tensor>& bias) const {
    const nn::Linear& linear = working->at(layer);
    std::vector<int64_t> shape = x.sizes().vec();
    shape.back() = linear.weight().size(0);
    return linear.with_bias(rows_of(x), bias ? placed(*bias) : at::Tensor())
        .view(shape)
        .to(x.scalar_type())
        .to(x.device());
  }

  /// In float32, on the working layers' device.
  [[nodiscard]] at::Tensor placed(const at::Tensor& x) const {
    return x.to(working->at(0).weight().device()).to(at::kFloat);
  }
  [[nodiscard]] at::Tensor rows_of(const at::Tensor& x) const { return placed(x).reshape({-1, x.size(-1)}); }

  std::shared_ptr<compress::WorkingLayers> working;
  CalibratedBlock::Observer observer;
};

/// Causal attention on tensors [batch, heads, positions, width], if the kernel takes them.
std::optional<at::Tensor> causal_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                           std::optional<double> scale) {
  const auto fits = [&](const at::Tensor& x) {
    return ops::is_cpu_float(x) && x.dim() == 4 && x.numel() > 0 && x.stride(3) == 1 && x.size(0) == q.size(0) &&
           x.size(2) == q.size(2) && x.size(3) == q.size(3) && q.size(1) % x.size(1) == 0;
  };
  if (!fits(q) || !fits(k) || !fits(v) || k.size(1) != v.size(1)) return std::nullopt;
  return ops::attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2),
                        scale.value_or(1 / std::sqrt(q.size(3))), q.size(2))
      .transpose(1, 2);
}

/// A block that Python runs, through an object of palmette._compress.replay which the caller keeps alive.
class PythonBlock : public CalibratedBlock {
 public:
  PythonBlock(py::handle runner, int64_t depth, std::shared_ptr<compress::WorkingLayers> working, bool with_dense)
      : runner_(runner), layers_(std::make_shared<Layers>(Layers{std::move(working)})) {
    std::tie(samples, held_out, recoverable, normalised) =
        call<std::tuple<int64_t, int64_t, bool, bool>>("open", depth, layers_, with_dense);
  }

  void observe(Stream stream, int64_t window, const std::set<size_t>& inputs, const Observer& observer) override {
    layers_->observer = observer;
    call<void>("observe", stream == Stream::kDense, window, inputs);
  }

  void advance(Stream stream, const std::function<void()>& tick) override {
    for (int64_t window = 0; window < windows(); ++window) {
      call<void>("advance", stream == Stream::kDense, window);
      tick();
    }
  }

  at::Tensor output(int64_t window) override { return layers_->placed(call<at::Tensor>("output", window)); }
  at::Tensor target(int64_t window) override { return layers_->placed(call<at::Tensor>("target", window)); }

  void train_in(at::ScalarType type) override {
    for (nn::Linear& linear : *layers_->working) linear.train_in(type);
  }

 private:
  template <class Result, class... Arguments>
  Result call(const char* method, const Arguments&... arguments) {
    const py::gil_scoped_acquire gil;
    return runner_.attr(method)(arguments...).template cast<Result>();
  }

  py::handle runner_;
  std::shared_ptr<Layers> layers_;
};

using LayerParts = std::tuple<std::string, at::Tensor, std::optional<at::Tensor>, size_t, bool, bool,
                              std::shared_ptr<compress::Observations>>;

using Blocks = const std::vector<std::vector<LayerParts>>&;

compress::ForeignNetwork network_of(Blocks blocks, py::handle runner, py::handle review, const std::string& device) {
  compress::ForeignNetwork network{
      .open =
          [runner](int64_t index, std::shared_ptr<compress::WorkingLayers> working, bool with_dense) {
            return std::make_shared<PythonBlock>(runner, index, std::move(working), with_dense);
          },
      .review =
          [review] {
            const py::gil_scoped_acquire gil;
            review();
          }};
  if (!device.empty()) network.device = usable_device(device);
  for (const std::vector<LayerParts>& block : blocks) {
    std::vector<compress::NetworkLayer>& layers = network.blocks.emplace_back();
    for (const auto& [name, weight, bias, input, feeds_attention, routed, seen] : block)
      layers.push_back({name, weight, bias.value_or(at::Tensor()), input, feeds_attention, routed, seen});
  }
  return network;
}

std::string prune_network_json(const PruneOptions& options, Blocks blocks, py::handle runner, py::handle review,
                               py::handle listener, const std::string& device) {
  return io::to_text(compress::prune_network(network_of(blocks, runner, review, device), compress::PruneRecipe(options),
                                             python_sink(listener)));
}

/// The checked options of palmette.compress.
struct Rounding {
  Rounding(const std::string& size, std::optional<double> bits, std::optional<double> max_kl, const std::string& type,
           const std::string& method, std::optional<bool> recover, const Settings& settings)
      : budget(size, bits, max_kl, type), recipe(compress::RoundingChain(method, settings), settings, recover) {
    require(!recipe.chain.pattern(), "'{}' prunes. Call palmette.prune for that.", method);
  }

  compress::NetworkBudget budget;
  compress::RoundingRecipe recipe;
};

/// One in every `step` of the rows that ops::for_each_patch gives.
at::Tensor sampled_patches(const at::Tensor& x, Sizes kernel, Sizes stride, Sizes dilation, int64_t step) {
  std::vector<at::Tensor> parts;
  int64_t passed = 0;
  ops::for_each_patch(x, kernel, stride, dilation, [&](const at::Tensor& rows) {
    parts.push_back(rows.slice(0, (step - passed % step) % step, std::nullopt, step).clone());
    passed += rows.size(0);
  });
  return at::cat(parts);
}

void bind_rounding(py::module_& module) {
  using compress::Observations;
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<Observations, std::shared_ptr<Observations>>(module, "Observations")
      .def(py::init())
      .def("add", [](Observations& self, const at::Tensor& x, const at::Tensor& gradient) {
        self.inputs.push_back(x);
        self.add_gradient(gradient);
      });
  py::class_<compress::RoundedLayer>(module, "RoundedLayer")
      .def_readonly("type", &compress::RoundedLayer::type)
      .def_property_readonly("matrix", [](const compress::RoundedLayer& self) { return self.matrix; });
  py::class_<Rounding>(module, "Rounding")
      .def(py::init<const std::string&, std::optional<double>, std::optional<double>, const std::string&,
                    const std::string&, std::optional<bool>, const Settings&>())
      .def("shrinks", [](const Rounding& self, const at::Tensor& weight) { return self.budget.shrinks(weight); })
      .def(
          "run",
          [](const Rounding& self, Blocks blocks, py::handle runner, py::handle review, py::handle listener,
             const std::string& device, double positions, py::handle divergence) {
            const auto measure = [divergence] {
              const py::gil_scoped_acquire gil;
              return divergence().cast<double>();
            };
            return compress::round_network(network_of(blocks, runner, review, device), self.recipe, self.budget,
                                           {positions, measure}, python_sink(listener));
          },
          without_gil);
  module.def("sampled_patches", sampled_patches, without_gil);
  module.def("summed_divergence", compress::summed_divergence, without_gil);
  module.def("probing_gradient", compress::probing_gradient, without_gil);
}

void check_recipe(const PruneOptions& options) {
  const compress::PruneRecipe recipe(options);
  require(!recipe.removes_channels(), "the pattern 'channels' changes a model's config, so only prune_model takes it");
}

}  // namespace

void bind_network(py::module_& module) {
  py::class_<PruneOptions>(module, "PruneOptions")
      .def(py::init())
      .def_readwrite("sparsity", &PruneOptions::sparsity)
      .def_readwrite("pattern", &PruneOptions::pattern)
      .def_readwrite("method", &PruneOptions::method)
      .def_readwrite("recover", &PruneOptions::recover)
      .def_readwrite("allocation", &PruneOptions::allocation)
      .def_readwrite("include", &PruneOptions::include)
      .def_readwrite("skip", &PruneOptions::skip)
      .def_readwrite("settings", &PruneOptions::settings)
      .def_readwrite("seed", &PruneOptions::seed);
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<Layers, std::shared_ptr<Layers>>(module, "Layers")
      .def("multiply", &Layers::multiply, without_gil)
      .def("weight", [](const Layers& self, size_t layer) { return self.working->at(layer).weight(); })
      .def("bias", [](const Layers& self, size_t layer) { return self.working->at(layer).bias(); })
      .def(
          "see",
          [](const Layers& self, size_t input, const at::Tensor& x) {
            const PlainTensors plain;
            self.observer(input, self.rows_of(x));
          },
          without_gil)
      .def(
          "see_patches",
          [](const Layers& self, size_t input, const at::Tensor& x, Sizes kernel, Sizes stride, Sizes dilation) {
            const PlainTensors plain;
            ops::for_each_patch(self.placed(x), kernel, stride, dilation,
                                [&](const at::Tensor& rows) { self.observer(input, rows); });
          },
          without_gil);
  module.def("causal_attention", causal_attention, without_gil);
  module.def(
      "tanh_gelu", [](const at::Tensor& x) { return ops::activate(x.clone(), ops::Activation::kGeluTanh); },
      without_gil);
  py::class_<compress::PruneVerdict>(module, "Verdict")
      .def_readonly("passed", &compress::PruneVerdict::passed)
      .def_readonly("text", &compress::PruneVerdict::text);
  module.def("perplexity_verdict", compress::perplexity_verdict);
  module.def("output_verdict", compress::output_verdict);
  module.def("check_recipe", check_recipe);
  module.def("chosen_layers", compress::chosen_layers);
  module.def("prune_network", prune_network_json, without_gil);
  bind_rounding(module);
}

}  // namespace palmette
