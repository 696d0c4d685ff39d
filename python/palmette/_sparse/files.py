"""Packed files: saving any module small, and loading it or a packed folder."""

import os

import torch
from torch import nn

from .. import _core
from .._progress import Listener
from .._structure import is_conv1d, is_plain_linear, layers_in
from . import PackedLinear, Substitute
from .codes import codes_of, keep_codes, piece_names
from .swap import swap_layers


def save_packed(model: nn.Module, path: str | os.PathLike[str], *, weights: str | None = None) -> None:
    """Writes any module's `state_dict` to one file, in which its layers' weights take no room for their zeros.

    They are stored as `weights` ("int8", "bfloat16", ...) or exactly, in which case rounded layers keep their few bits.
    `load_packed(path, model)` reads the file.
    """
    layers = {f"{name}.weight": m._transposed for name, m in model.named_modules() if isinstance(m, Substitute)}
    names = {parameter: name for name, parameter in model.named_parameters()}
    layers |= {names[x.parameter]: is_conv1d(x.module) for x in layers_in(model) if x.parameter is not None}
    tied = _tied_names(model)
    tensors = {name: value.cpu().contiguous() for name, value in model.state_dict().items() if name not in tied}
    own = {f"{name}.weight": m._matrix for name, m in model.named_modules() if isinstance(m, PackedLinear)}
    ready = {name: matrix for name, matrix in own.items() if matrix.is_rounded() and not weights}
    tensors |= {name: tensors[name].float() for name in ready if tensors[name].dtype == torch.float64}
    packed = {name: turned for name, turned in layers.items() if tensors[name].dtype != torch.float64}
    tensors |= {name: _as_matrix(tensors[name]) for name in packed}
    for layer in (x for x in layers_in(model) if not weights and x.parameter is not None):
        if codes := codes_of(layer):
            name = names[layer.parameter]
            tensors[name] = torch.stack([matrix.weight.flatten(1).float().cpu() for matrix in layer.matrices()])
            packed.pop(name, None)
            ready |= zip(piece_names(name, layer), codes, strict=True)
    packed = dict.fromkeys(ready, False) | packed
    _core.save_packed(os.fspath(path), tensors, packed, weights or "", ready)


def load_packed(
    source: str | os.PathLike[str], model: nn.Module | None = None, *, progress: bool | None = None
) -> nn.Module:
    """The transformers model of a folder that `palmette pack` wrote, with PackedLinear layers that read it in place.

    Given a `model`, it loads a file of `save_packed` into that instead. Linear layers on the CPU are swapped as well.
    """
    if model is None:
        return _load_folder(source, progress)
    state, matrices = _core.read_packed(os.fspath(source))
    shapes = {name: value.shape for name, value in model.state_dict().items()}
    names = {parameter: name for name, parameter in model.named_parameters()}
    coded = []
    for layer in (x for x in layers_in(model) if x.parameter is not None):
        pieces = piece_names(names[layer.parameter], layer)
        if pieces[0] in matrices:
            coded.append((layer, [matrices.pop(piece)[0] for piece in pieces]))
            state[names[layer.parameter]] = layer.parameter
    for name, (matrix, transposed) in matrices.items():
        value = matrix.unpack().t() if transposed else matrix.unpack()
        is_flattened = name in shapes and _as_matrix(torch.empty(shapes[name], device="meta")).shape == value.shape
        state[name] = value.reshape(shapes[name]) if is_flattened else value
    state |= {name: state[first] for name, first in _tied_names(model).items() if first in state and name not in state}
    model.load_state_dict(state)
    for layer, codes in coded:
        keep_codes(layer, codes)
    swaps: dict[nn.Module, nn.Module] = {}
    for name, module in model.named_modules():
        if is_plain_linear(module) and f"{name}.weight" in matrices and module.get_parameter("weight").is_cpu:
            swaps[module] = PackedLinear(module, _matrix=matrices[f"{name}.weight"][0])
    swap_layers(model, swaps)
    return model


def _as_matrix(weight: torch.Tensor) -> torch.Tensor:
    """A stack of experts goes as one tall matrix, and a convolution has a row for each output."""
    return weight.flatten(0, 1) if weight.dim() == 3 else weight.flatten(1)


def _tied_names(model: nn.Module) -> dict[str, str]:
    """Each further name of a parameter, or of the weight that a substitute stands for, with its first."""
    modules = model.named_modules(remove_duplicate=False)
    first: dict[object, str] = {}
    names = [*model.named_parameters(remove_duplicate=False)]
    names += [(f"{name}.weight", m) for name, m in modules if isinstance(m, Substitute)]
    return {name: first[own] for name, own in names if first.setdefault(own, name) != name}


def _load_folder(source: str | os.PathLike[str], progress: bool | None) -> nn.Module:
    with Listener(progress) as listener:
        packed = _core.PackedModel(os.fspath(source), listener)
    import transformers
    from transformers.initialization import no_init_weights

    config = transformers.AutoConfig.from_pretrained(packed.folder())
    config.tie_word_embeddings = packed.tied()  # A file may hold both tables, whatever its config says.
    with no_init_weights():  # Memory that is never written takes no room.
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.tie_weights()
    if os.path.exists(os.path.join(packed.folder(), "generation_config.json")):
        model.generation_config = transformers.GenerationConfig.from_pretrained(packed.folder())
    names = {parameter: name for name, parameter in model.named_parameters()}
    matrices = {layer.module: packed.matrix(names[layer.parameter]) for layer in layers_in(model)}
    swap_layers(model, {module: PackedLinear(module, _matrix=matrix) for module, matrix in matrices.items() if matrix})
    for name, parameter in model.named_parameters():
        parameter.data = packed.tensor(name)
    return model
