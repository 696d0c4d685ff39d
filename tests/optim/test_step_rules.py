"""Methods that set their own steps, or weigh several losses, against their formulas and closed forms."""

import copy
import math
import runpy
from itertools import permutations, product

import palmette
import pytest
import torch
from palmette import optim
from support import ROOT, refusal, result
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close
from training import distance, metrics, rewound, same_bits, train

DOUBLE = torch.float64


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape):
    return torch.randn(*shape, dtype=DOUBLE)


def logistic(samples=40, size=5):
    a = random(samples, size)
    return lambda x, rows=slice(None): torch.nn.functional.softplus(a[rows] @ x).mean() + 0.05 * x.square().sum()


def test_the_multiplicative_hypergradient_follows_the_cosine():
    f, x = logistic(), random(5).requires_grad_()
    y, rate, before = x.detach().clone(), 0.1, None
    optimizer = optim.SGDHD([x], lr=rate, hyper_lr=0.3)
    for _ in range(8):
        x.grad = g = jacobian(f, y)
        optimizer.step()
        rate *= 1 if before is None else 1 + 0.3 * torch.cosine_similarity(g, before, 0)
        y, before = y - rate * g, g
    assert_close(x.detach(), y)
    assert rate > 0.3


def test_optimistic_amsgrad_steps_ahead_along_the_extrapolated_gradient():
    x = random(7).requires_grad_()
    optimizer, hidden, seen = optim.OptAMSGrad([x], lr=0.1, history=3), x.detach().clone(), []
    m = v = most = guess = torch.zeros_like(hidden)
    for t in range(1, 9):
        x.grad = g = random(7)
        optimizer.step()
        v = 0.99 * v + 0.01 * (g - guess) ** 2
        most, seen = most.maximum(v), [*seen[-2:], g]
        if len(seen) == 3:
            changes = torch.stack(seen).diff(dim=0)
            z = torch.linalg.solve(changes @ changes.T + 1e-3 * torch.eye(2, dtype=DOUBLE), torch.ones(2, dtype=DOUBLE))
            guess = z / z.sum() @ torch.stack(seen[1:])
        scale = 0.1 / (1 - 0.9**t) / ((most / (1 - 0.99**t)).sqrt() + 1e-8)
        ahead, m = 0.9 * m + 0.1 * guess, 0.9 * m + 0.1 * g
        hidden = hidden - scale * m
        assert_close(x.detach(), hidden - scale * ahead)


def test_euclidean_riemannian_adam_is_adam_and_points_keep_to_their_manifold():
    start = [random(6, 4) / 5, random(5)]
    copies = [[p.clone().float().requires_grad_() for p in start] for _ in range(4)]
    optimizers = [
        optim.RiemannianAdam(p, lr=0.3, manifold=m)
        for p, m in zip(copies, ["euclidean", "sphere", "poincare"], strict=False)
    ]
    optimizers.append(torch.optim.Adam(copies[3], lr=0.3))
    for _ in range(60):
        for parameters, optimizer in zip(copies, optimizers, strict=True):
            for p, towards in zip(parameters, start, strict=True):
                p.grad = -towards.float()
            optimizer.step()
    assert_close(copies[0], copies[3], rtol=1e-4, atol=1e-4)
    assert_close(copies[1][0].norm(dim=1), torch.ones(6))
    assert_close(copies[2][0].norm(dim=1), torch.full([6], 0.996))


@pytest.mark.parametrize(
    "options", [{}, {"manifold": "poincare"}, {"manifold": "poincare", "exact": True, "amsgrad": True}]
)
def test_riemannian_adam_takes_the_same_steps_in_float32(options):
    wide = (random(6, 4) / 8).requires_grad_()
    narrow = wide.detach().float().requires_grad_()
    optimizers = [optim.RiemannianAdam([p], lr=0.02, **options) for p in (wide, narrow)]
    for g in random(10, 6, 4):
        wide.grad, narrow.grad = g, g.float()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(narrow, wide.float(), rtol=1e-4, atol=1e-5)
    with pytest.raises(ValueError, match="points='all'"):
        optim.RiemannianAdam([random(4).requires_grad_()], **options)


def test_mfac_bears_large_dependent_gradients_in_float32():
    a, x = 10 * torch.randn(64, 10), torch.randn(10, requires_grad=True)
    optimizer, start = optim.MFAC([x], window=64), x.detach().norm()
    for _ in range(100):
        x.grad = a.T @ (a @ x.detach())
        before = x.detach().clone()
        optimizer.step()
        assert 0 < x.grad @ (before - x.detach()) < 1.01 * 64e-3  # g^T F^-1 g is at most the window.
    assert x.norm() < start


