"""Hands a PyTorch model's blocks, with their inputs, to the native pruning.

A block's arguments come from running the model itself up to that block, with the earlier blocks' outputs replayed
from memory. So masks, position embeddings and whatever else lies between the blocks need not be understood.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from . import _core
from ._products import Convolution, Function, Products, place_of
from ._running import blaming, copied, intercepted, tensors_in
from ._trace import Unit, main_output

_Call = tuple[Sequence[Any], dict[str, Any]]


class _Enough(BaseException):
    """Ends a forward pass early. A model's own `except Exception` lets it by."""


class _Stream:
    """One batch on its way through the dense blocks, or through the pruned ones."""

    def __init__(self, run: Callable[[], None]) -> None:
        self._run = run
        self._spent: set[Unit] = set()
        self.outputs: dict[Unit, Any] = {}  # Of the first call of each finished unit.
        self.calls: list[_Call] = []  # To the open unit.

    def reach(self, wanted: Unit, units: dict[nn.Module, Unit]) -> None:
        replayed: set[Unit] = set()
        self.calls = []

        def call(module: nn.Module, forward: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            unit = units[module]
            if unit in self.outputs and unit not in replayed:
                replayed.add(unit)
                return self.outputs[unit] if unit in self._spent else copied(self.outputs[unit])
            if unit is wanted:
                is_last = len(self.calls) + 1 == wanted.calls
                self.calls.append((args, kwargs) if is_last else copied((args, kwargs)))
                if is_last:
                    raise _Enough
            return forward(*args, **kwargs)

        with suppress(_Enough), intercepted([u.module for u in (*self.outputs, wanted)], call):
            self._run()
        for unit in self.outputs.keys() - self._spent:
            if unit.needed_until <= wanted.index:
                self.outputs[unit] = pytree.tree_map_only(Tensor, _stand_in, self.outputs[unit])
                self._spent.add(unit)

    def shapes(self) -> list[torch.Size]:
        return [x.shape for x in tensors_in(self.calls)]


def _stand_in(x: Tensor) -> Tensor:
    """Takes no memory. If something reads it after all, the run stops at the NaN."""
    return x.new_full((), math.nan).expand(x.shape) if x.is_floating_point() else x


class _Working(Products):
    """Multiplies by the native copies of a unit's matrices, and shows them the `wanted` inputs."""

    def __init__(self, unit: Unit, layers: _core.Layers) -> None:
        super().__init__(unit.matrices)
        self._layers = layers
        self._biases = {place_of(m.bias): layers.bias(i) for i, m in enumerate(unit.matrices) if m.bias is not None}
        self.wanted: set[int] = set()
        self.stop_at: int | None = None

    def multiply(self, number: int, x: Tensor, bias: Tensor | None) -> Tensor:
        if number in self.wanted:
            self._layers.see(number, x)
        if number == self.stop_at:
            raise _Enough
        return self._layers.multiply(number, x, self._biases.get(place_of(bias), bias))

    def convolve(self, numbers: list[int], x: Tensor, bias: Tensor | None, convolution: Convolution) -> Tensor:
        if not self.wanted.isdisjoint(numbers):
            for number, part in zip(numbers, convolution.padded(x).chunk(len(numbers), 1), strict=True):
                self._layers.see_patches(number, part, convolution.kernel, convolution.stride, convolution.dilation)
        if self.stop_at in numbers:
            raise _Enough
        weight = torch.cat([self._layers.weight(number).view(self.matrices[number].weight.shape) for number in numbers])
        if bias is not None:
            bias = torch.cat([self._biases.get(place_of(part), part) for part in bias.chunk(len(numbers))])
        return convolution(x, weight.movedim(-1, 1), bias)


class Replay:
    """The other side of PythonBlock in python/network.cpp. `runs` has a forward pass for each window."""

    def __init__(self, units: list[Unit], runs: list[Callable[[], None]], held_out: int) -> None:
        self._units, self._runs, self._held_out = units, runs, held_out

    def open(self, index: int, layers: _core.Layers, with_dense: bool) -> tuple[int, int, bool, bool]:
        if index == 0:
            self._streams = [[_Stream(run) for run in self._runs] for _ in range(1 + with_dense)]
        unit = self._unit = self._units[index]
        self._working = _Working(unit, layers)
        self._targets: dict[int, Tensor] = {}
        by_module = {unit.module: unit for unit in self._units}
        for streams in self._streams:
            for stream in streams:
                stream.reach(unit, by_module)
        pairs = zip(self._streams[0], self._streams[-1], strict=True)
        comparable = unit.channel_axis is not None and all(a.calls and a.shapes() == b.shapes() for a, b in pairs)
        normalised = any(type(m).__name__.endswith(("LayerNorm", "RMSNorm")) for m in unit.module.modules())
        return len(self._runs) - self._held_out, self._held_out, comparable, normalised

    def observe(self, dense: bool, window: int, inputs: set[int]) -> None:
        unit, working = self._unit, self._working
        numbers = [unit.matrices.index(matrix) for matrix in unit.products]
        seen = [number for number in numbers if number in inputs]
        is_steady = len(seen) == len(inputs) == len(set(seen)) and not any(m.layer.is_expert for m in unit.matrices)
        working.wanted, working.stop_at = inputs, seen[-1] if is_steady else None
        for call in self._streams[dense][window].calls:
            with suppress(_Enough):
                self._run(call, window)
        working.wanted, working.stop_at = set(), None

    def advance(self, dense: bool, window: int) -> None:
        stream = self._streams[dense][window]
        outputs = [self._run(call, window) for call in stream.calls]
        stream.calls = []
        if outputs and not self._unit.has_side_effects:
            stream.outputs[self._unit] = outputs[0]
        if outputs and dense and self._unit.channel_axis is not None:
            self._targets[window] = self._rows(outputs)

    def output(self, window: int) -> Tensor:
        return self._rows([self._run(call, window) for call in self._streams[False][window].calls])

    def target(self, window: int) -> Tensor:
        return self._targets[window]

    def _run(self, call: _Call, window: int) -> Any:
        args, kwargs = copied(call)
        with blaming(window), self._working:
            return self._unit.module.forward(*args, **kwargs)

    def _rows(self, outputs: list[Any]) -> Tensor:
        parts = [x for x in map(main_output, outputs) if x is not None]
        parts = [torch.atleast_2d(x).movedim(self._unit.channel_axis, -1) for x in parts]
        rows = parts[0] if len(parts) == 1 else torch.cat([x.flatten(0, -2) for x in parts])
        return rows.float()
