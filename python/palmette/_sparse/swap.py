"""Swapping a whole model's layers for sparse ones, and back."""

from collections import Counter

from torch import nn

from .._structure import is_conv1d, layers_in
from . import PackedLinear, SparseConv2d, SparseLinear, Substitute


def to_sparse(
    model: nn.Module, *, training: bool = False, min_sparsity: float | None = None, weights: str | None = None
) -> list[str]:
    """Swaps a model's pruned layers for ones that skip their zeros, in place, and returns their names.

    Linear and Conv1D layers become PackedLinear, stored as `weights` ("int8", "bfloat16", ...) or in their own type.
    With `training` they become SparseLinear; make the optimizer afterwards. Conv2d layers become SparseConv2d. A layer
    needs a share `min_sparsity` of zeros: by default 0.3, but 0.8 for a convolution that is not to be trained.
    """
    if training and weights is not None:
        raise ValueError("weights= would have no effect: layers for training keep their type")
    if min_sparsity is not None and not 0 <= min_sparsity <= 1:
        raise ValueError(f"min_sparsity is {min_sparsity}, outside [0, 1]")
    holders = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    swaps, names = {}, []
    for layer in layers_in(model):
        module, weight = layer.module, layer.parameter
        if weight is None or not (type(module) in (nn.Linear, nn.Conv2d) or is_conv1d(module)):
            continue
        if fault := layer.fault() or (not weight.is_cpu and f"is on {weight.device}, but the kernels need a CPU"):
            raise ValueError(f"the weight of {layer.name} {fault}")
        usual = 0.8 if layer.is_convolution and not training else 0.3
        if (weight == 0).sum() < (usual if min_sparsity is None else min_sparsity) * weight.numel():
            continue
        if module is model:
            raise ValueError("a lone layer cannot be swapped in place. Use PackedLinear, SparseLinear or SparseConv2d.")
        if training and holders[weight] > 1:
            raise ValueError(f"the weight of {layer.name} is tied to another module's, and would no longer be")
        try:
            if layer.is_convolution:
                swaps[module] = SparseConv2d(module)
            else:
                swaps[module] = SparseLinear(module) if training else PackedLinear(module, weights)
        except ValueError as error:
            raise ValueError(f"{layer.name}: {error}") from None
        names.append(layer.name)
    if not swaps:
        raise ValueError("no layer has enough zeros to be swapped. Prune the model first, or lower min_sparsity.")
    swap_layers(model, swaps)
    return names


def to_dense(model: nn.Module) -> list[str]:
    """Undoes `to_sparse` or `load_packed`, with the weights as they are now. Returns the layers' names."""
    found = {name: module for name, module in model.named_modules() if isinstance(module, Substitute) and name}
    swap_layers(model, {module: module.dense() for module in found.values()})
    return list(found)


def swap_layers(model: nn.Module, swaps: dict[nn.Module, nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child in swaps:
                setattr(parent, name, swaps[child])
    remaining = set(model.parameters())
    for old, new in swaps.items():
        if isinstance(new, Substitute) and old.weight in remaining:
            new._tied.append(old.weight)
        # Hooks go with the layer, and their handles still remove them.
        vars(new).update({key: value for key, value in vars(old).items() if "hook" in key and "state_dict" not in key})
