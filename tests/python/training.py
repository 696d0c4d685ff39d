"""Running `palmette train` on a model small enough to take milliseconds."""

import json

from support import result

TINY = {"model.width": 32, "model.context": 32, "train.steps": 20, "train.batch": 4, "task.validation_tokens": 300}


def config_file(folder, text, **changes):
    """Keys are written with __ for the dot. A value of None leaves the key out."""
    settings = {"task.text": str(text), **TINY, **{key.replace("__", "."): value for key, value in changes.items()}}
    path = folder / "run.toml"
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items() if value is not None))
    return path


def train(output, text, *flags, **changes):
    return result("train", config_file(output.parent, text, **changes), "-o", output, *flags)


def from_model(folder):
    return {"model__from": str(folder), "model__width": None, "model__context": None}


def metrics(folder, name):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [(row["step"], row[name]) for row in rows if name in row]


def checkpoints(folder):
    return sorted((folder / "checkpoints").glob("step-*.safetensors"))
