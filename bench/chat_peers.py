"""TRL and transformers, for the chat suite. Each function runs in a process of its own, and prints JSON."""

import contextlib
import importlib
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from .harness import Measurement, serve


def trl_lora(peer: str, model: str, data: str, output: str, dtype: str, at_once: str, mode: str) -> Measurement:
    """One epoch in batches of 8. The rate leaves out the first step, as Palmette's does."""
    sys.path.insert(0, peer)
    trl, datasets = importlib.import_module("trl"), importlib.import_module("datasets")
    stamps: list[tuple[float, int]] = []

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
            if "loss" in logs:
                stamps.append((time.perf_counter(), logs["num_tokens"]))

    # It is given a fingerprint, since dill cannot pickle this pyarrow's tables to make one.
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    records = datasets.Dataset(datasets.table.InMemoryTable.from_pylist(rows), fingerprint="bench")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        config = trl.SFTConfig(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=int(at_once),
            gradient_accumulation_steps=8 // int(at_once),
            learning_rate=5e-4,
            lr_scheduler_type="constant",
            bf16=dtype == "bfloat16",
            use_cpu=True,
            gradient_checkpointing=False,
            train_sampling_strategy="group_by_length" if mode == "grouped" else "random",
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = trl.SFTTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
            config,
            train_dataset=records,
            processing_class=transformers.AutoTokenizer.from_pretrained(model),
            peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
            callbacks=[Clock()],
        )
        trainer.train()
    trainer.model.merge_and_unload().save_pretrained(output)
    trainer.processing_class.save_pretrained(output)
    return {"tokens_per_second": (stamps[-1][1] - stamps[0][1]) / (stamps[-1][0] - stamps[0][0])}


def experts_step(folder: str, implementation: str) -> Measurement:
    """The forward and backward passes of 8 windows of 128 tokens."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation=implementation).train()
    times = []
    for _ in range(12):
        ids, start = torch.randint(256, (8, 128)), time.perf_counter()
        model.zero_grad()
        model(ids, labels=ids).loss.backward()
        times.append(time.perf_counter() - start)
    return {"seconds": sorted(times)[len(times) // 2]}


def write_experts(folder: str) -> Measurement:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=256,
        hidden_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=128,
        max_position_embeddings=128,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return {}


if __name__ == "__main__":
    serve(globals())
