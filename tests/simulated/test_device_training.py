"""Every task, optimizer and way of sharing the work trains on the simulated device as it does on the CPU."""

import itertools
import json
import re
import shutil

import numpy as np
import palmette
import pytest
from devices import DEVICE, TWINS, counted, sets
from support import MPIRUN, ROOT, random_model, refusal, result, run, save, write_lines
from training import EXAMPLES, config_file, metrics, rewound, same_bits

METHODS = {method["name"]: method["family"] for method in palmette.methods()}
SMALL_LM = {"model.width": 32, "model.layers": 1, "model.context": 16, "task.validation_tokens": 64, "train.batch": 4}
SMALL_SCREENS = {"task.screens": 16, "task.validation_samples": 2, "train.batch": 2, "train.steps": 2}
QUIET = {"train.log_every": 100, "train.validate_every": 0, "train.checkpoint_every": 0}
SMALL_FIELD = {"model.width": 6, "task.points": 40}
SMALL_NETWORK = {"model.width": 8, "model.layers": 3}


def named(*families):
    return [name for name, family in METHODS.items() if family in families]


def agree(folder, example, settings, *flags, tolerance=1e-3, device=DEVICE, env=TWINS):
    config = (EXAMPLES / example).with_suffix(".toml")
    words = ["train", config, *sets({"train.steps": 4} | settings), *flags, "--threads", 1]
    expected = result(*words, "-o", folder / "cpu")
    found, counts = counted(*words, "-o", folder / "device", device=device, env=env)
    for key in ("loss", "validation_loss", "step"):
        assert found[key] == pytest.approx(expected[key], rel=tolerance, abs=1e-12)
    return counts


TASKS = {
    "lm": ("lm", SMALL_LM),
    "chat": ("chat", {}),
    "vlm": ("screens", SMALL_SCREENS),
    "classify": ("spirals", SMALL_NETWORK),
    "regress": ("springs", SMALL_NETWORK),
    "pde": ("poisson", SMALL_FIELD),
    "operator": ("antiderivative", {"model.width": 6, "train.batch": 4}),
    "grid": ("obstacle", {"task.size": 15}),
}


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


def on_ranks(settings):
    own = {key if "." in key else f"parallel.{key}": value for key, value in settings.items()}
    return SMALL_LM | {"model.layers": 2, "optimizer.name": "adamw"} | own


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


def counts_of_steps(folder, steps, env=None, **settings):
    words = [
        "train",
        EXAMPLES / "lm.toml",
        "-o",
        folder / str(steps),
        *sets(SMALL_LM | QUIET | {"train.steps": steps} | settings),
    ]
    return counted(*words, env=env)[1]


@pytest.mark.parametrize("optimizer", ["normuon", "adamw", "muon"])
def test_a_step_is_replayed_and_never_waits(optimizer, tmp_path):
    settings = {"optimizer__name": optimizer, "train__dtype": "bfloat16"}
    if optimizer != "adamw":
        settings["optimizer__iteration_dtype"] = "bfloat16"
    more = counts_of_steps(tmp_path, 7, **settings) - counts_of_steps(tmp_path, 4, **settings)
    assert more["waits"] == 0 and more["replays"] == 3
    assert more["uploaded"] == 3 * 2 * 4 * 16 * 8 and more["downloaded"] == 3 * 2 * 8  # Ids, and then loss and norm.
    assert more["launches"] <= 3 * (40 if optimizer == "adamw" else 400)


@pytest.mark.parametrize(("every", "replays"), [(0, 8), (5, 3)])
def test_the_gradient_of_a_pde_is_replayed_while_its_points_stay(every, replays, tmp_path):
    settings = SMALL_FIELD | {"optimizer.name": "adamw", "train.steps": 10, "task.resample_every": every}
    assert agree(tmp_path, "poisson", settings, tolerance=1e-6)["replays"] == replays


