#include <ATen/ops/eye.h>
#include <ATen/ops/randn.h>
#include <palmette/core/error.h>
#include <palmette/core/version.h>
#include <palmette/jobs/evaluate.h>
#include <palmette/jobs/prune.h>
#include <palmette/prune/layer.h>

#include <iostream>

int main() {
  const palmette::PrunedLayer layer = palmette::prune_layer(at::randn({4, 8}), at::eye(8), {.pattern = "2:4"});
  std::cout << "kept " << layer.mask.sum().item<int64_t>() << "\n";
  try {
    palmette::prune_model({.model = "./nowhere", .output = "pruned"});
  } catch (const palmette::InputError& error) {
    std::cout << palmette::version() << ": " << error.what() << "\n";
  }
}
