// A loss as a function of one flat vector: what the methods that evaluate the model themselves work on.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <set>

#include "palmette/train/objective.h"

namespace palmette {

/// One parameter's run of the vector.
struct Piece {
  std::string name;
  std::vector<int64_t> shape;
  Role role = Role::kVector;
  int64_t layer = 0;  ///< Never falls along the vector.

  [[nodiscard]] int64_t size() const { return c10::multiply_integers(shape); }
};

using Layout = std::vector<Piece>;

int64_t size_of(const Layout& layout);
/// Returns the layout's parameters, as views of x.
std::vector<Parameter> parameters_in(const at::Tensor& x, const Layout& layout);
/// Returns the layout of these parameters. Neighbours whose names agree up to the last dot, or up to their first
/// number, are one layer.
Layout layout_of(const std::vector<Parameter>& parameters);

/// Box constraints on the vector. Both tensors are defined or neither is, and an open side is infinite.
struct Bounds {
  at::Tensor lower, upper;

  [[nodiscard]] bool any() const { return lower.defined(); }
  void enforce(const at::Tensor& x) const;
  /// clip(x - gradient) - x, which is zero where x is stationary.
  [[nodiscard]] at::Tensor descent(const at::Tensor& x, const at::Tensor& gradient) const;
};

/// A function's value and gradient at a point.
struct Slope {
  double value;
  at::Tensor gradient;
};

/// One of the losses that a problem adds up: a PDE's equation or condition, a class's samples, or the user's own.
struct LossTerm {
  std::string name;
  double weight = 1;                  ///< Its factor in the sum; 0 if this batch lacks it.
  double share = 0, probability = 0;  ///< For a cluster of samples: how much it is of this batch, and of all the data.
};

/// Each loss term's value and gradient. They include the terms' weights, so that they add up to the problem's own
/// slope.
struct TermSlopes {
  std::vector<LossTerm> terms;
  at::Tensor values;     ///< float64 [terms], on the CPU.
  at::Tensor gradients;  ///< [terms, size]
};

/// A batch's slope, and an estimate of its gradient's variance, summed over the entries.
struct NoisySlope {
  Slope slope;
  double variance;
  double along = 0;  ///< The part of it in the gradient's own direction, if that was asked for.
};

/// How to estimate a gradient's variance.
struct NoiseRequest {
  int64_t shares;
  bool along = false;  ///< That needs all the shares' gradients at once.
};

/// A problem's residuals r and Jacobian J at a point. The gradient is J^T r + shift, and J^T J is the Gauss-Newton
/// matrix.
struct Linearization {
  double value;
  at::Tensor residuals;
  at::Tensor transposed;  ///< J^T, as [size, rows].
  at::Tensor shift;       ///< Undefined for zero.
  /// Set if other ranks hold the other rows. It turns a sum over these rows into one over all, in place.
  std::function<void(const at::Tensor&)> total;
};

/// A matrix by its entries.
struct SparseMap {
  at::Tensor rows, columns, values;
  int64_t height = 0;
  int64_t width = 0;
};

/// The maps between a level and the next coarser one.
struct Transfer {
  SparseMap prolongation;  ///< P, with no negative entry.
  SparseMap restriction;   ///< R, for iterates. It averages, but sums the weights of inputs that are merged.
  /// A coarse solution y becomes P y + detail (x - P R x), for the x that was there before.
  double detail = 0;
};

/// The next coarser level.
struct Subspace {
  std::shared_ptr<const Transfer> transfer;  ///< Null if the variables are the same.
  ProblemPtr problem;                        ///< Null for the finer problem itself, on the range of P.
};

/// A request for a coarser level: what to coarsen, and by how much.
struct Coarsening {
  std::set<std::string> kinds;  ///< Empty for the problem's usual ones.
  int64_t factor = 4;           ///< By which points and samples shrink.
  int64_t level = 1;            ///< The number of the level that is asked for.

  [[nodiscard]] bool has(const std::string& kind) const { return kinds.contains(kind); }
  /// Returns this request with the `usual` kinds if it names none. Refuses a kind that is not `known`.
  [[nodiscard]] Coarsening among(const std::vector<std::string>& known, const std::set<std::string>& usual) const;
};

/// The entries of the vector that one part of a domain decomposition moves.
struct Subdomain {
  at::Tensor indices;  ///< Rising, with the overlap.
  at::Tensor owned;    ///< True at those that belong to it alone when there is no overlap.
  Layout layout;
};

/// A loss as a function of one flat vector, with whatever structure a solver can use.
class Problem {
 public:
  enum class Form : uint8_t {
    kGeneral,
    kGaussNewton,  ///< It has linearize.
    kLeastSquares  ///< It also has residuals and pull, and is |r|^2 / 2 plus perhaps a linear term.
  };

