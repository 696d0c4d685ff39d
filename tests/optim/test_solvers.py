"""The solvers from Python, against closed forms and PyTorch."""

import copy
import io
import math

import palmette
import pytest
import torch
from palmette import optim
from support import ROOT
from torch import nn

DOUBLE = torch.float64


def leaf(*shape):
    return torch.randn(*shape, dtype=DOUBLE).requires_grad_()


def network(inputs=2, width=6, outputs=1):
    layers = [nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)]
    return nn.Sequential(*layers).double()


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def rosenbrock(x):
    return torch.cat([10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1]])


def interpolation(coarse):
    return nn.functional.interpolate(torch.eye(coarse)[None], 2 * coarse - 1, mode="linear", align_corners=True)[0].T


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


MAKERS = {
    "lbfgs": optim.LBFGS,
    "ssbroyden": optim.SSBroyden,
    "levenberg-marquardt": optim.LevenbergMarquardt,
    "egn": lambda model: optim.EGN(model, momentum=0.5),
    "spqn": lambda model: optim.SPQN(model, local_steps=3, overlap=1),
    "adagb2": lambda model: optim.ADAGB2(model, curvature=True, iterations=4),
    "ml-adagb2": lambda model: optim.MLADAGB2(
        model, hierarchy="layers", smoother="adamw", start_cycles=2, smoother_options={"lr": 0.01}
    ),
    "dd-adagb2": lambda model: optim.DDADAGB2(model, smoother="lbfgs"),
    "mofftr": lambda model: optim.MOFFTR(model, hierarchy="layers", lr=0.05, weights="divergent"),
    "oasis": lambda model: optim.OASIS(model, iterations=4),
    "ai-sarah": lambda model: optim.AISARAH(model, iterations=4),
    "aprox": lambda model: optim.AProx(model, model="prox-linear", lr=10),
    "implicit-ftrl": lambda model: optim.ImplicitFTRL(model, iterations=8, power=0.2),
    "newton": optim.Newton,
    "proxy-prox": lambda model: optim.ProxyProx(model, inner_steps=3),
    "pcgrad": lambda model: optim.PCGrad(model, base_options={"lr": 0.03}),
    "gcond": lambda model: optim.GCond(model, base="soap", base_options={"lr": 0.03, "beta1": 0}),
    "discover": lambda model: optim.Discover(model, iterations=8, base_options={"lr": 0.3}),
    "adadagrad": lambda model: optim.AdAdaGrad(model, base_options={"lr": 0.1}),
    "dual-ascent": lambda model: optim.DualAscent(model, constraints=[1, 2], penalty=50, base_options={"lr": 0.03}),
}


def closures(name, model, x, target):
    def part(i):
        return (model(x[i::3]) - target[i::3]).square().mean() / 3

    if name in ("pcgrad", "gcond", "discover", "adadagrad", "dual-ascent"):
        return [lambda: [part(0), part(1), part(2)]]
    return [lambda: (model(x), target)] * (2 if name in ("ai-sarah", "proxy-prox") else 1)


@pytest.mark.parametrize("name", [method["name"] for method in palmette.methods() if method["family"] == "solver"])
def test_each_descends_and_resumes_exactly(name):
    model, x = network(), torch.randn(30, 2, dtype=DOUBLE)
    twin, target = copy.deepcopy(model), x.prod(1, keepdim=True).sin()
    optimizer, first = MAKERS[name](model), (model(x) - target).square().mean()
    for _ in range(3):
        optimizer.step(*closures(name, model, x, target))
    torch.save((model.state_dict(), optimizer.state_dict()), saved := io.BytesIO())
    weights, state = torch.load(io.BytesIO(saved.getvalue()))
    twin.load_state_dict(weights)
    (resumed := MAKERS[name](twin)).load_state_dict(state)
    for _ in range(25):
        optimizer.step(*closures(name, model, x, target))
        resumed.step(*closures(name, twin, x, target))
    assert flat(model).equal(flat(twin))
    assert (model(x) - target).square().mean() < 0.6 * first


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (optim.LBFGS, {"memory": 5}),
        (optim.SSBroyden, {}),
        (optim.LevenbergMarquardt, {}),
        (optim.EGN, {}),
        (optim.LevenbergMarquardt, {"jacobian": "matrix-free"}),
        (optim.SPQN, {"local_steps": 2, "variant": "multiplicative", "memory": 10}),
    ],
)
def test_rosenbrocks_valley(method, options):
    x = torch.tensor([0.2, 1.5, 0.5, 1, 0.3, 0.8], dtype=DOUBLE, requires_grad=True)
    optimizer = method([x], iterations=300, **options)
    assert optimizer.step(lambda: rosenbrock(x)) > 1
    torch.testing.assert_close(x.detach(), torch.ones_like(x), rtol=0, atol=1e-7)


