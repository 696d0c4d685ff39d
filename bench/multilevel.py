"""Multilevel training of networks, beside each method's single level and tuned Adam."""

import argparse
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np

from .harness import Case, Measurement, case_table
from .pde import train

SEEDS = range(10, 15)  # The defaults were chosen on others.
ADAM_RATES = (0.003, 0.01, 0.03)
_Settings = Mapping[str, object]


@dataclass(frozen=True)
class Network:
    example: str
    settings: _Settings
    work: int  # Of a single level, in gradients.
    batches: list[_Settings]  # Among which Adam is tuned.


def spirals(folder: Path) -> Path:
    """Three arms of two and a half turns."""
    draw, count = np.random.default_rng(0), 10000
    radius, label = np.sqrt(draw.uniform(0.01, 1, count)), draw.integers(3, size=count)
    points = radius * np.exp(2j * np.pi * (2.5 * radius + label / 3))
    noisy = np.column_stack([points.real, points.imag]) + 0.015 * draw.normal(size=(count, 2))
    np.savetxt(folder / "spirals.csv", np.column_stack([noisy, label]), "%g", ",", header="x,y,label", comments="")
    return folder / "spirals.csv"


def networks(folder: Path) -> dict[str, Network]:
    fresh = {"task.resample_every": 1, "task.adaptive": 0}
    return {
        "pinn": Network(
            "poisson",
            {"task.boundary_weight": 10, "model.width": 20, "task.accuracy": 0},
            1200,
            [fresh | {"task.points": points, "task.boundary_points": points // 8} for points in (128, 512)],
        ),
        "deeponet": Network(
            "antiderivative",
            {"task.points": 384, "task.functions": 512},
            900,
            [fresh | {"task.points": points, "train.batch": batch} for points, batch in ((48, 32), (96, 128))],
        ),
        "resnet": Network(
            "spirals",
            {"task.inputs": spirals(folder), "model.layers": 33, "model.width": 16},
            8000,
            [{"train.batch": batch} for batch in (96, 384)],
        ),
    }


def once(folder: Path, network: Network, settings: _Settings, seed: int) -> Measurement:
    quiet = {"train.seconds": 0, "train.validate_every": 0, "train.checkpoint_every": 0, "train.seed": seed}
    done = train(folder, network.example, {**quiet, **network.settings, **settings})
    return {"error": done.get("error", done["validation_loss"]), "work": done["work"], "seconds": done["train_seconds"]}


def over_seeds(folder: Path, network: Network, settings: _Settings) -> Measurement:
    runs = [once(folder, network, settings, seed) for seed in SEEDS]
    medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    return medians | {"worst": max(run["error"] for run in runs)}


def at_work(folder: Path, network: Network, settings: _Settings, share: float) -> Measurement:
    each = once(folder, network, {**settings, "train.steps": 40}, 0)["work"] / 40
    return over_seeds(folder, network, {**settings, "train.steps": int(share * network.work / each)})


def best_of(folder: Path, network: Network, choices: Sequence[_Settings], seconds: float) -> Measurement:
    """The choice that is best on a seed of its own."""
    timed = [{**choice, "train.seconds": seconds} for choice in choices]
    best = min(timed, key=lambda settings: once(folder, network, settings, 0)["error"])
    return over_seeds(folder, network, best) | {"choice": timed.index(best)}


def network_cases(folder: Path, network: Network) -> Iterator[Case]:
    single = cache(partial(at_work, folder, network, {"optimizer.name": "adagb2"}, 1))

    def in_time(choices: Sequence[_Settings], share: float) -> Measurement:
        return best_of(folder, network, choices, share * single()["seconds"])

    yield "adagb2", single
    yield "mofftr-single", partial(at_work, folder, network, {"optimizer.name": "mofftr", "optimizer.levels": 1}, 1)
    for name in ("ml-adagb2", "mofftr"):
        yield name, partial(at_work, folder, network, {"optimizer.name": name}, 1 / 3)
    adam = [
        {**batch, "optimizer.name": "adamw", "optimizer.lr": lr} for batch, lr in product(network.batches, ADAM_RATES)
    ]
    yield "adam", partial(in_time, adam, 1)
    for name in ("ml-adagb2", "mofftr"):
        smoothed = [{"optimizer.name": name, "optimizer.smoother": "adamw", "smoother.lr": lr} for lr in ADAM_RATES]
        yield f"{name}-adam", partial(in_time, smoothed, 0.5)
    if network.example != "spirals":
        yield "lbfgs", partial(in_time, [{"optimizer.name": "lbfgs"}], 0.5)
        yield (
            "no-pairs",
            partial(at_work, folder, network, {"optimizer.name": "ml-adagb2", "optimizer.pairs": 0}, 1 / 3),
        )
        return
    levels = {"optimizer.name": "ml-adagb2"}
    yield (
        "depth",
        partial(at_work, folder, network, levels | {"optimizer.hierarchy": "depth", "optimizer.levels": 3}, 1 / 3),
    )
    yield "longer-visits", partial(at_work, folder, network, levels | {"optimizer.coarsest": 10}, 1 / 3)
    yield (
        "growing-batch",
        partial(
            over_seeds,
            folder,
            network,
            levels | {"optimizer.noise": 0.9, "optimizer.max_batch": 1024, "train.steps": 100},
        ),
    )
    for blocks in (1, 5, 33):
        yield f"blocks-{blocks}", partial(over_seeds, folder, network, {"model.layers": blocks, "train.steps": 3000})


def cases(folder: Path, _: argparse.Namespace) -> Iterator[Case]:
    for name, network in networks(folder).items():
        for case, measure in network_cases(folder, network):
            yield f"{name}/{case}", measure


def tables(results: dict[str, Measurement]) -> str:
    return case_table(results)
