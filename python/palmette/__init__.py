"""Palmette's pruning methods on PyTorch tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from . import _core

__all__ = ["PrunedLayer", "methods", "prune_layer"]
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
    text_settings = {key: str(value) for key, value in (settings or {}).items()}
    return PrunedLayer(*_core.prune_layer(weight, gram, method, sparsity, pattern, text_settings, mask))
