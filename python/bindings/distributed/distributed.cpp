#include "bindings/distributed/distributed.h"

#include <c10/util/ScopeExit.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "bindings/parameters.h"
#include "core/plain_tensors.h"
#include "core/progress.h"
#include "core/require.h"
#include "distributed/sync/presets.h"
#include "distributed/sync/stepwise.h"

namespace py = pybind11;

namespace palmette {
namespace {

using namespace distributed;

/// A transport over a torch.distributed back end for the CPU.
class BackendTransport final : public Transport {
 public:
  BackendTransport(c10::intrusive_ptr<c10d::Backend> backend, int first_tag)
      : backend_(std::move(backend)), first_tag_(first_tag) {}

  [[nodiscard]] int rank() const override { return backend_->getRank(); }
  [[nodiscard]] int size() const override { return backend_->getSize(); }

  void exchange(int tag, std::span<const Message> out, std::span<const Message> in, double seconds) override {
    const Stopwatch clock;
    std::vector<std::pair<int, c10::intrusive_ptr<c10d::Work>>> open;
    int peer = 0;
    try {
      for (const bool receives : {true, false}) {  // Gloo's send waits for the receive.
        for (const Message& message : receives ? in : out) {
          Tensors one = {message.bytes};
          peer = message.peer;
          open.emplace_back(peer, receives ? backend_->recv(one, peer, first_tag_ + tag)
                                           : backend_->send(one, peer, first_tag_ + tag));
        }
      }
      for (const auto& [other, work] : open) {
        peer = other;
        work->wait(
            std::chrono::milliseconds(std::max<int64_t>(1, std::llround(1e3 * (seconds - clock.seconds()) + 1))));
      }
    } catch (const std::exception&) {
      clock.seconds() >= seconds ? throw_silent({peer}, seconds) : throw_lost(peer);
    }
  }

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
  int first_tag_;
};

using ScopedState = std::map<std::string, std::tuple<at::Tensor, std::string, std::optional<int64_t>>>;

/// A codec on the buckets of torch's DistributedDataParallel.
class BucketCodec {
 public:
  BucketCodec(BoundGroup& bound, const Named& named, uint64_t seed)
      : group_(bound.group), compressor_(bound.options(), parameters_of(named), seed) {
    const Options& o = bound.options();
    require(o.text("sync") == "every-step" && !o.flag("sign") && o.integer("shard") == 0,
            "a hook only sends gradients. For {} or shards, wrap the optimizer in DistributedOptimizer.",
            o.text("method"));
    o.forbid("bucket_mb", "DistributedDataParallel makes the buckets");
    align(group_, o, parameters_of(named));
  }

  /// Averages a bucket over the ranks. A step that a gradient scaler will skip leaves the state as it was.
  void average(const at::Tensor& buffer, const Tensors& gradients, const std::vector<size_t>& which, bool last) {
    const PlainTensors plain;
    compressor_.exact() ? group_.all_reduce(buffer) : compressor_.sum(group_, gradients, which);
    buffer.div_(group_.size());
    if (compressor_.exact()) return;
    sums_.push_back(buffer.sum(at::kFloat));
    if (last)
      at::stack(std::exchange(sums_, {})).isfinite().all().item<bool>() ? compressor_.commit() : compressor_.discard();
  }

  [[nodiscard]] NamedState state() const { return compressor_.state(); }

 private:
  ProcessGroup& group_;
  Compressor compressor_;
  Tensors sums_;  // Of the step's buckets, which are read together.
};

/// A worker that calls back into the user's optimizer and loop.
struct PythonWorker final : Worker {
  LossSum gradient(const BatchShare& batch) override {
    if (exhausted) return {};
    if (!evaluate) return {0, 1};
    const auto parts = static_cast<double>(batch.share.parts);
    return {0, evaluate(batch.step, static_cast<double>(batch.share.first) / parts,
                        static_cast<double>(batch.share.end) / parts)};
  }

  int64_t train(const BatchShare& batch) override {
    if (exhausted || !solves) return Worker::train(batch);
    step_optimizer();
    count({0, 1});
    if (!at::stack(at::_foreach_norm(trained)).isfinite().all().item<bool>()) fault = "the step";
    return 1;
  }

  void update(int64_t /*step*/) override { step_optimizer(); }
  [[nodiscard]] double rate(int64_t /*step*/) const override { return present_rate; }
  [[nodiscard]] std::vector<NamedState> slots() override { return optimizer_slots(); }

  std::function<int64_t(int64_t, double, double)> evaluate;
  std::function<void()> step_optimizer;
  std::function<std::vector<NamedState>()> optimizer_slots;
  double present_rate = 1;
  bool solves = false;  ///< `step_optimizer` evaluates the loss itself.
};

/// A sync policy that the user's loop drives one step at a time.
struct BoundSync {
  BoundSync(BoundGroup& bound, const Named& named, const std::string& optimizer, std::vector<double> costs,
            std::vector<std::vector<size_t>> blocks, double clip, uint64_t seed)
      : loop({bound.group, bound.options(), parameters_of(named), std::move(costs), std::move(blocks), seed}) {
    require_optimizer_fits(bound.options(), optimizer, true);
    for (const ParameterShard& shard : loop.sync().parameter_shards()) worker.trained.push_back(shard.parameter.value);
    worker.clip = clip;
  }

