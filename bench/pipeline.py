"""Two single-threaded stages beside torch.distributed.pipelining, and the planner beside real runs."""

import argparse
import json
import statistics
import subprocess
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from .harness import Case, Measurement, case_table, command, shared
from .links import shaped
from .ranks import side_by_side, under_gloo

Settings = Mapping[str, object]
EXAMPLES = Path(__file__).parents[1] / "examples"
BATCH, WINDOW = 16, 128
RUN: Settings = {
    "task.validation_tokens": WINDOW,
    "model.layers": 8,
    "model.width": 256,
    "model.context": WINDOW,
    "optimizer.name": "adamw",
    "train.batch": BATCH,
    "train.micro_batch": BATCH // 8,
    "train.steps": 6,
    "train.log_every": 1,
    "train.validate_every": 0,
    "train.checkpoint_every": 0,
}
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zeropp", "2bp", "2bw")
LINKS = {"shared": 0, "1gbit": 1, "100mbit": 0.1}
# The link, then stages, tensor, shard and anything else.
LAYOUTS: dict[str, tuple[str, int, int, int, Settings]] = {
    "1f1b": ("shared", 2, 1, 0, {"parallel.schedule": "1f1b"}),
    "gpipe": ("shared", 2, 1, 0, {"parallel.schedule": "gpipe"}),
    "2bp-recompute": ("shared", 2, 1, 0, {"parallel.schedule": "2bp", "train.recompute": True}),
    "tensor": ("shared", 1, 2, 0, {}),
    "ddp": ("shared", 1, 1, 0, {"train.micro_batch": 8}),
    "shard-3": ("shared", 1, 1, 3, {"train.micro_batch": 4}),
    "2bp-1gbit": ("1gbit", 2, 1, 0, {"parallel.schedule": "2bp"}),
    "tensor-1gbit": ("1gbit", 1, 2, 0, {}),
    "shard-1-1gbit": ("1gbit", 1, 1, 1, {}),
    "1f1b-100mbit": ("100mbit", 2, 1, 0, {"parallel.schedule": "1f1b"}),
    "interleaved-100mbit": ("100mbit", 2, 1, 0, {"parallel.schedule": "interleaved"}),
    "ddp-100mbit": ("100mbit", 1, 1, 0, {"train.steps": 4}),
}
# Blocks, width, heads, devices, batch; then tensor, stages, schedule and chunks.
PUBLISHED = {
    "megatron-145b": (80, 12288, 96, 1536, 2304, 8, 8, "interleaved", 2),
    "megatron-310b": (96, 16384, 128, 1920, 2160, 8, 16, "interleaved", 2),
    "megatron-530b": (105, 20480, 128, 2520, 2520, 8, 35, "interleaved", 3),
    "megatron-1t": (128, 25600, 160, 3072, 3072, 8, 64, "1f1b", 1),
}
DEVICES = {
    "megatron": "memory_gb = 80\ntflops = 170\nnode_gbit = 2400\nnetwork_gbit = 200",
}


def flags_of(settings: Settings) -> list[str]:
    return [f"--set={key}={value}" for key, value in settings.items()]


def config_of(folder: Path, settings: Settings) -> list[object]:
    (folder / "empty.toml").touch()
    return [folder / "empty.toml", *flags_of({"task.text": shared("data/text/tinyshakespeare.txt"), **RUN, **settings})]


def train_words(folder: Path, settings: Settings, name: str = "run") -> list[object]:
    return ["train", *config_of(folder, settings), "-o", folder / name, "--force", "--threads", 1]


def step_seconds(run: Path) -> float:
    """The median, without the first line's steps."""
    rows = [row for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if "loss" in row]
    return float(BATCH * WINDOW / statistics.median(row["tokens_per_second"] for row in rows[1:]))


def staged(schedule: str) -> Settings:
    delayed = {"parallel.drain_every": 10, "train.steps": 20} if schedule == "2bw" else {}
    return {"parallel.stages": 2, "parallel.schedule": schedule, "parallel.shard": 0, **delayed}


def idle_of(done: dict[str, Any]) -> float:
    waiting, compute = (sum(done["metrics"][f"rank{r}.{key}"] for r in (0, 1)) for key in ("waiting", "compute"))
    return float(waiting / (waiting + compute))


def race(folder: Path) -> Measurement:
    """Medians of runs that take turns. `apart` is two separate runs at once: all that the cores give."""
    found: dict[str, list[float]] = {}
    for turn in range(3):
        command(*train_words(folder, {}))
        lap = {"one": 1 / step_seconds(folder / "run")}
        side_by_side(*(train_words(folder, {}, name) for name in ("a", "b")))
        lap["apart"] = 1 / step_seconds(folder / "a") + 1 / step_seconds(folder / "b")
        for schedule in SCHEDULES:
            done = command(*train_words(folder, staged(schedule)), "--ranks", 2)
            lap[schedule] = 1 / step_seconds(folder / "run")
            found.setdefault(f"{schedule}_idle", []).append(idle_of(done))
        for name, steps in lap.items():
            found.setdefault(name, []).append(BATCH * WINDOW * steps)
        for name, speed in (
            under_gloo(folder, "pipeline_peers", [folder / "run", BATCH, WINDOW, 8]).items() if turn == 1 else []
        ):
            found[f"torch_{name}"] = [speed]
    return {name: statistics.median(values) for name, values in found.items()}


