"""Every task, optimizer and way of sharing the work trains on the simulated device as it does on the CPU."""

import re
import shutil

import numpy as np
import pytest
from device_training import (
    QUIET,
    SMALL_FIELD,
    SMALL_LM,
    SMALL_NETWORK,
    SMALL_SCREENS,
    TASKS,
    agree,
    named,
    on_ranks,
)
from devices import DEVICE, TWINS, counted, sets
from support import ROOT, refusal, result, run
from training import EXAMPLES, config_file, metrics, rewound, same_bits


def test_every_task_has_a_case_here():
    assert TASKS.keys() == {task["name"] for task in result("tasks")["tasks"]}


@pytest.mark.parametrize("task", TASKS)
def test_a_task_trains_and_predicts_as_on_the_cpu(task, tmp_path):
    agree(tmp_path, *TASKS[task], env={})
    asked = {"classify": ["--points", EXAMPLES / "spirals.csv"], "regress": ["--points", EXAMPLES / "springs.csv"]}
    if task in ("classify", "regress", "pde"):
        words = ["predict", tmp_path / "cpu", *asked.get(task, ["--grid", 5])]
        result(*words, "-o", tmp_path / "cpu.npy")
        counted(*words, "-o", tmp_path / "device.npy")
        assert np.load(tmp_path / "device.npy") == pytest.approx(np.load(tmp_path / "cpu.npy"), abs=1e-5)


@pytest.mark.parametrize("example", ["allen-cahn", "burgers", "inverse", "klein-gordon", "plate"])
def test_other_kinds_of_equation(example, tmp_path):
    agree(tmp_path, example, SMALL_FIELD | {"train.steps": 2})


def test_a_fourier_operator_trains_and_predicts_without_waits_in_its_steps(tmp_path):
    inputs = np.random.default_rng(0).normal(size=(40, 8, 8))
    np.savez(tmp_path / "f.npz", inputs=inputs, outputs=inputs.cumsum(1))
    np.save(tmp_path / "new.npy", inputs[:2])
    config = tmp_path / "fno.toml"
    config.write_text('task = {kind = "operator", inputs = "f.npz"}\nmodel = {kind = "fno", width = 4, modes = 3}')
    waits = [agree(tmp_path / str(n), config, QUIET | {"train.steps": n})["waits"] for n in (3, 5)]
    assert waits[0] == waits[1]
    words = ["predict", tmp_path / "3" / "cpu", "--inputs", tmp_path / "new.npy"]
    result(*words, "-o", tmp_path / "cpu.npy")
    counted(*words, "-o", tmp_path / "device.npy")
    assert np.load(tmp_path / "device.npy") == pytest.approx(np.load(tmp_path / "cpu.npy"), abs=1e-4)


def test_a_convolutional_network_pools_as_on_the_cpu(tmp_path):
    images = np.random.default_rng(0).normal(size=(60, 10, 11))
    np.savez(tmp_path / "images.npz", inputs=images, labels=images[:, 0, :3].argmax(1))
    network = {"model.kind": "conv", "model.width": 4, "model.layers": 2}
    agree(tmp_path, "spirals", network | {"task.inputs": tmp_path / "images.npz"}, "--deterministic")


@pytest.mark.parametrize(
    "settings",
    [
        {"model.heads": 4, "model.key_heads": 2, "model.tied": "true"},
        {"train.micro_batch": 2},
        {"train.micro_batch": 2, "train.batch": 5},
        {"train.recompute": "true"},
        {"train.memory": 8},
        {"train.dtype": "bfloat16"},
    ],
    ids=str,
)
def test_other_passes_of_a_language_model(settings, tmp_path):
    agree(tmp_path, "lm", SMALL_LM | settings, env={}, tolerance=5e-3 if "train.dtype" in settings else 1e-4)


@pytest.mark.parametrize("stage", ["dpo", "grpo"])
def test_the_later_stages_of_a_vision_model(stage, tmp_path):
    agree(tmp_path, "screens", SMALL_SCREENS | {"task.stage": stage})


def test_a_frozen_encoder_with_adapters(tmp_path):
    config = shutil.copytree(ROOT / "tests" / "fixtures" / "vlm-v1", tmp_path / "vlm") / "run.toml"
    words = ["train", config, "--set", "task.cache="]
    expected = result(*words, "-o", tmp_path / "cpu")["validation_loss"]
    assert counted(*words, "-o", tmp_path / "device")[0]["validation_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", named("optimizer"))
