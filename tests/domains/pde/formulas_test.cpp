#include <torch/csrc/autograd/autograd.h>

#include <numbers>

#include "domains/pde/equations/equations.h"
#include "domains/pde/equations/field_model.h"
#include "domains/pde/formulas/intervals.h"
#include "palmette/core/options.h"
#include "support/support.h"

namespace palmette::testing {
namespace {

using pde::PointSet;

const pde::Scope kPlane{{"x", "y"}};

Options task_of(const Settings& given) {
  std::vector<OptionInfo> declared = pde::equation_options();
  Settings settings;
  for (const auto& [key, value] : given) {
    settings["task." + key] = value;
    if (std::ranges::count(declared, key, &OptionInfo::name) == 0) declared.push_back(text_option(key, ""));
  }
  return {"task", declared, settings};
}

TEST(Formulas, FollowTheUsualPrecedence) {
  for (const auto& [text, value] : std::map<std::string, double>{{"-2^2", -4},
                                                                 {"2**3^2", 512},
                                                                 {"2^-1", 0.5},
                                                                 {"8/4/2 - 1 - 1", -1},
                                                                 {".5e1 + 1.", 6},
                                                                 {"\u22122\u00D7\u03C0/pi", -2},
                                                                 {"sum(k, 1, 3, sum(j, 1, k, j))", 10},
                                                                 {"where(1 < 2 <= 2 and not 3 > 4, 7, 8)", 7},
                                                                 {"(0.1 + 0.2 = 0.3)", 1},
                                                                 {"d(x^3*y, x, x, x, y)", 6},
                                                                 {"laplace(x^2 + 2*y^2)", 6}})
    EXPECT_DOUBLE_EQ(pde::parse_constant(text, kPlane, "test"), value) << text;
}

TEST(Formulas, EveryFunctionStaysWithinItsBounds) {
  at::manual_seed(0);
  const at::Tensor ends = std::get<0>((at::randn({2, 3, 200}, at::kDouble) * 3).sort(0));
  const at::Tensor points = ends[0].lerp(ends[1], at::rand({300, 3, 200}, at::kDouble));
  for (const pde::Function& function : pde::functions()) {
    pde::Expressions arguments;
    for (int64_t i = 0; std::cmp_less(i, function.arity); ++i)
      arguments.push_back(pde::symbol({pde::Symbol::Kind::kCoordinate, i}));
    const auto [low, high] = pde::enclosure(pde::call(function.name, arguments), {ends[0], ends[1]});
    const at::Tensor values = function.evaluate(points.slice(1, 0, std::ssize(arguments)).unbind(1));
    EXPECT_TRUE((values.isnan() | ((values >= low) & (values <= high))).all().item<bool>()) << function.name;
  }
}

std::vector<pde::Spike> spikes_in(const std::string& text) {
  return pde::spikes_of(pde::parse_formula(text, kPlane, "test"), {0, 0}, {1, 1});
}

TEST(Spikes, AreFoundWithTheirPlacesAndWidths) {
  const std::string square = "((x - 0.43)^2 + (y - 0.57)^2)";
  for (const std::string& text : {"sin(x) + where(" + square + " < 1e-12, 1, 0)", "1 - 2^(-" + square + "/1e-12)",
                                  "1/(1e-12 + " + square + ")"}) {
    const std::vector<pde::Spike> all = spikes_in(text);
    ASSERT_EQ(all.size(), 1) << text;
    for (const pde::Spike::Side& side : all[0].sides) {
      EXPECT_NEAR(side.middle(), side.axis == 0 ? 0.43 : 0.57, 1e-7) << text;
      EXPECT_NEAR(side.high - side.low, 2e-6, 2e-7) << text;
    }
    EXPECT_FALSE(all[0].is_oblique);
  }
  EXPECT_EQ(spikes_in("exp(-1e6*sin(1000*pi*x + 1)^2)").size(), 1000);
  EXPECT_TRUE(spikes_in("(abs(x - y) < 1e-6)").at(0).is_oblique);
}

TEST(Spikes, AreNotJumpsPolesOrWaves) {
  for (const char* text :
       {"((x - 0.4)^2 + (y - 0.5)^2 < 0.1)", "(x > 0.3 and y > 0.4)", "sign(sin(20*x)*sin(20*y))", "1/x",
        "log(abs(x - 0.3))", "(x^2 + y^2)^(-1/3)", "sin(900*x)*y", "x^2", "exp(-200*(x - y)^2)"})
    EXPECT_TRUE(spikes_in(text).empty()) << text;
}

TEST(Formulas, EveryFunctionsDerivativeIsAutograds) {
  const PointSet set{(at::rand({3, 20}, at::kDouble) * 0.8 + 0.1).requires_grad_()};
  for (const pde::Function& function : pde::functions()) {
    pde::Expressions arguments;
    for (size_t i = 0; i < function.arity; ++i)
      arguments.push_back(pde::symbol({pde::Symbol::Kind::kCoordinate, static_cast<int64_t>(i)}));
    const pde::Expression e = pde::call(function.name, arguments);
    const at::Tensor expected =
        torch::autograd::grad({(set.values(e) + 0 * set.points).mean(0).sum()}, {set.points})[0];
    for (int64_t i = 0; i < 3; ++i)
      EXPECT_TRUE(set.values(pde::partial(e, {pde::Symbol::Kind::kCoordinate, i})).allclose(expected[i], 1e-12))
          << function.name;
  }
}

TEST(Formulas, AnErrorPointsAtItsColumn) {
  for (const auto& [text, complaint] :
       std::map<std::string, std::string>{{"x + z", "column 5: unknown symbol 'z'"},
                                          {"2x", "column 2: expected an operator and found 'x'. A product needs its *"},
                                          {"\u03C0*(x", "column 5: expected ')' and found the end"},
                                          {"1 + sine(x)", "column 5: unknown function 'sine'. Did you mean 'sin'?"},
                                          {"x + max(x)", "column 5: max takes 2"},
                                          {"x $", "\n  x $\n    ^"},
                                          {std::string(100, '(') + "x", "nests more than 64"},
                                          {"sum(i, 1, 1000, sum(j, 1, 1000, 1))", "more than 100000 parts"},
                                          {"sum(i, 1, 3000, x)", "operations deep"}})
    EXPECT_THAT([&] { pde::parse_formula(text, kPlane, "test"); }, refused_with(complaint));
}

// The divergence theorem ties the surface's points and normals to the interior's: with F = x - c, the flux is d V.
TEST(Geometry, NormalsPointOutAndPointsAreEven) {
  constexpr double kPi = std::numbers::pi;
  struct Shape {
    std::string region;
    int dimensions;
    double volume, surface;
  };
  for (const Shape& s : std::vector<Shape>{{"domain - ball(1, 1, 0.5)", 2, 4 - kPi / 4, 8 + kPi},
                                           {"box(0.5, 1, 0.5, 1.5) + box(0.75, 1.5, 0.75, 1)", 2, 0.625, 4},
                                           {"polygon(0.1, 0.1, 0.1, 1.3, 1.7, 0.1)", 2, 0.96, 4.8},
                                           {"ball(0, 0, 1) * domain", 2, kPi / 4, 2 + kPi / 2},
                                           {"domain - ball(1, 1, 1, 0.5)", 3, 8 - kPi / 6, 24 + kPi}}) {
    SCOPED_TRACE(s.region);
    Settings given = {{"domain.x", "0\n2"}, {"domain.y", "0\n2"}, {"region", s.region}};
    if (s.dimensions == 3) given["domain.z"] = "0\n2";
    const pde::Space space(task_of(given));
    const PointSet edge = space.geometry().boundary(8000, 1, nullptr);
    const at::Tensor normals = edge.given.narrow(0, 0, s.dimensions);
    EXPECT_NEAR(((edge.points - 0.3) * normals).sum(0).mean().item<double>() * s.surface / s.dimensions / s.volume, 1,
                0.02);
    EXPECT_TRUE(space.geometry().contains(edge.points).all().item<bool>());
    EXPECT_LT(space.geometry().contains(edge.points + 1e-5 * normals).sum().item<int64_t>(), 3);
    const at::Tensor anywhere = at::rand({s.dimensions, 20000}, at::kDouble) * 2;
    const at::Tensor inside = anywhere.index_select(1, space.geometry().contains(anywhere).nonzero().flatten());
    EXPECT_TRUE(close(space.geometry().interior(2000, 3).points.mean(1), inside.mean(1), 0.04));
  }
}

TEST(Collocation, SecondDerivativesThatEnterAsOneSumShareAChannel) {
  const Options task =
      task_of({{"domain.x", "0\n1"}, {"domain.y", "-1\n1"}, {"domain.t", "0\n2"}, {"unknowns.k", "0.5"}});
  const pde::Space space(task);
  const PointSet set = space.geometry().interior(50, 0);
  const pde::FieldNetwork network =
      pde::field_network(space, Options("model", nn::network_options(), {}), 2, {}, 0, at::kDouble);
  const at::Tensor x = at::randn({size_of(network.layout())}, at::kDouble) * 0.3;
  const auto term = [&](const std::string& text) {
    return std::make_shared<pde::Term>(std::vector{text}, pde::Expressions{pde::parse_formula(text, space.scope, "")},
                                       1);
  };
  for (const auto& [text, channels] : std::map<std::string, int>{{"3*u_tt - 2*laplace(u) + u*u_x", 5},
                                                                 {"u_t - k*laplace(u)", 5},
                                                                 {"u_xx + x*u_yy", 5},
                                                                 {"u_xx*u_yy", 5},
                                                                 {"laplace(u) + u_xy", 6}}) {
    EXPECT_EQ(term(text)->jet.size(), channels) << text;
    const pde::Collocation shared(network, {{term(text), set}}), apart(network, {{term(text + " + 1e-300*u_xt"), set}});
    EXPECT_TRUE(close(shared.residuals(x), apart.residuals(x), 1e-12));
    EXPECT_TRUE(close(shared.linearize(x).transposed, apart.linearize(x).transposed, 1e-12));
  }
}

TEST(Collocation, GradientAndJacobianAreThoseOfTheResiduals) {
  const Options task = task_of({{"domain.x", "0\n1"},
                                {"domain.y", "-1\n1"},
                                {"domain.t", "0\n2"},
                                {"periodic", "y"},
                                {"unknowns.k", "0.5"},
                                {"equation", "p_t + d(k*p*q_x, y) = sin(x)\nq_t*k^2 = q_xx + p"},
                                {"boundary", "p_n + q = t on x = 1"},
                                {"initial", "q = y"}});
  const pde::Space space(task);
  const pde::Equations::Sites sites = pde::Equations(space, task).sites(space.geometry().interior(100, 0), 10, 0);
  const Options model(
      "model", pde::operator_network_options(),
      {{"model.kind", "fourier"}, {"model.frequencies", "2"}, {"model.width", "5"}, {"model.basis", "3"}});
  for (const at::Tensor& sensed : {at::Tensor(), at::randn({3, 6}, at::kDouble)}) {
    const pde::Collocation f(pde::field_network(space, model, 2, sensed, 0, at::kDouble), sites, {sensed});
    const at::Tensor x = at::randn({size_of(f.layout())}, at::kDouble) * 0.5, v = at::randn_like(x),
                     u = at::randn({f.rows()}, at::kDouble);
    const Linearization at = f.linearize(x);
    EXPECT_TRUE(
        close(at.transposed.t().mv(v), (f.residuals(x.add(v, 1e-6)) - f.residuals(x.sub(v, 1e-6))) / 2e-6, 1e-7));
    EXPECT_TRUE(close(f.gradient(x), at.transposed.mv(at.residuals), 1e-12));
    EXPECT_TRUE(close(f.pull(x, u), at.transposed.mv(u), 1e-12));
    EXPECT_NEAR(f.terms(x).at("loss") / at.value, 1, 1e-12);
  }
}

}  // namespace
}  // namespace palmette::testing
