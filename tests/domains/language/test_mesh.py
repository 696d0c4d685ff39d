"""`palmette train` with stages and slices, on real Gloo and MPI ranks."""

import json
import os
import shutil
import signal
from itertools import pairwise

import pytest
import torch
from ranks import train_together
from safetensors.torch import load_file
from support import ROOT, load, random_model, refusal, result, run, save, tensors
from training import checkpoints, config_file, distance, from_model, metrics, parallel, rewound, same_bits, under_way

SHAPE = {"model__layers": 3, "model__heads": 4, "model__init": "normal", "train__batch": 7, "train__steps": 6}
# Muon would magnify the rounding in the gradients of so small a tied model.
TIED = {"model__tied": True, "optimizer__name": "sgd"}
FAMILIES = {
    "gpt2": {},
    "opt": {"do_layer_norm_before": False, "word_embed_proj_dim": 16},
    "qwen2": {"intermediate_size": 45, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 8},
}


@pytest.fixture
def on(gloo, tmp_path, text):
    def train(ranks, name, resume=False, force=False, **changes):
        shape = {key: value for key, value in SHAPE.items() if "model__from" not in changes or "model" not in key}
        config = config_file(tmp_path, text, **shape | {"train__log_every": 1, "parallel__timeout": 20} | changes)
        return gloo(ranks, train_together, config, tmp_path / name, resume=resume, force=force)[0]

    return train


def plain(changes):
    return {key: value for key, value in changes.items() if "parallel" not in key}


def require_same_course(folder, other, tolerance=2e-4):
    for name in ("loss", "grad_norm", "validation_loss"):
        torch.testing.assert_close(metrics(folder, name), metrics(other, name), rtol=tolerance, atol=0)
    assert distance(folder, other) < tolerance


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (2, parallel(stages=2, schedule="gpipe") | {"train__recompute": True}),
        (3, parallel(stages=3, schedule="1f1b") | TIED),
        (2, parallel(stages=2, schedule="interleaved") | TIED),
        (4, parallel(stages=4) | {"optimizer__name": "adamw", "train__recompute": True}),
        (2, parallel(stages=2, order=["F0 F1 B1 B0", "F1 F0 I0 B1 W0"])),
        (2, parallel(tensor=2) | {"optimizer__name": "adamw"}),
        (4, parallel(tensor=4) | TIED),
        (4, parallel(stages=2, tensor=2) | {"optimizer__name": "muon"}),
        (4, parallel(stages=2, shard=1) | TIED),
        (4, parallel(stages=2, shard=2, schedule="1f1b") | {"train__micro_batch": 1}),
        (4, parallel(stages=2, shard=3) | {"optimizer__name": "adamw"}),
        (4, parallel(stages=2, schedule="zeropp", unit=3) | TIED),
        (4, parallel(stages=2, schedule="zeropp", chunks=3, unit=2)),
        (4, parallel(tensor=2, shard=3) | {"train__batch": 1, "optimizer__name": "adamw"}),
        (4, parallel("gradient-coding", stages=2, clock=[1, 2], meet_every=1)),
        (4, parallel(stages=2, schedule="swarm") | TIED),
        (4, parallel(stages=3, schedule="swarm", speeds=[1, 3, 1, 2])),
    ],
)
def test_synchronous_layouts_match_one_process(on, tmp_path, ranks, changes):
    one, many = on(1, "one", **plain(changes)), on(ranks, "many", **changes)
    assert (many["tokens"], many["parameters"]) == (one["tokens"], one["parameters"])
    require_same_course(tmp_path / "many", tmp_path / "one")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_gradient_is_that_of_one_process_and_transformers_loads_it(on, tmp_path, family):
    source = save(random_model(family, **FAMILIES[family]), tmp_path / "source")
    one_step = {"train__steps": 1, "train__clip": 0, "optimizer__name": "sgd", "optimizer__lr": 1.0}
    on(1, "one", **from_model(source) | one_step)
    on(4, "many", **from_model(source) | one_step | parallel(stages=2, tensor=2))
    before, one, many = (load(folder).state_dict() for folder in (source, tmp_path / "one", tmp_path / "many"))
    assert sum(not one[name].equal(before[name]) for name in one) > 0.9 * len(one)
    torch.testing.assert_close(many, one, rtol=0, atol=2e-6)