@pytest.mark.slow
def test_the_example_embeds_a_tree_better_in_the_ball():
    distortion = runpy.run_path(str(ROOT / "examples/tree.py"))["distortion"]
    assert distortion("poincare") < 0.7 * distortion("euclidean")


def test_oasis_on_a_separable_quadratic_has_the_exact_diagonal_and_the_rate_one_half():
    curvatures, x = torch.logspace(-1, 3, 6, dtype=DOUBLE), random(6).requires_grad_()
    optimizer, start = optim.OASIS([x], first_step=0.25), x.detach().clone()
    for _ in range(4):
        optimizer.step(lambda: (curvatures * x.square()).sum() / 2)
    assert_close(x.detach(), start * 0.75 / 8, rtol=1e-5, atol=0)


def test_ai_sarah_takes_newtons_step_on_the_next_estimate_and_converges_linearly():
    f, x = logistic(), (random(5) / 10).requires_grad_()
    optimizer, start, rows = optim.AISARAH([x]), x.detach().clone(), slice(0, 8)
    v, a = jacobian(f, start), torch.zeros((), dtype=DOUBLE)

    def batch_gradient(y):
        return jacobian(lambda z: f(z, rows), y, create_graph=True)

    def xi(step):
        return (batch_gradient(start - step * v) - batch_gradient(start) + v).square().sum()

    optimizer.step(lambda: f(x, rows), lambda: f(x))
    assert_close(x.detach(), start + jacobian(xi, a) / hessian(xi, a).abs() * v, rtol=1e-5, atol=1e-6)
    for _ in range(400):
        rows = torch.randint(40, (8,))
        optimizer.step(lambda rows=rows: f(x, rows), lambda: f(x))
    assert jacobian(f, x.detach()).norm() < 1e-7


def test_aprox_stops_at_the_bound_and_is_implicit_ftrl_at_a_constant_rate():
    f, start = logistic(), random(5)
    x, y, z = (start.clone().requires_grad_() for _ in range(3))
    first, second = optim.AProx([x], lr=8), optim.ImplicitFTRL([y], lr=8)
    averaging = optim.ImplicitFTRL([z], lr=0.5, power=0.5, lower_bound=-1e9)
    expected, total, truncated = start, 0, []
    for t in range(1, 9):
        g = jacobian(f, expected)
        truncated.append(f(expected) / g.dot(g) < 8)
        expected = expected - min(8, f(expected) / g.dot(g)) * g
        total = total + jacobian(f, z.detach())
        first.step(lambda: f(x)), second.step(lambda: f(y)), averaging.step(lambda: f(z))
        assert_close([x, y, z], [expected, expected, start - 0.5 / math.sqrt(t) * total])
    assert any(truncated)


@pytest.mark.parametrize("rate", [0.01, 1, 100])
def test_the_prox_linear_step_minimises_its_model(rate):
    a, b, x = random(4, 6), random(4), random(6).requires_grad_()
    start = x.detach().clone()
    optim.AProx([x], lr=rate, model="prox-linear").step(lambda: (a @ x).square() - b)
    r, j = (a @ start).square() - b, jacobian(lambda y: (a @ y).square(), start)
    steps = x.detach() - start + torch.cat([torch.zeros(1, 6), 1e-4 * random(500, 6)])
    assert ((r + steps @ j.T).abs().mean(1) + steps.square().sum(1) / (2 * rate)).argmin() == 0


