"""Exact methods and codecs on real Gloo ranks, and what the wrapper does on resuming and in trouble."""

import math
import os
import signal
from functools import partial

import pytest
import torch
from palmette.distributed import CodecHook, DistributedOptimizer
from ranks import assign, descend, flat, group, loss_of, network, own_loss, pool_of
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from wrapping import OPTIMIZERS, Replicas, agreed, alone, same, trained, wrapped


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("shard", [0, 1, 2, 3])
@pytest.mark.parametrize("inner", ["adamw", "adagrad", "our-adamw", "muon", "shampoo"])
def test_exact_methods_match_one_process(gloo, size, shard, inner):
    found = agreed(gloo(size, trained, inner=inner, shard=shard, clip=0.5, bucket_mb=3e-4))
    assert_close(found, alone(inner, clip=0.5), rtol=1e-6, atol=1e-8)


def with_branches(rank, size, shard):
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(5, 1).double() for _ in range(3))
    optimizer = torch.optim.AdamW(layers.parameters(), 0.1, weight_decay=0.5)
    if size > 1:
        optimizer = DistributedOptimizer(layers, optimizer, group=group(), shard=shard)
    for step in range(3):
        optimizer.zero_grad()
        for part in [rank] if size > 1 else [0, 1]:
            for half in (0, 1):
                (own_loss(layers[part], step, 2 * part + half, 4) * size / 2).backward()
        optimizer.step()
    return flat(layers)


@pytest.mark.parametrize("shard", [0, 1, 2])
def test_accumulation_and_parameters_that_one_rank_or_none_uses(gloo, shard):
    same(agreed(gloo(2, with_branches, shard)), with_branches(0, 1, 0))


def held_bytes(rank, size, shard):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        *(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)) for _ in range(20))
    )
    optimizer = DistributedOptimizer(model, torch.optim.AdamW(model.parameters()), group=group(), shard=shard)
    descend(optimizer, model(torch.ones(64)).sum())
    own = [*model.parameters(), *optimizer.param_groups[0]["params"]]
    tensors = own + [p.grad for p in own if p.grad is not None]
    tensors += [slot for slots in optimizer.state.values() for slot in slots.values()]
    if shard == 3:
        with pytest.raises(RuntimeError, match="whole_model"):
            model.state_dict()
    held = sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())
    with optimizer.whole_model():
        assert all(x.isfinite().all() for x in model.state_dict().values())
    return held / (40 * 65 * 64)


@pytest.mark.parametrize(("shard", "formula"), [(0, 16), (1, 8 + 8 / 4), (2, 4 + 12 / 4), (3, 16 / 4)])
def test_bytes_for_each_weight_follow_zero(gloo, shard, formula):
    assert gloo(4, held_bytes, shard) == pytest.approx([formula] * 4, rel=0.02)


@pytest.mark.parametrize(("before", "after"), [((2, 0), (3, 2)), ((3, 3), (2, 1)), ((4, 1), (1, 0))])
@pytest.mark.parametrize("inner", ["adamw", "shampoo"])
def test_an_exact_state_loads_on_other_ranks_and_shards(gloo, before, after, inner):
    state = gloo(before[0], trained, inner=inner, steps=3, shard=before[1], save=True)[-1]
    found = gloo(after[0], trained, inner=inner, steps=range(3, 6), shard=after[1], state=state)
    assert_close(agreed(found), alone(inner), rtol=1e-6, atol=1e-8)


def test_powersgd_is_one_worker_on_the_whole_batch_and_exact_at_full_rank(gloo):
    options = {"method": "powersgd", "least_gain": 0}
    thin = agreed(gloo(3, trained_with, options | {"rank": 1}))
    same(thin, gloo(1, trained_with, options | {"rank": 1})[0])
    assert not torch.allclose(thin, alone("adamw"), atol=1e-3)
    same(agreed(gloo(3, trained_with, options | {"rank": 6})), alone("adamw"))


def trained_with(rank, size, options, hook=False, steps=6):
    """For options with the name of an argument."""
    model = network()
    inner = OPTIMIZERS["adamw"](model)
    if hook:
        model = DistributedDataParallel(model, process_group=group(), bucket_cap_mb=3e-4)
        CodecHook(model, **options)
    optimizer = inner if hook else DistributedOptimizer(model, inner, group=group(), **options)
    for step in range(steps):
        descend(optimizer, own_loss(model, step, rank, size))
    return flat(model)


@pytest.mark.parametrize("method", ["ddp", "bfloat16", "top-k", "terngrad", "powersgd"])
def test_a_hook_sends_what_the_wrapper_does(gloo, method):
    options = {"method": method} | {"top-k": {"keep": 5}, "powersgd": {"rank": 1}}.get(method, {})
    same(agreed(gloo(3, trained_with, options, hook=True)), agreed(gloo(3, trained_with, options)))


