// Caches with a choice of eviction policy. None is safe to share between threads without a lock.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "palmette/core/methods.h"

namespace palmette {
namespace caching {
class Policy;
}

inline constexpr double kNeverAgain = std::numeric_limits<double>::infinity();

struct CacheOptions {
  int64_t capacity = 0;  ///< In the unit of the sizes.
  std::string policy = "learned";
  Settings settings;  ///< Such as {{"learned.tolerance", "0.1"}}.
  uint64_t seed = 0;
  /// Advises follower-robust: returns the ids that a good cache would hold after the current request. If it is empty,
  /// the advice is what blind-oracle would hold.
  std::function<std::vector<uint64_t>()> advisor;
};

struct CacheRequest {
  uint64_t id = 0;
  int64_t size = 1;               ///< An object keeps the size with which it came in.
  double next_use = kNeverAgain;  ///< For the policies that take predictions. Only the order matters.
};

/// Decides which objects stay, for a caller that stores them itself. Bad input throws InputError.
class CacheIndex {
 public:
  explicit CacheIndex(const CacheOptions& options);
  CacheIndex(CacheIndex&& other) noexcept;
  CacheIndex& operator=(CacheIndex&& other) noexcept;
  ~CacheIndex();

  /// Requests an object, and returns whether it is a hit. On a miss the object comes in, unless it is larger than the
  /// capacity.
  bool request(const CacheRequest& request);
  /// The ids that the last request pushed out.
  [[nodiscard]] const std::vector<uint64_t>& evicted() const;
  void erase(uint64_t id);

  [[nodiscard]] int64_t capacity() const;
  [[nodiscard]] int64_t used() const;
  /// The predictions that follower-robust has asked for.
  [[nodiscard]] int64_t queries() const;

 private:
  std::unique_ptr<caching::Policy> policy_;
};

/// A cache of values by key. A key's id is its hash, and of two keys with one hash only the later stays.
template <class Key, class Value, class Hash = std::hash<Key>>
class Cache {
 public:
  explicit Cache(const CacheOptions& options) : index_(options) {}

  /// Returns the key's value, or null if it is absent, and counts as a use. The pointer is valid until the next put or
  /// erase.
  Value* get(const Key& key, double next_use = kNeverAgain) {
    const auto found = items_.find(Hash()(key));
    if (found == items_.end() || !(found->second.key == key)) return nullptr;
    index_.request({found->first, found->second.size, next_use});
    return &found->second.value;
  }

  /// Looks a key up as get does, without counting a use.
  [[nodiscard]] const Value* peek(const Key& key) const {
    const auto found = items_.find(Hash()(key));
    return found != items_.end() && found->second.key == key ? &found->second.value : nullptr;
  }

  /// Stores a value in place of any earlier one, and counts as a use. Returns false if it is larger than the capacity.
  bool put(Key key, Value value, int64_t size = 1, double next_use = kNeverAgain) {
    const uint64_t id = Hash()(key);
    if (const auto old = items_.find(id); old != items_.end() && size > 0 && old->second.size != size) drop(id);
    index_.request({id, size, next_use});
    for (const uint64_t gone : index_.evicted()) items_.erase(gone);
    if (size > index_.capacity()) return false;
    items_.insert_or_assign(id, Item{std::move(key), std::move(value), size});
    return true;
  }

  void erase(const Key& key) {
    if (peek(key) != nullptr) drop(Hash()(key));
  }

  [[nodiscard]] size_t size() const { return items_.size(); }
  [[nodiscard]] const CacheIndex& index() const { return index_; }

 private:
  struct Item {
    Key key;
    Value value;
    int64_t size;
  };

  void drop(uint64_t id) {
    index_.erase(id);
    items_.erase(id);
  }

  CacheIndex index_;
  std::unordered_map<uint64_t, Item> items_;
};

}  // namespace palmette
