"""Curvature on coarse levels, batches that grow, and the levels that are derived from a user's module."""

from functools import partial

import palmette
import pytest
import torch
from palmette import optim
from support import ROOT
from torch import nn
from torch.testing import assert_close
from training import rewound, same_bits

METHODS = [partial(optim.MLADAGB2, admission=0.01, exit=0.05), partial(optim.MOFFTR, reach=500)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def least_squares():
    """Its curvatures span a factor of a thousand, and a quarter of its rows have about the same."""
    a = torch.randn(400, 12).double() * torch.logspace(0, -1.5, 12).double()
    return a, a @ torch.randn(12).double() + 0.1 * torch.randn(400).double()


def fitted(make, a, b, cycles, **options):
    x = torch.zeros(12).double().requires_grad_()
    optimizer = make([x], lr=0.3, pre=0, post=0, coarsest=10, coarse=[optim.Level(cost=0.25)], **options)
    closures = [lambda n=n: ((a[:n] @ x)[:, None], b[:n, None]) for n in (400, 100)]
    return x, [optimizer.step(*closures).item() for _ in range(cycles)]


@pytest.mark.parametrize("make", METHODS)
def test_pairs_solve_what_plain_visits_cannot_and_never_raise_the_loss(make):
    a, b = least_squares()
    best = torch.linalg.lstsq(a, b).solution
    x, losses = fitted(make, a, b, 40, pairs=12)
    assert (x - best).norm() < 1e-5 < 0.1 < (fitted(make, a, b, 40)[0] - best).norm()
    assert losses[:20] == sorted(losses[:20], reverse=True)


def test_pairs_keep_bounds_and_find_the_least_within_them():
    a, b = least_squares()
    x, _ = fitted(METHODS[0], a, b, 150, pairs=12, bounds=(-0.5, 0.5))
    x = x.detach()
    assert x.abs().max() == 0.5 and ((x - a.T @ (a @ x - b) / 400).clamp(-0.5, 0.5) - x).norm() < 1e-6


def test_mofftrs_first_coarse_step_is_the_one_that_the_level_above_would_take():
    x, y, slope = torch.zeros(50).double().requires_grad_(), torch.zeros(50).double().requires_grad_(), torch.randn(50)
    optim.MOFFTR([x], pre=0, post=0, coarsest=1, coarse=[optim.Level()]).step(*[lambda: (slope * x).sum()] * 2)
    optim.MOFFTR([y], levels=1).step(lambda: (slope * y).sum())
    assert_close(x, y)


@pytest.mark.parametrize("make", METHODS)
def test_the_batch_grows_by_the_norm_test(make):
    g, x = torch.randn(16, 5).double() + 0.3, torch.zeros(5).double().requires_grad_()
    optimizer = make([x], noise=0.2, batch=16, coarse=[optim.Level(cost=0.5)])
    optimizer.step(lambda: list(g @ x / 16), lambda: (g[:8] @ x).mean())
    assert optimizer.batch == (g.var(0).sum() / (0.2 * g.mean(0).norm()) ** 2).ceil() > 16


@pytest.mark.parametrize("more", [{"noise": 0.5, "max_batch": 200}, {"pairs": 5}], ids=str)
def test_a_run_with_either_resumes_to_the_same_bits(tmp_path, more):
    settings = {"train.steps": 20, "train.checkpoint_every": 8, "model.width": 8, "train.batch": 32}
    settings |= {f"optimizer.{key}": value for key, value in ({"name": "ml-adagb2"} | more).items()}
    done = palmette.train(ROOT / "examples/spirals.toml", tmp_path / "a", settings=settings)["metrics"]
    assert "pairs" in more or (done["batch"] > 32 and done["work"] > done["gradients"] + done["level1.work"])
    copy = rewound(tmp_path / "a", tmp_path / "b")
    palmette.train(ROOT / "examples/spirals.toml", copy, settings=settings, resume=True)
    assert same_bits(tmp_path / "a", copy)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Network(nn.Module):
    def __init__(self, blocks, block):
        super().__init__()
        self.first = nn.Linear(2, 4)
        self.blocks = nn.ModuleList(block(nn.Linear(4, 4), nn.Tanh()) for _ in range(blocks))
        self.last = nn.Linear(4, 1)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x) if isinstance(block, Residual) else x + block(x)
        return self.last(x)


def outputs_by_level(model, x, hierarchy):
    """What the closure sees first on each level."""
    seen = []
    optimizer = optim.MLADAGB2(model, hierarchy=hierarchy, levels=2, admission=0, pre=0, post=0, coarsest=1, lr=0.01)
    optimizer.step(lambda: seen.append(model(x)) or seen[-1].square().mean())
    assert optimizer.counters()["level1.work"] < 0.7 * optimizer.counters()["level1.gradients"]
    return seen[0].detach(), seen[-1].detach()


@pytest.mark.parametrize("block", [Residual, nn.Sequential])
def test_a_level_of_depth_takes_half_as_many_steps_that_are_twice_as_long(block):
    model, x = Network(6, block).double(), torch.randn(9, 2).double()
    for other in model.blocks[1:]:
        other.load_state_dict(model.blocks[0].state_dict())
    with torch.no_grad():
        z = model.first(x)
        for _ in range(3):
            z = z + 2 * model.blocks[0][0](z).tanh()
        expected = model.last(z)
    assert_close(outputs_by_level(model, x, "depth")[1], expected)
    assert not any("forward" in vars(m) or m._forward_hooks for m in model.modules())


def test_a_level_of_width_computes_the_same_where_neurons_are_twins():
    model = nn.Sequential(
        nn.Linear(2, 10), nn.Tanh(), nn.Linear(10, 7, bias=False), nn.Tanh(), nn.Linear(7, 1)
    ).double()
    for p in (*model[0].parameters(), model[2].weight):
        p.data = p.data[torch.arange(len(p)) // 2 * 2]
    assert_close(*outputs_by_level(model, torch.randn(9, 2).double(), "width"))


@pytest.mark.parametrize("hierarchy", ["depth", "width"])
def test_a_users_module_is_trained_on_its_derived_levels(hierarchy):
    mlp = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
    model, x = (Network(5, Residual) if hierarchy == "depth" else mlp).double(), torch.rand(64, 2).double()
    optimizer = METHODS[0](model, hierarchy=hierarchy, lr=0.03, pairs=10, pre=1, post=1)
    losses = [optimizer.step(lambda: (model(x), (3 * x[:, :1] * x[:, 1:]).sin())) for _ in range(20)]
    assert losses[-1] < 0.2 * losses[0] and optimizer.counters()["level2.admitted"] > 5


@pytest.mark.parametrize(
    ("hierarchy", "words"),
    [("depth", "three or more like blocks"), ("width", "needs an MLP"), ("samples", "one of depth, width and layers")],
)
def test_a_hierarchy_that_a_module_lacks_is_refused_at_once(hierarchy, words):
    with pytest.raises(ValueError, match=words):
        optim.MLADAGB2(nn.Sequential(nn.Linear(2, 8), nn.LayerNorm(8), nn.Linear(8, 1)), hierarchy=hierarchy)
