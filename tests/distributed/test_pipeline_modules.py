"""A user's modules in a Pipeline on real Gloo ranks, against serial loops in plain PyTorch."""

import copy
from functools import partial

import pytest
import torch
from palmette.distributed import Pipeline, measure_cuts
from ranks import Block, assign, flat, group
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

same = partial(assert_close, rtol=1e-9, atol=1e-11)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)


def layers_of(tied=True):
    torch.manual_seed(0)
    layers = [nn.Linear(6, 6), Block(), nn.ReLU(inplace=True), Block(), nn.Linear(6, 6), nn.LayerNorm(6), Block()]
    layers.append(nn.Linear(6, 6))
    if tied:
        layers[4].weight = layers[7].weight = layers[0].weight
    return [layer.double() for layer in layers]


def batch(step):
    x = torch.randn(14, 6, generator=torch.Generator().manual_seed(step), dtype=torch.float64)
    return x, x.sin()


def piped(_rank, _size, schedule, drain_at=None, **options):
    pipe = Pipeline(layers_of(), mse_loss, schedule, clip=0.5, group=group(), timeout=20, **options)
    optimizer, losses = adamw(pipe), []
    for step in range(6):
        optimizer.zero_grad()
        losses.append(pipe.step(*batch(step), optimizer))
        if step == drain_at:
            pipe.finish()
    pipe.finish()
    return pipe.state_dict(), losses, pipe(batch(9)[0])


def serial(delay=False, correction=False):
    model = nn.Sequential(*layers_of())
    optimizer, losses = adamw(model), []
    older, last = flat(model), None
    for step in range(6):
        latest = flat(model)
        assign(model, older if delay else latest)
        optimizer.zero_grad()
        x, y = batch(step)
        losses.append((loss := mse_loss(model(x), y)).item())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assign(model, latest)
        optimizer.step()
        update = flat(model) - latest
        if correction and last is not None:
            assign(model, latest + 2 * update - last)
        older, last = latest, update
    return model, losses


def require_equal(results, model):
    same({name: x for state, _, _ in results for name, x in state.items()}, dict(model.state_dict()))
    same(results[-1][2], model(batch(9)[0]).detach())
    assert all(outputs is None for _, _, outputs in results[:-1])


@pytest.mark.parametrize(
    ("size", "schedule", "options"),
    [
        (1, "2bp", {}),
        (2, "gpipe", {"recompute": True}),
        (3, "1f1b", {"micro_batches": 2}),
        (4, "1f1b", {"cuts": [1, 4, 5]}),
        (2, "interleaved", {"micro_batches": 4, "chunks": 3}),
        (3, "interleaved", {"micro_batches": 6, "cuts": [1, 2, 4, 6, 7]}),
        (2, "2bp", {"example": batch(0)[0][:2]}),
        (4, "2bp", {"recompute": True}),
        (2, "zeropp", {"unit": 3}),
        (2, None, {"order": ["F0 F1 B1 B0", "F1 F0 I0 B1 W0"], "micro_batches": 2}),
    ],
)
def test_synchronous_schedules_match_one_process(gloo, size, schedule, options):
    results, (model, losses) = gloo(size, piped, schedule, **options), serial()
    require_equal(results, model)
    assert all(found == pytest.approx(losses, rel=1e-10) for _, found, _ in results)


@pytest.mark.parametrize("correction", [False, True])
@pytest.mark.parametrize(
    ("size", "options"),
    [(1, {}), (2, {"drain_at": 2}), (3, {"micro_batches": 3, "recompute": True}), (4, {"cuts": [1, 4, 5]})],
)
def test_2bw_matches_a_serial_loop_with_one_step_of_delay(gloo, size, correction, options):
    results = gloo(size, piped, "2bw", correction=correction, **options)
    model, losses = serial(delay=True, correction=correction)
    require_equal(results, model)
    assert results[0][1][-1] == pytest.approx(losses[-3])
    assert not flat(model).allclose(flat(serial()[0]), atol=1e-4)


def flops(_rank, _size, schedule):
    pipe = Pipeline(layers_of(tied=False), mse_loss, schedule, micro_batches=4, group=group())
    with FlopCounterMode(display=False) as counter:
        pipe.step(*batch(0))
    return counter.get_total_flops(), {name: p.grad for name, p in pipe.named_parameters()}


def test_2bp_does_no_product_twice_and_leaves_the_gradients(gloo):
    model = nn.Sequential(*layers_of(tied=False))
    with FlopCounterMode(display=False) as counter:
        mse_loss(model(batch(0)[0]), batch(0)[1]).backward()
    counts, gradients = zip(*gloo(3, flops, "2bp"), strict=True)
    assert sum(counts) == counter.get_total_flops()
    same(gradients[0] | gradients[1] | gradients[2], {name: p.grad for name, p in model.named_parameters()})