@pytest.mark.slow
def test_two_by_two_by_two_on_mpi(on, tmp_path):
    changes = parallel(stages=2, tensor=2, shard=1, cuts=3) | TIED
    on(1, "one", **plain(changes))
    sets = [f"--set={key.replace('__', '.')}={value}" for key, value in changes.items()]
    done = result("train", tmp_path / "run.toml", "-o", tmp_path / "many", "--ranks", 8, *sets)
    require_same_course(tmp_path / "many", tmp_path / "one")
    whole = 4 * done["parameters"]
    for part in (tmp_path / "many/checkpoints").rglob("step-*"):
        assert sum(x.nbytes for name, x in load_file(part).items() if name.startswith("weights/")) < 0.45 * whole
    events = json.loads((tmp_path / "many/trace.json").read_text())["traceEvents"]
    for rank in range(1, 9):
        own = sorted((e["ts"], e["dur"], e["name"]) for e in events if e["ph"] == "X" and e["pid"] == rank)
        assert [name for _, _, name in own].count("forward") == 4
        assert all(a[0] + a[1] <= b[0] for a, b in pairwise(own))


@pytest.mark.slow
def test_zeropp_with_shards_within_nodes_and_replicas_across_them(on, tmp_path):
    changes = parallel(stages=2, schedule="zeropp", shard_ranks=2)
    on(1, "one", **plain(changes))
    sets = [f"--set={key.replace('__', '.')}={value}" for key, value in changes.items()]
    result("train", tmp_path / "run.toml", "-o", tmp_path / "many", "--ranks", 8, *sets)
    require_same_course(tmp_path / "many", tmp_path / "one")


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "normuon"])
def test_a_checkpoint_goes_from_any_exact_layout_to_any_other(on, tmp_path, optimizer):
    source = save(random_model("gpt2"), tmp_path / "source")
    common = from_model(source) | {"optimizer__name": optimizer, "train__schedule": "constant", "train__warmup": 0}
    common["optimizer__lr"] = 0.003
    layouts = [
        (4, parallel(tensor=2, shard=3)),
        (4, parallel(stages=2, schedule="zeropp")),
        (4, parallel(tensor=4, shard=0)),
        (1, {}),
        (3, parallel(stages=2, schedule="swarm")),
        (4, parallel(stages=2, tensor=2)),
        (4, parallel(stages=1, shard=2)),
        (4, parallel(stages=1, shard=3, shard_ranks=2)),
        (1, {}),
    ]
    for number, (ranks, layout) in enumerate(layouts, 1):
        on(ranks, "many", resume=True, **common | layout | {"train__steps": number})
    on(1, "one", **common | {"train__steps": len(layouts)})
    found, expected = ([loss for _, loss in metrics(tmp_path / name, "loss")] for name in ("many", "one"))
    assert found == pytest.approx(expected, rel=1e-5) and distance(tmp_path / "many", tmp_path / "one") < 1e-3


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (4, parallel(stages=2, tensor=2)),
        (4, parallel(stages=2, schedule="2bw", drain_every=4) | TIED),
        (4, parallel("diloco", stages=2, schedule="2bw", period=4)),
        (4, parallel("terngrad", tensor=2)),
        (4, parallel("powersgd", stages=2, shard=2)),
        (4, parallel("decoupled-momentum", stages=2)),
        (4, parallel("co2", stages=2, period=2)),
        (4, parallel("mt-dao", tensor=2, period=2)),
        (4, parallel("decentralized-adam", stages=2, meet_every=4)),
        (4, parallel("fedbuff", stages=2, period=2, meet_every=4, clock=[1, 2])),
        (4, parallel("sparseloco", stages=[1, 3], subspace=[0, 8], period=4)),
    ],
)
def test_policies_and_codecs_compose_and_resume_to_the_same_bits(on, tmp_path, ranks, changes):
    changes |= {"train__steps": 16, "train__checkpoint_every": 12, "train__batch": 8}
    done = on(ranks, "whole", **changes)
    assert done["validation_loss"] < 0.97 * metrics(tmp_path / "whole", "loss")[0][1]
    rewound(tmp_path / "whole", tmp_path / "resumed")
    on(ranks, "resumed", resume=True, **plain(changes))  # The layout is the run's.
    assert same_bits(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(4, {"stages": 2}), (4, {"tensor": 2}), (4, {"stages": [3, 1]}), (3, {"stages": [1, 2], "subspace": [0, 32]})],
)
def test_replicas_in_rounds_do_not_depend_on_how_each_is_cut(on, tmp_path, ranks, layout):
    rounds = {"model__tied": True, "optimizer__name": "adamw"} | parallel("diloco", period=2, first_moment_period=2)
    on(2, "whole", **rounds)
    on(ranks, "cut", **parallel(**layout) | rounds)
    require_same_course(tmp_path / "cut", tmp_path / "whole")


