"""Runs inference across each way to cut a list of modules, as ParetoPipe does, and times it on the real links."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import torch
import torch.distributed as dist

from ._pipeline import Layer, Pipeline, Tensors, _listed

_MOST_SPLITS = 1000


@dataclass(frozen=True)
class MeasuredCuts:
    """One way to cut the layers over the ranks."""

    cuts: tuple[int, ...]  # The first layer of each rank after the first, as Pipeline takes them.
    latency_seconds: float  # For one batch alone, until the first rank hears that the last has finished.
    samples_per_second: float  # With a stream of batches.
    on_front: bool = False  # No other is at least as good in both, and better in one.


def measure_cuts(
    layers: Sequence[Layer],
    example: Tensors,
    cuts: Sequence[Sequence[int]] | None = None,
    *,
    batches: int = 16,
    device: str | torch.device = "cpu",
    group: "dist.ProcessGroup | None" = None,
) -> list[MeasuredCuts]:
    """Times the given `cuts`, or all of them, on the batch `example`. Every rank calls it, and gets the same list."""
    ranks = dist.get_world_size(group)
    if ranks < 2 or len(layers) < ranks or batches < 2:
        raise ValueError(
            f"it takes two ranks or more, a layer for each and two batches, not {ranks}, {len(layers)} and {batches}"
        )
    if cuts is None and (count := math.comb(len(layers) - 1, ranks - 1)) > _MOST_SPLITS:
        raise ValueError(
            f"there are {count} ways to cut these layers, and at most {_MOST_SPLITS} are tried. Give cuts."
        )

    def seconds(own: Sequence[int], count: int, turns: int) -> float:
        pipe = Pipeline(layers, torch.dist, "gpipe", micro_batches=count, cuts=list(own), device=device, group=group)
        inputs, laps = [torch.cat([x] * count) for x in _listed(example)], []
        modes = {module: module.training for module in pipe.modules()}
        pipe.eval()
        for _ in range(1 + turns):  # The first warms up.
            start = time.perf_counter()
            pipe(inputs)
            torch.zeros((), device=device).cpu()  # Waits for the device.
            dist.barrier(group)
            laps.append(time.perf_counter() - start)
        for module, mode in modes.items():
            module.training = mode
        first = [statistics.median(laps[1:])]
        dist.broadcast_object_list(first, group=group, group_src=0)
        return first[0]

    samples = batches * len(_listed(example)[0])
    found = [
        MeasuredCuts(tuple(own), seconds(own, 1, 5), samples / seconds(own, batches, 1))
        for own in (combinations(range(1, len(layers)), ranks - 1) if cuts is None else cuts)
    ]
    costs = [(own.latency_seconds, -own.samples_per_second) for own in found]
    return [
        replace(own, on_front=not any(other != cost and other[0] <= cost[0] and other[1] <= cost[1] for other in costs))
        for own, cost in zip(found, costs, strict=True)
    ]
