"""Training within the simulated device's memory."""

from device_training import (
    agree,
)
from devices import DEVICE, TWINS, counted, sets
from support import refusal
from training import EXAMPLES, config_file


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
