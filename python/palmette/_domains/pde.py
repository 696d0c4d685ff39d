"""A PDE's solution as a torch module."""

import os
import warnings
from typing import Any, Self

import torch
from torch import Tensor

from .. import _core


class _Derivative(torch.autograd.Function):  # type: ignore[misc]
    """One derivative of the fields. Its own derivatives are further ones, so it can be differentiated again."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, stored: "_core.StoredFields", orders: tuple[int, ...]) -> Tensor:
        ctx.save_for_backward(points)
        ctx.stored, ctx.orders = stored, orders
        return stored.derivatives(points, list(orders)).to(points, copy=True)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (points,), axes = ctx.saved_tensors, range(len(ctx.orders))
        higher = [tuple(order + (i == axis) for i, order in enumerate(ctx.orders)) for axis in axes]
        return torch.stack([(_derivative(points, ctx.stored, o) * grads[0]).sum(1) for o in higher], 1), None, None


def _derivative(points: Tensor, stored: "_core.StoredFields", orders: tuple[int, ...]) -> Tensor:
    found: Tensor = _Derivative.apply(points, stored, orders)
    return found


class Solution(torch.nn.Module):  # type: ignore[misc]
    """The solution in a finished run of the task "pde", as a function of the coordinates.

    It maps points [..., coordinates] to values [..., fields], in the order of `coordinates` and `fields`, and with the
    points' dtype and device. Autograd differentiates it by the points, up to four times. It has no parameters.
    """

    def __init__(self, run: str | os.PathLike[str]) -> None:
        super().__init__()
        self.run = os.path.abspath(run)
        self._stored = _core.StoredFields(self.run)
        self.coordinates: list[str] = self._stored.coordinates
        self.fields: list[str] = self._stored.fields

    def forward(self, points: Tensor) -> Tensor:
        if not points.is_floating_point() or points.dim() == 0 or points.shape[-1] != len(self.coordinates):
            raise ValueError(f"the last axis of the points must hold {', '.join(self.coordinates)}, as floats")
        rows = points.reshape(-1, points.shape[-1])
        if self._stored.extrapolates(rows):
            warnings.warn("the values at points outside task.domain are extrapolated, and may be far off", stacklevel=4)
        found = _derivative(rows, self._stored, (0,) * len(self.coordinates))
        return found.reshape(*points.shape[:-1], len(self.fields))

    def extra_repr(self) -> str:
        return f"({', '.join(self.coordinates)}) -> ({', '.join(self.fields)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # It never changes.

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.run,)
