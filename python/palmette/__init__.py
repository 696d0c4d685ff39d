"""Training, pruning, packed models and sparse layers, on PyTorch tensors and on model folders."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from . import _core, optim
from ._jobs import (
    as_text,
    evaluate,
    evaluate_choices,
    generate,
    pack_model,
    prune_model,
    train,
    unpack_model,
    write_report,
)
from ._sparse import SparseConv2d, SparseLinear

__all__ = [
    "PrunedLayer",
    "SparseConv2d",
    "SparseLinear",
    "evaluate",
    "evaluate_choices",
    "generate",
    "methods",
    "optim",
    "pack_model",
    "prune_layer",
    "prune_model",
    "train",
    "unpack_model",
    "write_report",
]
__version__ = _core.version()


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
    method: str = "",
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
    return PrunedLayer(*_core.prune_layer(weight, gram, method, sparsity, pattern, as_text(settings), mask))