@pytest.mark.parametrize("rate", [0.1, 100])
def test_the_proximal_step_of_least_squares_solves_its_system(rate):
    a, b, x = random(9, 4), random(9), random(4).requires_grad_()
    expected = torch.linalg.solve(a.T @ a + torch.eye(4) / rate, a.T @ b + x.detach() / rate)
    optim.AProx([x], lr=rate, model="proximal", inner_steps=100).step(lambda: a @ x - b)
    assert_close(x.detach(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("model", ["truncated", "prox-linear", "proximal"])
@pytest.mark.parametrize("rate", [0.05, 20])
def test_each_model_is_minimised_within_the_bounds(model, rate):
    a, b = random(4, 6), 10 * random(4)
    start = (a.T @ b).sign() * torch.tensor([0.299, 0.299, 0, 0, -0.2, -0.2], dtype=DOUBLE)
    x, r = start.clone().requires_grad_(), a @ start - b
    options = {"inner_steps": 200} if model == "proximal" else {}
    optim.AProx([x], lr=rate, model=model, bounds=(-0.3, 0.3), **options).step(lambda: a @ x - b)
    steps = (x.detach() + torch.cat([torch.zeros(1, 6), 1e-3 * random(2000, 6)])).clamp(-0.3, 0.3) - start
    values = {
        "truncated": (r @ r / 2 + steps @ a.T @ r).clamp(min=0),
        "prox-linear": (r + steps @ a.T).abs().mean(1),
        "proximal": (r + steps @ a.T).square().sum(1) / 2,
    }[model] + steps.square().sum(1) / (2 * rate)
    assert x.abs().max() == 0.3 and values[0] <= values.min() + 1e-9


def test_implicit_ftrl_within_bounds_is_lazy_projection():
    f, x = logistic(), torch.zeros(5, dtype=DOUBLE, requires_grad=True)
    optimizer, total = optim.ImplicitFTRL([x], lr=3, power=0.5, lower_bound=-1e9, bounds=(-0.2, 0.2)), 0
    for t in range(1, 9):
        total = total + jacobian(f, x.detach())
        optimizer.step(lambda: f(x))
        assert_close(x.detach(), (-3 / math.sqrt(t) * total).clamp(-0.2, 0.2))
    assert x.abs().max() == 0.2


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({"schedule": "root", "order": 3}, lambda d: 1 / (1 + (18 * d) ** 0.5)),
        ({"schedule": "root", "order": 4}, lambda d: 1 / (1 + (18 * d * d) ** (1 / 3))),
        ({"schedule": "aicn"}, lambda d: (math.sqrt(1 + 4 * d) - 1) / (2 * d)),
    ],
)
def test_newtons_schedules(options, rate):
    f, x = logistic(), random(5).requires_grad_()
    start = x.detach().clone()
    direction = torch.linalg.solve(hessian(f, start), g := jacobian(f, start))
    optim.Newton([x], smoothness=2, **options).step(lambda: f(x))
    assert_close(x.detach(), start - rate(g.dot(direction).sqrt()) * direction, rtol=1e-6, atol=1e-7)


def test_newtons_backtracking_converges_from_where_full_steps_diverge():
    x = torch.tensor([5.0, -30.0], dtype=DOUBLE, requires_grad=True)
    optim.Newton([x], iterations=40).step(lambda: (1 + x.square()).sqrt().sum())
    assert x.abs().max() < 1e-7


def test_pcgrad_removes_only_what_opposes():
    for b in ([-1.0, 1.0, 0.5], [1.0, 1.0, 0.5]):
        a, b, x = torch.tensor([2.0, 0.0, 1.0]), torch.tensor(b), torch.zeros(3, requires_grad=True)
        optim.PCGrad([x], base="sgd", base_options={"lr": 1}).step(lambda a=a, b=b, x=x: {"a": a @ x, "b": b @ x})
        assert_close(-x.detach(), a + b - min(0, a @ b) * (b / (b @ b) + a / (a @ a)))


def test_pcgrad_projects_three_gradients_one_after_another():
    g, x = torch.eye(3, dtype=DOUBLE) - 0.3 + 0.1 * random(3, 3), torch.zeros(3, dtype=DOUBLE, requires_grad=True)
    optim.PCGrad([x], base="sgd", base_options={"lr": 1}).step(lambda: list(g @ x))

    def projected(own, others):
        for other in g[list(others)]:
            own = own - min(0, own @ other) / (other @ other) * other
        return own

    choices = [[projected(g[i], order) for order in permutations({0, 1, 2} - {i})] for i in range(3)]
    assert sum(torch.allclose(-x, sum(parts)) for parts in product(*choices)) == 1


def test_a_base_routes_by_the_modules_roles():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)).double()
    twin, ids = copy.deepcopy(model), torch.arange(9)
    optim.PCGrad(model, base="muon").step(lambda: [model(ids).square().mean() / 2 for _ in range(2)])
    twin(ids).square().mean().backward()
    optim.Muon(twin).step()
    assert_close(model.state_dict(), twin.state_dict())


