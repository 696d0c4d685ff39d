#include "compress/blocks/knapsack.h"

#include <algorithm>
#include <cmath>

#include "ops/parallel.h"

namespace palmette::compress {

Knapsack::Knapsack(std::vector<Item> items) : items_(std::move(items)) {
  constexpr int64_t kUnits = 1 << 16;
  int64_t range = 0;
  for (const Item& item : items_) {
    const auto [least, most] = std::ranges::minmax(item, {}, &Choice::bytes);
    least_bytes_ += least.bytes;
    range += most.bytes - least.bytes;
  }
  unit_ = std::max<int64_t>(1, ops::divide_up(range, kUnits));
  losses_.assign(range / unit_ + items_.size() + 1, 0);
  for (const Item& item : items_) {
    std::vector<double> next(losses_.size(), INFINITY);
    std::vector<uint8_t>& best = best_.emplace_back(losses_.size());
    for (size_t choice = 0; choice < item.size(); ++choice) {
      const int64_t own = units_of(item, choice);
      for (int64_t units = own; units < std::ssize(next); ++units) {
        const double loss = losses_[units - own] + item[choice].loss;
        if (loss < next[units]) std::tie(next[units], best[units]) = std::pair(loss, choice);
      }
    }
    losses_ = std::move(next);
  }
}

int64_t Knapsack::units_of(const Item& item, size_t choice) const {
  return ops::divide_up(item[choice].bytes - std::ranges::min(item, {}, &Choice::bytes).bytes, unit_);
}

std::vector<size_t> Knapsack::chosen_at(int64_t units) const {
  units = std::min(units, std::ssize(losses_) - 1);
  std::vector<size_t> chosen(items_.size());
  for (size_t i = items_.size(); i-- > 0;) {
    chosen[i] = best_[i][units];
    units -= units_of(items_[i], chosen[i]);
  }
  return chosen;
}

std::vector<size_t> Knapsack::within_bytes(int64_t budget) const { return chosen_at((budget - least_bytes_) / unit_); }

std::vector<size_t> Knapsack::within_loss(double most) const {
  return chosen_at(std::ranges::find_if(losses_, [&](double loss) { return loss <= most; }) - losses_.begin());
}

Knapsack::Choice Knapsack::total_of(const std::vector<size_t>& chosen) const {
  Choice total{0, 0};
  for (size_t i = 0; i < items_.size(); ++i) {
    total.bytes += items_[i][chosen[i]].bytes;
    total.loss += items_[i][chosen[i]].loss;
  }
  return total;
}

double lowered_loss(double estimated, double measured, double most, int64_t attempts) {
  return estimated * most / measured * std::pow(0.9, static_cast<double>(attempts));
}

}  // namespace palmette::compress
