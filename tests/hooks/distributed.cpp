// Collectives that no Python class calls, and a device's own for torch.distributed.
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "distributed/comm/process_group.h"
#include "hooks/hooks.h"
#include "ops/device_module.h"

namespace palmette::hooks {

void bind_collectives(py::module_& module) {
  using namespace distributed;
  module.def(
      "all_to_all",
      [](std::shared_ptr<Transport> transport, const c10::intrusive_ptr<c10d::Backend>& backend, const Tensors& to,
         const Tensors& from) {
        ProcessGroup group(std::move(transport), 60);
        group.use_device(at::kCPU, [&](ProcessGroup& own) { return collectives_of(backend, own, /*owned=*/false); });
        group.all_to_all(to, from);
        return group.is_connected();
      },
      WithoutGil());
  module.def("backend_of", [](at::Device device, const c10::intrusive_ptr<c10d::Store>& store, int rank, int size) {
    return ops::module_of(device)->make_backend(store, rank, size, 60);
  });
}

}  // namespace palmette::hooks