def trajectory(make, steps):
    """Points and gradients on a convex function that is not quadratic."""
    torch.manual_seed(1)
    x, a = leaf(8), torch.randn(20, 8, dtype=DOUBLE)
    optimizer, points, gradients = make([x]), [], []
    for _ in range(steps):
        points.append(x.detach().clone())
        gradients.append(torch.autograd.grad((a @ x).cosh().log().sum(), x)[0])
        optimizer.step(lambda: (a @ x).cosh().log().sum())
    return optimizer, torch.stack(points), torch.stack(gradients)


def assert_parallel(a, b):
    torch.testing.assert_close(a / a.norm(), b / b.norm())


def test_lbfgs_steps_along_the_direction_of_dense_updates():
    _, x, g = trajectory(lambda p: optim.LBFGS(p, memory=3), 9)
    s, y, eye = x.diff(dim=0), g.diff(dim=0), torch.eye(8, dtype=DOUBLE)
    for k in range(1, 8):
        inverse = eye * (s[k - 1] @ y[k - 1]) / (y[k - 1] @ y[k - 1])
        for i in range(max(0, k - 3), k):
            left = eye - s[i].outer(y[i]) / (s[i] @ y[i])
            inverse = left @ inverse @ left.T + s[i].outer(s[i]) / (s[i] @ y[i])
        assert_parallel(s[k], -inverse @ g[k])
        assert abs(g[k + 1] @ s[k]) <= 0.9 * abs(g[k] @ s[k])
    assert trajectory(lambda p: optim.SPQN(p, memory=3, local_steps=0, momentum=0), 9)[1].equal(x)


def test_broydens_matrix_is_positive_and_meets_the_secant_equation():
    _, x, g = trajectory(optim.SSBroyden, 7)
    state = trajectory(optim.SSBroyden, 6)[0].state_dict()["state"][0]
    inverse = state["inverse"] * state["scale"]
    torch.testing.assert_close(inverse @ (g[6] - g[5]), x[6] - x[5])
    assert torch.linalg.eigvalsh(inverse)[0] > 0 and state["scale"] != 1


def test_broyden_follows_the_direct_form_of_its_class():
    """Al-Baali's update is of the Hessian B; the solver holds the inverse."""
    _, x, g = trajectory(optim.SSBroyden, 8)
    matrix = torch.eye(8, dtype=DOUBLE)
    for s, y, gradient in zip(x.diff(dim=0), g.diff(dim=0), g, strict=False):
        assert_parallel(s, -torch.linalg.solve(matrix, gradient))
        bs = matrix @ s
        b, h = s @ bs / (y @ s), y @ torch.linalg.solve(matrix, y) / (y @ s)
        a = b * h - 1
        rho = min(1, h * (1 - (a / (1 + a)).sqrt()))
        theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
        q, m = abs(1 + theta * a) ** (-1 / 7), min(1, 1 / b)
        tau = min(m * q, 1 + theta * a) if theta <= 0 else m * min(q, 1 / theta)
        w = y / (y @ s) - bs / (s @ bs)
        matrix = tau * (matrix - bs.outer(bs) / (s @ bs) + theta * (s @ bs) * w.outer(w)) + y.outer(y) / (y @ s)


def test_divergent_weights_are_the_largest_gradient_times_a_power_of_the_step():
    _, x, g = trajectory(lambda p: optim.MOFFTR(p, levels=1, weights="divergent", growth=0.3, first_weight=0.5), 8)
    weights = g.abs().cummax(0).values.clamp_min(0.5) * torch.arange(1, 9, dtype=DOUBLE)[:, None] ** 0.3
    torch.testing.assert_close(x.diff(dim=0), -(g / weights)[:-1])


