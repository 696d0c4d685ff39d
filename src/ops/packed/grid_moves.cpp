// With c = G (w - q), a move of the entry j by d changes the loss by d^2 G_jj - 2 d c_j. A pair of moves adds
// 2 d_j d_k G_jk to the sum of their changes.
#include "ops/packed/grid_moves.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <span>

#include "ops/parallel.h"

namespace palmette::ops {
namespace {

/// The search of one row.
class RowMoves {
 public:
  RowMoves(const GridMoves& search, const float* diagonal, int64_t row, uint8_t* codes, float* correlations)
      : size_(search.gram.size(0)),
        group_(size_ / search.scales.size(1)),
        gram_(search.gram.const_data_ptr<float>()),
        diagonal_(diagonal),
        levels_(search.levels.const_data_ptr<float>(), search.levels.numel()),
        scales_(search.scales.const_data_ptr<float>() + row * search.scales.size(1)),
        kept_(search.kept.defined() ? search.kept.const_data_ptr<bool>() + row * size_ : nullptr),
        codes_(codes + row * size_),
        c_(correlations + row * size_),
        up_(size_),
        down_(size_),
        changes_(size_) {
    for (int64_t j = 0; j < size_; ++j) find_steps(j);
  }

  /// Takes the moves and pairs that gain among the entries that are nearest to gaining. Returns whether any did.
  bool improve() {
    for (int64_t j = 0; j < size_; ++j) {
      const float c = c_[j], up = up_[j], down = down_[j], step = c > 0 ? up : down;
      changes_[j] = step == 0 ? INFINITY : step * (step * diagonal_[j] - 2 * c);
    }
    std::vector<int64_t> near;  // The cheapest of each run, which spares a sort.
    const int64_t run = std::max<int64_t>(1, size_ / kCandidates);
    for (int64_t first = 0; first < size_; first += run)
      near.push_back(std::min_element(&changes_[first], changes_.data() + std::min(size_, first + run)) -
                     changes_.data());
    bool moved = false;
    for (const int64_t j : near) {
      if (const float step = step_of(j); step != 0 && change_of(j, step) < -kLeast * step * step * diagonal_[j]) {
        move(j, step);
        moved = true;
      }
    }
    for (size_t a = 0; a < near.size(); ++a) moved |= move_pair(near[a], std::span(near).subspan(a + 1));
    return moved;
  }

 private:
  static constexpr int64_t kCandidates = 48;
  static constexpr float kLeast = 1e-3F;  // A smaller gain may be rounding.

  void find_steps(int64_t j) {
    const float scale = kept_ == nullptr || kept_[j] ? scales_[j / group_] : 0, level = levels_[codes_[j]];
    const float above = scale * (levels_[std::min<size_t>(codes_[j] + 1, levels_.size() - 1)] - level);
    const float below = scale * (levels_[std::max(codes_[j] - 1, 0)] - level);
    up_[j] = std::max(above, below);
    down_[j] = std::min(above, below);
  }

  [[nodiscard]] float step_of(int64_t j) const { return c_[j] > 0 ? up_[j] : down_[j]; }
  [[nodiscard]] float change_of(int64_t j, float step) const { return step * (step * diagonal_[j] - 2 * c_[j]); }

  void move(int64_t j, float step) {
    const float* row = gram_ + j * size_;
    for (int64_t k = 0; k < size_; ++k) c_[k] -= step * row[k];
    codes_[j] += (step > 0) == (scales_[j / group_] > 0) ? 1 : -1;
    find_steps(j);
  }

  bool move_pair(int64_t j, std::span<const int64_t> others) {
    const float step = step_of(j), own = change_of(j, step), *row = gram_ + j * size_;
    float best = -kLeast * step * step * diagonal_[j];
    int64_t partner = -1;
    for (const int64_t k : others) {
      const float other = step_of(k), change = own + change_of(k, other) + 2 * step * other * row[k];
      if (change < best && step != 0 && other != 0) std::tie(best, partner) = std::pair(change, k);
    }
    if (partner < 0) return false;
    const float other = step_of(partner);
    move(j, step);
    move(partner, other);
    return true;
  }

  int64_t size_, group_;
  const float *gram_, *diagonal_;
  std::span<const float> levels_;
  const float* scales_;
  const bool* kept_;
  uint8_t* codes_;
  float* c_;
  std::vector<float> up_, down_, changes_;  // A step is 0 if there is no such level.
};

}  // namespace

void apply_best_moves(const GridMoves& search, const at::Tensor& codes, const at::Tensor& correlations) {
  constexpr int kMostRounds = 16;
  const auto here = [](const at::Tensor& x) { return x.defined() ? x.cpu().contiguous() : x; };
  const GridMoves own{here(search.gram), here(search.levels), here(search.scales), here(search.kept)};
  const at::Tensor own_codes = here(codes), c = here(correlations), diagonal = own.gram.diagonal().contiguous();
  parallel_tasks(codes.size(0), [&](int64_t row) {
    RowMoves moves(own, diagonal.const_data_ptr<float>(), row, own_codes.data_ptr<uint8_t>(), c.data_ptr<float>());
    for (int round = 0; round < kMostRounds && moves.improve(); ++round) {
    }
  });
  codes.copy_(own_codes);
  correlations.copy_(c);
}

}  // namespace palmette::ops
