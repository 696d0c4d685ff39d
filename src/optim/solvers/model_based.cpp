// Steps that minimise a model of the batch's loss plus |step|^2 / (2 lr), where the model knows more than the slope.
#include <ATen/ATen.h>

#include "core/require.h"
#include "optim/solvers/solver.h"

namespace palmette::optim {
namespace {

at::Tensor clipped(const at::Tensor& y, const Bounds& bounds) {
  bounds.enforce(y);
  return y;
}

/// The share s in [0, 1] at which the linear model at x falls to its floor, `room` below, along clip(from - s rate g).
double share_within(double room, double rate, const at::Tensor& x, const at::Tensor& from, const at::Tensor& gradient,
                    const Bounds& bounds) {
  const auto left = [&](double share) {
    return room + dot_product(gradient, clipped(from.sub(gradient, share * rate), bounds).sub_(x));
  };
  const double fall = rate * dot_product(gradient, gradient);
  if (!(fall > 0)) return 0;
  if (!bounds.any()) return std::clamp((from.is_same(x) ? room : left(0)) / fall, 0.0, 1.0);
  if (left(1) >= 0) return 1;
  double low = 0, high = 1;
  for (int halvings = 0; halvings < 60; ++halvings) (left((low + high) / 2) > 0 ? low : high) = (low + high) / 2;
  return low;
}

class AProx final : public Solver {
 public:
  explicit AProx(const SolverSetup& setup) : o_(setup.options), model_(o_.text("model")) {
    const std::string reason = "the model is " + model_;
    if (model_ != "truncated") o_.forbid("lower_bound", reason);
    if (model_ != "proximal") o_.forbid("inner_steps", reason);
    if (model_ != "prox-linear") {
      o_.forbid("memory", reason);
      return;
    }
    require(setup.problem->form() == Problem::Form::kLeastSquares,
            "the prox-linear model needs residuals, which this loss does not have. Take model = \"truncated\".");
    const int64_t rows = setup.problem->rows();
    require(setup.peers.count == 1 || rows < setup.x.numel(),
            "on several ranks the prox-linear model needs fewer residuals than weights. Take model = \"truncated\".");
    o_.require_memory(8 * static_cast<double>(rows * (rows + setup.x.numel())), "aprox's Jacobian",
                      "take fewer residuals");
  }

 private:
  StepReport advance(const std::shared_ptr<Metered>& f, const at::Tensor& x, double factor) override {
    const double rate = factor * o_.real("lr");
    const Bounds bounds = f->bounds();
    if (model_ == "prox-linear") {
      const Linearization at = f->linearize(x);
      TORCH_CHECK(!at.total, "the residuals are on several ranks");
      const double norm = length(bounds.descent(x, at.transposed.mv(at.residuals)));
      bounds.any() ? bounded_prox_linear(at, x, rate, bounds) : prox_linear(at, x, rate);
      return {norm};
    }
    const Slope here = f->slope(x);
    const double norm = length(bounds.descent(x, here.gradient));
    if (model_ == "proximal") {
      if (rate > 0 && std::isfinite(norm)) x.copy_(proximal_point(*f, x, here, rate));
    } else {
      const double share = share_within(here.value - o_.real("lower_bound"), rate, x, x, here.gradient, bounds);
      bounds.enforce(x.sub_(here.gradient, rate * share));
    }
    return {norm};
  }

  /// The model is the loss itself. Projected gradient steps of Barzilai and Borwein's length minimise it, and one that
  /// would not lower it is shortened.
  [[nodiscard]] at::Tensor proximal_point(const Problem& f, const at::Tensor& x, Slope model, double rate) const {
    const Bounds bounds = f.bounds();
    at::Tensor y = x;
    double reach = rate;
    for (int64_t i = 0; i < o_.integer("inner_steps"); ++i) {
      const at::Tensor next = clipped(y.sub(model.gradient, reach), bounds), step = next - y, away = next - x;
      const double moved = dot_product(step, step), distance = dot_product(away, away);
      if (moved <= 1e-14 * distance) break;
      const Slope own = f.slope(next);
      const Slope found{own.value + distance / (2 * rate), own.gradient.add(away, 1 / rate)};
      const double bend = dot_product(step, found.gradient - model.gradient);
      const bool is_lower = found.value < model.value + 1e-4 * dot_product(step, model.gradient);
      const double most = is_lower ? rate : reach / 2;
      reach = bend > 0 ? std::min(most, moved / bend) : most;
      if (!is_lower) continue;
      y = next;
      model = found;
    }
    return y;
  }

  /// With bounds the step for a dual z is clip(x - J^T z) - x, and the dual is climbed by accelerated projections.
  static void bounded_prox_linear(const Linearization& at, const at::Tensor& x, double rate, const Bounds& bounds) {
    constexpr int kMostSteps = 2000;
    const double most = rate / static_cast<double>(at.residuals.numel());
    const auto steepest = at::linalg_eigvalsh(at.transposed.t().mm(at.transposed)).max().item<double>();
    if (!(steepest > 0)) return;
    const auto point = [&](const at::Tensor& z) { return clipped(x - at.transposed.mv(z), bounds); };
    at::Tensor dual = at::zeros_like(at.residuals), ahead = dual;
    for (int i = 0, run = 0; i < kMostSteps; ++i) {
      const at::Tensor slope = at.residuals + at.transposed.t().mv(point(ahead) - x);
      const at::Tensor next = ahead.add(slope, 1 / steepest).clamp_(-most, most), change = next - dual;
      const bool has_settled = length(next - ahead) <= 1e-9 * length(next);
      run = dot_product(change, next - ahead) > 0 ? run + 1 : 0;
      ahead = next.add(change, run / (run + 3.0));
      dual = next;
      if (has_settled) break;
    }
    x.copy_(point(dual));
  }

