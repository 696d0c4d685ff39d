// Residuals at points, of a network that gives fields: a PINN, or a DeepONet, whose trunk runs once for all functions.
#pragma once

#include "domains/pde/shapes/geometry.h"
#include "nn/embedding.h"
#include "nn/point_network.h"

namespace palmette::pde {

/// Residuals that hold at the same points, with what their reverse pass needs.
struct Term {
  struct Partial {
    size_t residual;
    Symbol by;
    Expression value;
  };

  Term(std::vector<std::string> labels, Expressions formulas, double term_weight);

  [[nodiscard]] bool has_derivatives() const { return jet.order() > 0; }

  std::vector<std::string> names;
  Expressions residuals;
  double weight;  ///< Of each one's mean square.
  ops::Jet jet;
  std::vector<Partial> slopes;    ///< By every fitted symbol.
  std::vector<Partial> partials;  ///< By those that have a channel in the jet.
};
using TermPtr = std::shared_ptr<const Term>;

/// Given symbols of an input function: its value at the point, its measured outputs, and its random coefficients.
inline constexpr int64_t kInputSymbol = 100, kFirstOutputSymbol = 101, kFirstRandomSymbol = 1000;

/// An operator's inputs. All is float64 on the CPU, and what is not known is undefined.
struct Functions {
  at::Tensor sensed;         ///< [count, sensors]
  at::Tensor coefficients;   ///< [count, coefficients]
  at::Tensor outputs;        ///< [count, locations, fields]
  double low = 0, high = 1;  ///< The sensors lie evenly along the first coordinate, between these.

  [[nodiscard]] int64_t size() const { return sensed.defined() ? sensed.size(0) : 1; }
  [[nodiscard]] Functions chosen(const at::Tensor& indices) const;
  /// Any symbol that is not fitted, as [count, points] or less.
  [[nodiscard]] at::Tensor lookup(const Symbol& symbol, const PointSet& set) const;
};

/// A network whose outputs are fields. The weights are the trunk's, the branch's if there is one, and the unknowns.
/// With a branch b and a trunk t, a field is b_0 + sum of b_k t_k.
struct FieldNetwork {
  std::shared_ptr<const nn::Embedding> embedding, sensor_embedding;
  nn::PointNetwork::Pointer trunk, branch;
  int64_t fields = 1;
  std::vector<std::string> unknowns;
  int poolings = 0;  ///< How often the sensors are averaged in pairs.
  at::TensorOptions like;
  /// A field is its centre plus its size times the output, and an unknown its size times its weight. Both are float64
  /// on the CPU, and the unknowns' sizes follow the fields'.
  at::Tensor centres, sizes;
  /// The formula of each field that has boundary values built in, in terms of the network's output for it.
  Expressions forms;

  [[nodiscard]] Layout layout() const;
};

/// The least-squares problem of a field network's residuals at fixed points.
class Collocation final : public Problem {
 public:
  /// A term, and the points at which it must hold.
  struct Site {
    TermPtr term;
    PointSet set;
    TermPtr cheaper;  ///< What the hierarchy "loss" puts in its place, or null.
  };

  Collocation(FieldNetwork network, std::vector<Site> sites, Functions functions = {});

  [[nodiscard]] const Layout& layout() const override { return layout_; }
  [[nodiscard]] double cost() const override;
  [[nodiscard]] Slope slope(const at::Tensor& x) const override;
  [[nodiscard]] at::Tensor gradient(const at::Tensor& x) const override;
  [[nodiscard]] bool replayable() const override { return true; }
  [[nodiscard]] double value(const at::Tensor& x) const override;
  [[nodiscard]] Metrics terms(const at::Tensor& x) const override;
  [[nodiscard]] std::vector<LossTerm> loss_terms() const override;
  [[nodiscard]] TermSlopes term_slopes(const at::Tensor& x, const std::optional<std::string>& only) const override;
  [[nodiscard]] Form form() const override { return Form::kLeastSquares; }
  [[nodiscard]] int64_t rows() const override { return rows_; }
  [[nodiscard]] Linearization linearize(const at::Tensor& x) const override;
  [[nodiscard]] at::Tensor residuals(const at::Tensor& x) const override;
  [[nodiscard]] at::Tensor pull(const at::Tensor& x, const at::Tensor& u) const override;
  [[nodiscard]] std::optional<Subspace> coarser(const Coarsening& how) const override;
  [[nodiscard]] int64_t samples() const override;
  [[nodiscard]] ProblemPtr share(const Share& share, double gain) const override;

  /// Each site's formulas without their weights, as float64 [formulas, functions, points] on the CPU.
  [[nodiscard]] std::vector<at::Tensor> formulas(const at::Tensor& x) const;

 private:
  /// A site's points are cut into these, each of which a thread takes through both passes.
  struct Chunk {
    size_t site;
    at::Tensor inputs;
    Evaluator prepared;
    double scale;
    int64_t first_row;
  };
  struct Sweep;
  class ChunkPass;

  void sweep(const at::Tensor& x, Sweep& wanted) const;

  FieldNetwork network_;
  std::vector<Site> sites_;
  Functions functions_;
  Layout layout_;
  at::Tensor sensed_;
  std::vector<Chunk> chunks_;
  int64_t rows_ = 0;
};

}  // namespace palmette::pde
