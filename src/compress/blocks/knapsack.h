// The multiple-choice knapsack: each item takes one of its choices, for the least loss within a number of bytes.
#pragma once

#include <cstdint>
#include <vector>

namespace palmette::compress {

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

/// The loss to aim at next, when choices with an `estimated` loss have a `measured` divergence above the `most`. It is
/// lower by the factor that was found, and by a little more for each of the attempts so far.
double lowered_loss(double estimated, double measured, double most, int64_t attempts);

}  // namespace palmette::compress
