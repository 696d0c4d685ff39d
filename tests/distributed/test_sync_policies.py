"""Rounds, gossip, servers and codes on real Gloo ranks, against serial loops in plain PyTorch or invariants."""

import copy
import heapq
import math
import time

import palmette
import pytest
import torch
from palmette.distributed import DistributedOptimizer
from ranks import descend, flat, group, loss_of, network
from torch.testing import assert_close
from wrapping import OPTIMIZERS, Replicas, agreed, alone, same, trained, wrapped


def test_diloco_with_one_plain_step_is_ddp_and_with_one_rank_the_inner_optimizer(gloo):
    plain = {"outer_lr": 1, "outer_momentum": 0}
    same(agreed(gloo(3, trained, "diloco", "sgd", period=1, **plain)), alone("sgd"))
    same(gloo(1, trained, "diloco", period=4, **plain)[0], alone("adamw"))


@pytest.mark.parametrize(("method", "rate", "momentum"), [("local-sgd", 1, 0), ("fedavg", 1, 0), ("diloco", 0.7, 0.9)])
def test_rounds_match_a_serial_loop(gloo, method, rate, momentum):
    replicas, x, u = Replicas(3), flat(network()), 0
    for steps in (range(3), range(3, 6), range(6, 8)):
        delta = replicas.mean_change(x, steps)
        u = momentum * u + delta
        x = x - rate * (delta + momentum * u)
    same(agreed(gloo(3, trained, method, steps=8, period=3)), x)


