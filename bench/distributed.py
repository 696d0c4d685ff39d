"""Two single-threaded ranks on shared memory and on slow links, beside PyTorch's DistributedDataParallel."""

import argparse
import json
import statistics
import subprocess
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from . import rank_claims
from .harness import Case, Measurement, case_table, command, shared, table
from .links import Link, shaped
from .ranks import side_by_side, under_gloo

Settings = Mapping[str, object]
STEPS = 1000
RUN: Settings = {
    "task.validation_tokens": 32768,
    "model.layers": 5,
    "model.context": 64,
    "train.batch": 16,
    "train.validate_every": 0,
    "train.checkpoint_every": 0,
}
ADAMW: Settings = {"optimizer.name": "adamw"}
# With AdamW, as the peer has, unless the method brings its own optimizer.
METHODS: dict[str, Settings] = {
    **dict.fromkeys(("ddp", "bfloat16", "terngrad", "powersgd", "top-k"), ADAMW),
    "decoupled-momentum": {},
    **dict.fromkeys(("local-sgd", "fedavg", "diloco", "sparseloco", "co2"), ADAMW),
    **{name: {} for name in ("mt-dao", "lordo", "decentralized-adam", "adaptive-braking")},
    **dict.fromkeys(("fedavg-async", "fedbuff", "fedfix", "gradient-coding"), ADAMW),
}
# Tuned to reach the loss of DDP at 100 Mbit/s soonest.
SPARSE: Settings = {
    "parallel.method": "sparseloco",
    "parallel.period": 4,
    "parallel.keep": 256,
    "parallel.outer_lr": 1.5,
}
RACES: dict[str, Settings] = {
    "normuon": {**SPARSE, "train.steps": 440},
    "adamw": {**SPARSE, "train.steps": 1100, **ADAMW},
}


def words_of(folder: Path, settings: Settings, name: str = "run") -> list[str]:
    (folder / "empty.toml").touch()
    given = {"task.text": shared("data/text/tinyshakespeare.txt"), **RUN, **settings}
    flags = [f"--set={key}={value}" for key, value in given.items()]
    return ["train", str(folder / "empty.toml"), "-o", str(folder / name), "--force", "--threads", "1", *flags]


def train(folder: Path, settings: Settings, ranks: int = 2) -> dict[str, Any]:
    return command(*words_of(folder, settings), "--ranks", ranks)


def ours(folder: Path, settings: Settings, link: Link) -> Measurement:
    line = [*link.mpirun(), "palmette", *words_of(folder, settings), "--json", "--quiet"]
    done = json.loads(subprocess.check_output(line))
    return {key: done[key] for key in ("validation_loss", "train_seconds", "step", "bytes_sent")}


def pytorch(folder: Path, steps: int, low_rank: int, link: Link | None = None) -> Measurement:
    train(folder, {"train.steps": 1, "optimizer.lr": 0, **ADAMW}, 1)  # It leaves the first weights.
    return under_gloo(
        folder, "distributed_peers", [folder / "run", shared("data/text/tinyshakespeare.txt"), steps, low_rank], link
    )


def across(folder: Path, rate: str, measure: Callable[[Link], Measurement]) -> Measurement:
    with shaped(rate, folder) as link:
        return measure(link) | {"kernel_bytes": link.bytes_sent()}


def scaling(folder: Path) -> Measurement:
    """Each rank has eight samples. The runs take turns, and each figure is a median.

    `apart` is two separate runs of one rank at once: all that the cores give.
    """
    runs: dict[str, list[float]] = {"one_rank": [], "apart": [], "two_ranks": [], "pytorch": []}
    for turn in range(5):
        short = {"train.steps": 100, **ADAMW}
        runs["one_rank"].append(train(folder, short | {"train.batch": 8}, 1)["tokens_per_second"])
        both = side_by_side(*(words_of(folder, short | {"train.batch": 8}, name) for name in ("a", "b")))
        runs["apart"].append(sum(done["tokens_per_second"] for done in both))
        runs["two_ranks"].append(train(folder, short)["tokens_per_second"])
        if turn % 2 == 0:
            runs["pytorch"].append(100 * 16 * 64 / pytorch(folder, 100, 0)["train_seconds"])
    speeds = {name: statistics.median(found) for name, found in runs.items()}
    two = speeds["two_ranks"]
    return speeds | {"efficiency": two / (2 * speeds["one_rank"]), "ratio": two / speeds["pytorch"]}