def test_a_subspace_sends_its_share_of_the_activations(on):
    def sent(**options):
        done = on(2, f"run{options}", **parallel("local-sgd", stages=2, period=6, **options), task__validation_tokens=2)
        return done["metrics"]["rank1.bytes_sent"]

    gradients = 6 * 7 * 32 * 32 * 4
    assert sent() - sent(subspace=8) == pytest.approx(gradients * (1 - 8 / 32), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("correction", [False, True])
def test_2bw_is_a_serial_loop_with_one_step_of_delay_on_any_mesh(on, tmp_path, correction):
    """Under SGD, the weights after t + 1 steps follow from a synchronous step that starts from those after t - 1."""
    sgd = {"optimizer__name": "sgd", "optimizer__momentum": 0, "optimizer__lr": 0.3}
    sgd |= {"train__schedule": "constant", "train__warmup": 0, "train__checkpoint_every": 1, "model__tied": True}
    delayed = parallel(stages=2, tensor=2, schedule="2bw", correction=correction)
    on(4, "many", **sgd | delayed | {"train__steps": 4})
    on(
        3,
        "three",
        **sgd | parallel(stages=3, schedule="2bw", correction=correction, drain_every=1) | {"train__steps": 4},
    )
    on(1, "start", **sgd | {"train__steps": 1, "optimizer__lr": 0})
    model, start = load(tmp_path / "start"), tensors(tmp_path / "start")
    versions, last = [start, start], None
    for step in range(4):
        update = synchronous_update(on, tmp_path, model, versions[-2], step, sgd)
        moved = {n: 2 * update[n] - last[n] for n in start} if correction and last else update
        versions.append({name: versions[-1][name] + moved[name] for name in start})
        last = update
    for name in ("many", "three"):
        torch.testing.assert_close(tensors(tmp_path / name), versions[-1], rtol=0, atol=2e-6)


def synchronous_update(on, tmp_path, model, weights, step, sgd):
    """Of one process on that step's batch: the steps before it have no rate."""
    folder = shutil.copytree(tmp_path / "start", tmp_path / f"from{step}", ignore=shutil.ignore_patterns("check*"))
    model.load_state_dict(weights, strict=False)
    model.save_pretrained(folder)
    changes = {key: value for key, value in sgd.items() if "model" not in key} | from_model(folder)

    if step > 0:
        on(1, f"step{step}", **changes | {"train__steps": step, "optimizer__lr": 0})
    on(1, f"step{step}", resume=True, force=True, **changes | {"train__steps": step + 1})
    return {name: x - weights[name] for name, x in tensors(tmp_path / f"step{step}").items()}


def test_cuts_follow_the_ranks_speeds(on, tmp_path):
    def cuts(speeds):
        on(2, f"run{speeds}", **parallel(stages=2, speeds=speeds), model__layers=8, train__steps=1)
        return json.loads((tmp_path / f"run{speeds}/run.json").read_text())["choices"]["cuts"][0][1]

    assert cuts([1, 3]) == 5 and cuts([1, 1]) == 9 and cuts([3, 1]) == 13


@pytest.mark.slow
def test_a_memory_budget_changes_no_bit_and_lowers_the_peak(tmp_path, text):
    shape = {"model__layers": 6, "model__width": 64, "model__context": 128, "train__batch": 64, "train__steps": 2}
    config = config_file(
        tmp_path, text, **shape | parallel(stages=2, cuts=[7], schedule="gpipe"), train__micro_batch=16
    )

    def peak(name, *flags):
        done = result("train", config, "-o", tmp_path / name, "--ranks", 2, *flags)
        return max(done["metrics"][f"rank{rank}.peak_bytes"] for rank in (0, 1))

    free = peak("free")
    assert peak("tight", f"--set=train.memory={(free - 70e6) / 1e9}") < free - 40e6
    assert same_bits(tmp_path / "tight", tmp_path / "free")
    words = refusal("train", config, "-o", tmp_path / "none", "--ranks", 2, "--set=train.memory=0.01")
    assert "with everything recomputed a rank needs" in words


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2])
def test_a_swarm_goes_on_without_a_peer_and_counts_each_micro_batch_once(on, tmp_path, text, victim):
    smooth = {"optimizer__name": "sgd", "optimizer__lr": 0.003, "train__steps": 120, "train__batch": 6}
    swarm = parallel(stages=2, schedule="swarm", speeds=[1, 1, 1], cuts=[5], timeout=20)
    with under_way(tmp_path, text, **SHAPE | smooth | swarm) as (process, ranks):
        os.kill(ranks[victim], signal.SIGKILL)
        out, err = process.communicate(timeout=60)
    assert process.returncode == 0 and f"rank {victim} has ended; the run goes on" in err, err
    assert json.loads(out)["tokens"] == on(1, "one", **smooth)["tokens"]
    assert distance(tmp_path / "run", tmp_path / "one") < 2e-6


