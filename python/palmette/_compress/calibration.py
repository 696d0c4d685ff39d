"""What pruning and rounding a module share: which layers are taken, and the batches that run through them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import _core
from .._progress import warn
from .._structure import Layer, Matrix, blocks_in, layers_in, shared_elsewhere, units_in, usual_layers
from .padding import unpadded
from .products import place_of
from .replay import Replay
from .running import Forward, Run, calibrating, read_batches, telling_first, usual_forward
from .trace import Trace, Unit
from .verdict import Comparison


@dataclass
class Calibration:
    """A model's units with their batches."""

    units: list[Unit]
    fitted: list[Run]
    replay: Replay
    comparison: Comparison
    samples: int
    held_out: int

    def described(self, seen: Mapping[Matrix, _core.Observations] | None = None) -> list[list[tuple[object, ...]]]:
        """Each unit's layers, as the engine takes them, with what a probe has `seen` of each."""
        seen = seen or {}
        return [
            [
                (m.name, m.weight, m.bias, i, m.layer.feeds_attention, bool(m.layer.expert_kind), seen.get(m))
                for m, i in zip(unit.matrices, unit.inputs, strict=True)
            ]
            for unit in self.units
        ]


class Choice:
    """The matrices of a model that `verb` changes. It leaves out the layers that do not `gain` by that."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Iterable[nn.Module] | None,
        options: _core.PruneOptions,
        verb: str,
        gain: Callable[[Matrix], bool] = lambda _: True,
    ) -> None:
        self.model = model = _unwrapped(model, verb)
        self._blocks = _given_blocks(model, blocks) if blocks is not None else set(blocks_in(model))
        self._layers = layers_in(model)
        self.matrices = list(filter(gain, _matrices(model, _chosen(model, self._layers, self._blocks, options))))
        if not self.matrices:
            raise ValueError(f"the layers of this {type(model).__name__} are too small to {verb}")
        _warn_of_unknown_weights(model, self._blocks, self._layers, verb)
        self.names = {module: name for name, module in model.named_modules()}

    @contextmanager
    def calibrated(
        self, batches: Any, samples: int | None, held_out: int | None, forward: Forward | None
    ) -> Iterator[Calibration]:
        model, home = self.model, self.matrices[0].weight.device
        with calibrating(model, home):
            taken, held_out = _taken(batches, samples, held_out, home)
            call = forward or usual_forward(model)
            windows = [
                (index, part) for index in range(len(taken)) for part in unpadded(Run(model, call, taken[index], index))
            ]
            fitted = [(index, part) for index, part in windows if index < len(taken) - held_out]
            judging = windows[len(fitted) :] or [(index, part) for index, part in fitted if index == 0]
            runs = [Run(model, call, part, index) for index, part in fitted + judging]
            units = _traced(
                Trace(list(dict.fromkeys(units_in(model, self._blocks))), self.matrices), runs[: len(fitted)]
            )
            replay, comparison = Replay(units, runs, len(judging)), Comparison(model, runs[len(fitted) :])
            yield Calibration(units, runs[: len(fitted)], replay, comparison, len(taken) - held_out, held_out)

    def record(self, run: Calibration) -> dict[str, Any]:
        changed = {matrix.layer.parameter for matrix in self.matrices}
        return {
            "blocks": [self.names[unit.module] for unit in run.units],
            "dense_layers": [layer.name for layer in self._layers if layer.parameter not in changed],
            "samples": run.samples,
            "held_out": run.held_out,
        }


def _traced(trace: Trace, runs: Sequence[Run]) -> list[Unit]:
    order, telling = telling_first([run.batch for run in runs])
    for count, index in enumerate(order, 1):
        trace.run(runs[index])
        if count >= telling and not trace.unreached():
            return trace.units()
    raise ValueError(
        f"calibration never reached {listing([matrix.layer.name for matrix in trace.unreached()])}. Give batches that "
        "do, or leave such layers out with skip=. If a module multiplies by a layer's weight without calling the "
        "layer, name that module in blocks=."
    )


def _warn_of_unknown_weights(model: nn.Module, blocks: set[nn.Module], layers: list[Layer], verb: str) -> None:
    inside = {p for block in blocks or [model] for p in block.parameters() if p.dim() >= 2}
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    unknown = inside - tables - {layer.parameter for layer in layers}
    if 5 * sum(p.numel() for p in unknown) > sum(p.numel() for p in inside):
        names = [name for name, p in model.named_parameters() if p in unknown]
        warn(f"{listing(names)} will stay dense, since they are in no kind of layer that {verb} takes")


def _unwrapped(model: nn.Module, verb: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{verb} takes a torch.nn.Module, not {type(model).__name__}. For a folder, call {verb}_model.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise ValueError(f"{verb} the model before it is wrapped in {type(model).__name__}")
    return getattr(model, "_orig_mod", model)


def _given_blocks(model: nn.Module, blocks: Iterable[nn.Module]) -> set[nn.Module]:
    given, modules = list(blocks), set(model.modules())
    for index, block in enumerate(given):
        if not isinstance(block, nn.Module) or block not in modules:
            raise ValueError(f"blocks[{index}] is not one of the model's modules")
    return set(given)


def _chosen(model: nn.Module, layers: list[Layer], blocks: set[nn.Module], options: _core.PruneOptions) -> list[Layer]:
    if not layers:
        raise ValueError(f"this {type(model).__name__} has no linear, Conv1D or convolution layer that is still dense")
    usual = usual_layers(model, layers, blocks)
    if not any(usual) and not options.include:
        raise ValueError(f"layers such as {layers[0].name} are pruned only if include= names them")
    flags = _core.chosen_layers(options, [layer.name for layer in layers], usual)
    return [layer for layer, chosen in zip(layers, flags, strict=True) if chosen]


def _matrices(model: nn.Module, layers: list[Layer]) -> list[Matrix]:
    """Layers that share a weight give it once."""
    tied = shared_elsewhere(model)
    unique: dict[object, Matrix] = {}
    for layer in layers:
        if fault := layer.fault():
            raise ValueError(f"the weight of {layer.name} {fault}. Change that, or name the layer in skip=.")
        if layer.parameter in tied:
            raise ValueError(f"the weight of {layer.name} is also {tied[layer.parameter]}. Name the layer in skip=.")
        for matrix in layer.matrices():
            first = next(iter(unique.values()), matrix)
            for tensor in (matrix.weight, matrix.bias):
                if tensor is not None and tensor.device != first.weight.device:
                    raise ValueError(f"{layer.name} is on {tensor.device}, but {first.name} on {first.weight.device}")
            unique.setdefault(place_of(matrix.weight), matrix)
    return list(unique.values())


def _taken(batches: Any, samples: int | None, held_out: int | None, device: torch.device) -> tuple[list[Any], int]:
    for name, value, least in (("samples", samples, 1), ("held_out", held_out, 0)):
        if value is not None and (not isinstance(value, int) or value < least):
            raise ValueError(f"{name} is {value!r}; it must be a whole number of batches, at least {least}")
    count = None if samples is None else samples + (min(4, samples) if held_out is None else held_out)
    taken = read_batches(batches, count, device)
    if held_out is None:
        held_out = min(4, len(taken) // 4) if samples is None else max(0, len(taken) - samples)
    if len(taken) < (samples or 1) + held_out:
        raise ValueError(f"there are {len(taken)} batches: too few to fit {samples or 'any'} and hold out {held_out}")
    return taken, held_out


def listing(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
