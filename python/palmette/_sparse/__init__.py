"""Layers that store only their kept weights."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .. import _core
from .._structure import is_conv1d


class _Weight(torch.Tensor):  # type: ignore[misc]
    """For code that looks at a layer's weight, mostly for its dtype. It is made dense only if it is computed with."""

    make: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        attribute = getattr(getattr(function, "__self__", None), "__name__", "")
        if name in ("size", "dim", "numel") or attribute in ("dtype", "device", "shape", "ndim", "requires_grad"):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        if name == "detach" or (name, attribute) == ("__get__", "data"):
            return args[0]
        if name in ("__set__", "__setitem__") or (name[-1:] == "_" and name[-2:] != "__"):
            raise RuntimeError("a sparse layer's weight cannot be changed in place. Call palmette.to_dense first.")
        args, kwargs = pytree.tree_map_only(cls, lambda weight: weight.make(), (args, kwargs or {}))
        return function(*args, **kwargs)


class Substitute(torch.nn.Module):  # type: ignore[misc]
    """Stands in for a PyTorch layer, and can give it back. Its state_dict is that layer's."""

    def __init__(self, dense: torch.nn.Module) -> None:
        super().__init__()
        self.bias = copy.deepcopy(dense.bias)
        self.training = dense.training
        self._transposed = is_conv1d(dense)
        self._shape = dense.weight.shape
        self._trained = dense.weight.requires_grad
        self.register_buffer("_like", dense.weight.detach().new_empty(()), persistent=False)  # It follows Module.to.
        shell = copy.copy(dense)
        shell._parameters = {}
        self._shell = [shell]  # In a list it is no submodule.
        self._tied: list[torch.nn.Parameter] = []  # The original weight, if another module still holds it.
        sizes = ("in_features", "out_features", "in_channels", "out_channels", "kernel_size", "padding", "nf", "nx")
        self.__dict__.update({name: value for name, value in vars(dense).items() if name in sizes})

    def dense_weight(self) -> torch.Tensor:
        """The weight with its zeros, as [outputs, inputs, ...]."""
        raise NotImplementedError

    def dense(self) -> torch.nn.Module:
        """A layer of the original kind, with this one's weights."""
        layer = copy.copy(self._shell[0]).train(self.training)
        trained = self._parameters["values"].requires_grad if "values" in self._parameters else self._trained
        weight = (
            self._tied[0] if self._tied else torch.nn.Parameter(self._stored_weight().detach().contiguous(), trained)
        )
        layer._parameters = {"weight": weight, "bias": copy.deepcopy(self.bias)}
        return layer

    @property
    def weight(self) -> torch.Tensor:
        """The original layer's weight, for reading."""
        weight = self._like.expand(self._shape).as_subclass(_Weight)
        weight.make = self._stored_weight
        return weight

    def _check(self, x: torch.Tensor) -> None:
        if torch.jit.is_tracing():
            raise RuntimeError("a sparse layer cannot be traced. Call palmette.to_dense first.")
        if not x.is_floating_point():
            raise ValueError(f"a {type(self).__name__} takes floating-point inputs, not {x.dtype}")

    def _stored_weight(self) -> torch.Tensor:
        return self.dense_weight().t() if self._transposed else self.dense_weight()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self._stored_weight().detach().contiguous()
        if self.bias is not None:
            destination[prefix + "bias"] = self.bias if keep_vars else self.bias.detach()


class _PackedProduct(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: torch.Tensor, bias: torch.Tensor | None, matrix: _core.PanelMatrix) -> torch.Tensor:
        context.matrix = matrix
        return matrix.multiply(x, bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for_x, for_bias, _ = context.needs_input_grad
        return (
            gradient @ context.matrix.unpack().float() if for_x else None,
            gradient.sum(0) if for_bias else None,
            None,
        )


class PackedLinear(Substitute):
    """A copy of a Linear or Conv1D layer for inference on the CPU, with the kernels of `palmette pack`.

    `weights` is "float32", "float16", "bfloat16" or "int8", by default the layer's own type. Gradients pass through
    it, but its weight has none.
    """

    _decoding: _core.PanelMatrix | None = None  # The matrix, without its masks where that is faster.

    def __init__(
        self, dense: torch.nn.Module, weights: str | None = None, *, _matrix: _core.PanelMatrix | None = None
    ) -> None:
        super().__init__(dense)
        self._weights = weights or ""
        self._matrix = _matrix or self._packed(dense.weight)
        self.out_features, self.in_features = reversed(self._shape) if self._transposed else self._shape

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self._check(x)
        rows, bias = x.reshape(-1, x.shape[-1]).float(), None if self.bias is None else self.bias.float()
        self._decoding = matrix = self._decoding or self._matrix.for_decoding()
        y = _PackedProduct.apply(rows, bias, matrix) if torch.is_grad_enabled() else matrix.multiply(rows, bias)
        return y.view(*x.shape[:-1], self.out_features).to(x.dtype)

    def dense_weight(self) -> torch.Tensor:
        return self._matrix.unpack().to(self._like.dtype)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bytes={self._matrix.bytes()}"

    def _packed(self, weight: torch.Tensor) -> _core.PanelMatrix:
        return _core.PanelMatrix(weight.t() if self._transposed else weight, self._weights)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        others = dict(state_dict)
        if (weight := others.pop(prefix + "weight", None)) is None:
            missing.append(prefix + "weight")
        elif weight.shape != self._shape:
            raise RuntimeError(f"the saved {prefix}weight has the shape {list(weight.shape)}, not {list(self._shape)}")
        else:
            self._matrix, self._decoding = self._packed(weight.to("cpu", self._like.dtype)), None
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, *rest)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_decoding": None}