def test_an_optimizer_takes_the_cpus_steps(name, tmp_path):
    agree(tmp_path, "lm", SMALL_LM | {"optimizer.name": name}, tolerance=5e-3 if name == "soap" else 1e-3)


@pytest.mark.parametrize("name", named("solver"))
def test_a_solver_takes_the_cpus_steps(name, tmp_path):
    example, settings = ("poisson", SMALL_FIELD)
    if name == "dd-adagb2":
        example, settings = "obstacle", {"task.size": 15}
    if name in ("adadagrad", "ai-sarah", "discover", "gcond", "implicit-ftrl", "mofftr", "proxy-prox", "spqn"):
        example, settings = "spirals", SMALL_NETWORK | {"train.dtype": "float64"}
    if name == "spqn":  # Over more steps it magnifies any rounding.
        settings |= {"optimizer.local_steps": 3}
    agree(tmp_path, example, settings | {"optimizer.name": name})


@pytest.mark.parametrize("name", named("gradual"))
def test_pruning_during_training(name, tmp_path):
    own = {"sparse.rounds": 2, "sparse.gradients": 4, "sparse.batch": 2} if name == "mfac-prune" else {}
    agree(tmp_path, "lm", SMALL_LM | {"sparse.method": name, "sparse.sparsity": 0.9, "train.steps": 8} | own)


def test_sparse_layers_and_pruning_by_gradients_are_deterministic_operations(tmp_path):
    settings = {"sparse.method": "mfac-prune", "sparse.rounds": 1, "sparse.gradients": 2, "sparse.sparsity": 0.95}
    words = ["train", EXAMPLES / "spirals.toml", "-o", tmp_path, "--deterministic", "--set=train.steps=8"]
    assert result(*words, *sets(settings))["metrics"]["sparsity"] == pytest.approx(0.95, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"shard": 1, "optimizer.name": "muon"},
        {"shard": 3},
        {"codec": "bfloat16"},
        {"method": "terngrad"},
        {"method": "powersgd"},
        {"method": "top-k", "bits": 4},
        {"method": "decoupled-momentum", "optimizer.name": "sgd"},
    ],
    ids=str,
)
def test_ranks_take_a_device_each_and_their_gradients_stay_there(settings, tmp_path):
    counts = agree(tmp_path, "lm", on_ranks(settings | QUIET), "--ranks", 2, device="simulated")
    words = ["train", EXAMPLES / "lm.toml", "-o", tmp_path / "longer", "--ranks", 2]
    longer = counted(*words, *sets(on_ranks(settings | QUIET | {"train.steps": 7})), device="simulated", env=TWINS)[1]
    assert counts["on_first"] > 0 and longer["collectives"] > counts["collectives"]
    assert longer["waits"] == counts["waits"] and longer["downloaded"] - counts["downloaded"] < 200
    assert longer["replays"] - counts["replays"] == (0 if settings.get("shard") == 3 else 2 * 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"stages": 2, "cuts": 3, "model.tied": "true"},
        {"stages": 2, "cuts": 3, "schedule": "2bw"},
        {"tensor": 2, "model.heads": 2},
        {"tensor": 2, "model.heads": 2, "optimizer.name": "normuon"},
        {"sync": "gossip", "meet_every": 1},
        {"sync": "gossip", "meet_every": 1, "codec": "bfloat16"},
    ],
    ids=str,
)
def test_stages_slices_and_gossip_do_not_wait_in_a_step(settings, tmp_path):
    def waits(steps):
        own = on_ranks(settings | QUIET | {"train.steps": steps})
        return agree(tmp_path / str(steps), "lm", own, "--ranks", 2, device="simulated")["waits"]

    assert waits(3) == waits(5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "sparseloco", "period": 2},
        {"method": "decentralized-adam"},
        {"method": "fedbuff", "clock": "[1,2]"},
        {"method": "gradient-coding", "clock": "[1,2]"},
        {"stages": 2, "cuts": 3},
        {"stages": 2, "cuts": 2, "train.dtype": "bfloat16"},
        {"stages": 2, "cuts": 3, "schedule": "swarm"},
        {"tensor": 2, "model.heads": 2},
        {"tensor": 2, "model.heads": 2, "sparse.sparsity": 0.5, "model.init": "normal"},
    ],
    ids=str,
)
def test_other_ways_to_share_the_work(settings, tmp_path):
    tolerance = 5e-3 if "train.dtype" in settings else 1e-3
    agree(tmp_path, "lm", on_ranks(settings), "--ranks", 2, device="simulated", tolerance=tolerance)