def test_discover_converges_where_sgd_keeps_the_noise_between_clusters():
    centres, ends = 10 * random(4, 3), []
    for make in (lambda p: optim.Discover(p, intake=0.5, base_options={"lr": 0.1}), lambda p: optim.SGD(p, lr=0.1)):
        x = random(3).requires_grad_()
        optimizer = make([x])
        for n in torch.randint(4, (400,)).tolist():

            def loss(x=x, n=n):
                return (x - centres[n]).square().sum() / 2

            x.grad = x.detach() - centres[n]
            optimizer.step(lambda n=n, loss=loss: {i: loss() if i == n else None for i in range(4)})
        ends.append((x - centres.mean(0)).norm())
    assert ends[0] < 1e-6 and ends[1] > 0.3


def test_adadagrads_batch_is_that_of_the_norm_test():
    g, x = random(16, 5) + 0.3, torch.zeros(5, dtype=DOUBLE, requires_grad=True)
    optimizer = optim.AdAdaGrad([x], batch=16, threshold=0.2)
    assert optimizer.batch == 16
    optimizer.step(lambda: list(g @ x / 16))
    assert optimizer.batch == math.ceil(g.var(0).sum() / (0.2 * g.mean(0).norm()) ** 2) > 16
    assert_close(x.detach(), -0.01 * g.mean(0).sign())


@pytest.mark.parametrize("test", ["inner-product", "augmented"])
def test_adadagrads_other_tests_tell_noise_along_the_gradient_from_the_rest(test):
    g, x = random(16, 5) + 0.3, torch.zeros(5, dtype=DOUBLE, requires_grad=True)
    options = {"orthogonal": 0.15} if test == "augmented" else {}
    optimizer = optim.AdAdaGrad([x], batch=16, threshold=0.1, test=test, base="adagrad-norm", **options)
    optimizer.step(lambda: list(g @ x / 16))
    mean = g.mean(0)
    along = (g @ mean).var() / (0.1 * mean @ mean) ** 2
    across = (g - torch.outer(g @ mean, mean) / (mean @ mean)).var(0).sum() / (0.15 * mean.norm()) ** 2
    assert 16 < along < across and optimizer.batch == math.ceil(across if options else along)
    assert_close(x.detach(), -mean / (0.01 + mean @ mean).sqrt())


def test_gconds_stochastic_mode_differentiates_one_loss_a_step():
    x, passes = random(3).requires_grad_(), []
    start, optimizer = x.detach().clone(), optim.GCond([x], accumulation=4, stochastic=True)

    def losses():
        terms = {"a": x.square().sum(), "b": x.sum()}
        for name, loss in terms.items():
            loss.register_hook(lambda _, name=name: passes.append(name))
        return terms

    for step in range(4):
        assert torch.equal(x, start), step
        optimizer.step(losses)
        assert optimizer.gradient_norm > 0
    assert passes == ["a", "a", "b", "b"] and not torch.equal(x, start)
    with pytest.raises(ValueError, match="multiple of 2"):
        optim.GCond([x], accumulation=3, stochastic=True).step(losses)


def test_dual_ascent_finds_the_projection_and_its_multiplier():
    point, x = torch.tensor([3.0, 4.0], dtype=DOUBLE), random(2).requires_grad_()
    options = {"constraints": ["ball", "idle"], "limits": [1, 50], "base": "sgd", "base_options": {"lr": 0.05}}
    optimizer = optim.DualAscent([x], iterations=2, **options)

    def losses():
        return {"distance": (x - point).square().sum(), "ball": x.square().sum(), "idle": x.sum()}

    for _ in range(10):
        optimizer.step(losses)
    assert optimizer.counters()["violation"] > 0.1
    for _ in range(300):
        optimizer.step(losses)
    assert_close(x.detach(), point / 5, rtol=0, atol=1e-6)
    found = optimizer.counters()
    assert found["multiplier.ball"] == pytest.approx(4) and found["multiplier.idle"] == 0 and found["violation"] < 1e-6


def test_proxy_prox_solves_its_subproblem_and_ends_at_the_costly_minimum():
    costly, x = random(60, 4), random(4).requires_grad_()
    cheap, b, start = costly[:30], random(60), x.detach().clone()
    optimizer = optim.ProxyProx([x], reach=2, inner_steps=30)
    closures = lambda: (costly @ x - b).square().mean() / 2, lambda: (cheap @ x).square().mean() / 2
    optimizer.step(*closures)
    step = torch.linalg.solve(cheap.T @ cheap / 30 + torch.eye(4) / 2, costly.T @ (costly @ start - b) / 60)
    assert_close(x.detach(), start - step)
    for _ in range(30):
        optimizer.step(*closures)
    assert_close(x.detach(), torch.linalg.lstsq(costly, b).solution)


