"""`palmette train` on real MPI ranks: exactness, resuming and faults."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest
import torch
from ranks import train_together
from safetensors.torch import load_file, save_file
from support import MPIRUN, ROOT, refusal, result, run
from training import (
    checkpoints,
    config_file,
    distance,
    from_model,
    metrics,
    parallel,
    rewound,
    same_bits,
    train,
    under_way,
)

EXAMPLES = ROOT / "examples"
ROUNDS = {"period": 4}
SERVER = {"period": 2, "meet_every": 8, "clock": [1, 2.5, 1.5]}
CODED = {"meet_every": 8, "clock": [1, 5, 1]}
METHODS = [
    ("ddp", {"shard": 3}),
    ("bfloat16", {}),
    ("top-k", {"shard": 1}),
    ("terngrad", {}),
    ("powersgd", {"rank": 2}),
    ("decoupled-momentum", {}),
    ("local-sgd", ROUNDS | {"codec": "low-rank"}),
    ("fedavg", ROUNDS),
    ("diloco", ROUNDS),
    ("sparseloco", ROUNDS),
    ("mt-dao", ROUNDS | {"second_moment_period": 12}),
    ("lordo", ROUNDS),
    ("co2", ROUNDS),
    ("decentralized-adam", {"meet_every": 4}),
    ("fedavg-async", SERVER),
    ("fedbuff", SERVER | {"codec": "top-k"}),
    ("fedfix", SERVER | {"interval": 2}),
    ("adaptive-braking", SERVER | {"period": 1}),
    ("gradient-coding", CODED),
    ("gradient-coding", CODED | {"scheme": "multiplexed"}),
    ("gradient-coding", CODED | {"scheme": "selective-repeat", "stragglers": 2}),
]
SILENT = r"rank 1( and rank \d)? did not answer"  # Another may be named too, which was waiting for that one.


def example(name, output, *flags, **settings):
    sets = [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]
    return result("train", EXAMPLES / f"{name}.toml", "-o", output, "--threads", 1, *sets, *flags)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory, text):
    return train(tmp_path_factory.mktemp("alone") / "run", text, train__steps=22, train__batch=8)["tokens"]


@pytest.mark.slow
@pytest.mark.parametrize(("method", "options"), METHODS)
def test_each_method_learns_resumes_to_the_same_bits_and_equals_gloo(tmp_path, text, gloo, tokens, method, options):
    changes = parallel(method, **options) | {"train__steps": 22, "train__batch": 8, "train__checkpoint_every": 8}
    flags = ("--ranks", 3, "--threads", 1)
    done = train(tmp_path / "whole", text, *flags, **changes)
    assert (done["step"], done["tokens"]) == (22, tokens)
    assert (
        done["validation_loss"]
        < 0.95 * torch.tensor(json.loads((tmp_path / "whole/config.json").read_text())["vocab_size"]).log()
    )
    assert done["bytes_sent"] == sum(done["metrics"][f"rank{rank}.bytes_sent"] for rank in range(3)) > 0
    results = gloo(3, train_together, tmp_path / "run.toml", tmp_path / "gloo")
    assert same_bits(tmp_path / "gloo", tmp_path / "whole")
    assert {own["validation_loss"] for own in results} == {done["validation_loss"]}
    gloo(3, train_together, tmp_path / "run.toml", rewound(tmp_path / "whole", tmp_path / "resumed"), resume=True)
    assert same_bits(tmp_path / "resumed", tmp_path / "whole")
    assert metrics(tmp_path / "resumed", "loss") == metrics(tmp_path / "whole", "loss")


@pytest.mark.parametrize(
    ("ranks", "batch", "changes"),
    [
        (2, 4, {"optimizer__name": "adamw"}),
        (3, 7, {"optimizer__name": "muon", "parallel__shard": 1}),
        (4, 7, {"optimizer__name": "muon", "parallel__shard": 1, "parallel__shard_ranks": 2}),
        (4, 7, {"optimizer__name": "adamw", "parallel__shard": 3, "parallel__shard_ranks": 2}),
        (4, 3, {"optimizer__name": "adamw", "parallel__shard": 3, "model__tied": True}),
        (2, 5, {"optimizer__name": "normuon", "parallel__shard": 3, "train__micro_batch": 1, "train__recompute": True}),
        (3, 7, {"optimizer__name": "adamw", "parallel__shard": 2, "train__micro_batch": 2}),
        (3, 7, {"optimizer__name": "adamw", "parallel__method": "gradient-coding"}),
        (2, 4, {"optimizer__name": "adagb2"}),
    ],
)
def test_exact_methods_match_one_process_on_uneven_and_empty_shares(tmp_path, text, ranks, batch, changes):
    changes |= {"train__batch": batch, "train__steps": 6}
    one = train(tmp_path / "one", text, **{key: value for key, value in changes.items() if "parallel" not in key})
    many = train(tmp_path / "many", text, "--ranks", ranks, **changes)
    assert many["tokens"] == one["tokens"] and many["parameters"] == one["parameters"]
    assert many["validation_loss"] == pytest.approx(one["validation_loss"], rel=1e-5)
    assert distance(tmp_path / "many", tmp_path / "one") < 2e-4


def test_two_ranks_have_the_bits_of_two_micro_batches(tmp_path, text):
    train(tmp_path / "one", text, "--threads", 1, train__micro_batch=2)
    train(tmp_path / "two", text, "--ranks", 2, "--threads", 1)
    assert same_bits(tmp_path / "one", tmp_path / "two")


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["shampoo", "soap"])
def test_a_matrix_has_one_owner_and_sharding_changes_no_bit(tmp_path, text, optimizer):
    for shard in (0, 1):
        train(
            tmp_path / str(shard), text, "--ranks", 2, optimizer__name=optimizer, parallel__shard=shard, train__clip=0
        )
    assert same_bits(tmp_path / "0", tmp_path / "1")
    parts = [load_file(path) for path in (tmp_path / "1/checkpoints").rglob("step-*")]
    first, second = ({name for name in part if name.startswith("optimizer/") and "_proj" in name} for part in parts)
    assert first and second and first.isdisjoint(second)


@pytest.mark.parametrize(("before", "after"), [((3, 3), (1, 0)), ((2, 1), (3, 2)), ((1, 0), (2, 3))])
def test_an_exact_checkpoint_resumes_on_other_ranks_and_shards(tmp_path, text, before, after):
    changes = {"train__steps": 8, "train__checkpoint_every": 4, "optimizer__name": "muon"}
    train(tmp_path / "a", text, "--ranks", before[0], parallel__shard=before[1], **changes)
    folder = rewound(tmp_path / "a", tmp_path / "b")
    train(folder, text, "--ranks", after[0], "--resume", parallel__shard=after[1], **changes)
    assert distance(folder, tmp_path / "a") < 1e-4


def test_a_sharded_pde_resumes_in_one_plain_process(tmp_path):
    settings = SMALL_PDE | {"optimizer__name": "adamw", "train__checkpoint_every": 2}
    example("poisson", tmp_path / "a", "--ranks", 2, parallel__shard=1, **settings)
    example("poisson", rewound(tmp_path / "a", tmp_path / "b"), "--resume", parallel__shard=0, **settings)
    assert distance(tmp_path / "a", tmp_path / "b") < 1e-9


@pytest.mark.slow
def test_a_damaged_part_falls_back_to_the_checkpoint_before(tmp_path, text):
    changes = parallel("sparseloco", period=2) | {"train__checkpoint_every": 10}
    train(tmp_path / "a", text, "--ranks", 2, **changes)
    folder = shutil.copytree(tmp_path / "a", tmp_path / "b")
    part = folder / "checkpoints/rank-1" / checkpoints(folder)[-1].name
    part.write_bytes(part.read_bytes()[:-9])
    done = run("train", tmp_path / "run.toml", "-o", folder, "--ranks", 2, "--resume")
    assert "damaged" in done.stderr and "rank-1" in done.stderr and "after step 10" in done.stderr
    assert same_bits(folder, tmp_path / "a")


def on_own_disks(folder, *lines, quick=True):
    """Each rank gets its own flags, and its own output folder."""
    words = [
        [":", "-n", "1", "palmette", "train", folder / "run.toml", "-o", folder / f"disk{rank}", *line]
        for rank, line in enumerate(lines)
    ]
    command = [*MPIRUN, *(str(word) for own in words for word in own)]
    command.remove(":")
    quicker = {"UCX_MEM_EVENTS": "no"} if quick else {}
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env=os.environ | quicker)


@pytest.mark.slow
def test_ranks_need_no_common_disk(tmp_path, text):
    train(
        tmp_path / "whole", text, "--ranks", 2, "--threads", 1, train__checkpoint_every=10, **parallel("co2", period=2)
    )
    assert on_own_disks(tmp_path, *[["--threads", 1]] * 2, quick=False).returncode == 0
    checkpoints(tmp_path / "disk0")[-1].unlink()
    assert "after step 10" in on_own_disks(tmp_path, *[["--threads", 1, "--resume"]] * 2).stderr
    assert same_bits(tmp_path / "disk0", tmp_path / "whole")
    assert [path.name for path in (tmp_path / "disk1").iterdir()] == ["checkpoints"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--set", "train.steps=21"], "rank 0 has train.steps = 20, and rank 1 has train.steps = 21"),
        (["--set", "parallel.method=diloco"], "the ranks differ in their configs"),
        (["--set", f"task.text={ROOT / 'LICENSE'}"], "task.text with the contents"),
        (["--set", "task.text=absent.txt"], "on rank 1: task.text: there is no file"),
        (["--resume"], "rank 1 has --resume"),
    ],
)
def test_configs_that_differ_are_refused_by_name(tmp_path, text, flags, words):
    config_file(tmp_path, text)
    done = on_own_disks(tmp_path, [], flags)
    assert done.returncode == 2 and words in done.stderr and done.stderr.count("error:") == 1
    assert not (tmp_path / "disk0").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (parallel("powersgd") | {"optimizer__name": "lbfgs"}, "need an optimizer such as adamw"),
        (parallel(shard=1) | {"optimizer__name": "dog", "optimizer__averaging": 0}, "Take ldog"),
        (parallel("diloco", shard=1), "it is an option of sync every-step"),
        (parallel("decentralized-adam", codec="top-k"), "no codec but none or bfloat16"),
        (parallel("gradient-coding"), "needs at least 2 ranks"),
        (parallel("dadao"), "dadao is for convex losses"),
        (parallel("fedbuff", clock=[1, 2]), "2 durations for 1 ranks"),
        (parallel("top-k", bits=12), "neither 1 to 8"),
        (parallel("mt-dao", first_moment_period=40), "no multiple of the period"),
        (parallel("diloco", period=2, second_moment_period=2) | {"optimizer__name": "sgd"}, "keeps no such moment"),
        (parallel(stages=2, cuts=[3], speeds=[1, 2]), "'parallel.speeds' would have no effect"),
    ],
)
def test_combinations_that_cannot_work_are_refused(tmp_path, text, changes, words):
    assert words in refusal("train", config_file(tmp_path, text, **changes), "-o", tmp_path / "run")


@pytest.mark.parametrize(
    "changes", [parallel(), parallel("powersgd", shard=2), parallel("diloco", period=2), parallel("fedbuff")]
)
def test_a_nan_on_one_rank_stops_all(tmp_path, text, model, changes):
    """A rare token's embedding overflows, and a rank has one sample."""
    rare = tmp_path / "rare.txt"
    rare.write_text(text.read_text()[:2500] + "#" + text.read_text()[2500:5000])
    token = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]["#"]
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][token] = 3e38
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    changes |= from_model(model) | {
        "task__window": 32,
        "train__batch": 2,
        "train__steps": 60,
        "train__checkpoint_every": 0,
    }
    message = refusal("train", config_file(tmp_path, rare, **changes), "-o", tmp_path / "run", "--ranks", 2, status=1)
    assert message.count(" on rank ") == 1 and "is non-finite" in message


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize(
    ("method", "options"), [("sparseloco", ROUNDS), ("co2", ROUNDS), ("fedbuff", {"period": 2, "meet_every": 200})]
)
def test_local_and_asynchronous_runs_go_on_without_a_killed_rank(tmp_path, text, method, options, victim):
    with under_way(tmp_path, text, **parallel(method, timeout=20, **options)) as (process, ranks):
        os.kill(ranks[victim], signal.SIGKILL)
        out, err = process.communicate(timeout=60)
    assert process.returncode == 0 and f"rank {victim} has ended; the run goes on" in err, err
    done = json.loads(out)
    assert (done["step"], done["metrics"]["ranks"]) == (400, 2) and done["validation_loss"] < 1
    assert done["tokens"] > 0.8 * 400 * 6 * 32
    assert result("train", tmp_path / "run.toml", "-o", tmp_path / "run", "--ranks", 2, "--resume")["step"] == 400


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "number", "words"),
    [
        (parallel(shard=2), signal.SIGKILL, "rank 1 has ended"),
        (parallel("decentralized-adam"), signal.SIGKILL, "rank 1 has ended"),
        (parallel("gradient-coding", clock=[1, 1, 2]), signal.SIGKILL, "rank 1 has ended"),
        (parallel(stages=3), signal.SIGKILL, "rank 1 has ended"),
        (parallel(stages=3, schedule="swarm", speeds=[1, 1, 1]), signal.SIGKILL, "the last peer of stage 1"),
        (parallel(), signal.SIGSTOP, f"{SILENT} within the timeout of 3 seconds"),
        (parallel("diloco", period=4), signal.SIGSTOP, SILENT),
        (parallel("fedbuff", period=2, meet_every=20), signal.SIGSTOP, SILENT),
        (parallel(stages=3, schedule="2bw"), signal.SIGSTOP, SILENT),
    ],
)
def test_other_faults_end_every_rank_and_the_run_resumes(tmp_path, text, changes, number, words):
    with under_way(tmp_path, text, parallel__timeout=3, train__steps=10**6, **changes) as (process, ranks):
        os.kill(ranks[1], number)
        out, err = process.communicate(timeout=30)
    assert (process.returncode, out) == (1, "") and re.search(words, err) and "--resume" in err, err
    steps = int(checkpoints(tmp_path / "run")[-1].stem.removeprefix("step-")) + 20
    assert (
        train(
            tmp_path / "run",
            text,
            "--ranks",
            3,
            "--resume",
            train__steps=steps,
            train__batch=6,
            **changes,
            parallel__timeout=300,
        )["step"]
        == steps
    )


