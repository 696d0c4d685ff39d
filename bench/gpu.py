"""Palmette beside its peers on a GPU, on random weights.

It needs only an installed Palmette, torch and transformers. From the checkout: python -m bench.gpu
"""

import argparse
import json
import random
import re
import string
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import palmette
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from .harness import Measurement, case_table


@dataclass
class Setup:
    """Where the cases run. With `tiny` they take seconds on a CPU, which shows only that they work."""

    device: str
    tiny: bool
    folder: Path

    def size(self, full: int, tiny: int) -> int:
        return tiny if self.tiny else full

    def seconds(self, work: Callable[[], object], calls: int = 1, warm_up: int = 1) -> float:
        """The mean time of a call."""
        start = 0.0
        for count in (warm_up, calls):
            start = time.perf_counter()
            for _ in range(count):
                work()
            torch.zeros((), device=self.device).item()
        return (time.perf_counter() - start) / calls

    def text(self) -> Path:
        if not (path := self.folder / "text.txt").exists():
            path.write_text(
                "".join(random.Random(0).choices(string.ascii_lowercase + " ", k=self.size(2_000_000, 9000)))
            )
        return path

    def saved(self, name: str, config: Any, dtype: torch.dtype) -> Path:
        """A model with a tokenizer of bytes."""
        if not (folder := self.folder / name).exists():
            torch.manual_seed(0)
            with torch.device(self.device):
                transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
            symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
            tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            tokenizer.decoder = decoders.ByteLevel()
            tokenizer.save(str(folder / "tokenizer.json"))
        return folder

    def gpt2(self) -> Path:
        """The shape of GPT-2, with 124 million weights."""
        shape = {"n_embd": self.size(768, 48), "n_layer": self.size(12, 1), "n_positions": self.size(1024, 32)}
        no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
        config = transformers.GPT2Config(vocab_size=self.size(50257, 256), **shape, **no_dropout)
        return self.saved("gpt2", config, torch.float32)

    def llama(self) -> Path:
        """The shape of TinyLlama, with 1.1 billion weights."""
        config = transformers.LlamaConfig(
            hidden_size=self.size(2048, 64),
            intermediate_size=self.size(5632, 96),
            num_hidden_layers=self.size(22, 1),
            num_attention_heads=self.size(32, 4),
            num_key_value_heads=self.size(4, 2),
            vocab_size=self.size(32000, 256),
        )
        return self.saved("llama", config, torch.bfloat16)

    def loaded(self, folder: Path) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto").to(self.device)


@contextmanager
def compiler_optional() -> Iterator[None]:
    """Triton needs a C compiler and Python's headers."""
    try:
        yield
    except torch._dynamo.exc.TorchDynamoException as error:
        print(f"torch.compile cannot run here, so there is no speedup to show: {error}", file=sys.stderr)


