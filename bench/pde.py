"""PDE networks beside DeepXDE, obstacle problems beside FISTA, and multilevel training of networks."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from .harness import Case, Measurement, case_table, shared

PEER = "deepxde==1.15.0"
SEEDS = (0, 1, 2)
REFERENCES = {"burgers": "burgers_shock.mat", "allen-cahn": "AC.mat"}


def run_peer(folder: Path, *words: object) -> None:
    python = folder / "peer" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", "--system-site-packages", folder / "peer"], check=True)
    subprocess.run([python, "-I", "-m", "pip", "install", "--quiet", PEER], check=True)
    variables = os.environ | {"DDE_BACKEND": "pytorch", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with (folder / "peer.log").open("a") as log:
        script = Path(__file__).with_name("deepxde_peer.py")
        subprocess.run([python, "-I", script, *map(str, words)], check=True, stdout=log, stderr=log, env=variables)


def reference(folder: Path, problem: str) -> Path:
    """A table of the two coordinates and the solution."""
    path = folder / f"{problem}.npy"
    if not path.exists() and problem in REFERENCES:
        run_peer(folder, "convert", 0, shared("data/pde/" + REFERENCES[problem]), path)
    if not path.exists():
        points = np.random.default_rng(0).random((10000, 2))
        np.save(path, np.column_stack([points, np.sin(np.pi * points).prod(1)]))
    return path


def deepxde(folder: Path, problem: str, seed: int) -> Measurement:
    output = folder / f"deepxde-{problem}-{seed}.json"
    run_peer(folder, problem, seed, reference(folder, problem), output)
    measured: Measurement = json.loads(output.read_text())
    return measured


def cases(folder: Path, arguments: argparse.Namespace) -> Iterator[Case]:
    for seed in SEEDS:
        for problem in ("burgers", "poisson", "allen-cahn"):
            yield f"{problem}/deepxde/{seed}", partial(deepxde, folder, problem, seed)


def tables(results: dict[str, Measurement]) -> str:
    return case_table(results)