class _SparseLayer(Substitute):
    _mask: torch.Tensor

    def __init__(self, dense: torch.nn.Module, mask: torch.Tensor | None, groups: int) -> None:
        super().__init__(dense)
        weight = dense.weight.detach()
        mask = weight != 0 if mask is None else mask.to(weight.device, torch.bool, copy=True)
        if mask.shape != weight.shape:
            raise ValueError(f"the mask has the shape {list(mask.shape)}, and the weight {list(weight.shape)}")
        if self._transposed:
            weight, mask = weight.t(), mask.t().contiguous()
        self.groups = groups
        self.register_buffer("_mask", mask, persistent=False)
        self.values = torch.nn.Parameter(weight[mask], dense.weight.requires_grad)
        self._pattern: _core.SparsePattern | None = None

    @property
    def mask(self) -> torch.Tensor:
        """A copy of the mask. To keep other weights, make a new layer."""
        return self._mask.clone()

    def dense_weight(self) -> torch.Tensor:
        return self._indexed().dense(self.values)

    def extra_repr(self) -> str:
        return f"shape={list(self._mask.shape)}, kept={self.values.numel()}"

    def _indexed(self) -> _core.SparsePattern:
        if self._pattern is None:
            self._pattern = _core.SparsePattern(self._mask, self.groups)
        return self._pattern

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A saved layer may keep other weights. If it keeps another number of them, `values` is a new parameter."""
        others = dict(state_dict)
        mask, values = others.pop(prefix + "_mask", None), others.get(prefix + "values")
        if (weight := others.pop(prefix + "weight", None)) is not None:
            if weight.shape != self._shape:
                raise RuntimeError(f"the saved {prefix}weight, of shape {list(weight.shape)}, does not fit this layer")
            weight = (weight.t() if self._transposed else weight).detach().to(self._mask.device)
            mask = self._mask_for(weight)
            values = others[prefix + "values"] = weight[mask]
        if mask is not None and values is not None:
            if mask.shape != self._mask.shape or values.shape != (mask.sum(),):
                raise RuntimeError(f"the saved {prefix}_mask does not fit this layer, or the saved values")
            if values.shape != self.values.shape:
                self.values = torch.nn.Parameter(self.values.new_empty(values.shape), self.values.requires_grad)
            self._mask, self._pattern = mask.to(self._mask.device, copy=True).contiguous(), None
        super()._load_from_state_dict(others, prefix, *rest)

    def _mask_for(self, weight: torch.Tensor) -> torch.Tensor:
        """The present mask if the weight has it but for a few chance zeros, or has yet to learn; else its nonzeros."""
        nonzero = weight != 0
        is_inside = not (nonzero & ~self._mask).any()
        return self._mask if is_inside and not 0 < nonzero.sum() < 0.99 * self._mask.sum() else nonzero

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pattern": None}


class SparseLinear(_SparseLayer):
    """A trainable copy of a Linear or Conv1D layer with only the weights where `mask` is true, or that are not zero."""

    def __init__(self, dense: torch.nn.Module, mask: torch.Tensor | None = None) -> None:
        super().__init__(dense, mask, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self._check(x)
        return _core.sparse_linear(x, self._indexed(), self.values, self.bias)


class SparseConv2d(_SparseLayer):
    """A trainable copy of a Conv2d layer with only the weights where `mask` is true, or that are not zero."""

    def __init__(self, dense: torch.nn.Conv2d, mask: torch.Tensor | None = None) -> None:
        super().__init__(dense, mask, dense.groups)
        self.stride, self.dilation, self.padding_mode = dense.stride, dense.dilation, dense.padding_mode
        self._margins = list(dense._reversed_padding_repeated_twice)  # Left, right, top, bottom.

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self._check(x)
        left, right, top, bottom = self._margins
        if self.padding_mode != "zeros" or (left, top) != (right, bottom):
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            x, left, top = torch.nn.functional.pad(x, self._margins, mode), 0, 0
        return _core.sparse_conv2d(x, self._indexed(), self.values, self.bias, self.stride, (top, left), self.dilation)
