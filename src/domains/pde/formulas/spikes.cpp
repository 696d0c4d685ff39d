#include "domains/pde/formulas/spikes.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <unordered_set>

#include "domains/pde/formulas/intervals.h"

namespace palmette::pde {
namespace {

constexpr int kFinestBits = 36;

/// A formula on the unit cube of its own coordinates, whose points are [axes, ...].
struct UnitFormula {
  UnitFormula(const Expression& formula, const std::vector<double>& lower, const std::vector<double>& upper) {
    std::map<Symbol, Expression> stretched;
    for (const Symbol& s : symbols_in(formula)) {
      const Expression share = symbol({Symbol::Kind::kCoordinate, std::ssize(axes)});
      stretched[s] = call("+", {number(lower[s.index]), call("*", {number(upper[s.index] - lower[s.index]), share})});
      axes.push_back(s.index);
    }
    own = substituted(formula, stretched);
  }

  [[nodiscard]] at::Tensor at(const at::Tensor& points) const {
    return Evaluator()(own, [&](const Symbol& s) { return points[s.index].clamp(0, 1); }).expand_as(points[0]);
  }

  std::vector<int64_t> axes;
  Expression own;
};

Intervals bisected(const Intervals& boxes, int64_t axis) {
  Intervals halves{boxes.low.repeat_interleave(2, 1), boxes.high.repeat_interleave(2, 1)};
  const at::Tensor middles = (boxes.low[axis] + boxes.high[axis]) / 2;
  halves.high[axis].slice(0, 0, {}, 2).copy_(middles);
  halves.low[axis].slice(0, 1, {}, 2).copy_(middles);
  return halves;
}

/// Points at which the formula stands out. `signs` is 1 for a peak and -1 for a dip, and `bases` are the values around.
struct Outliers {
  at::Tensor points, signs, bases, cells;

  void keep(const at::Tensor& which) {
    const at::Tensor kept = which.nonzero().flatten();
    for (at::Tensor* x : {&points, &signs, &bases, &cells}) *x = x->index_select(-1, kept);
  }
  /// How far the formula stands out at points [axes, ..., outliers].
  [[nodiscard]] at::Tensor heights(const UnitFormula& formula, const at::Tensor& at) const {
    return ((formula.at(at) - bases) * signs).nan_to_num_(0, INFINITY, 0);
  }
};

/// The unit cube in cells, with the values that are usual around each.
class Cells {
 public:
  explicit Cells(const UnitFormula& formula)
      : formula_(formula),
        axes_(std::ssize(formula.axes)),
        cuts_(axes_ == 1 ? 8 : 12),
        cells_{at::zeros({axes_, 1}, at::kDouble), at::ones({axes_, 1}, at::kDouble)},
        known_{at::empty({axes_, 0}, at::kDouble), at::empty({axes_, 0}, at::kDouble)} {
    constexpr int64_t kSamples = 16;
    for (int64_t cut = 0; cut < cuts_; ++cut) cells_ = bisected(cells_, cut % axes_);
    const at::Tensor from = (2 * cells_.low - cells_.high).clamp_min(0),
                     to = (2 * cells_.high - cells_.low).clamp_max(1);
    const at::Tensor samples =
        formula.at(from.unsqueeze(2).lerp(to.unsqueeze(2), at::rand({axes_, size(), kSamples}, random_, at::kDouble)));
    bases_ = std::get<0>(samples.nanmedian(1));
    // One sample that happens to be on a spike must not make it usual.
    const at::Tensor sorted = std::get<0>(at::where(samples.isnan(), bases_.unsqueeze(1), samples).sort());
    const at::Tensor least = sorted.select(1, 1), most = sorted.select(1, -2);
    const at::Tensor spread = most - least, sizes = least.abs().maximum(most.abs());
    const at::Tensor margin =
        3 * spread.maximum(spread.nanmedian()) + 0.1 * sizes + 1e-9 * sizes.nan_to_num(0, 0).max() + 1e-300;
    usual_ = {least - margin, most + margin};
  }

  [[nodiscard]] int64_t size() const { return cells_.low.size(1); }
  /// The width below which something is narrow.
  [[nodiscard]] double narrow() const { return std::min(cells_.high[0][0].item<double>(), 1.0 / 16); }

