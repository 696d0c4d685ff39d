#include "optim/solvers/solver.h"

#include <ATen/ATen.h>

#include "core/require.h"
#include "core/text.h"
#include "optim/engine/method.h"
#include "optim/solvers/rule_driver.h"

namespace palmette::optim {
namespace {

std::map<std::string, SolverMaker>& makers() {
  static std::map<std::string, SolverMaker> instance;
  return instance;
}

class RuleSolver final : public RuleDriver {
 public:
  RuleSolver(const std::string& name, const SolverSetup& setup) : RuleDriver(name, setup.options, setup) {}

 private:
  at::Tensor direction(const Metered& f, const at::Tensor& x) override { return f.gradient(x); }
};

std::string inner_key(const Options& options) {
  return std::string(kInnerKeys[options.values().contains(std::string(kInnerKeys[1])) ? 1 : 0]);
}

}  // namespace

Slope Metered::slope(const at::Tensor& x) const {
  if (value_ && remembers(x)) return {*value_, gradient_};
  Slope found = inner_->slope(x);
  ++*meters_.gradients;
  std::tie(point_, value_, gradient_) = std::tuple(x.clone(), found.value, found.gradient);
  return found;
}

double Metered::value(const at::Tensor& x) const {
  if (value_ && remembers(x)) return *value_;
  ++*meters_.values;
  return inner_->value(x);
}

at::Tensor Metered::gradient(const at::Tensor& x) const {
  if (with_values) return slope(x).gradient;
  if (remembers(x)) return gradient_;
  gradient_ = inner_->gradient(x);
  ++*meters_.gradients;
  point_ = x.clone();
  value_.reset();
  return gradient_;
}

double Metered::curvature(const at::Tensor& x, const at::Tensor& gradient, const at::Tensor& s) const {
  ++*meters_.gradients;
  return inner_->curvature(x, gradient, s);
}

TermSlopes Metered::term_slopes(const at::Tensor& x, const std::optional<std::string>& only) const {
  ++*meters_.gradients;
  return inner_->term_slopes(x, only);
}

NoisySlope Metered::noisy_slope(const at::Tensor& x, const NoiseRequest& how) const {
  ++*meters_.gradients;
  NoisySlope found = inner_->noisy_slope(x, how);
  std::tie(point_, value_, gradient_) = std::tuple(x.clone(), found.slope.value, found.slope.gradient);
  return found;
}

Linearization Metered::linearize(const at::Tensor& x) const {
  ++*meters_.jacobians;
  return inner_->linearize(x);
}

at::Tensor Metered::residuals(const at::Tensor& x) const {
  ++*meters_.values;
  return inner_->residuals(x);
}

at::Tensor Metered::pull(const at::Tensor& x, const at::Tensor& u) const {
  ++*meters_.gradients;
  return inner_->pull(x, u);
}

const std::shared_ptr<Metered>& Solver::metered(const ProblemPtr& problem) {
  if (!metered_ || metered_->inner() != problem) metered_ = std::make_shared<Metered>(problem, meters_);
  metered_->with_values = needs_values();
  return metered_;
}

StepReport Solver::step(const ProblemPtr& problem, const at::Tensor& x, double factor) {
  return advance(metered(problem), x, factor);
}

double Solver::stationarity(const ProblemPtr& problem, const at::Tensor& x) {
  return length(problem->bounds().descent(x, metered(problem)->gradient(x)));
}

NamedState Solver::whole_state() {
  NamedState all = state();
  all.merge(own_state());
  return all;
}

Metrics Solver::counters() const {
  Metrics all = {{"work", *meters_.gradients}};
  for (const std::string& name : shown_) all[name] = state_.at(name).item<double>();
  return all;
}

double& Solver::number(const std::string& name, double first) {
  return *keep(name, at::full({}, first, at::kDouble)).data_ptr<double>();
}

double& Solver::counter(const std::string& name, double first) {
  shown_.push_back(name);
  return number(name, first);
}

void SolverSetup::require_unbounded(const std::string& name) const {
  require(!problem->bounds().any(), "{} cannot keep bounds. Take adagb2, ml-adagb2, dd-adagb2 or aprox.", name);
}

void SolverSetup::require_precise(const std::string& name) const {
  require(!rounded,
          "{} takes differences of gradients, which bfloat16 is too coarse for. Set train.dtype = \"float32\", "
          "or take adam-hd, aprox or mfac.",
          name);
}

std::vector<LossTerm> SolverSetup::required_terms(const std::string& name, int64_t copies) const {
  std::vector<LossTerm> terms = problem->loss_terms();
  require(terms.size() > 1,
          "{} needs several losses: a PDE's equation and conditions, a classifier's classes, or a closure's dict. For "
          "one loss, take an update rule such as adamw, or lbfgs.",
          name);
  require(!local,
          "{} needs all the losses at every step, so on ranks it takes plain ddp. With local steps, take adamw.", name);
  options.require_memory(static_cast<double>(copies * terms.size() * x.nbytes()),
                         fmt::format("{}, with {} gradients,", name, terms.size()), "take fewer losses");
  return terms;
}

bool register_solver(MethodInfo info, SolverMaker make) {
  info.family = kSolverFamily;
  makers()[info.name] = std::move(make);
  return register_method(std::move(info));
}

const MethodInfo& training_method(const std::string& name) {
  std::vector<std::string> names;
  for (const MethodInfo& info : methods()) {
    if (info.family == kFamily || info.family == kSolverFamily) names.push_back(info.name);
  }
  require(std::ranges::count(names, name) > 0, "unknown optimizer '{}'.{} `palmette methods` lists them all.", name,
          suggestion(name, names));
  return method(name);
}

bool is_inner_key(const std::string& key) {
  return std::ranges::count(kInnerKeys, key.substr(0, key.find('.'))) > 0 && key.find('.') != std::string::npos;
}

std::string inner_name(const Options& options) {
  const std::string key = inner_key(options);
  return options.values().contains(key) ? lower_case(trimmed(options.text(key))) : "";
}

std::optional<Options> inner_options(const Options& options, const Settings& settings, const Settings& defaults) {
  const std::string section = inner_key(options), name = inner_name(options);
  for (const auto& [key, value] : settings) {
    require(!is_inner_key(key) || (!name.empty() && key.starts_with(section)),
            "'{}' would have no effect: no {} is named", key, key.substr(0, key.find('.')));
  }
  if (name.empty() && section == "smoother") return std::nullopt;
  const MethodInfo& info = training_method(name);
  for (const OptionInfo& option : info.options)
    require(std::ranges::count(kInnerKeys, option.name) == 0, "{} cannot be a {}", info.name, section);
  require_declared(settings, section, info.options);
  Options own(section, info.options, settings, defaults);
  if (section == "smoother") own.forbid("averaging", "a smoother's average is not used");
  return own;
}

std::unique_ptr<Solver> make_solver(const std::string& name, const SolverSetup& setup) {
  if (is_rule(name)) return std::make_unique<RuleSolver>(name, setup);
  return makers().at(name)(setup);
}

}  // namespace palmette::optim