def training(setup: Setup) -> Measurement:
    """AdamW with clipping in bfloat16, against transformers under torch.compile with autocast and fused AdamW."""
    batch, window, steps = setup.size(16, 2), setup.size(1024, 32), setup.size(30, 2)
    settings = {
        "model.from": str(setup.gpt2()),
        "task.text": str(setup.text()),
        "task.window": window,
        "task.validation_tokens": 2 * window,
        "optimizer.name": "adamw",
        "train.dtype": "bfloat16",
        "train.batch": batch,
        "train.steps": 2 * steps,
        "train.log_every": steps,
        "train.validate_every": 0,
        "train.checkpoint_every": 0,
    }
    done = palmette.train(None, setup.folder / "run", settings=settings, device=setup.device, force=True)
    own = done["metrics"]["tokens_per_second"]  # Of the second half, which has no capture.
    model = setup.loaded(setup.gpt2()).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    ids = torch.randint(256, (batch, window), device=setup.device)

    def step(network: Any) -> None:
        optimizer.zero_grad()
        with torch.autocast(ids.device.type, torch.bfloat16):
            loss = network(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    def rate(network: Any) -> float:
        return batch * window / setup.seconds(lambda: step(network), steps, warm_up=setup.size(5, 1))

    found: Measurement = {"tokens_per_second": own, "eager_tokens_per_second": rate(model)}
    with compiler_optional():
        peer = rate(torch.compile(model, backend="eager" if setup.tiny else "inductor"))
        found |= {"compiled_tokens_per_second": peer, "speedup": own / peer}
    return found


def muon(setup: Setup) -> Measurement:
    """A step on GPT-2's hidden matrices. Both iterate in bfloat16."""
    matrices = [p for name, p in setup.loaded(setup.gpt2()).named_parameters() if ".h." in name and p.dim() == 2]
    for p in matrices:
        p.grad = torch.randn_like(p)
    optimizer = palmette.optim.Muon([{"params": matrices, "role": "hidden"}], 1e-4, iteration_dtype="bfloat16")
    own = setup.seconds(optimizer.step, setup.size(50, 1))
    peer = setup.seconds(torch.optim.Muon(matrices, 1e-4, weight_decay=0).step, setup.size(50, 1))
    return {"milliseconds": 1e3 * own, "torch_milliseconds": 1e3 * peer, "speedup": peer / own}


def pruned(setup: Setup, method: str, samples: int, **options: Any) -> Path:
    calibration = {"calibration": setup.text(), "samples": samples, "held_out": 2, "window": setup.size(512, 32)}
    output = setup.folder / method
    options |= calibration | {"sparsity": 0.6, "method": method, "recover": False, "device": setup.device}
    palmette.prune_model(setup.llama(), output, force=True, **options)
    return output


def alps(setup: Setup) -> Measurement:
    """The whole job at 60% without recovery, files and scoring included."""
    record = json.loads((pruned(setup, "alps", setup.size(128, 4)) / "palmette.json").read_text())
    return {"seconds": record["seconds"]} | {f"{stage}_seconds": s for stage, s in record["stage_seconds"].items()}


def swaps_in_tensor_operations(weight: Any, gram: Any, start: Any, swaps: int) -> Any:
    """The paper's form: the change by every pair, for a batch of rows at a time."""
    masks = start.clone()
    for w, mask in zip(weight.split(64), masks.split(64), strict=True):
        rows, own, c = torch.arange(len(w), device=w.device), w * gram.diagonal(), (w * ~mask) @ gram
        for _ in range(swaps):
            drop, restore = (w * (own + 2 * c)).where(mask, torch.inf), (w * (own - 2 * c)).where(~mask, torch.inf)
            changes = (gram * w[:, None]).mul_(-2 * w[:, :, None]).add_(restore[:, None]).add_(drop[:, :, None])
            change, place = changes.flatten(1).min(1)
            u, p, gains = place // len(gram), place % len(gram), change < 0
            mask[rows, u] ^= gains
            mask[rows, p] ^= gains
            c += gains[:, None] * (w[rows, u, None] * gram[u] - w[rows, p, None] * gram[p])
    return masks


def sparse_swaps(setup: Setup) -> Measurement:
    """25 swaps in each row of a square layer, from Wanda's mask. The loss is relative to the peer's."""
    size, swaps = setup.size(2048, 32), 25
    torch.manual_seed(0)
    x = torch.randn(4 * size, size) + 0.5 * torch.randn(4 * size, 6) @ torch.randn(6, size)
    x = (torch.nn.functional.gelu(x) * torch.randn(size).exp()).to(setup.device)
    weight, gram = torch.randn(size, size, device=setup.device), x.T @ x
    start = palmette.prune_layer(weight, gram, method="wanda", sparsity=0.6).mask
    masks: dict[str, Any] = {}

    def refine() -> None:
        settings = {"sparseswaps.swaps": swaps}
        masks["own"] = palmette.prune_layer(weight, gram, method="sparseswaps", mask=start, settings=settings).mask

    own = setup.seconds(refine)
    peer = setup.seconds(lambda: masks.update(peer=swaps_in_tensor_operations(weight, gram, start, swaps)))
    loss = {name: ((weight * ~mask) @ gram * (weight * ~mask)).sum().item() for name, mask in masks.items()}
    return {"seconds": own, "tensor_seconds": peer, "speedup": peer / own, "loss": loss["own"] / loss["peer"]}


def decoding_rate(setup: Setup, model: Path) -> float:
    options: dict[str, Any] = {"ignore_eos": True, "device": setup.device}
    palmette.generate(model, "a", tokens=4, **options)  # The kernels are checked on first use.
    return palmette.generate(model, "a", tokens=setup.size(256, 4), **options)["tokens_per_second"]


def decoding(setup: Setup) -> Measurement:
    """Greedy, one sequence, in bfloat16. With a static cache, transformers compiles a token's pass to a CUDA graph."""
    own, model, tokens = decoding_rate(setup, setup.llama()), setup.loaded(setup.llama()), setup.size(256, 4)
    prompt = torch.zeros(1, 1, dtype=torch.long, device=setup.device)
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False, "pad_token_id": 2}
    options |= {"attention_mask": torch.ones_like(prompt)}
    eager = tokens / setup.seconds(lambda: model.generate(prompt, **options))
    found = {"tokens_per_second": own, "eager_tokens_per_second": eager}
    with compiler_optional():
        peer = tokens / setup.seconds(lambda: model.generate(prompt, cache_implementation="static", **options), 2, 2)
        found |= {"compiled_tokens_per_second": peer, "speedup": own / max(eager, peer)}
    return found


def packed_decoding(setup: Setup) -> Measurement:
    """With 60% zeros, against Palmette's own dense speed."""
    dense, sparse = decoding_rate(setup, setup.llama()), pruned(setup, "magnitude", 2)
    found = {"dense_tokens_per_second": dense}
    for weights in ("bfloat16", "int8"):
        palmette.pack_model(sparse, setup.folder / weights, weights=weights, force=True)
        found[f"{weights}_speedup"] = decoding_rate(setup, setup.folder / weights) / dense
    return found


def coded_decoding(setup: Setup) -> Measurement:
    """With codes of four bits, plainly rounded, against Palmette's own dense speed."""
    data: dict[str, Any] = {"calibration": setup.text(), "samples": 2, "held_out": 1, "window": 32}
    coded = setup.folder / "coded"
    palmette.compress_model(setup.llama(), coded, type="P4", method="nearest", device=setup.device, force=True, **data)
    dense = decoding_rate(setup, setup.llama())
    return {"dense_tokens_per_second": dense, "speedup": decoding_rate(setup, coded) / dense}


CASES = {
    "train": training,
    "muon": muon,
    "alps": alps,
    "sparseswaps": sparse_swaps,
    "decode": decoding,
    "packed": packed_decoding,
    "codes": coded_decoding,
}


def main(words: list[str] | None = None) -> dict[str, Measurement]:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help=f"of the cases {', '.join(CASES)}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="shapes that only show that the cases work")
    arguments = parser.parse_args(words)
    if arguments.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch finds no GPU. To try the cases without one, give --device cpu --tiny.")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in filter(re.compile(arguments.only).search, CASES):
            results[name] = CASES[name](Setup(arguments.device, arguments.tiny, Path(folder)))
            print(case_table({name: results[name]}), flush=True)
    return results


if __name__ == "__main__":
    main()