def test_state_that_is_too_large_is_refused_with_its_size():
    with pytest.raises(ValueError, match=r"window of 1024 gradients needs 41 GB"):
        optim.MFAC([torch.empty(10**7, requires_grad=True)])
    x = torch.zeros(10**5, requires_grad=True)
    with pytest.raises(ValueError, match=r"needs 320 GB.*take lbfgs"):
        optim.Newton([x]).step(x.sum)


SPIRALS = ROOT / "examples/spirals.toml"
PDE = {"task.kind": "pde", "task.domain.x": "[0, 1]", "task.equation": "u_xx = -u", "task.boundary": "u = 1 + x"}


def flags(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


@pytest.mark.parametrize(
    "name", ["oasis", "ai-sarah", "aprox", "implicit-ftrl", "newton", "discover", "adadagrad", "pcgrad", "proxy-prox"]
)
def test_each_trains_a_classifier_and_resumes_to_the_same_bits(tmp_path, name):
    settings = {"optimizer.name": name, "train.steps": 60, "train.checkpoint_every": 25, "model.width": 8}
    if name == "newton":
        settings |= {"train.steps": 12, "train.checkpoint_every": 5, "model.layers": 1}
    palmette.train(SPIRALS, tmp_path / "a", settings=settings)
    losses = metrics(tmp_path / "a", "validation_loss")
    assert losses[-1][1] < math.log(3)
    palmette.train(SPIRALS, rewound(tmp_path / "a", tmp_path / "b"), settings=settings, resume=True)
    assert same_bits(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("name", ["pcgrad", "gcond", "dual-ascent"])
def test_a_pdes_terms_are_its_losses_on_one_rank_or_two(tmp_path, name):
    (config := tmp_path / "empty.toml").touch()
    settings = flags(PDE | {"optimizer.name": name, "train.steps": 80, "task.points": 32, "model.width": 8})
    one = result("train", config, "-o", tmp_path / "one", *settings)
    assert one["loss"] < 0.5 * metrics(tmp_path / "one", "loss")[0][1]
    assert ("violation" in one["metrics"]) == (name == "dual-ascent")
    result("train", config, "-o", tmp_path / "two", *settings, "--ranks", 2)
    assert distance(tmp_path / "one", tmp_path / "two") < 1e-8


@pytest.mark.parametrize(("test", "threshold"), [("norm", 0.5), ("inner-product", 0.02)])
def test_the_ranks_gradients_serve_as_adadagrads_shares(tmp_path, text, test, threshold):
    changes = {
        "optimizer__name": "adadagrad",
        "optimizer__test": test,
        "optimizer__threshold": threshold,
        "optimizer__max_batch": 24,
        "train__steps": 12,
    }
    one = train(tmp_path / "one", text, **changes, optimizer__shares=2)
    two = train(tmp_path / "two", text, "--ranks", 2, **changes)
    assert one["tokens"] == two["tokens"] > 12 * 4 * 32 and two["metrics"]["gradients"] == 12
    assert distance(tmp_path / "one", tmp_path / "two") < 1e-3


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"optimizer.name": "pcgrad"}, "take an update rule such as adamw"),
        ({"optimizer.name": "discover"}, "take sgd with momentum"),
        ({"optimizer.name": "ai-sarah"}, "take oasis"),
        ({"optimizer.name": "newton"}, "GB"),
        ({"optimizer.name": "oasis", "train.dtype": "bfloat16"}, "too coarse"),
        ({"optimizer.name": "adam-hd", "parallel.shard": 1}, "Take ldog"),
        ({"optimizer.name": "adadagrad", "optimizer.base": "lbfgs"}, "must be an update rule"),
        ({"optimizer.name": "adadagrad", "parallel.method": "diloco"}, "plain ddp"),
        ({"optimizer.name": "sgd-hd", "optimizer.rule": "additive"}, "1e-6 for SGD"),
        ({"base.lr": 1}, "no base is named"),
    ],
)
def test_what_a_language_model_cannot_give_is_refused(tmp_path, text, settings, words):
    config = ROOT / "examples/lm.toml"
    assert words in refusal("train", config, "-o", tmp_path / "run", *flags({"task.text": text} | settings))