def hooked_with_overflow(rank, size, state=None, steps=range(6)):
    model = DistributedDataParallel(network(), process_group=group())
    hook, optimizer = CodecHook(model, "top-k", keep=5), OPTIMIZERS["sgd"](model)
    if state:
        hook.load_state_dict(state[0])
        assign(model, state[1])
    for step in steps:
        if state:  # A step that a gradient scaler would skip.
            (own_loss(model, step, rank, size) * (math.inf if rank == 1 else 1)).backward()
            assert not flat_gradient(model).isfinite().all()
        descend(optimizer, own_loss(model, step, rank, size))
    return hook.state_dict(), flat(model)


def flat_gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def test_a_hook_resumes_and_forgets_an_overflow(gloo):
    state = gloo(2, hooked_with_overflow, steps=range(3))[0]
    assert gloo(2, hooked_with_overflow, state, range(3, 6))[0][1].equal(gloo(2, hooked_with_overflow)[0][1])


def ternary_mean(rank, size):
    layer = torch.nn.Linear(40, 1, bias=False).double()
    optimizer = DistributedOptimizer(layer, torch.optim.SGD(layer.parameters(), 1 / 400), "terngrad", group=group())
    start = flat(layer)
    for _ in range(400):
        descend(optimizer, layer(torch.linspace(-1, 1, 40).double() * (rank + 1)).sum())
    return start - flat(layer), layer.weight.grad


@pytest.mark.slow
def test_terngrad_is_unbiased_on_a_shared_scale(gloo):
    mean, last = gloo(2, ternary_mean)[0]
    assert_close(mean, torch.linspace(-1.5, 1.5, 40).double(), rtol=0, atol=5 * math.sqrt(0.5 / 400))
    assert set(last.flatten().tolist()) <= {-2, -1, 0, 1, 2}


def test_demo_with_every_coefficient_is_sign_sgd(gloo):
    found = gloo(3, trained, "decoupled-momentum", "sgd", keep=4096, bits=32)
    same(agreed(found), alone("sgd", change=torch.sign))


@pytest.mark.parametrize(
    ("method", "inner", "options"),
    [
        ("ddp", "muon", {"shard": 3}),
        ("terngrad", "adamw", {}),
        ("top-k", "adamw", {"keep": 5, "shard": 2}),
        ("decoupled-momentum", "sgd", {"keep": 5}),
        ("diloco", "adamw", {"period": 3}),
        ("sparseloco", "muon", {"period": 2, "keep": 5}),
        ("mt-dao", "qh-adam", {"period": 3}),
        ("lordo", "low-rank-adam", {"period": 3}),
        ("co2", "adamw", {"period": 3, "codec": "ternary"}),
        ("decentralized-adam", "accum-adam", {"meet_every": 3}),
    ],
)
def test_a_state_dict_resumes_to_the_same_bits_also_within_a_round(gloo, method, inner, options):
    state = gloo(3, trained, method, inner, 4, save=True, **options)[0]
    resumed = gloo(3, trained, method, inner, range(4, 10), state, **options)
    assert agreed(resumed).equal(gloo(3, trained, method, inner, 10, **options)[0])


@pytest.mark.parametrize("method", ["ddp", "powersgd", "diloco", "co2", "decentralized-adam", "fedbuff", "fedfix"])
def test_ranks_with_uneven_data_end_with_one_model(gloo, method):
    options = (
        {} if method in ("ddp", "powersgd") else {"period": 2} | ({"interval": 0.02} if method == "fedfix" else {})
    )
    model = network()
    assign(model, agreed(gloo(3, trained, method, steps=[range(0), range(20), range(3)], **options)))
    assert loss_of(model, 0) < loss_of(network(), 0)


def test_an_exhausted_rank_counts_for_nothing(gloo):
    replicas = Replicas(2)
    start = flat(network())
    same(agreed(gloo(2, trained, steps=[range(0), range(4)])), start - replicas.change(1, start, range(4)))


def complaint(rank, size, what, method="ddp", **options):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        model, optimizer = wrapped(
            rank, method, "adamw", **options | ({"period": 2 + rank} if what == "differ" else {})
        )
        if what == "skip":
            model[1][rank](torch.ones(6).double())
        for step in range(6 - (rank if what in ("uneven", "save") else 0)):
            descend(optimizer, own_loss(model, step, rank, size) * (math.nan if (what, rank) == ("nan", 1) else 1))
        optimizer.state_dict() if (what, rank) == ("save", 0) else optimizer.finish()
    return str(caught.value)


@pytest.mark.parametrize(
    ("what", "options", "words"),
    [
        ("differ", {"method": "diloco"}, "rank 0 has period = 2, and rank 1 has period = 3"),
        ("uneven", {"shard": 2}, "rank 0 has a backward pass, and rank 1 has the end"),
        ("uneven", {"shard": 3}, "rank 0 has a forward pass, and rank 1 has the end"),
        ("skip", {"shard": 3}, "rank 0 has block 0, and rank 1 has block 1"),
        ("save", {}, "rank 0 has state_dict, and rank 1 has a step"),
        ("save", {"method": "diloco", "period": 4}, "rank 0 has state_dict, and rank 1 has a step"),
        ("nan", {}, "on rank 1 is not finite"),
        ("nan", {"method": "top-k", "shard": 1}, "on rank 1 is not finite"),
        ("nan", {"method": "diloco", "period": 2}, "on rank 1 is not finite"),
        ("nan", {"method": "fedbuff", "period": 2}, "on rank 1 is not finite"),
        ("", {"method": "dilocco"}, "Did you mean 'diloco'"),
        ("", {"period": 3}, "it is an option of sync gossip, sync rounds, sync server"),
        ("", {"method": "lordo"}, "low-rank-adam, and this is AdamW"),
    ],
)
def test_trouble_raises_on_every_rank(gloo, what, options, words):
    assert all(words in message for message in gloo(2, complaint, what, **options))


