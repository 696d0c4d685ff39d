"""Finds a model's layers and its repeated blocks."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_FEEDS_ATTENTION = re.compile(
    r"(^|\.)(c_attn|[qkv]|[qkv]_(proj|lin)|query|key|value|qkv(_proj)?|query_key_value|in_proj)$"
)


@dataclass(eq=False)
class Matrix:
    """One problem for the solver, as views of the model's parameters."""

    name: str
    weight: Tensor  # [outputs, inputs], or [outputs, *kernel, channels]
    bias: Tensor | None
    layer: "Layer"


@dataclass(eq=False)
class Layer:
    """A weight that can be pruned. A stack of experts, or a convolution in groups, has several matrices."""

    name: str
    module: nn.Module
    attribute: str = "weight"

    @property
    def parameter(self) -> Tensor | None:
        """None if the weight is computed."""
        return self.module._parameters.get(self.attribute)

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.module, _CONVOLUTIONS)

    @property
    def expert_kind(self) -> str | None:
        """A name that it shares with the same layer of the experts beside it."""
        kind, count = re.subn(r"(?<![^.])(experts\.[a-z_]*)\d+", r"\1", self.name)
        return kind if count or _is_stack(self.module) else None

    @property
    def feeds_attention(self) -> bool:
        return not self.is_convolution and bool(_FEEDS_ATTENTION.search(self.name))

    def fault(self) -> str | None:
        """Why its weight cannot be changed in place."""
        weight = self.parameter
        if weight is None:
            return "is computed from other tensors, as by a parametrization"
        if type(weight) is not nn.Parameter or weight.layout != torch.strided:
            return f"is a {type(weight).__name__} with layout {weight.layout}, not a plain dense parameter"
        if weight.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            return f"has the dtype {weight.dtype}"
        if weight.is_meta or not weight.numel():
            return "has no values"
        return "was made in inference mode" if weight.is_inference() else None

    def matrices(self) -> list[Matrix]:
        module, weight = self.module, getattr(self.module, self.attribute).detach()
        bias = module._parameters.get("bias" if self.attribute == "weight" else "in_proj_bias")
        labels = None
        if self.is_convolution:
            weights = weight.movedim(1, -1).chunk(module.groups)
        elif self.attribute == "in_proj_weight":
            weights, labels = weight.chunk(3), "qkv"
        elif isinstance(module, nn.MultiheadAttention):
            weights, bias = [weight], None if bias is None else bias.chunk(3)["qkv".index(self.attribute[0])]
        elif weight.dim() == 3:
            is_batched = "bmm" in type(module).forward.__code__.co_names
            weights, bias = (weight.mT if getattr(module, "is_transposed", is_batched) else weight).unbind(), None
        else:
            weights = [weight.t() if is_conv1d(module) else weight]
        biases = [None] * len(weights) if bias is None else bias.detach().chunk(len(weights))
        names = [f"{self.name}.{label}" for label in labels or range(len(weights))] if len(weights) > 1 else [self.name]
        return [Matrix(*parts, self) for parts in zip(names, weights, biases, strict=True)]


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, which stores [inputs, outputs]."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_plain_linear(module: nn.Module) -> bool:
    """Whether another module that multiplies by its weight can take its place."""
    return type(module) is nn.Linear or is_conv1d(module)


def _is_stack(module: nn.Module) -> bool:
    """Experts as transformers holds them: in one tensor for each layer."""
    return type(module).__name__.endswith("Experts") or hasattr(module, "is_transposed")


def _weights_of(module: nn.Module) -> list[str]:
    if isinstance(module, (nn.Linear, *_CONVOLUTIONS)) or is_conv1d(module):
        return ["weight"]
    if isinstance(module, nn.MultiheadAttention):
        return [name for name, p in module._parameters.items() if p is not None and name.endswith("proj_weight")]
    if _is_stack(module):
        return [name for name, p in module.named_parameters(recurse=False) if p.dim() == 3]
    return []


def layers_in(model: nn.Module) -> list[Layer]:
    def named(prefix: str, attribute: str) -> str:
        return ".".join(filter(None, [prefix, attribute.removesuffix("weight").rstrip("_")])) or type(model).__name__

    return [
        Layer(named(prefix, attribute), module, attribute)
        for prefix, module in model.named_modules()
        for attribute in _weights_of(module)
    ]


def _layer_count(module: nn.Module) -> int:
    return sum(len(_weights_of(inner)) for inner in module.modules())


def _repeated(module: nn.Module) -> list[nn.Module]:
    """A container's members that have several layers, if they are a list or have their like beside them."""
    if not isinstance(module, _CONTAINERS):
        return []
    members = [member for member in module.children() if _layer_count(member) >= 2]
    kinds = Counter(type(member) for member in members)
    return [member for member in members if isinstance(module, nn.ModuleList) or kinds[type(member)] > 1]


def blocks_in(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks. A member that is little more than a run of blocks itself is a stage, and gives those."""
    members, blocks = _repeated(model), []
    for name, child in model.named_children():
        inner = [] if name == "experts" else blocks_in(child)
        is_run = len(inner) > 1 and len(set(map(type, inner))) == 1
        is_stage = is_run and _layer_count(child) - sum(map(_layer_count, inner)) <= 1
        blocks += [child] if child in members and not is_stage and not isinstance(child, nn.ModuleList) else inner
    return blocks


def units_in(model: nn.Module, blocks: set[nn.Module], top: bool = True) -> Iterator[nn.Module]:
    """The modules that are calibrated one after another: the blocks, and whatever else holds layers."""
    if model in blocks or _weights_of(model):
        yield model
    elif top or isinstance(model, _CONTAINERS) or not blocks.isdisjoint(model.modules()):
        for child in model.children():
            yield from units_in(child, blocks, top=not blocks)
    elif _layer_count(model):
        yield model


def shared_elsewhere(model: nn.Module) -> dict[Tensor, str]:
    """The parameters that something other than a layer holds, such as an embedding, with their names there."""
    return {
        parameter: f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if name not in _weights_of(module)
    }


def usual_layers(model: nn.Module, layers: list[Layer], blocks: set[nn.Module]) -> list[bool]:
    """Those in the blocks, or all if there are none; but no output embedding, router or depthwise convolution."""
    inside = {module for block in blocks or [model] for module in block.modules()}
    for module in model.modules():
        if callable(finder := getattr(module, "get_output_embeddings", None)):
            inside.discard(finder())
    routers = {
        inner
        for parent in model.modules()
        for name, child in parent.named_children()
        if name == "router" or ("experts" in parent._modules and name.endswith(("gate", "gating")))
        for inner in child.modules()
    }
    tied = shared_elsewhere(model)
    return [
        layer.module in inside
        and layer.parameter not in tied
        and layer.module not in routers
        and not (layer.is_convolution and 1 < layer.module.groups == layer.module.in_channels)
        for layer in layers
    ]