  /// Steps, finishes, saves or loads. The callbacks last for one call, so that no cycle keeps the model alive.
  void run(const std::string& what, const PythonWorker& given) {
    const PlainTensors plain;
    PythonWorker active = given;
    static_cast<Worker&>(active) = worker;
    const auto keep = c10::make_scope_exit([&] { static_cast<Worker&>(worker) = active; });
    if (what == "step") return loop.step(active);
    what == "finish" ? loop.finish(active) : loop.settle(active, what == "load");
  }

  [[nodiscard]] ScopedState state() const {
    static constexpr std::array kScopes = {"replicated", "shard", "private"};
    ScopedState all;
    for (const auto& [name, held] : loop.state())
      all[name] = {held.tensor, kScopes.at(static_cast<size_t>(held.scope)), held.first_row};
    return all;
  }

  Stepwise loop;
  PythonWorker worker;
};

void bind_sync(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<PythonWorker>(module, "Worker")
      .def(py::init())
      .def_readwrite("evaluate", &PythonWorker::evaluate)
      .def_readwrite("update", &PythonWorker::step_optimizer)
      .def_readwrite("slots", &PythonWorker::optimizer_slots)
      .def_readwrite("rate", &PythonWorker::present_rate)
      .def_readwrite("solves", &PythonWorker::solves);
  py::class_<BoundSync>(module, "Sync")
      .def(py::init<BoundGroup&, const Named&, const std::string&, std::vector<double>,
                    std::vector<std::vector<size_t>>, double, uint64_t>(),
           py::keep_alive<1, 2>(), without_gil)
      .def("run", &BoundSync::run, without_gil)
      .def("state", &BoundSync::state)
      .def("steps", [](const BoundSync& self) { return self.loop.steps(); })
      .def("norm", [](const BoundSync& self) { return self.worker.norm; })
      .def("parameter_shards",
           [](const BoundSync& self) {
             std::vector<std::tuple<size_t, at::Tensor, std::optional<int64_t>>> all;
             for (const auto& [own, origin, first_row] : self.loop.sync().parameter_shards())
               all.emplace_back(origin, own.value, first_row);
             return all;
           })
      .def("shares_optimizer",
           [](const BoundSync& self) { return self.loop.sync().optimizer_scope() != StateTensor::Scope::kPrivate; })
      .def(
          "announce", [](BoundSync& self, const std::string& what) { self.loop.announce(what); }, without_gil)
      .def(
          "enter", [](BoundSync& self, size_t block) { self.loop.sync().enter(block, {}); }, without_gil)
      .def("begin_pass", [](BoundSync& self, double rate) { self.loop.sync().begin_pass(true, rate); })
      .def(
          "discard_passes", [](BoundSync& self) { self.loop.sync().discard_passes(); }, without_gil)
      .def(
          "gradient_ready", [](BoundSync& self, size_t parameter) { self.loop.sync().gradient_ready(parameter); },
          without_gil)
      .def(
          "end_pass", [](BoundSync& self) { self.loop.sync().end_pass(); }, without_gil)
      .def("make_whole", [](BoundSync& self, bool whole) { self.loop.sync().make_whole(whole); }, without_gil);
}

}  // namespace

void bind_distributed(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  const py::class_<Transport, std::shared_ptr<Transport>> transport(module, "Transport");
  module.def("solo", solo);
  module.def("transport_of",
             [](const c10::intrusive_ptr<c10d::Backend>& backend, int first_tag) -> std::shared_ptr<Transport> {
               return std::make_shared<BackendTransport>(backend, first_tag);
             });
  py::class_<BoundGroup>(module, "ProcessGroup")
      .def(py::init<std::shared_ptr<Transport>, const Settings&>(), without_gil)
      .def("options", [](const BoundGroup& self) { return self.options().values(); })
      .def("rank", [](const BoundGroup& self) { return self.group.rank(); })
      .def("size", [](const BoundGroup& self) { return self.group.size(); })
      .def(
          "require_same",
          [](BoundGroup& self, const std::string& text) { self.group.require_same(text, "their arguments"); },
          without_gil)
      .def("use_device",
           [](BoundGroup& self, at::Device device, const std::optional<c10::intrusive_ptr<c10d::Backend>>& backend) {
             if (!backend) return self.group.use_device(device, nullptr);
             self.group.use_device(
                 device, [own = *backend](ProcessGroup& group) { return collectives_of(own, group, /*owned=*/false); });
           })
      .def("is_connected", [](const BoundGroup& self) { return self.group.is_connected(); })
      .def("bytes_sent", [](const BoundGroup& self) { return self.group.bytes_sent(); })
      .def(
          "make_equal", [](BoundGroup& self, const Tensors& tensors) { self.group.make_equal(tensors); }, without_gil)
      .def("all_gather", [](BoundGroup& self, const std::string& bytes) {
        const std::vector<std::string> all = (py::gil_scoped_release(), self.group.all_gather(bytes));
        return std::vector<py::bytes>(all.begin(), all.end());
      });
  py::class_<BucketCodec>(module, "BucketCodec")
      .def(py::init<BoundGroup&, const Named&, uint64_t>(), py::keep_alive<1, 2>(), without_gil)
      .def("average", &BucketCodec::average, without_gil)
      .def("state", &BucketCodec::state);
  bind_sync(module);
}

}  // namespace palmette
