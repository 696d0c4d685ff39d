#include "domains/language/inference/prefix_cache.h"

#include <ATen/ATen.h>

#include "core/device.h"
#include "io/sha256.h"

namespace palmette::language {
namespace {

std::vector<at::Tensor> stored_run(const Sequences& store, int64_t first, int64_t tokens) {
  std::vector<at::Tensor> parts;
  for (const auto* layers : {&store.keys, &store.values}) {
    for (const at::Tensor& layer : *layers) parts.push_back(layer.narrow(2, first, tokens));
  }
  return parts;
}

}  // namespace

PrefixCache::Names PrefixCache::names_of(std::span<const int64_t> prompt) {
  Names names;
  for (int64_t end = kBlock; end < std::ssize(prompt); end += kBlock) {
    const std::string tokens(reinterpret_cast<const char*>(&prompt[end - kBlock]), kBlock * sizeof(int64_t));
    names.push_back(io::sha256((names.empty() ? "" : names.back()) + tokens));
  }
  return names;
}

int64_t PrefixCache::known(const Names& names) const {
  if (!blocks_) return 0;
  return std::ranges::find(names, nullptr, [&](const std::string& name) { return blocks_->peek(name); }) -
         names.begin();
}

int64_t PrefixCache::restore(const Names& names, const Sequences& store, int64_t first) const {
  const int64_t count = known(names);
  for (int64_t i = 0; i < count; ++i)
    at::_foreach_copy_(stored_run(store, first + i * kBlock, kBlock), blocks_->peek(names[i])->unbind());
  return count * kBlock;
}

void PrefixCache::keep(const Names& names, const Sequences& store, int64_t first) {
  if (!blocks_) {
    const int64_t usual = std::clamp<int64_t>(available_memory(store.keys[0].device()) / 8, 1, 500'000'000);
    blocks_ = std::make_unique<Blocks>(CacheOptions{.capacity = bytes_.value_or(usual), .policy = policy_});
  }
  // A block is of no use without those before it, so they are used last.
  for (int64_t i = std::ssize(names) - 1; i >= 0; --i) {
    if (blocks_->get(names[i]) != nullptr) continue;
    const at::Tensor block = at::stack(stored_run(store, first + i * kBlock, kBlock));
    blocks_->put(names[i], block, static_cast<int64_t>(block.nbytes()));
  }
}

}  // namespace palmette::language