def simulated_idle(folder: Path) -> Measurement:
    plans = {name: command("plan", *config_of(folder, staged(name)), "--ranks", 2)["plans"][0] for name in SCHEDULES}
    return {name: plan["bubble"] for name, plan in plans.items()}


def delay(folder: Path, seed: int) -> Measurement:
    """Validation losses of a smaller model under Muon."""
    common = {"model.layers": 2, "model.width": 96, "model.context": 64, "optimizer.name": "muon", "train.steps": 500}
    common |= {"train.micro_batch": 8, "train.seed": seed, "task.validation_tokens": 65536, "parallel.stages": 2}
    runs: dict[str, Settings] = {
        "synchronous": {},
        "delayed": {"parallel.schedule": "2bw", "parallel.correction": False},
        "corrected": {"parallel.schedule": "2bw"},
    }
    return {
        name: command(*train_words(folder, {**common, **own}), "--ranks", 2)["validation_loss"]
        for name, own in runs.items()
    }


def prediction(folder: Path, link: str, stages: int, tensor: int, shard: int, more: Settings) -> Measurement:
    settings = {"parallel.stages": stages, "parallel.tensor": tensor, "parallel.shard": shard, **more}
    (folder / "cluster.toml").write_text(f"[devices.host]\ncount = 2\nmemory_gb = 8\nnetwork_gbit = {LINKS[link]}\n")
    where = ["--cluster", folder / "cluster.toml"] if LINKS[link] else ["--ranks", 2]
    plan = command("plan", *config_of(folder, settings), *where, "-o", folder / "plan", "--force")["plans"][0]
    words = ["train", folder / "plan/plan.toml", "-o", folder / "run", "--force", "--threads", 1]
    if LINKS[link]:
        with shaped(link, folder) as hosts:
            done = json.loads(subprocess.check_output([*hosts.mpirun(), "palmette", *map(str, words), "--json", "-q"]))
    else:
        done = command(*words, "--ranks", 2)
    return {
        "planned_seconds": plan["step_seconds"],
        "seconds": step_seconds(folder / "run"),
        "planned_bytes": plan["peak_bytes_per_rank"],
        "bytes": max(done["metrics"][f"rank{rank}.peak_bytes"] for rank in (0, 1)),
    }


def published(folder: Path, name: str) -> Measurement:
    """The published mesh's place among all, each at its best, and what its own schedule loses to the best."""
    blocks, width, heads, devices, batch, tensor, stages, schedule, chunks = PUBLISHED[name]
    shape = json.loads((EXAMPLES / "gpt3/config.json").read_text()) | {
        "n_layer": blocks,
        "n_embd": width,
        "n_head": heads,
    }
    (folder / "gpt").mkdir(exist_ok=True)
    (folder / "gpt/config.json").write_text(json.dumps(shape))
    (folder / "cluster.toml").write_text(
        f"[devices.gpu]\ncount = {devices}\nper_node = 8\n{DEVICES[name.split('-')[0]]}"
    )
    usual = {"train.batch": batch, "task.window": 2048, "optimizer.name": "adamw", "train.recompute": True}
    usual["parallel.shard"] = 0
    words = ["plan", folder / "gpt", "--cluster", folder / "cluster.toml", "--precision", "mixed", *flags_of(usual)]
    pins = {"parallel.tensor": tensor, "parallel.stages": stages, "parallel.schedule": schedule}
    own = command(*words, *flags_of(pins | ({"parallel.chunks": chunks} if chunks > 1 else {})))["plans"][0]
    plans = [plan for plan in command(*words)["plans"] if plan["fits"]]
    meshes = list(dict.fromkeys((plan["tensor"], plan["stages"]) for plan in plans))
    return {
        "place": meshes.index((tensor, stages)) + 1 if (tensor, stages) in meshes else 0,
        "meshes": len(meshes),
        "over_best": own["step_seconds"] / plans[0]["step_seconds"],
        "best_tensor": meshes[0][0],
        "best_stages": meshes[0][1],
    }


def trillion() -> Measurement:
    done = command("plan", "--parameters", 1e12, "--ranks", 3072)
    return {"seconds": done["seconds"], "plans": len(done["plans"])}


def inference_cuts(folder: Path, rate: str) -> Measurement:
    with shaped(rate, folder) as link:
        return under_gloo(folder, "inference_cuts", [], link)


def cases(folder: Path, _: argparse.Namespace) -> Iterator[Case]:
    yield "race", partial(race, folder)
    yield "simulated-idle", partial(simulated_idle, folder)
    for seed in range(3):
        yield f"delay/{seed}", partial(delay, folder, seed)
    for name, layout in LAYOUTS.items():
        yield f"prediction/{name}", partial(prediction, folder, *layout)
    for name in PUBLISHED:
        yield f"published/{name}", partial(published, folder, name)
    for rate in ("1gbit", "100mbit"):
        yield f"inference-cuts/{rate}", partial(inference_cuts, folder, rate)
    yield "trillion", trillion


def tables(results: dict[str, Measurement]) -> str:
    return case_table(results)