def noisy(rank, _size, recompute):
    makers = [lambda: nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.5)).double()] * 4
    pipe = Pipeline(makers, mse_loss, micro_batches=3, recompute=recompute, group=group())
    torch.manual_seed(rank)
    pipe.step(*batch(0))
    return copy.deepcopy(pipe.state_dict()), [p.grad for p in pipe.parameters()], torch.rand(1)


def test_recomputing_replays_dropout_and_counts_once_in_batch_norm(gloo):
    assert_close(gloo(2, noisy, True), gloo(2, noisy, False), rtol=0, atol=0)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6).double()

    def forward(self, x, mask):
        return self.linear(x) * mask, mask


def with_tuples(_rank, _size):
    built = []
    makers = [lambda: built.append(Masked()) or built[-1]] * 4
    ties = [("0.linear.weight", "2.linear.weight", "3.linear.weight")]
    pipe = Pipeline(makers, lambda out, y: mse_loss(out[0], y), micro_batches=2, tied=ties, group=group())
    x, y = batch(0)
    loss = pipe.step((x, x > -1), y, torch.optim.SGD(pipe.parameters(), 0.5))
    pipe.finish()
    return loss, dict(pipe.state_dict()), sum(not layer.linear.bias.is_meta for layer in built)


def test_makers_run_only_on_their_rank_and_tuples_pass(gloo):
    (loss, state, _), (first, second) = gloo(1, with_tuples)[0], gloo(2, with_tuples)
    same((first[0], first[1] | second[1]), (loss, state))
    assert (first[2], second[2]) == (2, 2)


class Slow(nn.Linear):
    """Costs much more on rank 0."""

    def forward(self, x):
        for _ in range(300 if torch.distributed.get_rank() == 0 else 1):
            y = super().forward(x)
        return y


def cuts_of(_rank, _size):
    return Pipeline([partial(Slow, 6, 6)] * 6, mse_loss, example=torch.ones(2, 6), group=group()).cuts


def test_a_slow_rank_gets_fewer_layers(gloo):
    assert gloo(2, cuts_of) == [[0, 1, 6]] * 2


class Failing(nn.Linear):
    def forward(self, x):
        raise KeyError("from the layer")


def trouble(rank, _size, failing=False, targets=None, differs=False, **options):
    layers = [nn.Linear(6, 6).double(), (Failing if failing else nn.Linear)(6, 6).double(), nn.Linear(6, 6).double()]
    try:
        pipe = Pipeline(layers, mse_loss, group=group(), timeout=20, **{"micro_batches": 4 + differs * rank} | options)
        pipe.step(batch(0)[0], batch(0)[1] if targets is None else targets, torch.optim.SGD(pipe.parameters(), 0.1))
    except Exception as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"schedule": "2pb"}, "Did you mean '2bp'"),
        ({"schedule": "interleaved"}, "6 stages are more than the 3 layers"),
        ({"schedule": "2bw", "micro_batches": 2}, "at least 3 micro-batches"),
        ({"schedule": "1f1b", "unit": 2}, "would have no effect"),
        ({"tensor": 2}, "not of a Pipeline"),
        ({"cuts": [2, 1]}, "must rise"),
        ({"differs": True}, "rank 1 has 5 micro-batches"),
        ({"targets": batch(0)[1] / 0}, "not finite"),
    ],
)
def test_every_rank_refuses(gloo, options, words):
    assert all(words in message for message in gloo(3, trouble, **options))


def test_an_error_in_one_stage_reaches_the_others(gloo):
    assert gloo(3, trouble, failing=True) == ["rank 1 has failed", "'from the layer'", "rank 1 has failed"]
    assert "fewer samples" in gloo(3, trouble, targets=torch.ones(2, 6))[2]


class Watched(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, x):
        self.calls.append(self.training)
        return x


def cuts_measured(rank, size):
    layers = [Watched() for _ in range(4)]
    found = measure_cuts(layers, torch.ones(3, 2), batches=4, group=group())
    return found, [layer.calls for layer in layers], all(layer.training for layer in layers)


def test_measure_cuts_runs_every_cut_and_marks_those_that_no_other_beats(gloo):
    (found, first_calls, training), (same_found, second_calls, _) = gloo(2, cuts_measured)
    assert found == same_found and [own.cuts for own in found] == [(1,), (2,), (3,)] and training
    passes = 6 + 2 * 4  # For each cut.
    assert first_calls == [[False] * passes * n for n in (3, 2, 1, 0)] and second_calls == first_calls[::-1]
    for own in found:
        better = [
            o.latency_seconds < own.latency_seconds and o.samples_per_second > own.samples_per_second for o in found
        ]
        assert own.on_front != any(better)