@pytest.mark.slow
def test_sigterm_saves_on_all_ranks_and_the_run_ends_as_an_unbroken_one(tmp_path, text):
    changes = parallel("powersgd") | {"train__batch": 6, "train__schedule": "constant", "train__warmup": 0}
    with under_way(tmp_path, text, train__steps=10**6, **changes) as (process, _):
        process.terminate()
        out, err = process.communicate(timeout=30)
    assert (process.returncode, out, err.count("stopped:")) == (128 + signal.SIGTERM, "", 1), err
    record = json.loads((tmp_path / "run/run.json").read_text())["result"]
    assert checkpoints(tmp_path / "run")[-1].stem == f"step-{record['step']:09}"
    train(tmp_path / "run", text, "--ranks", 3, "--resume", train__steps=record["step"] + 20, **changes)
    train(tmp_path / "whole", text, "--ranks", 3, train__steps=record["step"] + 20, **changes)
    assert same_bits(tmp_path / "run", tmp_path / "whole")


def test_killing_the_command_leaves_no_rank(tmp_path, text):
    with under_way(tmp_path, text, train__steps=10**6) as (process, _):
        process.kill()


@pytest.mark.parametrize("method", ["ddp", "diloco", "fedbuff"])
def test_ranks_agree_on_a_budget_in_seconds(tmp_path, text, method):
    done = run(
        "train",
        config_file(tmp_path, text, train__steps=None, train__seconds=0.5, **parallel(method)),
        "-o",
        tmp_path / "run",
        "--ranks",
        2,
        "--json",
    )
    assert json.loads(done.stdout)["stop_reason"] == "seconds" and "warning" not in done.stderr