  virtual ~Problem() = default;

  [[nodiscard]] virtual const Layout& layout() const = 0;
  [[nodiscard]] virtual Bounds bounds() const { return {}; }
  /// Returns the cost of one gradient, in any unit that its levels and parts share.
  [[nodiscard]] virtual double cost() const { return static_cast<double>(size_of(layout())); }
  /// Whether several threads may evaluate it at once.
  [[nodiscard]] virtual bool concurrent() const { return true; }
  /// Whether `gradient` only queues the same work on the device each time, with no upload or wait, as a graph needs.
  [[nodiscard]] virtual bool replayable() const { return false; }

  [[nodiscard]] virtual Slope slope(const at::Tensor& x) const = 0;
  [[nodiscard]] virtual double value(const at::Tensor& x) const { return slope(x).value; }
  /// Unlike `slope`, it need not wait for a device.
  [[nodiscard]] virtual at::Tensor gradient(const at::Tensor& x) const { return slope(x).gradient; }
  /// s . H s, where `gradient` is the one at x. By default from a difference of gradients.
  [[nodiscard]] virtual double curvature(const at::Tensor& x, const at::Tensor& gradient, const at::Tensor& s) const;
  /// "loss", and any terms of it.
  [[nodiscard]] virtual Metrics terms(const at::Tensor& x) const { return {{"loss", value(x)}}; }

  /// Returns the losses that it adds up, or none if it is one loss.
  [[nodiscard]] virtual std::vector<LossTerm> loss_terms() const { return {}; }
  /// With `only`, the other terms are left at zero.
  [[nodiscard]] virtual TermSlopes term_slopes(const at::Tensor& x, const std::optional<std::string>& only) const;
  /// Returns the slope, with a variance estimated from the gradients of two or more shares of its samples.
  [[nodiscard]] virtual NoisySlope noisy_slope(const at::Tensor& x, const NoiseRequest& how) const;
  /// The loss on all the data that this is a batch of; null if there is none.
  [[nodiscard]] virtual ProblemPtr population() const { return nullptr; }
  /// A cheaper loss of the same variables; null if there is none.
  [[nodiscard]] virtual ProblemPtr proxy(const Coarsening& how) const;

  [[nodiscard]] virtual Form form() const { return Form::kGeneral; }
  [[nodiscard]] virtual int64_t rows() const { return 0; }
  /// Whether the Jacobian is cheap. It is not if it takes a whole backward pass for each row.
  [[nodiscard]] virtual bool cheap_jacobian() const { return true; }
  [[nodiscard]] virtual Linearization linearize(const at::Tensor& x) const;
  [[nodiscard]] virtual at::Tensor residuals(const at::Tensor& x) const;
  /// J^T u.
  [[nodiscard]] virtual at::Tensor pull(const at::Tensor& x, const at::Tensor& u) const;

  /// Returns the next coarser level, or nothing if the problem is as coarse as it can be.
  [[nodiscard]] virtual std::optional<Subspace> coarser(const Coarsening& how) const;
  /// All the coarser levels, if the user has given them. They come before `coarser`.
  [[nodiscard]] virtual std::vector<Subspace> given_levels() const { return {}; }
  /// Splits the vector into subdomains: by default runs of layers, or of entries if there is one layer. `count` may be
  /// 0, for the usual number.
  [[nodiscard]] virtual std::vector<Subdomain> subdomains(int64_t count, int64_t overlap) const;
  /// The function of a subdomain with the rest held at x, up to a constant. Null if that is no cheaper than the whole.
  [[nodiscard]] virtual ProblemPtr part(const at::Tensor& /*x*/, const Subdomain& /*subdomain*/) const { return {}; }

  /// How many points or samples it averages over; 0 if they cannot be shared out.
  [[nodiscard]] virtual int64_t samples() const { return 0; }
  /// Returns `gain` times the terms of a share of the samples. With a gain of 1, the shares add up to the whole.
  [[nodiscard]] virtual ProblemPtr share(const Share& share, double gain) const;
};

/// Estimates the variance of a batch's mean from the means of its groups. `squares` sums share |mean|^2 over them.
double variance_of_mean(double squares, const at::Tensor& mean, int64_t groups);
/// The square of a vector's component along another.
double square_along(const at::Tensor& vector, const at::Tensor& direction);

/// The distance at which to difference a function at x.
double difference_length(const at::Tensor& x, int order);

inline double dot_product(const at::Tensor& a, const at::Tensor& b) { return a.dot(b).item<double>(); }
inline double length(const at::Tensor& x) { return std::sqrt(dot_product(x, x)); }

}  // namespace palmette