WHOLE_BATCH = {name: (name, SMALL_FIELD) for name in ("allen-cahn", "burgers", "inverse", "klein-gordon", "plate")} | {
    "tests": ("poisson", SMALL_FIELD | {"task.equation": "laplace(u) = where(u > 0, 1, sign(u_x)) + max(u, 2)^u"}),
    "values built in": ("poisson", SMALL_FIELD | {"task.build_in": "true"}),
    "kan": ("poisson", SMALL_FIELD | {"model.kind": "kan"}),
    "resnet": ("poisson", SMALL_FIELD | {"model.kind": "resnet"}),
    "operator": ("antiderivative", {"model.width": 6, "train.batch": 0}),
    "classify": ("spirals", SMALL_NETWORK | {"train.batch": 0}),
    "regress": ("springs", SMALL_NETWORK | {"train.batch": 0}),
}


@pytest.mark.parametrize("case", WHOLE_BATCH)
def test_a_gradient_on_the_whole_batch_is_replayed(case, tmp_path):
    example, settings = WHOLE_BATCH[case]
    assert agree(tmp_path, example, settings | {"optimizer.name": "adamw"}, env={})["replays"] == 2


@pytest.mark.parametrize("arguments", ["x", "u", "x,u"])
def test_a_table_is_evaluated_on_the_device_and_replayed(arguments, tmp_path):
    nodes = itertools.product([-2, -0.3, 0.1, 0.5, 0.7, 1, 2], repeat=len(arguments.split(",")))
    rows = [",".join(map(str, (*point, 3 + np.sin(point[0]) * point[-1]))) for point in nodes]
    (tmp_path / "k.csv").write_text("\n".join([f"{arguments},k", *rows]))
    settings = SMALL_FIELD | {
        "task.tables.k": tmp_path / "k.csv",
        "task.equation": "d(k*u_x, x) + k*u_yy = 1",
        "optimizer.name": "adamw",
        "train.dtype": "float64",
    }
    assert agree(tmp_path, "poisson", settings, tolerance=1e-9)["replays"] == 2


WITHOUT_WAITS = {
    "classify": TASKS["classify"],
    "regress": TASKS["regress"],
    "pde": TASKS["pde"],
    "new points": ("poisson", SMALL_FIELD | {"task.resample_every": 1, "task.adaptive": 0}),
    "fixed masks": (
        "lm",
        SMALL_LM | {"sparse.sparsity": 0.5, "sparse.start": 0, "sparse.end": 0, "model.init": "normal"},
    ),
    "autosparse": ("lm", SMALL_LM | {"sparse.method": "autosparse", "sparse.sparsity": 0.5, "sparse.end": 1}),
    "operator": TASKS["operator"],
    "sft": ("screens", SMALL_SCREENS | {"optimizer.name": "muon", "task.new_tokens": 1}),
    "dpo": ("screens", SMALL_SCREENS | {"optimizer.name": "muon", "task.new_tokens": 1, "task.stage": "dpo"}),
} | {name: ("lm", SMALL_LM | {"optimizer.name": name}) for name in named("optimizer")}


@pytest.mark.parametrize("case", WITHOUT_WAITS)
def test_no_task_or_update_rule_waits_in_a_step(case, tmp_path):
    example, settings = WITHOUT_WAITS[case]
    words = ["train", EXAMPLES / f"{example}.toml", "-o", tmp_path, "--force"]
    waits = [
        counted(*words, *sets({"optimizer.name": "adamw"} | settings | QUIET | {"train.steps": steps}), env=TWINS)[1][
            "waits"
        ]
        for steps in (3, 5)
    ]
    assert waits[0] == waits[1]


@pytest.mark.parametrize(
    "lora",
    [{}, {"model.lora_rank": 3, "model.lora_targets": '["gate_proj","up_proj","down_proj"]'}],
    ids=["whole", "lora"],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 5e-3)])