  /// At most one in each of these cells.
  Outliers outliers(at::Tensor owners) {
    Outliers found{at::zeros({axes_, size()}, at::kDouble), at::zeros({size()}, at::kDouble), bases_,
                   at::arange(size())};
    Intervals boxes{cells_.low.index_select(1, owners), cells_.high.index_select(1, owners)};
    for (int64_t cuts = cuts_; owners.numel() > 0 && cuts < kFinestBits * axes_; ++cuts) {
      const at::Tensor floor = usual_.low.index_select(0, owners), ceiling = usual_.high.index_select(0, owners);
      const at::Tensor centres = (boxes.low + boxes.high) / 2, values = formula_.at(centres);
      const at::Tensor hits = (((values < floor) | (values > ceiling)) & ~is_known({centres, centres})).nonzero();
      for (const int64_t i : std::span(hits.const_data_ptr<int64_t>(), hits.numel())) {
        const int64_t cell = owners.const_data_ptr<int64_t>()[i];
        if (found.signs.const_data_ptr<double>()[cell] != 0) continue;
        found.points.select(1, cell).copy_(centres.select(1, i));
        found.signs[cell].copy_((values[i] - ceiling[i]).sign());
      }
      const auto [low, high] = enclosure(formula_.own, boxes);
      const at::Tensor kept = thinned(
          ((low < floor) | (high > ceiling)) & (found.signs.index_select(0, owners) == 0) & ~is_known(boxes), owners);
      boxes = bisected({boxes.low.index_select(1, kept), boxes.high.index_select(1, kept)}, cuts % axes_);
      owners = owners.index_select(0, kept).repeat_interleave(2);
    }
    found.keep(found.signs != 0);
    return found;
  }

  [[nodiscard]] at::Tensor is_known(const Intervals& boxes) const {
    constexpr int64_t kAtOnce = 256;
    at::Tensor found = at::zeros({boxes.low.size(1)}, at::kBool);
    for (int64_t first = 0; first < known_.low.size(1); first += kAtOnce) {
      const auto some = [&](const at::Tensor& x) { return x.slice(1, first, first + kAtOnce).unsqueeze(1); };
      found |=
          ((boxes.low.unsqueeze(2) >= some(known_.low)) & (boxes.high.unsqueeze(2) <= some(known_.high))).all(0).any(1);
    }
    return found;
  }

  /// Later searches leave out this box [axes, 1].
  void leave_out(const Intervals& box) {
    known_ = {at::cat({known_.low, box.low}, 1), at::cat({known_.high, box.high}, 1)};
  }

  /// They also pass over the flanks of these tops.
  void allow_flanks(const Outliers& tops) {
    const at::Tensor flanks = tops.bases + 0.3 * tops.signs * tops.heights(formula_, tops.points);
    usual_.low.scatter_reduce_(0, tops.cells, flanks, "amin");
    usual_.high.scatter_reduce_(0, tops.cells, flanks, "amax");
  }

 private:
  /// The numbers of the open boxes. Along a ridge they multiply, and any of them will do, so each cell keeps its share.
  at::Tensor thinned(at::Tensor open, const at::Tensor& owners) {
    constexpr int64_t kMostBoxes = 8192;
    if (const at::Tensor counts = owners.masked_select(open).bincount({}, size());
        counts.sum().item<int64_t>() > kMostBoxes) {
      const int64_t share = std::max<int64_t>(4, kMostBoxes / counts.gt(0).sum().item<int64_t>());
      open &= at::rand({owners.numel()}, random_, at::kDouble) * counts.index_select(0, owners) < share;
    }
    return open.nonzero().flatten();
  }

