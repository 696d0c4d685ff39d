"""Coarse levels of a user's own module, with half of its residual blocks or half of its neurons.

A level has no module of its own. While its closure runs, some of the user's layers have another `forward`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core

_Forward = Callable[..., Any]
_FEWEST_BLOCKS, _FEWEST_NEURONS = 2, 4


@dataclass(frozen=True)
class DerivedLevel:
    parameters: list[Tensor]
    transfer: tuple[Tensor, Tensor]  # The prolongation and the restriction.
    forwards: dict[nn.Module, _Forward]

    def run(self, closure: Callable[[], Any]) -> Any:
        with _replaced(self.forwards):
            return closure()


def derived_levels(model: nn.Module | None, hierarchy: str) -> list[DerivedLevel]:
    if model is None:
        raise ValueError(f"the hierarchy '{hierarchy}' is derived from a module's layers. Pass the module.")
    if not all(p.requires_grad for p in model.parameters()):
        raise ValueError(f"the hierarchy '{hierarchy}' needs every parameter of the module to be trained")
    return list((_shallower if hierarchy == "depth" else _narrower)(model))


@contextmanager
def _replaced(forwards: dict[nn.Module, _Forward]) -> Iterator[None]:
    own = {module: vars(module)["forward"] for module in forwards if "forward" in vars(module)}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward
        for module, forward in own.items():
            module.forward = forward


class _Blocks:
    """The longest run of like modules in a container. Each gives x + f(x), or else f(x) for the model to add."""

    def __init__(self, model: nn.Module) -> None:
        def form(block: nn.Module) -> tuple[type, list[torch.Size]]:
            return type(block), [p.shape for p in block.parameters()]

        containers = [m for m in model.modules() if isinstance(m, nn.Sequential | nn.ModuleList)]
        runs = [list(run) for m in containers for (_, shapes), run in groupby(m.children(), form) if shapes]
        self.members: list[nn.Module] = max(runs, key=len, default=[])
        if len(self.members) <= _FEWEST_BLOCKS:
            raise ValueError("the hierarchy 'depth' needs three or more like blocks in a Sequential or a ModuleList")
        self._adds_input: bool | None = None
        self._seen: list[tuple[Tensor, Any]] = []
        self._hooks = [block.register_forward_hook(self._watch) for block in self.members[:2]]

    def _watch(self, _: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        """The first pass shows where the sum is taken."""
        self._seen.append((inputs[0], output))
        if len(self._seen) < 2:
            return
        for hook in self._hooks:
            hook.remove()
        (x, y), (then, _), self._seen = *self._seen, []
        if isinstance(y, Tensor) and y.shape == x.shape == then.shape:
            self._adds_input = True if then is y else (False if torch.allclose(then, x + y) else None)

    def stepping(self, forward: _Forward, length: float, x: Tensor, *rest: Any, **named: Any) -> Tensor:
        """A block whose step is `length` times its own. At 0 it is not run."""
        if self._adds_input is None:
            raise ValueError("the hierarchy 'depth' needs blocks that are called as x = block(x) or x = x + block(x)")
        if self._adds_input:
            return x.lerp(forward(x, *rest, **named), length) if length else x
        return length * forward(x, *rest, **named) if length else torch.zeros_like(x)


def _shallower(model: nn.Module) -> Iterator[DerivedLevel]:
    """The first blocks stand for all, with longer steps, so that they follow the same flow."""
    blocks = _Blocks(model)
    inside = [p for block in blocks.members for p in block.parameters()]
    everything, count = list(model.parameters()), len(blocks.members)
    first = next(i for i, p in enumerate(everything) if p is inside[0])
    before, after = everything[:first], everything[first + len(inside) :]
    if not _core.same_items([*before, *inside, *after], everything):
        raise ValueError("the hierarchy 'depth' needs blocks that share no parameters")
    size = sum(p.numel() for p in blocks.members[0].parameters())
    while count > _FEWEST_BLOCKS:
        axes = [*map(_unchanged, before), [("interpolate", count), ("same", size)], *map(_unchanged, after)]
        count = math.ceil(count / 2)
        lengths = [len(blocks.members) / count if i < count else 0 for i in range(len(blocks.members))]
        yield DerivedLevel(
            [*before, *(p for block in blocks.members[:count] for p in block.parameters()), *after],
            _core.transfer_by_axes(axes),
            {b: partial(blocks.stepping, b.forward, h) for b, h in zip(blocks.members, lengths, strict=True)},
        )


def _narrower(model: nn.Module) -> Iterator[DerivedLevel]:
    """Each hidden neuron stands for two, which copy its inputs' weights and share those of its output."""
    layers = [m for m in model.modules() if isinstance(m, nn.Linear)]
    is_chain = all(a.out_features == b.in_features for a, b in pairwise(layers))
    if not is_chain or not _core.same_items([p for m in layers for p in m.parameters()], list(model.parameters())):
        raise ValueError("the hierarchy 'width' needs an MLP: a chain of Linear layers, with no other parameters")
    widths = [m.in_features for m in layers] + [layers[-1].out_features]
    if max(widths[1:-1], default=0) <= _FEWEST_NEURONS:
        raise ValueError(f"the hierarchy 'width' needs a hidden layer of more than {_FEWEST_NEURONS} neurons")
    while max(widths[1:-1]) > _FEWEST_NEURONS:
        halved = [False, *(width > _FEWEST_NEURONS for width in widths[1:-1]), False]
        coarse = [math.ceil(width / 2) if is_halved else width for width, is_halved in zip(widths, halved, strict=True)]
        axes: list[list[tuple[str, int]]] = []
        parameters: list[Tensor] = []
        forwards: dict[nn.Module, _Forward] = {}
        for i, layer in enumerate(layers):
            rows = ("copy" if halved[i + 1] else "same", widths[i + 1])
            axes += [[rows, ("share" if halved[i] else "same", widths[i])], [rows]][: 1 + (layer.bias is not None)]
            own = [p.new_zeros([coarse[i + 1], coarse[i]][: p.dim()], requires_grad=True) for p in layer.parameters()]
            parameters += own
            forwards[layer] = partial(_linear, own)
        yield DerivedLevel(parameters, _core.transfer_by_axes(axes), forwards)
        widths = coarse


def _unchanged(parameter: Tensor) -> list[tuple[str, int]]:
    return [("same", parameter.numel())]


def _linear(parameters: Sequence[Tensor], x: Tensor) -> Tensor:
    return nn.functional.linear(x, *parameters)
