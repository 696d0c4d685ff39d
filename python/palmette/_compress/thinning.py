"""Moving one layer to the sparse kernels in the middle of training, and back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._sparse import SparseConv2d, SparseLinear, _SparseLayer
from .._sparse.swap import swap_layers
from ..optim._optimizer import _Optimizer

_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop", "ASGD")


class Thinned(_SparseLayer):
    """A layer whose mask SparseTraining owns. It trains `values`, or with a matrix optimizer the `whole` weight."""

    def __getattr__(self, name: str) -> Any:
        if name == "values" and "whole" in self._parameters:
            return (self.whole.t() if self._transposed else self.whole).take(self._places)
        return super().__getattr__(name)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        dense = self.dense()
        dense._load_from_state_dict(state_dict, prefix, *rest)
        weight = dense.weight.detach().t() if self._transposed else dense.weight.detach()
        if weight.masked_fill(self._mask, 0).any():
            raise RuntimeError(f"the saved {prefix}weight has other zeros. Load SparseTraining's state_dict first.")
        for name, saved in (("whole", dense.weight), ("values", weight.take(self._places)), ("bias", dense.bias)):
            if self._parameters.get(name) is not None:
                self._parameters[name].detach().copy_(saved.detach())


class ThinnedLinear(Thinned, SparseLinear): ...


class ThinnedConv2d(Thinned, SparseConv2d): ...


def _is_elementwise(optimizer: torch.optim.Optimizer, group: dict[str, Any], weight: Tensor) -> bool:
    if isinstance(optimizer, _Optimizer):
        # The kept weights are a vector, which must then be treated as their matrix was.
        alike = group["vector_scale"] == 1 and (group.get("decay_vectors") or not group.get("weight_decay"))
        return bool(alike) and optimizer._native(group, [weight], "meta").is_elementwise(0)
    return any(type(optimizer) is getattr(torch.optim, name) for name in _ELEMENTWISE)


class Thin:
    """A layer while it is swapped. If it is `compact`, the optimizer knows only its kept weights too."""

    def __init__(self, model: nn.Module, dense: nn.Module, mask: Tensor, optimizer: torch.optim.Optimizer) -> None:
        self._model, self._dense, self._optimizer = model, dense, optimizer
        self._layer = layer = (ThinnedConv2d if isinstance(dense, nn.Conv2d) else ThinnedLinear)(dense, mask)
        layer.bias, layer._places = dense.bias, layer._mask.flatten().nonzero().flatten()
        groups = [group for group in optimizer.param_groups if any(p is dense.weight for p in group["params"])]
        self.compact = bool(groups) and _is_elementwise(optimizer, groups[0], dense.weight)
        if self.compact:
            self._replace(dense.weight, layer.values, lambda x: self._stored(x).take(layer._places))
        else:
            del layer.values
            layer.whole = dense.weight
        swap_layers(model, {dense: layer})
        layer._tied.clear()

    def undo(self) -> None:
        if self.compact:
            self._dense.weight.detach().copy_(self._spread(self._layer.values.detach()))
            self._dense.weight.requires_grad_(self._layer.values.requires_grad)
            self._replace(self._layer.values, self._dense.weight, self._spread)
        swap_layers(self._model, {self._layer: self._dense.train(self._layer.training)})

    def _stored(self, x: Tensor) -> Tensor:
        return x.t() if self._layer._transposed else x

    def _spread(self, values: Tensor) -> Tensor:
        return self._stored(self._layer._indexed().dense(values)).contiguous()

    def _replace(self, old: Tensor, new: Tensor, convert: Callable[[Tensor], Tensor]) -> None:
        def converted(x: object) -> object:
            return convert(x) if isinstance(x, Tensor) and x.shape == old.shape else x

        for group in self._optimizer.param_groups:
            group["params"] = [new if p is old else p for p in group["params"]]
        if state := self._optimizer.state.pop(old, None):
            self._optimizer.state[new] = {key: converted(value) for key, value in state.items()}
        old.grad, new.grad = None, converted(old.grad)