  /// The model is the mean of |r + J step|. Its dual is a quadratic on a box, which is climbed one entry at a time.
  static void prox_linear(const Linearization& at, const at::Tensor& x, double rate) {
    const at::Tensor gram = at.transposed.t().mm(at.transposed).to(at::kCPU, at::kDouble).contiguous();
    const at::Tensor left = at.residuals.to(at::kCPU, at::kDouble, false, /*copy=*/true), dual = at::zeros_like(left);
    const int64_t rows = left.numel();
    const double most = rate / static_cast<double>(rows);
    double *r = left.data_ptr<double>(), *z = dual.data_ptr<double>(), moved = HUGE_VAL;
    for (int sweep = 0; sweep < 100 && moved > 1e-12 * most; ++sweep) {
      moved = 0;
      for (int64_t i = 0; i < rows; ++i) {
        const double* row = gram.const_data_ptr<double>() + i * rows;
        const double change = row[i] > 0 ? std::clamp(z[i] + r[i] / row[i], -most, most) - z[i] : 0;
        for (int64_t j = 0; j < rows && change != 0; ++j) r[j] -= change * row[j];
        z[i] += change;
        moved = std::max(moved, std::abs(change));
      }
    }
    x.sub_(at.transposed.mv(dual.to(x)));
  }

  Options o_;
  std::string model_;
};

/// x = clip(start + rate sum). Each gradient joins the sum as far as the truncated model allows.
class ImplicitFtrl final : public Solver {
 public:
  explicit ImplicitFtrl(const SolverSetup& setup) : o_(setup.options), sum_(keep("sum", at::zeros_like(setup.x))) {
    if (setup.problem->bounds().any()) unclipped_ = keep("unclipped", setup.x.clone());
  }

 private:
  StepReport advance(const std::shared_ptr<Metered>& f, const at::Tensor& x, double factor) override {
    const auto [value, gradient] = f->slope(x);
    const Bounds bounds = f->bounds();
    const double norm = length(bounds.descent(x, gradient));
    const double rate = factor * o_.real("lr") * std::pow(++steps_, -o_.real("power"));
    const at::Tensor& free = unclipped_.defined() ? unclipped_ : x;
    const at::Tensor idle = free.add(sum_, rate - std::exchange(rate_, rate));  // Where a gradient of zero would lead.
    const double share = share_within(value - o_.real("lower_bound"), rate, x, idle, gradient, bounds);
    sum_.sub_(gradient, share);
    bounds.enforce(x.copy_(free.copy_(idle).sub_(gradient, rate * share)));
    return {norm};
  }

  Options o_;
  at::Tensor sum_, unclipped_;
  double &steps_ = number("steps"), &rate_ = number("rate");
};

OptionInfo lower_bound_option() {
  return real_option("lower_bound", 0, "No batch's loss is below it.", -std::numeric_limits<double>::max());
}

const bool kAProx = register_solver(
    {.name = "aprox",
     .summary = "SGD that stops where its model of the loss does, and so bears a rate that is far too large.",
     .paper = "Asi and Duchi 2019, arXiv:1810.05633; Davis and Drusvyatskiy 2019, arXiv:1803.06523",
     .options = {real_option("lr", 1, "The largest rate."),
                 choice_option("model", {"truncated", "prox-linear", "proximal"},
                               "The slope cut off at lower_bound, the mean absolute value of the linearised residuals, "
                               "or the loss itself."),
                 count_option("inner_steps", 20, "The most gradients with which a step minimises the proximal model."),
                 lower_bound_option(), memory_option("the Jacobian")},
     .fidelity = Fidelity::kInvariant,
     .evidence = "The truncated step matches its closed form, and each step minimises its model, also within bounds.",
     .class_name = "AProx"},
    [](const SolverSetup& setup) { return std::make_unique<AProx>(setup); });

const bool kFtrl = register_solver(
    {.name = "implicit-ftrl",
     .summary = "Dual averaging in which each gradient counts only as far as the truncated model allows.",
     .paper = "Chen and Orabona 2023, arXiv:2306.00201",
     .options = {real_option("lr", 1, "The rate of the whole sum."),
                 real_option("power", 0, "It falls by this power of the step; the regret bounds have 0.5.", 0, 1),
                 lower_bound_option()},
     .fidelity = Fidelity::kInvariant,
     .evidence =
         "At a constant rate it matches the closed form of aprox, and without truncation that of dual averaging.",
     .class_name = "ImplicitFTRL"},
    [](const SolverSetup& setup) { return std::make_unique<ImplicitFtrl>(setup); });

}  // namespace
}  // namespace palmette::optim