def state_of(folder: Path, shard: int, ranks: int) -> Measurement:
    """A model of 38M weights on a few tokens, so that the process's peak is mostly its state."""
    shape = {"model.layers": 12, "model.width": 512, "task.validation_tokens": 64, "train.batch": ranks}
    done = train(folder, {"train.steps": 2, "parallel.shard": shard, **ADAMW, **shape}, ranks)
    formula = (16, 8 + 8 / ranks, 4 + 12 / ranks, 16 / ranks)[shard] * done["parameters"]
    held = max(done["metrics"][f"rank{rank}.state_bytes"] for rank in range(ranks))
    return {"state_bytes": held, "over_formula": held / formula, "peak_bytes": done["peak_bytes"]}


def shampoo(folder: Path) -> Measurement:
    """Whole steps on one sample of eight tokens a rank, so that nearly all is the optimizer and the exchange."""
    settings = {"optimizer.name": "shampoo", "train.steps": 30, "train.batch": 2, "task.window": 8}
    settings |= {"model.layers": 4, "model.width": 256, "task.validation_tokens": 64}
    turns = [[train(folder, settings | {"parallel.shard": n})["train_seconds"] for n in (0, 1)] for _ in range(3)]
    whole, sharded = (statistics.median(times) / 30e-3 for times in zip(*turns, strict=True))
    return {"replicated_ms": whole, "sharded_ms": sharded, "ratio": whole / sharded}


def cases(folder: Path, _: argparse.Namespace) -> Iterator[Case]:
    yield "scaling", partial(scaling, folder)
    for name, claim in rank_claims.CLAIMS.items():
        yield f"claim/{name}", partial(claim, folder)
    yield "shampoo", partial(shampoo, folder)
    for shard, ranks in ((0, 2), (1, 2), (2, 2), (3, 2), (1, 4), (2, 4), (3, 4)):
        yield f"state/shard-{shard}-of-{ranks}", partial(state_of, folder, shard, ranks)
    for name, low_rank in (("ddp", 0), ("powersgd", 4)):
        for rate, steps in (("1gbit", STEPS), ("100mbit", 100)):
            yield f"pytorch-{name}/{rate}", partial(across, folder, rate, partial(pytorch, folder, steps, low_rank))
    for name, settings in RACES.items():
        yield f"race/{name}", partial(across, folder, "100mbit", partial(ours, folder, settings))
    for name, own in METHODS.items():
        every_step = name in ("ddp", "bfloat16", "decentralized-adam", "adaptive-braking", "gradient-coding")
        for rate, steps in (
            ("1gbit", STEPS),
            ("100mbit", 30 if every_step else 96 if name in ("mt-dao", "lordo", "co2") else 120),
        ):
            run = partial(ours, folder, {"parallel.method": name, "train.steps": steps, **own})
            yield f"{name}/{rate}", partial(across, folder, rate, run)


def tables(results: dict[str, Measurement]) -> str:
    def row(name: str) -> list[str]:
        fast, slow = results[f"{name}/1gbit"], results[f"{name}/100mbit"]
        sent = f"{fast['bytes_sent'] / 1e6:.0f}" if "bytes_sent" in fast else ""
        times = [f"{STEPS * run['train_seconds'] / run['step']:.0f}" for run in (fast, slow)]
        return [f"`{name}`", f"{fast['validation_loss']:.3f}", sent, f"{fast['kernel_bytes'] / 1e6:.0f}", *times]

    names = ["pytorch-ddp", "pytorch-powersgd", *METHODS]
    done = [name for name in names if {f"{name}/1gbit", f"{name}/100mbit"} <= results.keys()]
    header = ["Method", "Loss", "MB sent", "MB by the kernel", "Seconds at 1 Gbit/s", "At 100 Mbit/s"]
    return table(header, map(row, done)) + "\n" + case_table({k: v for k, v in results.items() if "bit" not in k})
