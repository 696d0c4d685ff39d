"""Decodes a GGUF file with the gguf package: python read_gguf.py FILE OUT.safetensors. It prints each tensor's type.

It runs in the environment of tests/runtimes.yml.
"""

import json
import sys

import gguf
from safetensors.numpy import save_file

if __name__ == "__main__":
    found = gguf.GGUFReader(sys.argv[1]).tensors
    save_file({t.name: gguf.dequantize(t.data, t.tensor_type).copy() for t in found}, sys.argv[2])
    print(json.dumps({t.name: t.tensor_type.name for t in found}))