@pytest.mark.slow
def test_a_peer_moves_with_the_stages_state(tmp_path, text, on):
    smooth = {"optimizer__name": "sgd", "optimizer__lr": 0.003, "train__steps": 120, "train__batch": 6}
    swarm = parallel(stages=2, schedule="swarm", speeds=[8, 3, 2, 1], cuts=[5], timeout=20)
    with under_way(tmp_path, text, 4, **SHAPE | smooth | swarm) as (process, ranks):
        os.kill(ranks[0], signal.SIGKILL)
        _, err = process.communicate(timeout=60)
    assert process.returncode == 0 and "moves to stage 0" in err, err
    on(1, "one", **smooth)
    assert distance(tmp_path / "run", tmp_path / "one") < 2e-6


@pytest.mark.parametrize("schedule", ["2bp", "2bw"])
def test_divergence_ends_every_rank(tmp_path, text, schedule):
    changes = parallel(stages=2, tensor=2, schedule=schedule) | {"optimizer__lr": 1e30, "train__clip": 0}
    done = run("train", config_file(tmp_path, text, **SHAPE | changes), "-o", tmp_path / "run", "--ranks", 4)
    assert done.returncode == 1 and "non-finite" in done.stderr and not checkpoints(tmp_path / "run"), done.stderr


@pytest.mark.parametrize(
    ("ranks", "changes", "words"),
    [
        (1, parallel(stages=2), "a multiple of 2 ranks. On 1 rank the nearest that fit are: stages = 1, tensor = 1."),
        (4, parallel(stages=3), "nearest that fit are: stages = 4, tensor = 1; stages = 2, tensor = 1"),
        (3, parallel(tensor=3), "does not divide the model's 4 key heads"),
        (4, parallel(stages=4, schedule="interleaved", chunks=3), "12 stages are more than the model's 8 layers"),
        (2, parallel(stages=2, schedule="interleaved") | {"train__micro_batch": 3}, "would deadlock with 3"),
        (2, parallel(stages=2, order=["F0 B0 F1 B1", "F0 F1 B0 B1"]), "deadlock: rank 0 waits at B0"),
        (2, parallel(stages=2, cuts=[8]), "below the model's 8 layers"),
        (2, parallel(stages=2, speeds=[1]), "1 numbers for 2 ranks"),
        (1, parallel(schedule="gpipe"), "would have no effect: parallel.stages is 1"),
        (1, parallel(stages=2, chunks=2), "would have no effect: parallel.schedule is 2bp"),
        (1, parallel(stage=2), "Did you mean 'parallel.stages'"),
        (1, parallel(stages=0), "outside"),
        (1, parallel(stages=[1, 2]), "meet only between rounds"),
        (1, parallel(stages=2, subspace=4), "once a round"),
        (1, parallel(stages=2, schedule="2bw", shard=1), "takes no shards"),
        (1, parallel("fedbuff", stages=2), "needs parallel.clock"),
        (1, parallel("diloco", stages=2, schedule="swarm"), "plain ddp"),
        (1, parallel(stages=2) | {"optimizer__name": "lbfgs"}, "rules out parallel.stages"),
    ],
)
def test_what_does_not_fit_is_refused_before_the_run(on, tmp_path, ranks, changes, words):
    with pytest.raises(AssertionError) as refused:
        on(ranks, "run", **changes)
    assert "ValueError" in str(refused.value) and words in str(refused.value)
    assert not (tmp_path / "run").exists()


def test_a_version_1_checkpoint_in_pieces_resumes_on_one_rank(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/pieces-v1", tmp_path / "run")
    assert any("," in name for name in load_file(checkpoints(folder)[-1]))
    saved = metrics(folder, "validation_loss")[-1][1]
    command = ["train", ROOT / "tests/fixtures/run-v1/run.toml", "-o", folder, "--resume", "--set=train.steps=11"]
    done = result(*command, "--force", "--set=optimizer.lr=0", "--set=optimizer.adam_lr=0")
    assert done["step"] == 11 and done["validation_loss"] == pytest.approx(saved, rel=1e-5)