SMALL_PDE = {
    "train__seconds": 0,
    "train__steps": 4,
    "model__width": 8,
    "task__points": 101,
    "task__boundary_points": 21,
}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("poisson", SMALL_PDE | {"optimizer__name": "lbfgs"}),
        ("poisson", SMALL_PDE | {"task__points": 401}),
        ("poisson", SMALL_PDE | {"model__width": 16}),
        ("poisson", SMALL_PDE | {"optimizer__jacobian": "matrix-free", "optimizer__cg_steps": 3}),
        ("poisson", SMALL_PDE | {"optimizer__name": "egn", "task__points": 401}),
        ("poisson", SMALL_PDE | {"optimizer__name": "ml-adagb2", "optimizer__coarsest": 3}),
        ("poisson", SMALL_PDE | {"optimizer__name": "muon", "parallel__shard": 2}),
        ("antiderivative", {"train__seconds": 0, "train__steps": 3, "task__functions": 16}),
        ("spirals", {"train__steps": 4, "train__dtype": "float64", "optimizer__name": "egn", "train__batch": 2}),
        ("spirals", {"train__steps": 4, "train__dtype": "float64", "optimizer__name": "adamw", "parallel__shard": 1}),
    ],
)
def test_points_and_samples_spread_over_ranks_give_the_same_steps(tmp_path, name, settings):
    example(name, tmp_path / "one", **{key: value for key, value in settings.items() if "parallel" not in key})
    assert example(name, tmp_path / "three", "--ranks", 3, **settings)["bytes_sent"] > 0
    assert distance(tmp_path / "three", tmp_path / "one") < 1e-6


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("obstacle", {"optimizer__name": "dd-adagb2", "task__size": 31, "train__steps": 4}),
        ("poisson", SMALL_PDE | {"optimizer__name": "dd-adagb2", "optimizer__smoother": "adamw"}),
        ("poisson", SMALL_PDE | {"optimizer__name": "spqn", "optimizer__local_steps": 3}),
    ],
)
def test_subdomains_on_ranks_have_the_bits_of_threads_and_resume_on_others(tmp_path, name, settings):
    settings |= {"train__checkpoint_every": 2}
    one = example(name, tmp_path / "one", **settings)
    assert example(name, tmp_path / "three", "--ranks", 3, **settings)["metrics"]["work"] == one["metrics"]["work"]
    assert distance(tmp_path / "three", tmp_path / "one") == 0
    example(name, rewound(tmp_path / "three", tmp_path / "two"), "--ranks", 2, "--resume", **settings)
    assert distance(tmp_path / "two", tmp_path / "one") == 0