@pytest.mark.parametrize("variant", ["as", "ras", "wras", "ash", "rash", "wash"])
def test_the_schwarz_variants_solve_their_textbook_systems(variant):
    a, b, x = torch.randn(20, 6, dtype=DOUBLE), torch.randn(20, dtype=DOUBLE), leaf(6)
    hessian, gradient = a.T @ a, (a.T @ (a @ x - b)).detach()
    shares = {"all": torch.ones(2, 4), "own": torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1]])}
    shares["even"] = torch.tensor([[1, 1, 0.5, 0.5], [0.5, 0.5, 1, 1]])
    left, right = {"as": ("all", "all"), "ras": ("own", "all"), "wras": ("even", "all")}.get(variant) or {
        "ash": ("all", "own"),
        "rash": ("own", "own"),
        "wash": ("all", "even"),
    }[variant]
    expected, points = torch.zeros(6, dtype=DOUBLE), []
    for i, part in enumerate([slice(0, 4), slice(2, 6)]):
        expected[part] -= shares[left][i] * torch.linalg.solve(hessian[part, part], shares[right][i] * gradient[part])
    options = {"subdomains": 2, "overlap": 1, "local_steps": 1000, "admission": 0, "exit": 0, "curvature": True}
    before = x.detach().clone()
    optim.DDADAGB2([x], variant=variant, **options).step(lambda: points.append(x.detach().clone()) or a @ x - b)
    torch.testing.assert_close(points[-2] - before, expected, rtol=0, atol=1e-5)  # The last is for the curvature.


def test_egn_averages_its_steps_halves_them_and_adapts_its_damping():
    x, targets = torch.zeros(1, dtype=DOUBLE, requires_grad=True), torch.tensor([[1.0], [5.0]], dtype=DOUBLE)
    optimizer = optim.EGN([x], momentum=0.5, line_search=False)
    optimizer.step(lambda: x - targets[0])  # 1 / (1 + 1). The model is exact, so the damping halves.
    optimizer.step(lambda: x - targets[1])  # 4.5 / (1 + 0.5)
    assert x.item() == pytest.approx(0.5 + (0.25 * 0.5 + 0.5 * 3) / 0.75) and optimizer.counters()["damping"] == 0.25
    x = torch.full((1,), 2.0, dtype=DOUBLE, requires_grad=True)
    optim.EGN([x], damping=1e-12).step(x.atan)  # Newton's step of 5 atan(2) overshoots.
    assert x.item() == pytest.approx(2 - 2.5 * math.atan(2))


