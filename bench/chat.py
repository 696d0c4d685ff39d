"""Fine-tuning against TRL, mixtures of experts against transformers, and the server under load."""

import argparse
import json
import random
import re
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import openai
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from .harness import Case, Measurement, case_table, command, in_python, install_into, shared
from .runs import Settings
from .vlm import train

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TRL = (
    "trl==1.21.0",
    "datasets==5.2.0",
    "pandas",
    "pyarrow==25.*",
    "dill",
    "multiprocess",
    "xxhash",
    "python-dateutil",
    "six",
)


def continuations(path: Path, count: int, seed: int) -> Path:
    """Requests to go on with a passage. Both parts have log-normal lengths."""
    draw, words = random.Random(seed), shared("data/text/tinyshakespeare.txt").read_text().split()
    with path.open("w") as file:
        for _ in range(count):
            start = draw.randrange(len(words) // 2 - 600) + seed * (len(words) // 2)
            middle = start + min(300, int(30 * draw.lognormvariate(0, 0.6)))
            end = middle + min(300, int(60 * draw.lognormvariate(0, 0.6)))
            prompt = [{"role": "user", "content": "Go on: " + " ".join(words[start:middle])}]
            completion = [{"role": "assistant", "content": " ".join(words[middle:end])}]
            print(json.dumps({"prompt": prompt, "completion": completion}), file=file)
    return path


def run(folder: Path, settings: Settings) -> tuple[Path, list[Measurement]]:
    """Returns the run's folder, and the metrics of each step."""
    (config := folder / "run.toml").write_text("train.log_every = 1")
    return folder / "run", [row for row in train(config, folder / "run", settings)["rows"] if "loss" in row]


def lora(folder: Path, dtype: str) -> Measurement:
    """Tokens are those of the prompts and answers, without padding. One protocol scores all the models."""
    if not (folder / "peer").exists():
        install_into(folder / "peer", *TRL)
    data, held_out = continuations(folder / "train.jsonl", 32, 0), continuations(folder / "held-out.jsonl", 16, 1)

    def perplexity(model: object) -> float:
        return float(command("eval", model, "--text", held_out)["perplexity"])

    task: Settings = {"task.kind": "chat", "task.data": data, "task.validation": held_out, "train.dtype": dtype}
    adapters: Settings = {"model.from": SMALL, "model.lora_rank": 16, "model.lora_alpha": 32, "model.dtype": "float32"}
    steps: Settings = {"train.epochs": 1, "train.batch": 8, "train.schedule": "constant", "train.warmup": 0}
    own, rows = run(folder, {**task, **adapters, **steps, "optimizer.lr": 5e-4, "optimizer.weight_decay": 0})
    tokens = 8 * sum(row["sample_tokens"] for row in rows[1:])
    measured = {"tokens_per_second": tokens / (rows[-1]["seconds"] - rows[0]["seconds"]), "perplexity": perplexity(own)}
    # Larger passes lose by their padding in either type, so only float32 shows them.
    for at_once, mode in ((1, "random"), (2, "grouped"), (8, "grouped"))[: 3 if dtype == "float32" else 1]:
        peer = in_python("chat_peers", "trl_lora", folder / "peer", SMALL, data, folder / "trl", dtype, at_once, mode)
        measured[f"trl_{at_once}_at_once"] = peer["tokens_per_second"]
        if at_once == 1:
            measured["trl_perplexity"] = perplexity(folder / "trl")
    return measured | {"first_perplexity": perplexity(SMALL)}


def experts(folder: Path) -> Measurement:
    """Palmette's step includes plain SGD, and the peer's has no optimizer."""
    in_python("chat_peers", "write_experts", model := folder / "experts")
    letters = Tokenizer(
        models.BPE({letter: i for i, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    letters.save(str(model / "tokenizer.json"))
    task: Settings = {"task.text": shared("data/text/tinyshakespeare.txt"), "task.validation_tokens": 1000}
    plain: Settings = {"optimizer.name": "sgd", "optimizer.lr": 1e-4, "optimizer.momentum": 0, "train.clip": 0}
    _, rows = run(folder, {**task, **plain, "model.from": model, "train.batch": 8, "train.steps": 20})
    return {"seconds": statistics.median(b["seconds"] - a["seconds"] for a, b in pairwise(rows))} | {
        kind: in_python("chat_peers", "experts_step", model, kind)["seconds"] for kind in ("grouped_mm", "eager")
    }


def granite(folder: Path) -> Measurement:
    """Tokens a second of decoding: the best of four runs for each, which take turns."""
    command("pack", GRANITE, "-o", folder / "granite-int8", "--weights", "int8", "--force")
    rates: dict[str, list[float]] = defaultdict(list)
    for _ in range(2):
        for name, model in 2 * [("bfloat16", GRANITE), ("int8", folder / "granite-int8")]:
            done = command("generate", model, "--prompt", "Once upon a time", "--tokens", 64)
            rates[name].append(done["tokens_per_second"])
        for dtype in ("bfloat16", "float32"):
            peer = in_python("decoding_peers", "transformers_speed", GRANITE, dtype, 8, 16)
            rates[f"transformers_{dtype}"].append(peer["decoding"])
    return {name: max(each) for name, each in rates.items()}


def clients(model: str) -> Measurement:
    """Tokens a second in all, while each client asks for one completion of up to 128 tokens after another."""
    with subprocess.Popen(["palmette", "serve", model, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[1] for line in server.stderr or [] if (found := re.search(r"serving at (\S+)", line)))
            client = openai.OpenAI(base_url=address, api_key="none")

            def ask(i: int) -> int:
                reply = client.completions.create(model="", prompt=f"Chapter {i}. Once", max_tokens=128, temperature=0)
                return reply.usage.completion_tokens if reply.usage else 0

            def rate(count: int) -> float:
                start = time.perf_counter()
                with ThreadPoolExecutor(count) as pool:
                    return sum(pool.map(ask, range(3 * count))) / (time.perf_counter() - start)

            return {f"clients_{count}": max(rate(count), rate(count)) for count in (1, 8, 16)}
        finally:
            server.terminate()


def cases(folder: Path, _: argparse.Namespace) -> Iterator[Case]:
    for dtype in ("float32", "bfloat16"):
        yield f"lora/{dtype}", partial(lora, folder, dtype)
    yield "experts/training", partial(experts, folder)
    yield "experts/granite", partial(granite, folder)
    yield "serve", partial(clients, SMALL)


def tables(results: dict[str, Measurement]) -> str:
    return case_table(results)