def test_a_mixture_of_experts_trains_without_a_wait(lora, dtype, tolerance, tmp_path):
    model = save(random_model("granitemoe", num_local_experts=4), tmp_path / "model")
    data = write_lines(tmp_path / "chats.jsonl", [{"prompt": f"Say {i}", "completion": f"{i}."} for i in range(20)])
    config = tmp_path / "mixture.toml"
    config.write_text(f'task = {{kind = "chat", data = "{data}", template = "chatml"}}\nmodel.from = "{model}"')
    settings = QUIET | lora | {"train.batch": 16, "train.dtype": dtype, "optimizer.name": "sgd", "optimizer.lr": 0.01}
    waits = [
        agree(tmp_path / str(n), config, settings | {"train.steps": n}, env={}, tolerance=tolerance)["waits"]
        for n in (2, 4)
    ]
    assert waits[0] == waits[1]


def test_the_reference_of_a_mixture_does_not_wait(tmp_path):
    model = save(random_model("granitemoe", num_local_experts=4), tmp_path / "model")
    pairs = [{"prompt": f"Say {i}", "chosen": f"{i}.", "rejected": "No."} for i in range(20)]
    config = tmp_path / "pairs.toml"
    config.write_text(f'task = {{kind = "chat", stage = "dpo", template = "chatml"}}\nmodel.from = "{model}"')
    settings = QUIET | {"task.data": write_lines(tmp_path / "pairs.jsonl", pairs), "optimizer.name": "sgd"}
    few, many = (
        agree(tmp_path / str(n), config, settings | {"train.steps": n, "train.batch": 4}, env={}) for n in (2, 4)
    )
    assert few["waits"] == many["waits"]


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("granitemoe", {"num_local_experts": 4})])
def test_a_teacher_takes_the_students_type_and_does_not_wait(family, changes, tmp_path, text):
    student, teacher = save(random_model("llama"), tmp_path / "student"), tmp_path / "teacher"
    save(random_model(family, **changes), teacher)
    config = tmp_path / "taught.toml"
    config.write_text(f'task = {{kind = "lm", text = "{text}"}}\nmodel = {{from = "{student}", teacher = "{teacher}"}}')
    settings = QUIET | {"task.window": 16, "task.validation_tokens": 64, "train.batch": 4, "train.dtype": "bfloat16"}
    few, many = (
        agree(
            tmp_path / str(n),
            config,
            settings | {"train.steps": n, "optimizer.name": "sgd"},
            env={"PALMETTE_GRAPHS": "off"} if not changes else {},
            tolerance=5e-3,
        )
        for n in (2, 3)
    )
    more = many - few
    routers = json.loads((teacher / "config.json").read_text())["num_hidden_layers"] if changes else 0
    assert (more["waits"], more["unfused_attention"], more["float32_products"]) == (0, 0, routers)


def test_a_teacher_is_a_part_of_the_graph(tmp_path, text):
    student, teacher = (
        save(random_model("llama"), tmp_path / "student"),
        save(random_model("qwen2"), tmp_path / "other"),
    )
    config = tmp_path / "taught.toml"
    config.write_text(f'task = {{kind = "lm", text = "{text}"}}\nmodel = {{from = "{student}", teacher = "{teacher}"}}')
    settings = QUIET | {"task.window": 16, "task.validation_tokens": 64, "train.batch": 4, "train.steps": 6}
    assert agree(tmp_path, config, settings | {"optimizer.name": "sgd"}, env={})["replays"] == 4


def test_a_step_under_a_memory_budget_does_not_wait(tmp_path):
    """Timing the layers takes any number of waits, so this counts what is read: each step's loss and norm."""
    few, many = (counts_of_steps(tmp_path, n, TWINS, train__memory=8, optimizer__name="adamw") for n in (3, 6))
    assert many["downloaded"] - few["downloaded"] == 3 * 2 * 8


