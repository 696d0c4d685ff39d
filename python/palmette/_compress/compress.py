"""Rounding the linear layers of any PyTorch module in place."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core
from .._arguments import as_text, filled, listed
from .._progress import Listener, warn
from .._sparse import PackedLinear
from .._sparse.swap import swap_layers
from .._structure import Layer, Matrix, is_conv1d
from .calibration import Choice
from .products import Products
from .running import Forward, Run
from .trace import main_output

_PROBED_ROWS = 2048


def compress(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    bits: float | None = None,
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
    """Rounds a model's Linear and Conv1D layers, swaps them for PackedLinear, and returns a record of it.

    Give `bits` for each weight of those layers together, or one `type` from "P2" to "P6" or "P8". The bits go where the
    model's output is most sensitive: by KL divergence if it has `logits`, and otherwise by squared error. `method`,
    `recover` and `settings` are the flags of `palmette compress`, and the other arguments are those of `prune`. The
    model must be on the CPU. `save_packed` then stores it small. After any exception, the model is as it was.
    """
    start = time.perf_counter()
    rounding = _core.Rounding(bits, type or "", method or "", recover, as_text(settings))
    options = filled(_core.PruneOptions(), {"include": listed(include), "skip": listed(skip)})
    choice = Choice(model, blocks, options, "compress", _can_be_packed)
    if not choice.matrices[0].weight.is_cpu:
        raise ValueError("packed layers run on the CPU. Move the model there, and give device= to solve elsewhere.")
    if choice.matrices[0].layer.module is choice.model:
        raise ValueError("a lone layer cannot be swapped in place. Put it in a torch.nn.Sequential.")
    with choice.calibrated(batches, samples, held_out, forward) as run, Listener(progress) as listener:
        matrices = [matrix for unit in run.units for matrix in unit.matrices]
        probe = _Probe(matrices)
        probe.observe(run.fitted if bits is not None else [])
        verdict: dict[str, Any] = {}

        def review() -> None:
            verdict.update(run.comparison.verdict(rounded=True))
            if verdict["passed"] is False:
                warn(verdict["verdict"])

        rounded = rounding.run(probe.seen, run.described(), run.replay, review, listener, str(device or ""))

    pairs = list(zip(matrices, rounded, strict=True))
    layers = [
        {"name": m.name, "type": own.type, "weights": m.weight.numel(), "bytes": own.matrix.bytes()} for m, own in pairs
    ]
    size, weights = sum(own.matrix.bytes() for own in rounded), sum(m.weight.numel() for m in matrices)
    record = {**verdict, "bytes": size, "bits_per_weight": 8 * size / weights, "layers": layers, **choice.record(run)}
    packed = {m.layer.parameter: own.matrix for m, own in pairs}
    holders = [layer for layer in choice.taken if layer.parameter in packed]
    swap_layers(choice.model, {x.module: PackedLinear(x.module, _matrix=packed[x.parameter]) for x in holders})
    return record | {"seconds": time.perf_counter() - start}


def _can_be_packed(layer: Layer) -> bool:
    return type(layer.module) is nn.Linear or is_conv1d(layer.module)


class _Probe(Products):
    """Shows the engine some rows of each matrix's inputs, with the gradients of a random loss at its outputs."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        super().__init__(matrices)
        self.seen = [_core.Observations() for _ in matrices]
        self._rows = [0] * len(matrices)
        self._zero = torch.zeros((), requires_grad=True)  # Every output depends on it, whatever else is frozen.

    def observe(self, runs: Sequence[Run]) -> None:
        """All are measured on the same batches, until half have had enough rows."""
        for seed, run in enumerate(runs):
            with torch.enable_grad():
                with self:
                    result = run()
                output = main_output(logits := getattr(result, "logits", result))
                if output is not None and output.requires_grad:
                    is_classes = logits is not result and output.shape[-1] > 1
                    gradient = _core.probing_gradient(output.detach(), is_classes, seed)
                    try:
                        torch.autograd.grad(output, self._zero, gradient, allow_unused=True)
                    except RuntimeError as error:
                        error.add_note("bits= measures each layer by the model's gradient. type= needs none.")
                        raise
            if sorted(self._rows)[len(self._rows) // 2] >= _PROBED_ROWS:
                return

    def multiply(self, number: int, x: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.detach().reshape(-1, x.shape[-1])
        step = len(rows) // _PROBED_ROWS + 1
        taken = rows[::step].clone()

        def note(gradient: Tensor) -> None:
            self.seen[number].add(taken, gradient.reshape(len(rows), -1)[::step] * step**0.5)
            self._rows[number] += len(taken)

        y = nn.functional.linear(x, self.matrices[number].weight, bias) + self._zero
        y.register_hook(note)
        return y
