"""Layers that store, and train, only their kept weights."""

import copy
from typing import Any

import torch

from . import _core


class _SparseLayer(torch.nn.Module):  # type: ignore[misc]
    _mask: torch.Tensor

    def __init__(self, dense: torch.nn.Linear | torch.nn.Conv2d, mask: torch.Tensor | None, groups: int) -> None:
        super().__init__()
        weight = dense.weight.detach()
        mask = weight != 0 if mask is None else mask.to(weight.device, torch.bool, copy=True)
        if mask.shape != weight.shape:
            raise ValueError(f"the mask has the shape {list(mask.shape)}, and the weight {list(weight.shape)}")
        self.groups = groups
        self.register_buffer("_mask", mask)
        self.values = torch.nn.Parameter(weight[mask], dense.weight.requires_grad)
        self.bias = copy.deepcopy(dense.bias)
        self._pattern: _core.SparsePattern | None = None

    @property
    def mask(self) -> torch.Tensor:
        """A copy of the mask. To keep other weights, make a new layer."""
        return self._mask.clone()

    def dense_weight(self) -> torch.Tensor:
        """The weight with its zeros."""
        return self._indexed().dense(self.values)

    def extra_repr(self) -> str:
        return f"shape={list(self._mask.shape)}, kept={self.values.numel()}"

    def _indexed(self) -> _core.SparsePattern:
        if self._pattern is None:
            self._pattern = _core.SparsePattern(self._mask, self.groups)
        return self._pattern

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A saved layer may keep other weights. If it keeps another number of them, `values` is a new parameter."""
        mask, values = state_dict.get(prefix + "_mask"), state_dict.get(prefix + "values")
        if mask is not None and values is not None:
            if mask.shape != self._mask.shape or values.shape != (mask.sum(),):
                raise RuntimeError(f"the saved {prefix}_mask does not fit this layer, or the saved values")
            if values.shape != self.values.shape:
                self.values = torch.nn.Parameter(self.values.new_empty(values.shape), self.values.requires_grad)
        self._pattern = None
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pattern": None}


class SparseLinear(_SparseLayer):
    """A copy of `dense` with only the weights where `mask` is true; by default those that are not zero."""

    def __init__(self, dense: torch.nn.Linear, mask: torch.Tensor | None = None) -> None:
        super().__init__(dense, mask, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _core.sparse_linear(x, self._indexed(), self.values, self.bias)


class SparseConv2d(_SparseLayer):
    """A copy of `dense` with only the weights where `mask` is true; by default those that are not zero."""

    def __init__(self, dense: torch.nn.Conv2d, mask: torch.Tensor | None = None) -> None:
        super().__init__(dense, mask, dense.groups)
        self.stride, self.dilation, self.padding_mode = dense.stride, dense.dilation, dense.padding_mode
        self._margins = list(dense._reversed_padding_repeated_twice)  # Left, right, top, bottom.

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        left, right, top, bottom = self._margins
        if self.padding_mode != "zeros" or (left, top) != (right, bottom):
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            x, left, top = torch.nn.functional.pad(x, self._margins, mode), 0, 0
        return _core.sparse_conv2d(x, self._indexed(), self.values, self.bias, self.stride, (top, left), self.dilation)
