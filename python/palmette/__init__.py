"""Training, pruning, packed models and sparse layers, on PyTorch tensors and on model folders."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from . import _checked as _checked  # It comes before the extension is loaded.
from . import _core, _verbs, distributed, optim
from ._arguments import as_text
from ._compress.compress import compress
from ._compress.masks import KeptMasks, keep_masks
from ._compress.prune import prune
from ._compress.sparse_training import SparseTraining
from ._domains.caching import Cache
from ._domains.pde import Solution
from ._sparse import PackedLinear, SparseConv2d, SparseLinear
from ._sparse.files import load_packed, save_packed
from ._sparse.swap import to_dense, to_sparse
from ._verbs import *  # noqa: F403

__all__ = [
    "Cache",
    "KeptMasks",
    "PackedLinear",
    "PrunedLayer",
    "Solution",
    "SparseConv2d",
    "SparseLinear",
    "SparseTraining",
    "cmake_prefix_path",
    "compress",
    "distributed",
    "keep_masks",
    "load_packed",
    "methods",
    "optim",
    "prune",
    "prune_layer",
    "round_layer",
    "save_packed",
    "to_dense",
    "to_sparse",
]
__all__ += _verbs.__all__
__version__ = _core.version()
_core.use_stored_tuning()


@dataclass(frozen=True)
class PrunedLayer:
    """A sparse float32 `weight`, the `mask` that is true where it was kept, and `notes` on dead inputs and damping."""

    weight: torch.Tensor
    mask: torch.Tensor
    notes: list[str]


cmake_prefix_path = str(Path(__file__).parent)
"""Where `find_package(palmette)` finds a package that pip installed."""


def methods() -> list[dict[str, Any]]:
    """Every method's name, family, summary, paper, and options with their defaults.

    Its "fidelity" says what a test holds it to: "code" (the results of its authors' code or of a standard one),
    "invariant" (its formulas, or a property that it must have), or "reconstructed" (it was rebuilt from a description).
    Its "evidence" names that check, and the departures from the paper.
    """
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


def round_layer(
    weight: torch.Tensor,
    gram: torch.Tensor,
    type: str,
    *,
    method: str = "",
    sparsity: float | None = None,
    pattern: str = "",
    settings: Mapping[str, float] | None = None,
) -> torch.Tensor:
    """Returns `weight` [outputs, inputs] rounded to a type such as "Q4_0" or "P3", in float32.

    `gram` is X.T @ X of the layer's inputs X. The other arguments mean what the flags of `palmette compress` do, and
    `settings` holds its `--set` values. Bad input raises ValueError.
    """
    return _core.round_layer(weight, gram, type, method, sparsity, pattern, as_text(settings))