def with_nested_and_discarded_passes(rank, size, shard):
    model = network()
    optimizer = OPTIMIZERS["sgd"](model)
    optimizer = DistributedOptimizer(model, optimizer, group=group(), shard=shard, bucket_mb=1e-4)
    for step in range(3):
        (9 * loss_of(model, 99)).backward()
        shared = partial(torch.utils.checkpoint.checkpoint, model[1], use_reentrant=True)
        descend(optimizer, own_loss(lambda x, shared=shared: model[2](shared(shared(model[0](x)))), step, rank, size))
    optimizer.finish()
    return flat(model)


def test_shards_take_nested_passes_and_forget_discarded_ones(gloo):
    same(agreed(gloo(2, with_nested_and_discarded_passes, 2)), gloo(1, with_nested_and_discarded_passes, 0)[0])


def test_demo_takes_the_present_rate_under_shards(gloo):
    same(*(agreed(gloo(2, trained, "decoupled-momentum", "sgd", keep=5, shard=shard)) for shard in (0, 2)))


def with_closures(rank, size, solver):
    model = network()
    inner = torch.optim.LBFGS(model.parameters(), max_iter=3) if solver else OPTIMIZERS["sgd"](model)
    optimizer = DistributedOptimizer(model, inner, "local-sgd", group=group(), period=1, clip=0 if solver else 1e-3)

    def closure():
        optimizer.zero_grad()
        (loss := own_loss(model, 0, rank, size)).backward()
        return loss

    assert optimizer.step(closure) > 0
    return (flat(model) - flat(network())).norm().item()


def test_a_closure_is_clipped_and_a_solver_takes_local_steps(gloo):
    assert 0 < gloo(2, with_closures, False)[0] <= 0.02 * 1e-3 < gloo(2, with_closures, True)[0]


def t5_step(_rank, _size, shard):
    import transformers

    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=3, num_heads=2, dropout_rate=0)
    model, ids = transformers.T5ForConditionalGeneration(config), torch.arange(12).view(2, 6)
    optimizer = DistributedOptimizer(model, OPTIMIZERS["sgd"](model), group=group(), shard=shard)
    descend(optimizer, model(ids, decoder_input_ids=ids, labels=ids).loss)
    assert flat(model).isnan().any() == (shard == 3)
    optimizer.finish()
    return flat(model)


def test_stage_3_takes_a_model_whose_blocks_pass_tensors_on(gloo):
    assert agreed(gloo(2, t5_step, 3)).equal(gloo(2, t5_step, 0)[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: model.float(),
        lambda model, _: model[0].requires_grad_(),
        lambda model, _: model.load_state_dict(model.state_dict()),
        lambda _, optimizer: optimizer.add_param_group({"params": [torch.zeros(1, requires_grad=True)]}),
    ],
)
def test_changes_after_wrapping_are_refused(change):
    model = network()
    model[0].requires_grad_(False)
    optimizer = DistributedOptimizer(model, OPTIMIZERS["sgd"](model), "diloco")
    descend(optimizer, loss_of(model, 0))
    change(model, optimizer)
    with pytest.raises(RuntimeError, match="after wrapping"):
        optimizer.step()


def test_a_gradient_scaler_is_refused():
    model, scaler = network(), torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model, 0)).backward()
    with pytest.raises(RuntimeError, match="gradient scaler"):
        scaler.step(DistributedOptimizer(model, OPTIMIZERS["sgd"](model)))


def until_signalled(rank, size, number):
    model = network()
    optimizer = DistributedOptimizer(model, OPTIMIZERS["sgd"](model), timeout=2)
    for step in range(3):
        if step == rank == 2:
            os.kill(os.getpid(), number)
        descend(optimizer, own_loss(model, step, rank, size))


@pytest.mark.parametrize(("number", "words"), [(signal.SIGKILL, "has ended"), (signal.SIGSTOP, "did not answer")])
def test_a_killed_or_stopped_rank_is_named(tmp_path, number, words):
    with pool_of(3, tmp_path) as pool:
        pool.start(3, until_signalled, number)
        assert all(f"RuntimeError: rank 2 {words}" in pool.answer(rank)[1] for rank in (0, 1))


def test_one_process_needs_no_group_and_a_scheduler_takes_the_wrapper():
    model = network()
    optimizer = DistributedOptimizer(model, OPTIMIZERS["sgd"](model), shard=1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step < 2))
    for step in range(4):
        descend(optimizer, loss_of(model, step))
        scheduler.step()
    same(flat(model), alone("sgd", 2))
