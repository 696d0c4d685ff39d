"""Whole models in PyTorch, for the sparse suite. Each function runs in a process of its own, and prints JSON."""

import importlib
import shutil
import sys
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from .harness import Measurement
from .pytorch_peers import serve_quietly


def thin(source: str, target: str, sparsity: str) -> Measurement:
    """Keeps the largest weights of each row. Speed depends only on how many there are."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(Path(source) / "model.safetensors")
    for name, weight in tensors.items():
        if name.endswith("proj.weight"):
            dropped = weight.float().abs().topk(int(float(sparsity) * weight.shape[1]), largest=False, sorted=False)
            tensors[name] = weight.scatter(1, dropped.indices, 0)
    save_file(tensors, Path(target) / "model.safetensors", {"format": "pt"})
    return {}


def transformers_speed(folder: str, dtype: str, prompt: str, tokens: str) -> Measurement:
    """The best of two, with a cache and without the overhead of `generate`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))

    def rate(first: int, steps: int) -> float:
        start = time.perf_counter()
        output = model(torch.ones(1, first, dtype=torch.long), logits_to_keep=1)
        if steps == 0:
            return first / (time.perf_counter() - start)
        start = time.perf_counter()
        for _ in range(steps):
            output = model(output.logits.argmax(2), past_key_values=output.past_key_values)
        return steps / (time.perf_counter() - start)

    return {
        "bytes": model.get_memory_footprint(),
        "decoding": max(rate(1, int(tokens)) for _ in range(2)),
        "prompt": max(rate(int(prompt), 0) for _ in range(2)),
    }


def gpt2_from_gguf(checkout: str, file: str, source: str, target: str) -> Measurement:
    """A folder with a GGUF file's rounded weights, so that one protocol scores every row."""
    sys.path.insert(0, str(Path(checkout) / "gguf-py"))
    gguf = importlib.import_module("gguf")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, model.config.n_layer)
    for name, value in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight", ".bias"))]
        rounded = torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))
        value.copy_(rounded.T if ".h." in name and value.dim() == 2 else rounded)
    model.save_pretrained(target)
    shutil.copyfile(Path(source) / "tokenizer.json", Path(target) / "tokenizer.json")
    return {}


if __name__ == "__main__":
    serve_quietly(globals())
