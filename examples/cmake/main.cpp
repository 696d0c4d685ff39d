// Prunes one layer to 2:4, and shows how a job reports bad input.
#include <ATen/ops/randn.h>
#include <palmette/core/error.h>
#include <palmette/core/version.h>
#include <palmette/jobs/prune.h>
#include <palmette/prune/layer.h>

#include <iostream>

int main() {
  const at::Tensor weight = at::randn({4, 8}), inputs = at::randn({100, 8});
  const palmette::PrunedLayer layer = palmette::prune_layer(weight, inputs.t().mm(inputs), {.pattern = "2:4"});
  std::cout << "Palmette " << palmette::version() << " kept " << layer.mask.sum().item<int64_t>() << " weights\n";
  try {
    palmette::prune_model({.model = "./nowhere", .output = "pruned"});
  } catch (const palmette::InputError& error) {
    std::cout << error.what() << "\n";
  }
}
