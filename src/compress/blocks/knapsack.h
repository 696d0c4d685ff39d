// The multiple-choice knapsack: each item takes one of its choices, for the least loss within a number of bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace palmette::compress {

/// The bytes of a budget such as "90MB", or nothing for an empty text. An error calls it by its `name`.
std::optional<int64_t> parsed_size(const std::string& text, std::string_view name);

class Knapsack {
 public:
  struct Choice {
    int64_t bytes;
    double loss;
  };
  using Item = std::vector<Choice>;

  /// Solves it for every budget at once, by dynamic programming. Sizes are rounded up to a 65536th of their range, so
  /// a result may leave that much unused for each item.
  explicit Knapsack(std::vector<Item> items);

  [[nodiscard]] int64_t least_bytes() const { return least_bytes_; }
  /// Each item's choice. The budget must be at least least_bytes().
  [[nodiscard]] std::vector<size_t> within_bytes(int64_t budget) const;
  /// The smallest choices with at most this loss, or else those with the least loss.
  [[nodiscard]] std::vector<size_t> within_loss(double most) const;
  [[nodiscard]] Choice total_of(const std::vector<size_t>& chosen) const;

 private:
  [[nodiscard]] int64_t units_of(const Item& item, size_t choice) const;
  [[nodiscard]] std::vector<size_t> chosen_at(int64_t units) const;

  std::vector<Item> items_;
  int64_t least_bytes_ = 0, unit_ = 1;
  std::vector<double> losses_;              // The least, for each number of units.
  std::vector<std::vector<uint8_t>> best_;  // For each item and number of units, given the items before it.
};

}  // namespace palmette::compress