@pytest.mark.parametrize(
    "make", [lambda p: optim.ADAGB2(p, first_weight=1), lambda p: optim.MOFFTR(p, first_weight=1, levels=1)]
)
def test_one_level_without_bounds_is_adagrad(make):
    class Adagrad(torch.optim.Adagrad):
        def step(self, closure):
            self.zero_grad()
            closure().backward()
            super().step()

    expected = trajectory(lambda p: Adagrad(p, lr=1, initial_accumulator_value=1, eps=0), 10)[1]
    torch.testing.assert_close(trajectory(make, 10)[1], expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("samples", [4, 60])
@pytest.mark.parametrize("loss", ["squared", "cross-entropy"])
def test_egn_solves_the_damped_gauss_newton_system(loss, samples):
    model, x = network(outputs=3, width=4), torch.randn(samples, 2, dtype=DOUBLE)
    target = torch.randn(samples, 3, dtype=DOUBLE) if loss == "squared" else torch.randint(3, (samples,))

    def of_outputs(outputs):
        return (
            (outputs - target).square().sum(1).mean() / 2
            if loss == "squared"
            else nn.functional.cross_entropy(outputs, target)
        )

    parts = torch.func.jacrev(lambda p: torch.func.functional_call(model, p, x).flatten())(
        dict(model.named_parameters())
    )
    jacobian, outputs = torch.cat([part.flatten(1) for part in parts.values()], 1).detach(), model(x).detach()
    hessian = torch.func.hessian(of_outputs)(outputs).view(3 * samples, -1)
    matrix = jacobian.T @ hessian @ jacobian + 0.1 * torch.eye(jacobian.shape[1], dtype=DOUBLE)
    expected = flat(model) - torch.linalg.solve(matrix, jacobian.T @ torch.func.grad(of_outputs)(outputs).flatten())
    for given in (None, lambda: jacobian):
        twin = copy.deepcopy(model)
        optimizer = optim.EGN(twin, damping=0.1, adapt=False, line_search=False)
        assert optimizer.step(lambda twin=twin: (twin(x), target), jacobian=given) == pytest.approx(of_outputs(outputs))
        torch.testing.assert_close(flat(twin), expected)


def test_the_geodesic_correction_is_half_the_acceleration():
    start = torch.tensor([0.9, 0.8, 0.7], dtype=DOUBLE)
    jacobian = torch.func.jacrev(rosenbrock)(start)
    solve = -torch.linalg.solve(jacobian.T @ jacobian + torch.eye(3), jacobian.T)
    step = solve @ rosenbrock(start)
    second = torch.cat([-20 * step[:-1] ** 2, torch.zeros(2)])
    for geodesic in (False, True):
        x = start.clone().requires_grad_()
        optim.LevenbergMarquardt([x], geodesic=geodesic).step(lambda x=x: rosenbrock(x))
        torch.testing.assert_close(x.detach(), start + step + geodesic * solve @ second / 2)


@pytest.mark.parametrize("smoother", ["", "levenberg-marquardt", "lbfgs"])
def test_a_coarse_level_of_data_leaves_the_fine_solution_the_answer(smoother):
    a, b, x = torch.randn(400, 5, dtype=DOUBLE), torch.randn(400, dtype=DOUBLE), leaf(5)
    options = {"smoother": smoother} if smoother else {"curvature": True, "coarsest": 2}
    optimizer = optim.MLADAGB2(
        [x], coarse=[optim.Level(cost=0.1)], pre=0, post=0, admission=0, iterations=200, **options
    )
    optimizer.step(lambda: (a @ x, b), lambda: (a[:80] @ x, b[:80]))
    torch.testing.assert_close(x.detach(), torch.linalg.lstsq(a, b).solution, rtol=0, atol=1e-6)
    assert optimizer.counters()["admitted"] > 10


def membrane(u):
    n = len(u) - 1
    return u.diff().square().sum() * n / 2 + 8 * u.sum() / n


@pytest.mark.parametrize("own_problems", [True, False])
def test_the_users_own_levels_solve_an_obstacle_problem(own_problems):
    u, *below = (torch.zeros(n, dtype=DOUBLE, requires_grad=True) for n in (33, 17, 9, 5))
    lower, upper = torch.full((33,), -0.25), torch.ones(33)
    lower[[0, -1]] = upper[[0, -1]] = 0
    levels = [optim.Level([v] if own_problems else [], interpolation(len(v)).to_sparse_csr()) for v in below]
    optimizer = optim.MLADAGB2(
        [u], coarse=levels, bounds={u: (lower, upper)}, curvature=True, admission=0.1, iterations=50
    )
    optimizer.step(*(lambda v=v: membrane(v) for v in [u, *below * own_problems]))
    edge = (torch.linspace(0, 1, 33) - 0.5).abs()
    torch.testing.assert_close(u.detach(), (4 * (edge - 0.25).relu() ** 2 - 0.25).double(), rtol=0, atol=1e-5)
    assert u.min() == -0.25 and optimizer.counters()["level1.admitted"] > 0


def test_a_step_of_mofftr_below_stays_within_its_reach():
    u = leaf(17)
    before, gradient = u.detach().clone(), torch.autograd.grad(membrane(u), u)[0]
    optimizer = optim.MOFFTR(
        [u],
        coarse=[optim.Level(prolongation=interpolation(9))],
        pre=0,
        post=0,
        coarsest=50,
        reach=2,
        lr=0.01,
        admission=0,
    )
    optimizer.step(lambda: membrane(u))
    radius = 0.01 * (gradient / (0.01 + gradient**2).sqrt()).norm()
    assert radius < (u - before).norm() <= 2 * radius and optimizer.counters()["admitted"] == 1


def test_a_step_on_merged_inputs_is_as_long_as_a_fine_one():
    """Four inputs are equal, so their weights can be summed to one. A fine step would be 200 / w."""
    u, merged = torch.zeros(4, dtype=torch.float64, requires_grad=True), torch.ones(4, 1)
    level = optim.Level(prolongation=merged / 4, restriction=merged.T)
    optimizer = optim.MLADAGB2([u], coarse=[level], pre=0, post=0, coarsest=1, first_weight=1e5, admission=0)
    optimizer.step(lambda: (u.sum() - 100).square())
    assert optimizer.counters()["admitted"] == 1 and u.tolist() == pytest.approx(4 * [200 / 1e5], rel=1e-3)


def test_torchs_conventions_hold():
    model, x = network().float(), torch.randn(8, 2)
    model[0].bias.requires_grad_(False)
    optimizer, frozen = optim.ADAGB2(model.parameters(), lr=0.1), model[0].bias.clone()

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    scheduler, expected = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step), closure().item()
    assert optimizer.step(closure) == expected and closure() != expected and model[0].bias.equal(frozen)
    scheduler.step()
    before = flat(model)
    optimizer.step(closure)
    assert flat(model).equal(before)
    (searching := optim.LBFGS(model)).param_groups[0]["lr"] = 0.5
    with pytest.raises(ValueError, match="finds its own step"):
        searching.step(closure)


