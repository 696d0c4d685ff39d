"""Palmette's pruning methods, on PyTorch tensors and on model folders."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from . import _core

__all__ = ["PrunedLayer", "evaluate", "methods", "prune_layer", "prune_model"]
__version__ = _core.version()

_Path = str | os.PathLike[str]
_Options = TypeVar("_Options")


@dataclass(frozen=True)
class PrunedLayer:
    """A sparse float32 `weight`, the `mask` that is true where it was kept, and `notes` on dead inputs and damping."""

    weight: torch.Tensor
    mask: torch.Tensor
    notes: list[str]


def methods() -> list[dict[str, Any]]:
    """Every method's name, family, summary, paper, and options with their defaults."""
    return _core.methods()


def prune_layer(
    weight: torch.Tensor,
    gram: torch.Tensor,
    *,
    method: str = "alps",
    sparsity: float | None = None,
    pattern: str = "",
    mask: torch.Tensor | None = None,
    settings: Mapping[str, float] | None = None,
) -> PrunedLayer:
    """Prunes `weight` [outputs, inputs], given `gram` = X.T @ X of the layer's inputs X. Neither is changed.

    `method`, `sparsity` and `pattern` mean what the flags of `palmette prune` do, and `settings` holds its `--set`
    values, such as {"sparsefw.alpha": 0.5}. With a `mask`, the methods must be refinements, and start from it.
    Bad input raises ValueError.
    """
    return PrunedLayer(*_core.prune_layer(weight, gram, method, sparsity, pattern, _as_text(settings), mask))


def prune_model(
    model: _Path,
    output: _Path,
    *,
    sparsity: float | None = None,
    pattern: str | None = None,
    method: str | None = None,
    recover: bool | None = None,
    allocation: str | None = None,
    include: Sequence[str] | None = None,
    skip: Sequence[str] | None = None,
    settings: Mapping[str, float] | None = None,
    calibration: _Path | None = None,
    text_field: str | None = None,
    samples: int | None = None,
    held_out: int | None = None,
    window: int | None = None,
    eval: _Path | None = None,
    eval_windows: int | None = None,
    memory: float | None = None,
    seed: int | None = None,
    device: str | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """`palmette prune`: prunes a folder or hub model into the folder `output`, and returns its palmette.json.

    The arguments are the command's flags, and None is a flag's default. Bad input raises ValueError, and a failed run
    RuntimeError. After KeyboardInterrupt, the same call goes on from the last finished block.
    """
    arguments = locals() | {"model": os.fspath(model), "settings": _as_text(settings)}
    record: dict[str, Any] = json.loads(_core.prune_model(_filled(_core.PruneOptions(), arguments)))
    return record


def evaluate(
    model: _Path,
    text: _Path,
    *,
    text_field: str | None = None,
    window: int | None = None,
    windows: int | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """`palmette eval`: a folder or hub model's perplexity on the file `text`, with the other fields of its `--json`."""
    arguments = locals() | {"model": os.fspath(model)}
    values = _core.evaluate(_filled(_core.EvaluateOptions(), arguments))
    return dict(zip(("perplexity", "windows", "window", "text_sha256", "seconds"), values, strict=True))


def _as_text(settings: Mapping[str, float] | None) -> dict[str, str]:
    return {key: str(value) for key, value in (settings or {}).items()}


def _filled(options: _Options, arguments: Mapping[str, object]) -> _Options:
    for name, value in arguments.items():
        try:
            if value is not None:
                setattr(options, name, value)
        except TypeError:
            raise TypeError(f"{name} cannot be {value!r}") from None
    return options
