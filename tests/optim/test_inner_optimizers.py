"""The inner optimizers of the local-step methods, in one process, against their formulas."""

import math
from functools import partial

import palmette
import pytest
import torch
from torch.testing import assert_close

same = partial(assert_close, rtol=1e-9, atol=1e-11)


def by_formula(rule, ours):
    """`rule` gives a direction from the step's number, the gradient, and a dictionary for its state."""
    w, reference, state = torch.nn.Parameter(torch.zeros(5, 3).double()), torch.zeros(5, 3).double(), {}
    optimizer = ours([{"params": [w], "role": "hidden"}], 0.1)
    for t in range(1, 10):
        w.grad = torch.randn(5, 3, dtype=torch.float64)
        optimizer.step()
        reference -= 0.1 * rule(t, w.grad, state or state.update(optimizer.state_dict()["state"][0], m=0, v=0) or state)
    same(w.detach(), reference)


@pytest.mark.parametrize(("omega", "fast"), [(1, 0), (0.6, 0.3)])
def test_qh_adam_follows_its_formula(omega, fast):
    def rule(t, g, s):
        s.update(m=0.99 * s["m"] + 0.01 * g, f=0.9 * s.get("f", 0) + 0.1 * g, v=0.9999 * s["v"] + 0.0001 * g**2)
        mix = (1 - omega - fast) * g + omega * s["m"] / (1 - 0.99**t) + fast * s["f"] / (1 - 0.9**t)
        return mix / ((s["v"] / (1 - 0.9999**t)).sqrt() + 1e-8)

    by_formula(rule, partial(palmette.optim.QHAdam, betas=(0.99, 0.9999), omega=omega, fast_omega=fast))


def test_qh_adam_with_adopt_normalises_by_the_step_before():
    def rule(t, g, s):
        unit = 0 * g if t == 1 else g / s["v"].sqrt().clamp(min=0.3)
        unit = unit.clamp(-((t - 1) ** 0.25), (t - 1) ** 0.25)
        s.update(m=0.999 * s["m"] + 0.001 * unit, v=g**2 if t == 1 else 0.9 * s["v"] + 0.1 * g**2)
        return 0.05 * unit + 0.95 * s["m"]

    by_formula(rule, partial(palmette.optim.QHAdam, adopt=True, betas=(0.999, 0.9), eps=0.3))


@pytest.mark.parametrize("window", [1, 4])
def test_accum_adam_follows_its_formula(window):
    def rule(t, g, s):
        m, v, k = 0.9 * s["m"] + 0.1 * g, 0.999 * s["v"] + 0.001 * g**2, math.ceil(t / window)
        s["mean"] = s.get("mean", 0) + g / window
        if t % window == 0:
            s.update(m=0.9 * s["m"] + 0.1 * s["mean"], v=0.999 * s["v"] + 0.001 * s["mean"] ** 2, mean=0)
        return m / (1 - 0.9**k) / ((v / (1 - 0.999**k)).sqrt() + 1e-8)

    by_formula(rule, partial(palmette.optim.AccumAdam, window=window))


@pytest.mark.parametrize(("side", "turned"), [("shorter", torch.t), ("left", torch.clone)])
def test_low_rank_adam_follows_its_formula(side, turned):
    def rule(t, g, s):
        g = turned(g)
        q = torch.eye(len(g), 2).double()
        low = q.T @ (g + s.get("e", 0))
        s.update(e=s.get("e", 0) + g - q @ low, m=0.9 * s["m"] + 0.1 * low, v=0.999 * s["v"] + 0.001 * low**2)
        root = (s["v"] / (1 - 0.999**t)).sqrt() + 1e-8
        return turned(0.8 * q @ (s["m"] / (1 - 0.9**t) / root) + 0.2 * g / root.mean(0))

    by_formula(rule, partial(palmette.optim.LowRankAdam, rank=2, side=side))


def test_a_state_that_records_no_side_goes_on_from_the_left():
    weights = [torch.nn.Parameter(torch.zeros(5, 3)) for _ in range(2)]
    old = palmette.optim.LowRankAdam([{"params": weights[:1], "role": "hidden"}], rank=2, side="left")
    new = palmette.optim.LowRankAdam([{"params": weights[1:], "role": "hidden"}], rank=2)
    weights[0].grad = weights[1].grad = torch.randn(5, 3)
    old.step()
    state = old.state_dict()
    del state["param_groups"][0]["side"]
    new.load_state_dict(state)
    weights[1].data.copy_(weights[0])
    old.step(), new.step()
    assert torch.equal(*weights)


def test_so_does_that_of_a_solver_with_such_a_base():
    models = [torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1)) for _ in range(2)]
    old = palmette.optim.PCGrad(models[0], base="low-rank-adam", base_options={"rank": 2, "side": "left"})
    new = palmette.optim.PCGrad(models[1], base="low-rank-adam", base_options={"rank": 2})
    closures = [lambda model=model: list(model(torch.eye(3)).flatten()) for model in models]
    old.step(closures[0])
    new.load_state_dict({key: value for key, value in old.state_dict().items() if key != "inner"})
    models[1].load_state_dict(models[0].state_dict())
    old.step(closures[0]), new.step(closures[1])
    assert torch.equal(models[0][0].weight, models[1][0].weight)


def test_adagrad_norm_has_one_step_size_for_all_the_parameters():
    weights, expected, total = [torch.zeros(n).double().requires_grad_() for n in (3, 4)], 0, 0.01
    optimizer = palmette.optim.AdagradNorm(weights, 0.5)
    for g in torch.randn(6, 7).double():
        weights[0].grad, weights[1].grad = g[:3], g[3:]
        optimizer.step()
        total += g @ g
        expected -= 0.5 * g / total.sqrt()
    same(torch.cat(weights).detach(), expected)
