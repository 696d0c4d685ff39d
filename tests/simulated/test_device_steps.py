"""What a training step costs on the simulated device: its waits, replays and launches."""

import itertools
import json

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
from support import MPIRUN, random_model, result, save, write_lines
from training import EXAMPLES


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
