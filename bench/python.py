"""What the Python module adds to the native code."""

import argparse
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from palmette import optim

from .harness import Case, Measurement, case_table
from .layer_speeds import best_seconds


def step(name: str, count: int, shape: tuple[int, int]) -> Measurement:
    """A whole step() beside the native call within it, on the same tensors."""
    weights = [torch.randn(shape, requires_grad=True) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.randn(shape)
    optimizer = getattr(optim, name)([{"params": weights, "role": "hidden"}])
    start = time.perf_counter()
    optimizer.step()
    rounds = max(10, min(300, int(20 / (time.perf_counter() - start))))
    native = optimizer._engines[0].native
    seconds = best_seconds({"python": optimizer.step, "native": partial(native.step_on_grads, 1)}, rounds)
    return {f"{key}_ms": 1e3 * value for key, value in seconds.items()} | {
        "ratio": seconds["python"] / seconds["native"]
    }


def cases(folder: Path, arguments: argparse.Namespace) -> Iterator[Case]:
    for name in ("AdamW", "Muon"):
        yield f"step/{name}/1000-small", partial(step, name, 1000, (16, 16))
        yield f"step/{name}/16-large", partial(step, name, 16, (768, 768))


def tables(results: dict[str, Measurement]) -> str:
    return case_table(results)