  const UnitFormula& formula_;
  int64_t axes_, cuts_;
  Intervals cells_, known_, usual_;
  at::Tensor bases_;
  at::Generator random_ = at::make_generator<at::CPUGeneratorImpl>(0);
};

/// Each outlier, moved along an axis by offsets [..., outliers].
at::Tensor moved(const at::Tensor& points, int64_t axis, const at::Tensor& offsets) {
  std::vector<at::Tensor> all = points.unbind();
  all[axis] = (all[axis] + offsets).clamp(0, 1);
  return at::stack(at::broadcast_tensors(all));
}

/// Moves each outlier up along an axis, and returns the ends of the chord on which it had over half its height.
Intervals climb(const UnitFormula& formula, Outliers& outliers, int64_t axis) {
  const at::Tensor ways = at::tensor({-1.0, 1.0}, at::kDouble).view({2, 1, 1}), start = outliers.points[axis].clone();
  const at::Tensor own = outliers.heights(formula, outliers.points);
  const at::Tensor steps = at::logspace(-kFinestBits - 4, 0, kFinestBits + 5, 2, at::kDouble).unsqueeze(1);
  const at::Tensor heights = outliers.heights(formula, moved(outliers.points, axis, ways * steps));
  const at::Tensor within = (heights > own / 2).cumprod(1);
  const at::Tensor far = at::pow(2, within.sum(1, true, at::kDouble) - kFinestBits - 4);
  const auto is_high = [&](const at::Tensor& step) {
    return outliers.heights(formula, moved(outliers.points, axis, ways * step)) > own / 2;
  };
  const at::Tensor near = narrowed({far / 2, far}, is_high, 20).low;
  const Intervals chord{(start - near[0][0]).clamp_min(0), (start + near[1][0]).clamp_max(1)};
  const at::Tensor to_middle = (chord.low + chord.high) / 2 - start;
  const at::Tensor at_middle = outliers.heights(formula, moved(outliers.points, axis, to_middle));
  const auto [highest, where] = at::where(within > 0, heights, 0).flatten(0, 1).max(0);
  const at::Tensor to_highest = (ways * steps).flatten().index_select(0, where);
  outliers.points = moved(outliers.points, axis, at::where(highest > 1.25 * at_middle, to_highest, to_middle));
  return chord;
}

/// Whether each outlier is as high a little to one side, along every axis. A pole is not.
at::Tensor has_a_top(const UnitFormula& formula, const Outliers& outliers, const at::Tensor& widths) {
  const at::Tensor own = outliers.heights(formula, outliers.points), ways = at::tensor({-0.01, 0.01}).unsqueeze(1);
  at::Tensor is_flat = own.isfinite() & (own > 0) & (widths > std::ldexp(1, -kFinestBits)).all(0);
  for (int64_t axis = 0; axis < widths.size(0); ++axis) {
    const at::Tensor aside = moved(outliers.points, axis, ways * widths[axis]);
    const at::Tensor has_moved = aside[axis] != outliers.points[axis];
    is_flat &= (has_moved & ((outliers.heights(formula, aside) / own - 1).abs() < 0.2)).any(0);
  }
  return is_flat;
}

/// Moves the outliers to their tops, and drops those that are wide or have none. Returns the chords there.
Intervals climb_to_tops(const UnitFormula& formula, Outliers& outliers, double narrow) {
  constexpr int kRounds = 5;
  Intervals chords{outliers.points, outliers.points};
  for (int round = 0; round < kRounds && outliers.signs.numel() > 0; ++round) {
    chords = {at::empty_like(outliers.points), at::empty_like(outliers.points)};
    for (int64_t axis = 0; axis < outliers.points.size(0); ++axis) {
      const Intervals chord = climb(formula, outliers, axis);
      chords.low[axis].copy_(chord.low);
      chords.high[axis].copy_(chord.high);
    }
    if (round == 0) continue;  // Far down its flank, a narrow peak is wide.
    const at::Tensor widths = chords.high - chords.low;
    at::Tensor stays = (widths < narrow).any(0);
    if (round + 1 == kRounds) stays &= has_a_top(formula, outliers, widths);
    outliers.keep(stays);
    chords = {chords.low.index({at::indexing::Slice(), stays}), chords.high.index({at::indexing::Slice(), stays})};
  }
  return chords;
}

/// Whether each outlier goes on well beyond the box of its chords.
at::Tensor goes_on(const UnitFormula& formula, const Outliers& outliers, const at::Tensor& narrow_widths) {
  const at::Tensor offsets =
      at::rand({narrow_widths.size(0), 256, 1}, at::make_generator<at::CPUGeneratorImpl>(0), at::kDouble) * 4 - 2;
  const at::Tensor is_outside = ((offsets.abs() > 1.2) & (narrow_widths > 0).unsqueeze(1)).any(0);
  const at::Tensor around = outliers.points.unsqueeze(1) + offsets * narrow_widths.unsqueeze(1);
  const at::Tensor is_high = outliers.heights(formula, around) > outliers.heights(formula, outliers.points) / 2;
  return (is_outside & is_high & ((around >= 0) & (around <= 1)).all(0)).any(0);
}

void add_data(const Expression& e, std::unordered_set<const Node*>& seen, Expressions& all) {
  const auto is_data = [](const Expression& part) {
    return std::ranges::all_of(symbols_in(part), [](const Symbol& s) { return s.kind == Symbol::Kind::kCoordinate; });
  };
  if (e->function == nullptr || !seen.insert(e.get()).second) return;
  if (is_data(e)) return all.push_back(e);
  for (const Expression& argument : e->arguments) add_data(argument, seen, all);
  Expression product = number(1);
  int factors = 0;
  for (Expressions open = {e}; !open.empty() && factors < 16;) {
    const Expression part = open.back();
    open.pop_back();
    if (part->function == nullptr) continue;
    if (is_data(part)) {
      product = call("*", {product, part});
      ++factors;
    } else if (part->function->name == "*" && part->depth > e->depth - 8) {
      open.insert(open.end(), part->arguments.begin(), part->arguments.end());
    }
  }
  if (factors > 1) all.push_back(product);
}

}  // namespace

at::Tensor Spike::is_near(const at::Tensor& points) const {
  at::Tensor near = at::ones({points.size(1)}, at::kBool);
  for (const Side& side : sides)
    near &= (points[side.axis] >= side.low - side.reach) & (points[side.axis] <= side.high + side.reach);
  return near;
}

bool Spike::is_seen_at(const at::Tensor& points) const {
  const at::Tensor near = points.index_select(1, is_near(points).nonzero().flatten());
  return near.numel() > 0 &&
         Evaluator()(excess, [&](const Symbol& s) { return near[s.index]; }).gt(0).any().item<bool>();
}

std::vector<Spike> spikes_of(const Expression& formula, const std::vector<double>& lower,
                             const std::vector<double>& upper) {
  const UnitFormula unit(formula, lower, upper);
  constexpr int kMostInACell = 64;
  constexpr size_t kMostSpikes = 4096;  // No mesh or march has breaks for so many, so more would change no verdict.
  Cells cells(unit);
  std::vector<Spike> all;
  at::Tensor searched = at::arange(cells.size());
  for (int pass = 0; pass < kMostInACell && searched.numel() > 0 && all.size() < kMostSpikes; ++pass) {
    Outliers tops = cells.outliers(searched);
    const Intervals chords = climb_to_tops(unit, tops, cells.narrow());
    if (tops.signs.numel() == 0) break;
    const at::Tensor widths = chords.high - chords.low;
    const at::Tensor margins = widths * (widths < cells.narrow()), is_oblique = goes_on(unit, tops, margins);
    const at::Tensor levels = tops.bases + tops.signs * tops.heights(unit, tops.points) / 2;
    const at::Tensor is_new = ~cells.is_known({tops.points, tops.points});
    for (int64_t i = 0; i < tops.signs.numel(); ++i) {
      const auto own = [&](const at::Tensor& x) { return x.narrow(1, i, 1); };
      if (cells.is_known({own(tops.points), own(tops.points)}).item<bool>()) continue;
      cells.leave_out({own(chords.low - margins), own(chords.high + margins)});
      const Expression beyond = call("-", {formula, number(levels[i].item<double>())});
      Spike& spike = all.emplace_back(Spike{.excess = call("*", {number(tops.signs[i].item<double>()), beyond}),
                                            .is_oblique = is_oblique[i].item<bool>()});
      for (int64_t a = 0; const int64_t axis : unit.axes) {
        const auto place = [&](const at::Tensor& x) {
          return std::lerp(lower[axis], upper[axis], x[a][i].item<double>());
        };
        spike.sides.push_back(
            {axis, place(chords.low), place(chords.high), 2 * cells.narrow() * (upper[axis] - lower[axis])});
        ++a;
      }
    }
    cells.allow_flanks(tops);
    searched = tops.cells.masked_select(is_new & ~is_oblique);
  }
  return all;
}

Expressions data_in(const Expressions& residuals) {
  std::unordered_set<const Node*> seen;
  Expressions all;
  for (const Expression& residual : residuals) add_data(residual, seen, all);
  return all;
}

}  // namespace palmette::pde
