"""llama.cpp as a peer: a checkout with its converter, and its programs in build/bin or on the path."""

import json
import os
import subprocess
import sys
from pathlib import Path

from .harness import Measurement


class LlamaCpp:
    def __init__(self, checkout: Path) -> None:
        self.checkout = checkout

    def run(self, program: str, *words: object) -> str:
        built = self.checkout / "build" / "bin" / program
        command = [str(built) if built.exists() else program, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def convert(self, model: Path, file: Path, kind: str) -> Path:
        """Keeps a float16 file beside it, from which the other types are made."""
        half = file.with_name(f"{model.name}.gguf")
        if not half.exists():
            script = self.checkout / "convert_hf_to_gguf.py"
            subprocess.run(
                [sys.executable, script, model, "--outfile", half, "--outtype", "f16"], capture_output=True, check=True
            )
        self.run("llama-quantize", half, file, kind)
        os.sync()
        return file

    def speed(self, file: Path, prompt: int, tokens: int) -> Measurement:
        """The best run of each test, with and without flash attention."""
        threads = len(os.sched_getaffinity(0))
        runs = json.loads(
            self.run(
                "llama-bench",
                "-m",
                file,
                "-p",
                prompt,
                "-n",
                tokens,
                "-t",
                threads,
                "-fa",
                "0,1",
                "-r",
                2,
                "-o",
                "json",
            )
        )
        return {
            name: max(rate for run in runs if run[key] > 0 for rate in run["samples_ts"])
            for name, key in (("decoding", "n_gen"), ("prompt", "n_prompt"))
        }
