// What a PDE and an operator share: points that are drawn again, validation on fresh ones, and pictures.
#pragma once

#include "domains/pde/equations/equations.h"
#include "domains/pde/equations/field_model.h"
#include "domains/pde/equations/scales.h"

namespace palmette::pde {

class FieldTask : public training::FlatTask {
 public:
  [[nodiscard]] ProblemPtr problem(const Samples& samples) override;
  void prepare(int64_t step, double spent) override;
  [[nodiscard]] bool fixed() const override;
  [[nodiscard]] NamedState state() const override;
  [[nodiscard]] Metrics validate(const std::function<void()>& heartbeat) const override;

  /// The loss and its terms on points that training never sees.
  [[nodiscard]] virtual Metrics fresh_terms() const { return fresh_->terms(weights_); }

 protected:
  /// What the solution should be at some points.
  struct Truth {
    Expressions values;  ///< For each field, or null.
    PointSet set;
    bool everywhere = false;  ///< The formulas hold at any other point too.
  };

  using FlatTask::FlatTask;

  /// The files of task.tables and task.meshes, each of which is read once.
  [[nodiscard]] Attachments attachments(const Options& task);
  /// Makes the box around the meshes the default of task.domain, if that has no coordinate of space.
  void take_domain_from_mesh(const Options& task);
  /// Reads the space and the equations. A subclass calls it first.
  const Space& read(const Options& task, Scope first = {});
  /// Builds the network and the points. A subclass calls it last.
  void begin(const Options& model);

  [[nodiscard]] const Space& space() const { return parts_->space; }
  [[nodiscard]] const Equations& equations() const { return parts_->equations; }
  /// Replaces an unknown's first guess, before `begin`.
  void set_guess(size_t unknown, double value) { parts_->space.guesses.at(unknown) = value; }
  /// Evaluates formulas of the fields, as [formulas, functions, points].
  [[nodiscard]] virtual at::Tensor values(const Expressions& formulas, const PointSet& set,
                                          const Functions& functions) const;

  /// Says where a field goes beyond a table of which it is an argument, or nothing.
  [[nodiscard]] std::string beyond_tables() const;
  /// Points inside, on the boundary and at the first time, at which a field shows its whole range.
  [[nodiscard]] PointSet spread_points() const;
  /// The tables and meshes, as the model's file holds them.
  [[nodiscard]] NamedState attached_tensors() const;
  [[nodiscard]] NamedState stored_tensors() const override;

  Equations::Sites measured_;  ///< Terms at points from files.
  Functions training_, held_out_;
  std::optional<Truth> truth_;   ///< From task.exact, if the subclass leaves it empty.
  bool up_to_a_factor_ = false;  ///< The error is that of the solution's multiple that is nearest to the truth.
  Scales scales_;
  FieldNetwork network_;
  Equations::Sites fresh_sites_;

 private:
  struct Parts {
    Parts(Options options, Scope first, const Attachments& attached)
        : task(std::move(options)), space(task, std::move(first), attached), equations(space, task) {}

    Options task;
    Space space;
    Equations equations;
  };

  [[nodiscard]] std::vector<training::Picture> pictures() const override;
  [[nodiscard]] Equations::Sites sites(const PointSet& inside, int64_t boundary_points, uint64_t seed) const;
  [[nodiscard]] bool takes_batches() const { return setup_.batch > 0 && setup_.batch < training_.size(); }
  [[nodiscard]] at::Tensor draw_points(uint64_t seed, bool adaptive) const;
  [[nodiscard]] uint64_t draw_seed() const;
  void check_symbols() const;
  void choose_scales();
  void require_tables_cover(const at::Tensor& point, const std::string& term) const;
  void check_units_of_tables() const;
  void check_start(const Equations::Sites& all) const;
  /// Returns the network's value and then the true one, for each field that has a truth.
  [[nodiscard]] at::Tensor compared(const Truth& truth, const PointSet& set, const Functions& functions) const;

  std::map<std::string, Tabulated> tables_;
  std::map<std::string, io::Surface> meshes_;
  std::shared_ptr<Parts> parts_;
  std::map<TermPtr, TermPtr> scaled_;
  at::Tensor points_, draw_;  // The interior's, and the number of its draw.
  at::Tensor built_for_;
  Equations::Sites sites_;
  ProblemPtr whole_, fresh_;
};

}  // namespace palmette::pde
