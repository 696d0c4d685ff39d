// What `palmette check` runs of a device's collectives. It is a group of one, where they must change nothing. That
// shows that the library loads and takes these calls, and not that two devices reach each other.
#include <ATen/ATen.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "check/check.h"
#include "distributed/comm/process_group.h"
#include "ops/device.h"
#include "ops/device_module.h"

namespace palmette::distributed {
namespace {

bool has_collectives(const std::string& device) {
  const ops::DeviceModule* module = ops::module_of(c10::Device(device));
  return module != nullptr && module->make_backend != nullptr;
}

at::Tensor through_collectives(const at::Tensor& x) {
  constexpr double kTimeout = 60;
  ProcessGroup alone(solo(), kTimeout);
  const auto backend = ops::module_of(x.device())->make_backend(c10::make_intrusive<c10d::HashStore>(), 0, 1, kTimeout);
  const auto collectives = collectives_of(backend, alone, /*owned=*/true);
  collectives->all_reduce(x);
  collectives->broadcast(x);
  collectives->all_gather_into({x});
  // A group of one has no use for the last two, so they go straight to the library.
  Tensors sum = {collectives->reduce_scatter({x})};
  backend->reduce(sum)->wait();
  at::Tensor received = at::zeros_like(x);
  std::vector<int64_t> sizes_in = {x.numel()}, sizes_out = sizes_in;
  backend->alltoall_base(received, sum[0], sizes_in, sizes_out)->wait();
  return received.cpu();
}

std::vector<double> run_collectives(const std::string& device, const fs::path& /*inputs*/, const fs::path& /*output*/) {
  const at::Tensor given = at::arange(1, 1000, at::kDouble);
  const at::Tensor found =
      has_collectives(device) ? through_collectives(ops::upload(given, c10::Device(device))) : given;
  return {found.const_data_ptr<double>(), found.const_data_ptr<double>() + found.numel()};
}

const bool kCollectivesCheckRegistered = check::register_job_check(
    {.name = "collectives, on one rank", .tolerance = 0, .run = run_collectives, .suits = has_collectives});

}  // namespace
}  // namespace palmette::distributed