@pytest.mark.parametrize("scope", ["layer", "model"])
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_further_rounds_of_pruning_do_not_wait(scope, ranks, tmp_path):
    """Two ranks each hold a slice of every matrix."""
    settings = on_ranks(QUIET | {"model.heads": 2, "model.init": "normal", "train.steps": 8})
    settings |= {"sparse.sparsity": 0.8, "sparse.scope": scope} | ({"parallel.tensor": 2} if ranks == 2 else {})
    few, many = (
        agree(
            tmp_path / str(n),
            "lm",
            settings | {"sparse.rounds": n},
            "--ranks",
            ranks,
            device="simulated" if ranks == 2 else DEVICE,
        )
        for n in (2, 5)
    )
    assert few["waits"] == many["waits"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["diloco", "co2"])
def test_rounds_that_need_not_survive_a_lost_rank_never_wait(method, tmp_path):
    def waits(steps):
        settings = on_ranks(QUIET | {"method": method, "period": 2, "train.steps": steps})
        words = ["train", EXAMPLES / "lm.toml", "-o", tmp_path, "--force", *sets(settings)]
        found, counts = counted(*words, device="simulated", env=TWINS, launcher=[*MPIRUN, "-n", "2"])
        assert found["loss"] == pytest.approx(result(*words, "--ranks", 2)["loss"], rel=1e-3)
        return counts["waits"]

    assert waits(4) == waits(8)


@pytest.mark.slow
def test_rounds_that_survive_a_lost_rank_wait_only_at_their_ends(tmp_path):
    def waits(period):
        settings = on_ranks(QUIET | {"method": "diloco", "period": period, "train.steps": 2 * period})
        return agree(tmp_path / str(period), "lm", settings, "--ranks", 2, device="simulated")["waits"]

    assert waits(2) == waits(4)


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


def test_bfloat16_passes_take_flash_attention_and_no_float32_product(tmp_path):
    settings = {"optimizer__name": "adamw", "train__dtype": "bfloat16", "env": {"PALMETTE_GRAPHS": "off"}}
    more = counts_of_steps(tmp_path, 3, **settings) - counts_of_steps(tmp_path, 2, **settings)
    assert more["own_kernels"] > 0 and more["waits"] == more["float32_products"] == more["unfused_attention"] == 0


def test_packed_conversations_in_bfloat16_take_one_launch_of_attention(tmp_path):
    def calls(steps):
        settings = SMALL_SCREENS | QUIET | {"train.dtype": "bfloat16", "train.steps": steps, "task.new_tokens": 1}
        return agree(tmp_path / str(steps), "screens", settings, env={}, tolerance=5e-3)["packed_attention"]

    more = calls(2) - calls(1)
    assert more == json.loads((tmp_path / "1" / "cpu" / "config.json").read_text())["text_config"]["num_hidden_layers"]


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


def test_a_pass_that_the_device_cannot_hold_is_refused(tmp_path, text):
    words = ["train", config_file(tmp_path, text, train__batch=512), "-o", tmp_path / "run", "--device", DEVICE]
    assert "Lower train.micro_batch" in refusal(*words, env={"PALMETTE_SIMULATED_MEMORY": "20000000"})


def test_validation_takes_no_more_memory_than_a_pass(tmp_path):
    settings = {"model.context": 64, "train.batch": 1, "train.steps": 1, "model.width": 32}
    words = ["train", EXAMPLES / "lm.toml", "-o", tmp_path, *sets(settings)]
    assert counted(*words, env=TWINS | {"PALMETTE_SIMULATED_MEMORY": "6000000"})[0]["step"] == 1


def test_a_graph_makes_room_for_validation(tmp_path):
    settings = {"model.context": 128, "model.width": 32, "task.validation_tokens": 4096, "optimizer.name": "sgd"}
    settings |= {"train.batch": 8, "train.steps": 8, "train.validate_every": 4}
    assert agree(tmp_path, "lm", settings, env=TWINS | {"PALMETTE_SIMULATED_MEMORY": "9500000"})["replays"] == 2


def test_running_out_of_memory_names_the_keys_to_lower(tmp_path):
    words = ["train", EXAMPLES / "poisson.toml", "-o", tmp_path, "--set", "train.steps=1", "--device", DEVICE]
    assert "task.points" in refusal(*words, env={"PALMETTE_SIMULATED_MEMORY": "1000000"}, status=1)