@pytest.mark.parametrize(
    "settings", [parallel("powersgd"), parallel("local-sgd") | {"optimizer__name": "egn"}, parallel("gradient-coding")]
)
def test_a_classifier_takes_codecs_local_solvers_and_coding(tmp_path, settings):
    assert example("spirals", tmp_path / "run", "--ranks", 2, train__steps=300, **settings)["accuracy"] > 0.75


@pytest.mark.slow
def test_dadao_finds_the_optimum_of_ridge_logistic_regression_and_resumes(tmp_path):
    x = torch.randn(60, 3, generator=torch.Generator().manual_seed(0)).double()
    x, labels = (x - x.mean(0)) / x.std(0, unbiased=False), (x[:, 0] + x[:, 1] > 0.3).long()
    (tmp_path / "table.csv").write_text(
        "".join(",".join(map(str, [*row.tolist(), int(y)])) + "\n" for row, y in zip(x, labels, strict=True))
    )
    (tmp_path / "run.toml").write_text(
        'task = { kind = "classify", inputs = "table.csv", validation_inputs = "table.csv", allow_overlap = true }\n'
        "model.layers = 0\n"
        'train = { batch = 0, steps = 400, dtype = "float64", checkpoint_every = 200 }\n'
        'parallel = { method = "dadao", smoothness = 1.5, convexity = 0.2 }\n'
    )
    done = result("train", tmp_path / "run.toml", "-o", tmp_path / "a", "--ranks", 3)
    w, b = torch.zeros(2, 3).double().requires_grad_(), torch.zeros(2).double().requires_grad_()
    for _ in range(300):
        loss = torch.nn.functional.cross_entropy(x @ w.T + b, labels)
        for p, gradient in zip((w, b), torch.autograd.grad(loss, (w, b)), strict=True):
            p.data -= gradient + 0.2 * p.data
    assert done["validation_loss"] == pytest.approx(loss.item(), rel=1e-3)
    result("train", tmp_path / "run.toml", "-o", rewound(tmp_path / "a", tmp_path / "b"), "--ranks", 3, "--resume")
    assert distance(tmp_path / "a", tmp_path / "b") == 0


def test_a_version_1_checkpoint_in_parts_resumes_on_other_ranks(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/parts-v1", tmp_path / "run")
    saved = metrics(folder, "validation_loss")[-1][1]
    command = ["train", ROOT / "tests/fixtures/run-v1/run.toml", "-o", folder, "--resume", "--set=train.steps=11"]
    done = result(*command, "--force", "--set=optimizer.lr=0", "--ranks", 3)
    assert done["step"] == 11 and done["validation_loss"] == pytest.approx(saved, rel=1e-5)


def test_the_report_and_the_result_show_each_rank(tmp_path, text):
    done = train(tmp_path / "run", text, "--ranks", 2, optimizer__name="adamw")
    found = done["metrics"]
    assert found["rank1.bytes_sent"] == pytest.approx(20 * 4 * done["parameters"], rel=0.02)
    assert found["rank1.state_bytes"] == pytest.approx(16 * done["parameters"], rel=0.01)
    assert 0 < found["rank1.waiting"] < done["seconds"]
    page = (tmp_path / "run/report.html").read_text()
    assert "<h2>Ranks</h2>" in page and f"{found['rank1.waiting']:.2f} s" in page
