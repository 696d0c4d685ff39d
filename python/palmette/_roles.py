"""What each parameter of a PyTorch model does, which its shape cannot tell."""

import re

import torch

from ._structure import blocks_in, layers_in

_HEAD = re.compile(r"^(module\.|_orig_mod\.)*(lm_head|head|classifier|score|fc|output|embed_out)\.weight$")
_EMBEDDING = re.compile(r"(^|\.)(wte|wpe|shared|\w*_token|\w*(?<!patch_)emb(ed(ding)?s?)?(_\w+)?)(\.weight)?$")


def role_by_name(name: str, parameter: torch.Tensor) -> str:
    if parameter.squeeze().dim() < 2:
        return "vector"
    if _HEAD.search(name):
        return "head"
    return "embedding" if _EMBEDDING.search(name) else "hidden"


def roles_in(model: torch.nn.Module) -> dict[torch.Tensor, tuple[str, str]]:
    """Each parameter's name and role. A tied embedding is the head."""
    roles = {layer.parameter: "hidden" for layer in layers_in(model)}
    tables = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    roles |= {module.weight: "embedding" for module in model.modules() if isinstance(module, tables)}
    roles |= dict.fromkeys(_head_weights(model), "head")
    return {p: (name, roles.get(p) or role_by_name(name, p)) for name, p in model.named_parameters()}


def _head_weights(model: torch.nn.Module) -> list[torch.Tensor]:
    for module in model.modules():  # The model may be wrapped, as by DDP.
        if callable(finder := getattr(module, "get_output_embeddings", None)) and (head := finder()) is not None:
            return [p for p in head.parameters() if p.dim() >= 2]
    if named := [p for name, p in model.named_parameters() if role_by_name(name, p) == "head"]:
        return named
    repeated = {inner for block in blocks_in(model) for inner in block.modules()}
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    return [layers[-1].weight] if len(layers) > 1 and layers[-1] not in repeated else []
