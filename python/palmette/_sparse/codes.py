"""The codes of rounded layers that stay dense modules, such as convolutions. A layer keeps them to be saved small."""

import torch

from .. import _core
from .._structure import Layer

_KEY = "_palmette_codes"


def keep_codes(layer: Layer, codes: list[_core.PanelMatrix]) -> None:
    """Gives each of the layer's matrices the weights of its codes."""
    for matrix, own in zip(layer.matrices(), codes, strict=True):
        if (weight := own.unpack()).shape != matrix.weight.flatten(1).shape:
            raise RuntimeError(f"the saved {matrix.name}, of shape {list(weight.shape)}, does not fit this layer")
        matrix.weight.copy_(weight.view(matrix.weight.shape))
    vars(layer.module).setdefault(_KEY, {})[layer.attribute] = codes


def codes_of(layer: Layer) -> list[_core.PanelMatrix]:
    """The layer's codes, unless its weights have changed since."""
    codes: list[_core.PanelMatrix] = vars(layer.module).get(_KEY, {}).get(layer.attribute, [])
    weights = (matrix.weight.flatten(1).cpu() for matrix in layer.matrices())
    is_same = (torch.equal(own.unpack().to(w.dtype), w) for own, w in zip(codes, weights, strict=False))
    return codes if all(is_same) else []


def piece_names(name: str, layer: Layer) -> list[str]:
    """The names of a layer's matrices in a packed file. They are runs of rows of the tensor `name`."""
    count = len(layer.matrices())
    return [f"{name}[{i}/{count}]" for i in range(count)]
