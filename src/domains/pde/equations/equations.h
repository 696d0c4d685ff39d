// What the keys equation, boundary and initial of [task] say, and the points at which it is asked to hold.
#pragma once

#include "domains/pde/equations/collocation.h"
#include "domains/pde/formulas/bands.h"
#include "domains/pde/formulas/breaks.h"
#include "domains/pde/shapes/space.h"

namespace palmette::pde {

/// The keys of [task] for the equations and conditions, for a Space (except its tables), and for the numbers of points.
std::vector<OptionInfo> equation_options();

class Equations {
 public:
  using Sites = std::vector<Collocation::Site>;

  struct Condition {
    TermPtr term;
    Expression place;
    std::string text;
    std::string subject;  ///< Its left side.
  };

  /// Parses the task's equations, of which there may be none.
  Equations(const Space& space, const Options& task);

  [[nodiscard]] bool empty() const { return !interior_; }
  [[nodiscard]] const TermPtr& interior() const { return interior_; }
  [[nodiscard]] const TermPtr& initial() const { return initial_; }
  [[nodiscard]] const std::vector<Condition>& conditions() const { return conditions_; }
  [[nodiscard]] bool has_conditions() const { return !conditions_.empty() || has_time_conditions(); }
  [[nodiscard]] bool has_time_conditions() const { return initial_ || final_; }
  /// Whether it has conditions at the first time, and none at the last.
  [[nodiscard]] bool starts_only() const { return initial_ && !final_; }
  [[nodiscard]] int64_t initial_conditions() const { return initial_ ? std::ssize(initial_->residuals) : 0; }
  [[nodiscard]] std::vector<TermPtr> terms() const;
  /// Returns the highest order of any derivative.
  [[nodiscard]] int order() const;
  [[nodiscard]] std::set<Symbol> symbols() const;

  /// The breaks along an axis of one term and its place. Without a term: those of all terms and places, with more
  /// around each spike.
  [[nodiscard]] const Breaks& breaks(int64_t axis, const TermPtr& term = nullptr) const {
    return detail().breaks.at(term)[axis];
  }
  /// The spikes of a term's formulas near where it holds. Without a term: those of all terms.
  [[nodiscard]] const std::vector<Spike>& spikes(const TermPtr& term = nullptr) const {
    return detail().spikes.at(term);
  }

  /// The bands in a term, which remember what they have found.
  [[nodiscard]] std::vector<Bands>& bands(const TermPtr& term) const {
    return bands_.contains(term) ? bands_.at(term) : bands_[term] = bands_in(term->residuals);
  }

  /// The equations at `inside`, and each condition at points of its own, of which there are about `count` in all.
  [[nodiscard]] Sites sites(const PointSet& inside, int64_t count, uint64_t seed) const;
  /// The sites within a window of time, where a condition may have no place. There are `at_ends` points at the first
  /// and the last time, and those conditions are left out if that is 0.
  [[nodiscard]] Sites sites_within(const Geometry& window, const PointSet& inside, int64_t count, int64_t at_ends,
                                   uint64_t seed) const;
  /// Points at which one term holds within a window, of about `count` in all.
  [[nodiscard]] PointSet points_of(const TermPtr& term, const Geometry& window, int64_t count) const;
  /// Some points of the boundary at which no condition holds.
  [[nodiscard]] PointSet without_conditions() const;
  /// Refuses a place that is nowhere on the boundary, and if asked any such alternative of a place.
  void refuse_empty_places(bool alternatives) const;

 private:
  /// What a solver must not step over. It is found when it is first asked for.
  struct Detail {
    std::map<TermPtr, std::vector<Breaks>> breaks;
    std::map<TermPtr, std::vector<Spike>> spikes;
  };

  void refuse_overlaps() const;
  [[nodiscard]] const Detail& detail() const;
  [[nodiscard]] std::vector<Spike> spikes_in(const TermPtr& term) const;

  const Space& space_;
  TermPtr interior_, cheaper_, initial_, final_;
  std::vector<Condition> conditions_;
  mutable std::optional<Detail> detail_;
  mutable std::map<TermPtr, std::vector<Bands>> bands_;
};

}  // namespace palmette::pde
