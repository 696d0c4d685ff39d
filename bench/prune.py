"""The pruning suite. docs/benchmarks/pruning.md describes its cases."""

import argparse
import json
import shutil
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .harness import Case, Measurement, case_table, command, in_python, shared, table, wikitext

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
METHODS = [
    "default",
    "alps",
    "admm",
    "sparsegpt",
    "sparseswaps",
    "sparsefw",
    "refit",
    "owl",
    "ria",
    "wanda",
    "magnitude",
]
PATTERNS = ["0.5", "0.6", "0.7", "2:4"]
HEADLINES = ["0.6", "2:4"]

in_pytorch = partial(in_python, "pytorch_peers")


class Suite:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.c4 = ["--calibration", shared("data/text/c4_sample.jsonl")]
        self.wikitext = wikitext(folder)

    def score(self, model: object, windows: int | None = 40) -> Measurement:
        scored = command(
            "eval", model, "--text", self.wikitext, "--window", 512, *(["--windows", windows] if windows else [])
        )
        return {key: scored[key] for key in ("perplexity", "windows", "seconds")}

    def prune(self, model: str, name: str, options: list[object], keep: bool = False) -> Measurement:
        output = self.folder / name
        record = command("prune", model, "-o", output, "--force", *options)
        layers, stages = record["layers"], record["stage_seconds"]
        measured = {
            "perplexity": self.score(output)["perplexity"],
            "seconds": record["seconds"] - stages["scoring"],  # The authors' runs are timed without scoring too.
            "error_cut": 1 - statistics.mean(layer["error"] / layer["wanda_error"] for layer in layers),
            **{f"{stage}_seconds": seconds for stage, seconds in stages.items()},
        }
        if not keep:
            shutil.rmtree(output)
        return measured

    def method(self, method: str, pattern: str) -> Measurement:
        special = {
            "default": [],
            "owl": ["--method", "wanda", "--allocation", "owl"],
            "magnitude": ["--method", "magnitude", "--samples", "1"],  # Its mask needs no data.
        }
        choice = special.get(method, ["--method", method, "--no-recover"])
        # Without recovery, held-out windows only measure the layers' errors, which are published at 60%.
        held_out = [] if method == "default" or pattern == "0.6" else ["--held-out", 1]
        options = ["--pattern" if ":" in pattern else "--sparsity", pattern, *choice, *held_out, *self.c4]
        return self.prune(GPT2, f"{method}-{pattern}", list(options), keep=method == "default" and pattern in HEADLINES)

    def distilled(self, student: str) -> Measurement:
        """Trains a pruned model on the dense one's predictions, and keeps its zeros."""
        config, output = self.folder / "distil.toml", self.folder / f"{student}-distilled"
        config.write_text(
            f'task = {{ kind = "lm", text = "{self.c4[1]}", window = 512, validation_tokens = 1024 }}\n'
            f'model = {{ from = "{self.folder / student}", teacher = "{GPT2}" }}\n'
            "optimizer = { lr = 1e-4 }\n"
            "train = { steps = 100, batch = 2 }\n"
        )
        seconds = command("train", config, "-o", output, "--force")["seconds"]
        return {"perplexity": self.score(output)["perplexity"], "seconds": seconds}

    def authors(self, folder: Path) -> Measurement:
        timing = json.loads((folder / "timing.json").read_text())
        return self.score(folder) | {key: timing[key] for key in ("seconds", "solve_seconds")}

    def scoring_speed(self) -> Measurement:
        peer = min(
            (in_pytorch("score", GPT2, self.wikitext, 40, batch) for batch in (1, 4)), key=lambda m: m["seconds"]
        )
        return self.score(GPT2) | {f"transformers_{key}": value for key, value in peer.items()}

    def memory(self, blocks: int, windows: int) -> Measurement:
        """The default method with fewer iterations, which take time but no memory."""
        model, output = self.folder / "billion", self.folder / "billion-pruned"
        if not (model / "tokenizer.json").exists():
            in_pytorch("make_billion", model)
        brief = ["--set", "alps.steps=4", "--set", "alps.polish=1", "--set", "recover.epochs=1"]
        scoring = ["--eval", self.wikitext, "--eval-windows", 1]
        chosen = [word for block in range(blocks) for word in ("--include", f"layers.{block}")]
        record = command(
            "prune", model, "-o", output, "--force", "--samples", windows, *self.c4, *chosen, *brief, *scoring
        )
        shutil.rmtree(output)
        return {"peak_gb": record["peak_bytes"] / 1e9, "float32_gb": 4 * record["model"]["parameters"] / 1e9}


def cases(folder: Path, arguments: argparse.Namespace) -> Iterator[Case]:
    authors = arguments.authors
    suite = Suite(folder)
    theirs = sorted(path.parent for path in authors.glob("*/timing.json")) if authors else []
    yield "eval", suite.scoring_speed
    yield "swaps", partial(in_pytorch, "swaps", GPT2)
    for path in theirs:
        yield f"authors/{path.name}", partial(suite.authors, path)
    for pattern in PATTERNS:
        for method in METHODS:
            if method != "owl" or ":" not in pattern:
                yield f"gpt2/{method}-{pattern}", partial(suite.method, method, pattern)
    yield "gpt2/default-0.6-distilled", partial(suite.distilled, "default-0.6")
    yield "distilgpt2/dense", partial(suite.score, DISTILGPT2)
    yield "distilgpt2/own-text", partial(suite.prune, DISTILGPT2, "own-text", ["--sparsity", 0.6], keep=True)
    yield "distilgpt2/c4", partial(suite.prune, DISTILGPT2, "c4", ["--sparsity", 0.6, *suite.c4])
    for blocks, windows in ((1, 32), (1, 4), (3, 4)):
        yield f"memory/{blocks}-blocks-{windows}-windows", partial(suite.memory, blocks, windows)
    yield "whole/dense", partial(suite.score, GPT2, None)
    for pattern in HEADLINES:
        yield f"whole/default-{pattern}", partial(suite.score, folder / f"default-{pattern}", None)
    for path in theirs:
        if not path.name.startswith("wanda"):
            yield f"whole/authors-{path.name}", partial(suite.score, path, None)


def tables(results: dict[str, Measurement]) -> str:
    def cell(case: str) -> str:
        return "{perplexity:.2f} ({seconds:.0f} s)".format(**results[case]) if case in results else "not run"

    rows = [[method, *(cell(f"gpt2/{method}-{pattern}") for pattern in PATTERNS)] for method in METHODS]
    for method in ("alps", "sparsegpt", "wanda"):
        rows.append([f"authors' {method}", *(cell(f"authors/{method}-{pattern}") for pattern in PATTERNS)])
    return table(["GPT-2", *PATTERNS], rows) + "\n" + case_table(results)
