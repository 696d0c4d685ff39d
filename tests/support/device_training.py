"""Small runs that train on the simulated device and on the CPU alike."""

import palmette
import pytest
from devices import DEVICE, TWINS, counted, sets
from support import result
from training import EXAMPLES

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


def on_ranks(settings):
    own = {key if "." in key else f"parallel.{key}": value for key, value in settings.items()}
    return SMALL_LM | {"model.layers": 2, "optimizer.name": "adamw"} | own