def test_a_target_may_depend_on_the_parameters_and_a_smoother_may_have_subdomains():
    a, b = leaf(4), leaf(4)
    optimizer = optim.MLADAGB2([a, b], hierarchy="layers", smoother="spqn", iterations=3)
    optimizer.step(lambda: (torch.cat([a, a]), torch.cat([b, torch.ones(4)])))
    torch.testing.assert_close(b.detach(), torch.ones_like(b))


def test_a_step_that_fails_leaves_the_parameters():
    model, calls = network(), iter(range(4))
    before, x = flat(model), torch.randn(5, 2, dtype=DOUBLE)
    with pytest.raises(ZeroDivisionError):
        optim.LBFGS(model, iterations=10).step(lambda: model(x) + 1 / (3 - next(calls)))
    with pytest.raises(RuntimeError, match="not finite"):
        optim.ADAGB2(model, bounds=(-0.1, 0.1)).step(lambda: model(x).sum() * torch.nan)
    assert flat(model).equal(before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: optim.LBFGS([x], bounds=(0, 1)).step(x.sum), "lbfgs cannot keep bounds"),
        (lambda x: optim.ADAGB2([("w", x)], bounds=(1, 0)), "bounds of 'w' cross"),
        (lambda x: optim.LBFGS([x, torch.ones(1, requires_grad=True)]), "'parameter 1' is Float"),
        (lambda x: optim.LevenbergMarquardt([x]).step(x.sum), "needs a sum of squares"),
        (lambda x: optim.EGN([x]).step(lambda: (x, x[:2])), r"outputs are \[3\] and its targets are \[2\]"),
        (lambda x: optim.LBFGS([x]).step(lambda: x.sum().detach()), "no gradient"),
        (lambda x: optim.MLADAGB2([x]).step(x.sum), "only 1 level"),
        (lambda x: optim.MLADAGB2([x], coarse=[optim.Level()]).step(x.sum), "1 closures for 2 levels"),
        (lambda x: optim.MLADAGB2([x], coarse=[optim.Level(prolongation=torch.ones(4, 2))]).step(x.sum), "has 4 rows"),
        (lambda x: optim.MLADAGB2([x], coarse=[optim.Level(prolongation=-torch.ones(3, 2))]), "negative"),
        (lambda x: optim.LBFGS([{"params": [x], "lr": 1}]), "no groups"),
        (lambda x: optim.LBFGS([x]).load_state_dict(torch.optim.LBFGS([x]).state_dict()), "not a state_dict"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(leaf(3))


def test_the_manuals_example_runs():
    exec((ROOT / "docs/guides/multilevel.md").read_text().split("```python\n")[1].split("```")[0], names := {})
    assert names["optimizer"].counters()["level1.work"] > 0
