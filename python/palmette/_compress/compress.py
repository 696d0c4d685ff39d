"""Rounding the layers of any PyTorch module in place."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .. import _core
from .._arguments import as_text, filled, listed
from .._progress import Listener, warn
from .._sparse import PackedLinear
from .._sparse.codes import keep_codes
from .._sparse.swap import swap_layers
from .._structure import is_plain_linear, layers_in
from .calibration import Choice
from .probe import Probe
from .running import Forward


def compress(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    size: int | str | None = None,
    bits: float | None = None,
    max_kl: float | None = None,
    type: str | None = None,
    method: str | None = None,
    recover: bool | None = None,
    include: str | Sequence[str] | None = None,
    skip: str | Sequence[str] | None = None,
    settings: Mapping[str, float] | None = None,
    samples: int | None = None,
    held_out: int | None = None,
    blocks: Iterable[nn.Module] | None = None,
    forward: Forward | None = None,
    progress: bool | None = None,
    device: str | torch.device | None = None,
) -> dict[str, Any]:
    """Rounds a model's layers in place, and returns a record of it. Linear and Conv1D layers become PackedLinear.

    Give the `size` of those layers together, their `bits` for each weight, the `max_kl` of the model's `logits` on the
    held-out batches, or one `type` such as "P4" or "M4". The bits go where the model's output is most sensitive: by KL
    divergence if it has `logits`, and otherwise by squared error. `method`, `recover` and `settings` are the flags of
    `palmette compress`, and the other arguments are those of `prune`. The model must be on the CPU. `save_packed` then
    stores it small. After any exception, the model is as it was.
    """
    start = time.perf_counter()
    rounding = _core.Rounding(
        "" if size is None else str(size), bits, max_kl, type or "", method or "", recover, as_text(settings)
    )
    options = filled(_core.PruneOptions(), {"include": listed(include), "skip": listed(skip)})
    choice = Choice(model, blocks, options, "compress", lambda matrix: rounding.shrinks(matrix.weight))
    if not choice.matrices[0].weight.is_cpu:
        raise ValueError("packed layers run on the CPU. Move the model there, and give device= to solve elsewhere.")
    if is_plain_linear(choice.model):
        raise ValueError("a lone layer cannot be swapped in place. Put it in a torch.nn.Sequential.")
    with choice.calibrated(batches, samples, held_out, forward) as run, Listener(progress) as listener:
        if max_kl is not None and not run.held_out:
            raise ValueError("max_kl is measured on batches that are not fitted. Give four or more, or set held_out=.")
        matrices = [matrix for unit in run.units for matrix in unit.matrices]
        probe = Probe(matrices)
        probe.observe(run.fitted if not type else [])
        divergence = run.comparison.divergence() if max_kl is not None else float
        verdict: dict[str, Any] = {}

        def review() -> None:
            verdict.update(run.comparison.verdict(rounded=True) | ({} if max_kl is None else {"kl": divergence()}))
            if verdict["passed"] is False:
                warn(verdict["verdict"])

        rounded = rounding.run(
            run.described(probe.seen), run.replay, review, listener, str(device or ""), probe.positions, divergence
        )

    results = dict(zip(matrices, rounded, strict=True))
    layers = [
        {"name": m.name, "type": own.type, "weights": m.weight.numel(), "bytes": own.matrix.bytes()}
        for m, own in results.items()
    ]
    stored, weights = sum(own.matrix.bytes() for own in rounded), sum(m.weight.numel() for m in matrices)
    record = {
        **verdict,
        "bytes": stored,
        "bits_per_weight": 8 * stored / weights,
        "layers": layers,
        **choice.record(run),
    }
    codes: dict[torch.Tensor | None, list[_core.PanelMatrix]] = {}
    for matrix in choice.matrices:  # A layer's matrices in its own order, and not in that of their use.
        codes.setdefault(matrix.layer.parameter, []).append(results[matrix].matrix)
    swaps: dict[nn.Module, nn.Module] = {}
    for layer in (layer for layer in layers_in(choice.model) if layer.parameter in codes):
        if is_plain_linear(layer.module):
            swaps[layer.module] = PackedLinear(layer.module, _matrix=codes[layer.parameter][0])
        else:
            keep_codes(layer, codes[layer.parameter])
    swap_layers(choice.model, swaps)
    return record | {"seconds": time.perf_counter() - start}
