"""Between folders and GGUF files, with the gguf package. Each function runs in a process of its own."""

import re
import sys
from typing import Any

import torch
import transformers

from .harness import Measurement, serve

sys.path.insert(0, sys.argv.pop())
import gguf  # type: ignore[import-not-found]


def their_names(model: Any) -> dict[str, str]:
    architecture = {"gpt2": gguf.MODEL_ARCH.GPT2, "llama": gguf.MODEL_ARCH.LLAMA}[model.config.model_type]
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    return {name: names.get_name(name, try_suffixes=(".weight", ".bias")) for name, _ in model.named_parameters()}


def as_llama_cpp_holds_it(name: str, weight: torch.Tensor, model: Any) -> torch.Tensor:
    """A view of the same memory, with the entries in llama.cpp's order."""
    if re.search(r"\.c_(attn|proj|fc)\.weight$", name):
        return weight.T
    if re.search(r"\.[qk]_proj\.weight$", name):
        return weight.view(-1, 2, model.config.head_dim // 2, weight.shape[1]).transpose(1, 2)
    return weight


def write_dense(source: str, like: str, path: str) -> Measurement:
    """The model in float32, with the tokenizer and the shapes that the GGUF file `like` has."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    writer = gguf.GGUFWriter(path, model.config.model_type)
    for key, field in gguf.GGUFReader(like).fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", "general.file_type"):
            writer.add_key_value(key, field.contents(), *field.types)
    for name, theirs in their_names(model).items():
        weight = as_llama_cpp_holds_it(name, model.get_parameter(name).detach(), model)
        writer.add_tensor(theirs, (weight.flatten(0, -2) if weight.dim() > 1 else weight).contiguous().numpy())
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    return {}


def decode(source: str, path: str, folder: str) -> Measurement:
    """A float32 folder with the weights of a GGUF file, so that one program scores every model."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, theirs in their_names(model).items():
        weight = as_llama_cpp_holds_it(name, model.get_parameter(name).detach(), model)
        weight.copy_(torch.tensor(gguf.dequantize(stored[theirs].data, stored[theirs].tensor_type)).view(weight.shape))
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return {}


if __name__ == "__main__":
    serve({"write_dense": write_dense, "decode": decode})
