// The simulated device's graphs and collectives, and its entry points.
#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "backend/cuda/kernels.h"
#include "ops/device_module.h"
#include "simulated/memory.h"
#include "simulated/simulated.h"

namespace palmette::simulated {
namespace {

/// The launches of a capture, which read and write the memory that they did then.
struct RecordedGraph final : ops::Graph {
  void replay() override {
    TORCH_CHECK(std::ranges::none_of(borrowed, &std::weak_ptr<bool>::expired),
                "a graph uses memory that has been freed");
    count(kLaunches);
    count(kReplays);
    const c10::NoGradGuard no_grad;
    for (const std::function<void()>& launch : launches) launch();
  }

  std::vector<std::function<void()>> launches;
  std::vector<c10::Storage> pool;
  std::vector<std::weak_ptr<bool>> borrowed;
  int64_t peak = 0;               // Of the device's memory during the capture.
  std::optional<Memory> scratch;  // What it has freed stays reserved for the replays.
};

std::atomic<RecordedGraph*> capturing = nullptr;

std::unique_ptr<ops::Graph> capture(c10::Device device, const std::function<void()>& work) {
  wait_for_device("a capture");
  auto graph = std::make_unique<RecordedGraph>();
  capturing = graph.get();
  const auto end = c10::make_scope_exit([] { capturing = nullptr; });
  work();
  capturing = nullptr;
  const auto freed = static_cast<size_t>(std::max<int64_t>(0, graph->peak - used_bytes(device.index())));
  graph->scratch.emplace(c10::Storage({}, freed, c10::DataPtr()), device.index());
  return graph;
}

/// Collectives that pass the tensors through the store. Like NCCL, it takes only contiguous tensors of the device.
class StoreBackend final : public c10d::Backend {
 public:
  StoreBackend(c10::intrusive_ptr<c10d::Store> store, int rank, int size)
      : Backend(rank, size), store_(std::move(store)) {}

  // NOLINTNEXTLINE(readability-const-return-type): as torch declares it.
  [[nodiscard]] const std::string getBackendName() const override { return "store"; }

  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& x,
                                           const c10d::AllreduceOptions& /*options*/) override {
    return finished(x[0], gathered(x[0]).sum(0));
  }

  c10::intrusive_ptr<c10d::Work> reduce(std::vector<at::Tensor>& x, const c10d::ReduceOptions& /*options*/) override {
    return allreduce(x, {});
  }

  c10::intrusive_ptr<c10d::Work> broadcast(std::vector<at::Tensor>& x, const c10d::BroadcastOptions& options) override {
    return finished(x[0], gathered(x[0])[options.rootRank]);
  }

  c10::intrusive_ptr<c10d::Work> _allgather_base(at::Tensor& all, at::Tensor& own,
                                                 const c10d::AllgatherOptions& /*options*/) override {
    return finished(all, gathered(own));
  }

  c10::intrusive_ptr<c10d::Work> _reduce_scatter_base(at::Tensor& own, at::Tensor& all,
                                                      const c10d::ReduceScatterOptions& /*options*/) override {
    return finished(own, gathered(all).sum(0).view({size_, -1})[rank_]);
  }

  c10::intrusive_ptr<c10d::Work> alltoall_base(at::Tensor& in, at::Tensor& out, std::vector<int64_t>& received,
                                               std::vector<int64_t>& sent,
                                               const c10d::AllToAllOptions& /*options*/) override {
    const std::vector<at::Tensor> outs = stand_in(out).split_with_sizes(sent),
                                  ins = stand_in(in).split_with_sizes(received);
    const int64_t round = rounds_++;
    for (int rank = 0; rank < size_; ++rank) put(c10::str(round, "/", rank_, "/", rank), outs[rank]);
    for (int rank = 0; rank < size_; ++rank) take(c10::str(round, "/", rank, "/", rank_), ins[rank]);
    return finished(in, stand_in(in));
  }

 private:
  struct Finished final : c10d::Work {
    bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
  };

  at::Tensor gathered(const at::Tensor& x) {
    TORCH_CHECK(x.is_privateuseone() && x.is_contiguous(), "the device's library does not take this tensor");
    const at::Tensor own = stand_in(x), all = at::empty({size_, x.numel()}, own.options());
    const int64_t round = rounds_++;
    put(c10::str(round, "/", rank_), own);
    for (int rank = 0; rank < size_; ++rank) take(c10::str(round, "/", rank), all[rank]);
    return all;
  }

  void put(const std::string& key, const at::Tensor& x) {
    const auto* bytes = static_cast<const uint8_t*>(x.const_data_ptr());
    store_->set(key, std::vector(bytes, bytes + x.nbytes()));
  }

  void take(const std::string& key, const at::Tensor& x) {
    const std::vector<uint8_t> bytes = store_->get(key);
    TORCH_CHECK(bytes.size() == x.nbytes(), "the ranks are in different collectives");
    std::ranges::copy(bytes, static_cast<uint8_t*>(x.data_ptr()));
  }

  static c10::intrusive_ptr<c10d::Work> finished(const at::Tensor& target, const at::Tensor& values) {
    stand_in(target).copy_(values.reshape(target.sizes()));
    count(kCollectives);
    return c10::make_intrusive<Finished>();
  }

  c10::intrusive_ptr<c10d::Store> store_;
  int64_t rounds_ = 0;
};

c10::intrusive_ptr<c10d::Backend> make_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                               double /*timeout*/) {
  return c10::make_intrusive<StoreBackend>(store, rank, size);
}

}  // namespace

void launched(int device, const std::function<void()>& again) {
  count(kLaunches);
  count(device == 0 ? kOnFirstDevice : kOnSecondDevice);
  if (RecordedGraph* graph = capturing) graph->launches.push_back(again);
}

bool note_allocation(const c10::Storage& host, int device) {
  RecordedGraph* graph = capturing;
  if (graph == nullptr) return false;
  graph->pool.push_back(host);
  graph->peak = std::max(graph->peak, used_bytes(device) + static_cast<int64_t>(host.nbytes()));
  return true;
}

bool note_use(const Memory& memory) {
  RecordedGraph* graph = capturing;
  if (graph != nullptr && !*memory.is_graphs) graph->borrowed.emplace_back(memory.is_graphs);
  return graph != nullptr;
}

void wait_for_device(const std::string& reason) {
  TORCH_CHECK(capturing == nullptr, "a graph cannot hold ", reason, ", which waits for the device");
  count(kWaits);
  finish_downloads();
}

}  // namespace palmette::simulated

extern "C" const palmette::ops::DeviceModule palmette_device_simulated_module = {
    palmette::gpu::kernels, palmette::simulated::capture, [](c10::Device device) { return device.str(); },
    [](c10::Device) { return true; }, palmette::simulated::make_backend};
