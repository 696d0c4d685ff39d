"""The suite of `compress`. docs/benchmarks/compression.md describes its cases."""

import argparse
import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .harness import Case, Measurement, case_table, command, in_python, install_into, shared
from .llama_cpp import LlamaCpp

MODELS = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M",
    "gpt2": "openai-community/gpt2",
    "smollm2-135m-instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M",
}
PEER_TYPES = ["Q2_K", "Q3_K_M", "IQ4_XS", "Q4_0", "Q4_K_M"]
# Types that fit all the matrices of a model, and then that of its output layer.
SINGLE_TYPES = {"gpt2": (["Q2_K", "Q3_K", "IQ4_XS", "Q4_K"], "Q6_K"), "smollm2-135m": (["IQ4_NL"], "Q8_0")}
PROMPT, TOKENS = 512, 64


class Suite:
    def __init__(self, folder: Path, model: str, peer: LlamaCpp) -> None:
        self.folder, self.model, self.peer = folder, model, peer

    def in_gguf(self, *words: object) -> None:
        if not (packages := self.folder.parent / "packages").exists():
            install_into(packages, "gguf")
        in_python("gguf_peer", *words, packages)

    def score(self, output: Path) -> Measurement:
        if output.is_file():
            self.in_gguf("decode", self.model, output, self.folder / "decoded")
        folder = self.folder / "decoded" if output.is_file() else output
        text = shared("data/text/wiki.test.raw")
        found = command("eval", folder, "--against", self.model, "--text", text, "--window", 512, "--windows", 8)
        shutil.rmtree(self.folder / "decoded", ignore_errors=True)
        return {key: found[key] for key in ("kl", "same_top_token", "perplexity")}

    def peer_file(self, kind: str, *flags: str) -> Path:
        """Its importance matrix is from as many tokens of C4 as Palmette writes for itself."""
        self.folder.mkdir(exist_ok=True)
        names = ("dense", "importance", "".join((kind, *flags)))
        dense, importance, file = (self.folder / f"{name}.gguf" for name in names)
        if not importance.exists():
            brief = ["--type", "Q8_0", "--method", "nearest", "--samples", 1, "--window", 8, "--force"]
            command("compress", self.model, "-o", like := self.folder / "like.gguf", *brief)
            self.in_gguf("write_dense", self.model, like, dense)
            with shared("data/text/c4_sample.jsonl").open(encoding="utf-8") as lines:
                (text := self.folder / "c4.txt").write_text("\n\n".join(json.loads(line)["text"] for line in lines))
            self.peer.run(
                "llama-imatrix",
                "-m",
                dense,
                "-f",
                text,
                "-o",
                importance,
                "--chunks",
                32,
                "--no-ppl",
                "--process-output",
            )
        if not file.exists():
            self.peer.run("llama-quantize", *flags, "--imatrix", importance, dense, file, kind)
        return file

    def theirs(self, kind: str, *flags: str) -> Measurement:
        file = self.peer_file(kind, *flags)
        return {"megabytes": file.stat().st_size / 1e6} | self.score(file)

    def ours(self, name: str, *budget: object) -> Measurement:
        record = command("compress", self.model, "-o", self.folder / name, "--force", *budget)
        own = {"megabytes": record["bytes"] / 1e6, "seconds": record["seconds"], "peak_gb": record["peak_bytes"] / 1e9}
        return own | self.score(self.folder / name)

    def as_large_as(self, kind: str, suffix: str, share: float = 1, *flags: object) -> Measurement:
        size = int(share * self.peer_file(kind).stat().st_size)
        return self.ours(f"ours-{kind}-{share}{suffix}", "--size", size, *flags)

    def pruned(self, sparsity: float) -> Measurement:
        """Pruning alone, packed in int8."""
        data = ["--calibration", shared("data/text/c4_sample.jsonl"), "--samples", 32]
        command("prune", self.model, "-o", pruned := self.folder / "pruned", "--force", "--sparsity", sparsity, *data)
        record = command("pack", pruned, "-o", packed := self.folder / "pruned-int8", "--force", "--weights", "int8")
        return {"megabytes": record["bytes"] / 1e6} | self.score(packed)

    def speed(self) -> Measurement:
        """The packed model of four fifths of IQ4_XS's size, and the peer's types of 4 bits. They take turns."""
        words = ["generate", self.folder / "ours-IQ4_XS-0.8", "--ignore-eos", "--prompt"]
        rates = defaultdict(list)
        for _ in range(3):
            for _ in range(4):  # As many as the peer's.
                rates["decoding"].append(command(*words, "The", "--tokens", TOKENS)["tokens_per_second"])
                rates["prompt"].append(command(*words, " a" * PROMPT, "--tokens", 1)["prompt_tokens_per_second"])
            for kind in ("IQ4_XS", "Q4_0", "Q4_K_M"):
                for key, rate in self.peer.speed(self.peer_file(kind), PROMPT, TOKENS).items():
                    rates[f"{kind}_{key}"].append(rate)
        return {key: max(found) for key, found in rates.items()}


def memory(folder: Path) -> Measurement:
    """All the blocks of a 1.1B shape. More windows would take time and disk, but no memory."""
    if not ((model := folder / "billion") / "tokenizer.json").exists():
        in_python("pytorch_peers", "make_billion", model)
    data = ["--calibration", shared("data/text/c4_sample.jsonl"), "--samples", 8, "--held-out", 1]
    record = command("compress", model, "-o", folder / "billion-4", "--force", "--bits", 4, *data)
    shutil.rmtree(folder / "billion-4")
    return {"peak_gb": record["peak_bytes"] / 1e9, "float32_gb": 4 * record["model"]["parameters"] / 1e9}


def cases(folder: Path, arguments: argparse.Namespace) -> Iterator[Case]:
    for name, model in MODELS.items() if arguments.llama_cpp else []:
        suite = Suite(folder / name, model, LlamaCpp(arguments.llama_cpp))
        for kind in PEER_TYPES:
            yield f"{name}/{kind}/llama.cpp", partial(suite.theirs, kind)
            yield f"{name}/{kind}/packed", partial(suite.as_large_as, kind, "")
            yield f"{name}/{kind}/gguf", partial(suite.as_large_as, kind, ".gguf")
        yield f"{name}/Q4_0/same-type", partial(suite.ours, "ours-Q4_0.gguf", "--type", "Q4_0")
        kinds, head = SINGLE_TYPES.get(name, ([], ""))
        for kind in kinds:
            pure = ("--pure", "--token-embedding-type", head, "--output-tensor-type", head)
            yield f"{name}/only-{kind}/llama.cpp", partial(suite.theirs, kind, *pure)
            yield f"{name}/only-{kind}/gguf", partial(suite.ours, f"ours-{kind}.gguf", "--type", kind)
        yield f"{name}/IQ4_XS/four-fifths", partial(suite.as_large_as, "IQ4_XS", "", 0.8)
        yield f"{name}/IQ4_XS/three-fifths", partial(suite.as_large_as, "IQ4_XS", "", 0.6)
        for sparsity in (0.4, 0.6):
            yield f"{name}/pruned-{sparsity}", partial(suite.pruned, sparsity)
        yield f"{name}/speed", suite.speed
    yield "memory", partial(memory, folder)


def tables(results: dict[str, Measurement]) -> str:
    return case_table(results)
