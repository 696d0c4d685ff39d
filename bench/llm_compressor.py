"""Prunes with llm-compressor, in that package's own environment: MODEL WINDOWS METHOD SPARSITY BATCH OUTPUT."""

import json
import sys
import time
from pathlib import Path

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.pruning import SparseGPTModifier, WandaPruningModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

name, windows, method, sparsity, batch, output = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(name)
rows = [{"input_ids": ids} for ids in torch.tensor(json.loads(Path(windows).read_text()))]
modifier = {"sparsegpt": SparseGPTModifier, "wanda": WandaPruningModifier}[method]
recipe = modifier(sparsity=float(sparsity), targets=["Linear"], ignore=["re:.*lm_head"])

start = time.perf_counter()
oneshot(model=model, processor=tokenizer, dataset=torch.utils.data.DataLoader(rows, int(batch)), recipe=recipe)
seconds = time.perf_counter() - start

if (model.model.layers[-1].mlp.down_proj.weight == 0).float().mean() < 0.99 * float(sparsity):
    sys.exit("llm-compressor left the model dense")

dense = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)  # Without the package's hooks on saving.
dense.load_state_dict(model.state_dict())
dense.save_pretrained(output)
tokenizer.save_pretrained(output)
Path(output, "timing.json").write_text(json.dumps({"seconds": seconds}))