def test_sparseloco_with_everything_kept_is_plain_averaging(gloo):
    found = agreed(gloo(2, trained, "sparseloco", period=2, keep=4096, bits=32))
    assert_close(found, gloo(2, trained, "local-sgd", period=2)[0], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("penalty", [False, True])
def test_co2_matches_a_serial_loop_with_a_queue(gloo, penalty):
    replicas, x, u, queue = Replicas(2), flat(network()), 0, []
    for first in (0, 3, 6, None):
        if first is not None:
            one = copy.deepcopy(replicas).mean_change(x, [first])
            queue.append((x, replicas.mean_change(x, range(first, first + 3)), one))
        if first != 0:
            before, delta, one = queue.pop(0)
            u = 0.5 * u + delta / (1 + penalty * (x - before).abs() / (3 * one.abs()))
            x = x - u.clamp(-0.03, 0.03)
    same(agreed(gloo(2, trained, "co2", steps=9, period=3, penalty=penalty, outer_lr=1, outer_clamp=0.03)), x)


def test_mt_dao_averages_each_moment_on_its_period(gloo):
    replicas, x = Replicas(2), flat(network())
    for end in range(2, 13, 2):
        x = x - replicas.mean_change(x, range(end - 2, end))
        for key in ["exp_avg"] * (end % 4 == 0) + ["exp_avg_sq"] * (end % 6 == 0):
            for a, b in zip(*(optimizer.state.values() for optimizer in replicas.optimizers), strict=True):
                b[key].copy_(a[key].lerp_(b[key], 0.5))
    periods = {"period": 2, "first_moment_period": 4, "second_moment_period": 6}
    same(agreed(gloo(2, trained, "mt-dao", steps=12, **periods)), x)


@pytest.mark.parametrize(("inner", "moves"), [("stalling", False), ("low-rank-adam", True)])
def test_lordo_leaves_its_subspace_only_by_the_full_rank_term(gloo, inner, moves):
    def projectors(steps):
        state = gloo(2, trained, "lordo", inner, steps, period=3, save=True)[0]
        return [q @ q.T for q in (own["optimizer/1.0.up.weight/projection"] for own in state["ranks"])]

    assert torch.allclose(agreed(projectors(1)), agreed(projectors(9)), atol=1e-6) != moves


def rotated(rank, size, period):
    torch.manual_seed(0)
    w = torch.nn.Parameter(torch.zeros(7, 4).double())
    inner = palmette.optim.LowRankAdam([{"params": [w], "role": "hidden"}], 0.1, betas=(0.8, 0.95), rank=2)
    optimizer = DistributedOptimizer(torch.nn.ParameterList([w]), inner, "lordo", group=group(), period=period)
    for g in torch.randn(3, 7, 4).double() + 1:
        descend(optimizer, (w * g).sum())
    return {key: x.clone() for key, x in inner.state_dict()["state"][0].items()}


def test_lordo_rotates_the_mean_and_the_variance_of_its_moments_apart(gloo):
    before, after = (gloo(2, rotated, period)[0] for period in (9, 3))
    turn, mean = after["projection"].T @ before["projection"], before["exp_avg"] / (1 - 0.8**3)
    variance = (before["exp_avg_sq"] / (1 - 0.95**3) - mean**2).clamp(min=0)
    assert after["projection"].shape == (4, 2)
    same(after["exp_avg"], turn @ before["exp_avg"])
    same(after["exp_avg_sq"] / (1 - 0.95**3), turn**2 @ variance + (turn @ mean) ** 2)


def mixed(rank, size, steps, **options):
    layer = torch.nn.Linear(1, 1, bias=False).double()
    frozen = torch.optim.SGD(layer.parameters(), 0)
    optimizer = DistributedOptimizer(layer, frozen, "decentralized-adam", group=group(), **options)
    layer.weight.data.fill_(math.pi * rank**2)
    for _ in range(steps):
        descend(optimizer, layer.weight.sum())
    found = layer.weight.item()
    optimizer.finish()
    return found


@pytest.mark.parametrize("codec", ["none", "bfloat16"])
@pytest.mark.parametrize("graph", ["ring", "exponential"])
def test_gossip_conserves_the_mean(gloo, graph, codec):
    found = gloo(4, mixed, 1, graph=graph, codec=codec)
    assert sum(found) == pytest.approx(14 * math.pi, rel=1e-12) and len(set(found)) > 1


def test_exponential_gossip_agrees_after_log_n_steps(gloo):
    assert gloo(4, mixed, 2) == pytest.approx([3.5 * math.pi] * 4, rel=1e-14)


@pytest.mark.parametrize("graph", ["ring", "exponential", "complete"])
def test_gossip_matches_a_serial_loop(gloo, graph):
    replicas, x, eye = Replicas(4, "accum-adam"), flat(network()).repeat(4, 1), torch.eye(4).double()
    for step in range(6):
        neighbours = {"ring": (0, 1, -1), "exponential": (0, 2 ** (step % 2)), "complete": range(4)}[graph]
        mixing = sum(eye.roll(hop, 0) for hop in neighbours) / len(neighbours)
        x = mixing @ x - torch.stack([replicas.change(rank, x[rank], [step]) for rank in range(4)])
    same(agreed(gloo(4, trained, "decentralized-adam", "accum-adam", graph=graph, meet_every=3)), x.mean(0))


def quadratics(rank, size, graph):
    layer = torch.nn.Linear(3, 1, bias=False).double()
    curvature, centre = torch.tensor([1.0, 2 + rank / 2, 4]), torch.tensor([1.0, -2, 3]) * rank
    options = {"smoothness": 4, "convexity": 1, "ridge": False, "graph": graph, "meet_every": 100}
    optimizer = DistributedOptimizer(layer, OPTIMIZERS["sgd"](layer), "dadao", group=group(), **options)
    for _ in range(5):
        optimizer.step(lambda *_: (curvature * (layer.weight - centre).square() / 2).sum().backward() or 1)
    return flat(layer), curvature, centre, optimizer.state_dict()["ranks"][rank]["parallel/vectors"][4]


@pytest.mark.slow
@pytest.mark.parametrize("graph", ["ring", "complete"])
def test_dadao_reaches_the_optimum_of_quadratics_and_keeps_z_balanced(gloo, graph):
    x, curvature, centre, z = (torch.stack(part).double() for part in zip(*gloo(4, quadratics, graph), strict=True))
    assert_close(x, ((curvature * centre).sum(0) / curvature.sum(0)).expand(4, 3), rtol=0, atol=1e-5)
    assert z.sum(0).abs().max() < 1e-10 < z.abs().max()


def serial_server(clock, weight, buffer=1, period=2, steps=6, inner="adamw", outer=lambda x, delta: x - delta):
    replicas, x, total, waiting = Replicas(len(clock), inner), flat(network()), 0, 0
    arrivals = [(duration, rank, 0, x) for rank, duration in enumerate(clock)]
    while arrivals:
        heapq.heapify(arrivals)
        now, rank, first, given = heapq.heappop(arrivals)
        total, waiting = total + weight(rank) * replicas.change(rank, given, range(first, first + period)), waiting + 1
        if waiting == buffer:
            x, total, waiting = outer(x, total), 0, 0
        if first + period < steps:
            arrivals.append((now + clock[rank], rank, first + period, x))
    return outer(x, total) if waiting else x


CLOCK = [2, 1, 3.5]


def test_asynchronous_methods_match_a_serial_server(gloo):
    options = {"period": 2, "clock": CLOCK, "scaled": False}
    unbiased = serial_server(CLOCK, lambda rank: CLOCK[rank] * sum(1 / time for time in CLOCK) / 3)
    same(agreed(gloo(3, trained, "fedavg-async", **options)), unbiased)
    same(agreed(gloo(3, trained, "fedbuff", **options)), serial_server(CLOCK, lambda _: 1 / 2, buffer=2))
    same(agreed(gloo(3, trained, "fedbuff", period=2, clock=CLOCK)), serial_server(CLOCK, lambda _: 1 / 3, buffer=2))
    one_by_one = agreed(gloo(3, trained, "fedbuff", buffer=1, **options))
    assert one_by_one.equal(gloo(3, trained, "fedavg-async", weighted=False, **options)[0])


def test_fedfix_with_a_long_interval_or_equal_speeds_is_fedavg(gloo):
    for pace in ({"interval": 4, "clock": CLOCK, "scaled": False}, {"interval": 1, "clock": [7, 7, 7]}):
        same(agreed(gloo(3, trained, "fedfix", period=2, **pace)), gloo(3, trained, "fedavg", period=2)[0])


def test_fedfix_weights_a_rank_by_the_intervals_that_it_takes(gloo):
    replicas, start = Replicas(2), flat(network())
    x = start - replicas.change(0, start, [0]) / 2 - 3 * replicas.change(1, start, [0]) / 2
    same(agreed(gloo(2, trained, "fedfix", steps=1, period=1, interval=1, clock=[0.5, 2.5], scaled=False)), x)


def test_adaptive_braking_matches_its_formula(gloo):
    shapes = [p.shape for p in network().parameters()]
    velocities = [torch.zeros(shape[0] if len(shape) > 1 else 1, shape[-1]).double() for shape in shapes]

    def braked(x, delta):
        for v, g in zip(velocities, delta.split([shape.numel() for shape in shapes]), strict=True):
            scale = 1 - 0.5 * torch.cosine_similarity(g.view_as(v), v, eps=1e-20).unsqueeze(1)
            v.mul_(0.9).add_(scale * g.view_as(v))
        return x - torch.cat([v.flatten() for v in velocities])

    expected = serial_server(CLOCK, lambda _: 1, period=1, inner="sgd", outer=braked)
    same(agreed(gloo(3, trained, "adaptive-braking", "sgd", clock=CLOCK)), expected)


def coded(rank, size, slow=None, **options):
    model, optimizer = wrapped(rank, "gradient-coding", "adamw", meet_every=6, **options)
    seen = set()

    def closure(step, start, stop):
        count = round(12 * stop) - round(12 * start)
        if count:
            (loss_of(model, step, start, stop) * count).backward()
        if rank == slow and not seen:
            time.sleep(1)
        seen.add(step)
        return count

    optimizer.step(closure)
    return flat(model), seen


@pytest.mark.parametrize(("size", "slow"), [(4, 0), (3, 2)])
def test_gradient_coding_is_exact_without_its_straggler(gloo, size, slow):
    weights, seen = zip(*gloo(size, coded, slow), strict=True)
    assert_close(agreed(weights), alone("adamw"), rtol=1e-7, atol=1e-9)
    assert len(seen[slow]) < 6


@pytest.mark.parametrize("pace", [{"slow": 1}, {"clock": [1, 9, 1, 9]}])
@pytest.mark.parametrize(("scheme", "window", "delay"), [("selective-repeat", 2, 1), ("multiplexed", 3, 2)])
def test_sequential_coding_is_a_serial_loop_with_its_delay(gloo, scheme, window, delay, pace):
    model, queue = network(), []
    optimizer = OPTIMIZERS["adamw"](model)
    for step in range(6 + delay):
        queue.append(torch.autograd.grad(loss_of(model, step), list(model.parameters())))
        for p, gradient in zip(model.parameters(), queue.pop(0), strict=True) if step >= delay else []:
            p.grad = gradient
        optimizer.step()
    weights, _ = zip(*gloo(4, coded, scheme=scheme, window=window, stragglers=2, **pace), strict=True)
    assert_close(agreed(weights), flat(model), rtol=1e-7, atol=1e-9)
