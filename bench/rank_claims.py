"""For methods on several ranks, a small experiment of the kind that the paper reports, beside its natural baseline.

Run as a module, it is one Gloo rank of such an experiment.
"""

import json
import math
import random
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from palmette.distributed import DistributedOptimizer

from .harness import Measurement, command, shared
from .ranks import under_gloo
from .runs import mnist


def loss_on(folder: Path, ranks: int, settings: Mapping[str, object]) -> float:
    (folder / "empty.toml").touch()
    quiet = {"train.validate_every": 0, "train.checkpoint_every": 0}
    flags = [f"--set={key}={value}" for key, value in {**quiet, **settings}.items()]
    words = ["train", folder / "empty.toml", "-o", folder / "claim", "--force", "--threads", 1, "--ranks", ranks]
    try:
        return float(command(*words, *flags)["validation_loss"])
    except SystemExit:  # It has diverged, as its message says.
        return math.inf


def braking(folder: Path) -> Measurement:
    """The loss after 1320 updates that are each 32 late, at two rates."""
    common = {**mnist(folder), "parallel.method": "adaptive-braking", "parallel.clock": [1] * 33, "train.steps": 40}
    common |= {"train.batch": 33 * 32, "train.warmup": 0, "optimizer.momentum": 0}
    return {
        f"{name}_{rate}": loss_on(folder, 33, common | {"parallel.braking": strength, "optimizer.lr": rate})
        for name, strength in (("braking", 1), ("momentum", 0))
        for rate in (0.002, 0.02)
    }


def fedfix(folder: Path) -> Measurement:
    """The loss after 48 units of simulated time, where the four ranks' jobs of five steps take 1, 1, 2 and 8."""
    clock, period, measured = [1, 1, 2, 8], 5, {}
    for name, interval in (("fedavg", 8), ("fedfix", 2), ("fedavg-async", 1)):
        jobs = sum(48 // (interval * math.ceil(duration / interval)) for duration in clock)
        steps = period * (jobs // len(clock))
        own = {"parallel.clock": clock, "parallel.meet_every": steps} if name != "fedavg" else {}
        own |= {"parallel.interval": interval} if name == "fedfix" else {}
        settings = {**mnist(folder), **own, "parallel.method": name, "parallel.period": period, "train.steps": steps}
        settings |= {"optimizer.name": "sgd", "optimizer.momentum": 0, "train.warmup": 0}
        measured[name] = min(loss_on(folder, 4, settings | {"optimizer.lr": rate}) for rate in (0.1, 0.3))
    return measured


def selective_compression(folder: Path) -> Measurement:
    """The loss of two replicas, of which none, one or both send an eighth of their activations between two stages."""
    common = {"task.text": shared("data/text/tinyshakespeare.txt"), "task.validation_tokens": 16384, "train.steps": 300}
    common |= {
        "model.layers": 2,
        "model.width": 64,
        "model.context": 64,
        "model.tied": "false",
        "optimizer.name": "adamw",
    }
    common |= {"parallel.method": "sparseloco", "parallel.period": 10, "parallel.stages": [2, 2]}
    cases = {"none": [0, 0], "one": [0, 8], "both": [8, 8]}
    return {name: loss_on(folder, 4, common | {"parallel.subspace": sizes}) for name, sizes in cases.items()}


def coding_rank() -> Measurement:
    """Seconds for 40 steps. All the samples take 80 ms, and in every eighth step one rank is held up for 400 ms."""
    measured = {}
    for name, stragglers in (("waiting", 0), ("coded", 1)):
        layer = torch.nn.Linear(4, 1)
        inner = torch.optim.SGD(layer.parameters(), 0.01)
        optimizer = DistributedOptimizer(layer, inner, "gradient-coding", stragglers=stragglers, meet_every=40)
        held_up: set[int] = set()

        def closure(step: int, start: float, stop: float, layer: Any = layer, held_up: set[int] = held_up) -> int:
            straggles = step % 8 == 0 and random.Random(step).randrange(4) == dist.get_rank() and step not in held_up
            held_up.add(step)
            time.sleep(0.08 * (stop - start) + 0.4 * straggles)
            layer(torch.ones(4)).sum().backward()
            return 1

        began = time.perf_counter()
        optimizer.step(closure)
        measured[name] = time.perf_counter() - began
    return measured


def dadao_rank() -> Measurement:
    """Units of time until four ranks on a ring are within 1e-4 of the least of their quadratics, by the condition."""
    measured = {}
    for condition in (10, 100, 1000):
        curvature = torch.logspace(0, -math.log10(condition), 4).double()
        layer, centre = torch.nn.Linear(4, 1, bias=False).double(), 1 + (dist.get_rank() - 1.5)
        layer.weight.data.zero_()
        options: dict[str, Any] = {
            "smoothness": 1,
            "convexity": 1 / condition,
            "ridge": False,
            "graph": "ring",
            "meet_every": 20,
        }
        optimizer = DistributedOptimizer(layer, torch.optim.SGD(layer.parameters(), 1), "dadao", **options)

        def closure(*_: Any, weight: Any = layer.weight, curvature: Any = curvature, centre: float = centre) -> int:
            (curvature * (weight - centre).square() / 2).sum().backward()
            return 1

        units, error = 0, torch.ones(())
        while error > 1e-4 and units < 20000:
            optimizer.step(closure)
            units, error = units + 20, (layer.weight.detach() - 1).abs().max()
            dist.all_reduce(error, dist.ReduceOp.MAX)
        measured[f"dadao_{condition}"] = float(units)
        measured[f"descent_{condition}"] = math.log(1e-4) / math.log(1 - 1 / condition)
    return measured


CLAIMS: dict[str, Callable[[Path], Measurement]] = {
    "adaptive-braking": braking,
    "fedfix": fedfix,
    "selective-compression": selective_compression,
    "gradient-coding": lambda folder: under_gloo(folder, "rank_claims", ["coding_rank"], size=4),
    "dadao": lambda folder: under_gloo(folder, "rank_claims", ["dadao_rank"], size=4),
}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    print(json.dumps({"coding_rank": coding_rank, "dadao_rank": dadao_rank}[sys.argv[1]]()))
    dist.destroy_process_group()