@pytest.mark.slow
def test_ranks_that_share_a_device_say_so_and_pass_through_main_memory(tmp_path, text):
    done = run(
        "train", config_file(tmp_path, text, train__steps=2), "-o", tmp_path / "run", "--ranks", 2, "--device", DEVICE
    )
    assert done.returncode == 0 and "some ranks share a GPU" in done.stderr


@pytest.mark.slow
def test_a_policy_that_takes_its_own_steps(tmp_path):
    config = tmp_path / "linear.toml"
    config.write_text(f'task = {{kind = "classify", inputs = "{EXAMPLES / "spirals.csv"}"}}\nmodel.layers = 0')
    settings = {"parallel.method": "dadao", "parallel.smoothness": 10, "parallel.convexity": 1}
    agree(tmp_path, config, settings, "--ranks", 2, device="simulated")


@pytest.mark.slow
def test_a_cut_replica_without_samples_keeps_in_step(tmp_path):
    settings = on_ranks({"stages": 2, "cuts": 3, "sync": "gossip", "meet_every": 2, "train.batch": 1, "timeout": 30})
    agree(tmp_path, "lm", settings, "--ranks", 4, env={"PALMETTE_GRAPHS": "off"} | TWINS)


@pytest.mark.slow
def test_a_span_that_diverges_unseen_is_named_as_on_the_cpu(tmp_path):
    wild = {"sync": "gossip", "meet_every": 2, "optimizer.name": "sgd", "optimizer.lr": 1e30, "train.clip": 0}
    words = ["train", EXAMPLES / "lm.toml", "--ranks", 2, *sets(on_ranks(QUIET | wild | {"train.steps": 12}))]
    step = re.search(r"step \d+: ", refusal(*words, "-o", tmp_path / "cpu", status=1))[0]
    assert step in refusal(*words, "-o", tmp_path / "device", "--device", "simulated", status=1, env=TWINS)


@pytest.mark.parametrize(("first", "then"), [("cpu", DEVICE), (DEVICE, "cpu")])
def test_a_table_trains_alike_and_resumes_on_the_other_device(first, then, tmp_path):
    settings = SMALL_NETWORK | {"optimizer.name": "adamw", "train.steps": 8, "train.checkpoint_every": 4}
    words = ["train", EXAMPLES / "spirals.toml", *sets(settings)]
    whole = result(*words, "-o", tmp_path / "whole", "--device", first, env=TWINS)
    moved = result(
        *words, "-o", rewound(tmp_path / "whole", tmp_path / "moved"), "--resume", "--device", then, env=TWINS
    )
    assert moved["validation_loss"] == pytest.approx(whole["validation_loss"], rel=1e-4)


def test_a_step_that_diverges_unseen_is_still_named(tmp_path, text):
    words = ["train", config_file(tmp_path, text, optimizer__name="sgd", optimizer__lr=1e30, train__clip=0)]
    expected = refusal(*words, "-o", tmp_path / "cpu", status=1).splitlines()[-1].partition(";")[0]
    assert expected in refusal(*words, "-o", tmp_path / "device", "--device", DEVICE, status=1, env=TWINS)


def test_a_run_resumes_to_the_same_bits_and_notes_another_device(tmp_path, text):
    words = ["train", config_file(tmp_path, text, train__steps=8, train__checkpoint_every=4), "--deterministic"]
    counted(*words, "-o", tmp_path / "whole", env=TWINS)
    counted(*words, "-o", rewound(tmp_path / "whole", tmp_path / "again"), "--resume", env=TWINS)
    assert same_bits(tmp_path / "whole", tmp_path / "again")
    assert metrics(tmp_path / "whole", "loss") == metrics(tmp_path / "again", "loss")
    moved = run(*words, "-o", rewound(tmp_path / "whole", tmp_path / "moved"), "--resume")
    assert moved.returncode == 0 and "from the device simulated to cpu" in moved.stderr
