"""PDE networks beside DeepXDE, and obstacle problems beside FISTA."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from . import pinnacle
from .harness import Case, Measurement, case_table, command, in_python, shared

PEERS = {"deepxde": "deepxde==1.15.0", "scipy": "scipy==1.*", "neuraloperator": "neuraloperator==2.0.0"}
EXAMPLES = Path(__file__).parents[1] / "examples"
SEEDS = (0, 1, 2)
THRESHOLDS = {"burgers": 1e-6, "poisson": 1e-7, "allen-cahn": 1e-3}
OTHERS = (
    *("si-beam", "si-wall", "logistic", "pendulum", "lorenz", "robertson", "convection50", "boundary-layer"),
    *("helmholtz", "shock"),
)
SHARED = (
    "poisson2d-c",
    "burgers1d-exact",
    "ns2d-lid",
    "ks",
    "wave2d-ms",
    "poisson-inv",
    "ns2d-step",
    "heat2d-cg",
    "heat2d-lt",
    "gray-scott",
)
ILL_POSED = ("blow-up", "neumann-no-solution", "wave-no-velocity", "unidentifiable", "periodic-region", "dropped-end")
MISREAD = ("eigen-trivial", "parameter-laplace", "jump-by-abs")
REFERENCES = {"burgers": "burgers_shock.mat", "allen-cahn": "AC.mat"}


def run_peer(folder: Path, *words: object, name: str = "deepxde", script: Path | None = None) -> None:
    python = folder / "peer" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", "--system-site-packages", folder / "peer"], check=True)
    subprocess.run([python, "-I", "-m", "pip", "install", "--quiet", PEERS[name]], check=True)
    variables = os.environ | {"DDE_BACKEND": "pytorch"}
    if name != "neuraloperator":
        variables |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with (folder / "peer.log").open("a") as log:
        script = script or Path(__file__).with_name(f"{name}_peer.py")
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


def train(folder: Path, example: str, settings: Mapping[str, object], threads: int = 1) -> dict[str, Any]:
    """The result with its metrics, and as "rows" the lines of validation. Without an example, `settings` is all."""
    config, run = EXAMPLES / f"{example}.toml" if example else folder / "empty.toml", folder / f"run-{os.getpid()}"
    if not example:
        config.touch()
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    result = command("train", config, "-o", run, "--force", "--threads", threads, *flags)
    rows = [
        row for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if "validation_loss" in row
    ]
    shutil.rmtree(run)
    return {**result["metrics"], **result, "rows": rows}


def solve(folder: Path, problem: str, seed: int, seconds: float) -> Measurement:
    """With the example's network. `to_peer` is the time to the error of DeepXDE's first seed, if that has been run."""
    settings = {
        "train.seconds": seconds,
        "train.seed": seed,
        "task.reference": reference(folder, problem),
        "task.exact": '""',
        "model.kind": "mlp",  # One network, and no search.
    }
    done, peer = train(folder, problem, settings), folder / f"deepxde-{problem}-0.json"
    goals = {"to_threshold": THRESHOLDS[problem]} | (
        {"to_peer": json.loads(peer.read_text())["error"]} if peer.exists() else {}
    )
    times = {name: [row["seconds"] for row in done["rows"] if row["error"] <= goal] for name, goal in goals.items()}
    return {"error": done["error"], "seconds": done["train_seconds"]} | {
        name: found[0] for name, found in times.items() if found
    }


def scipy(folder: Path, name: str) -> Measurement:
    run_peer(folder, name, shared("cases/pde"), folder / "scipy.json", name="scipy")
    measured: Measurement = json.loads((folder / "scipy.json").read_text())
    return measured


def with_scipy(folder: Path, script: Path, *words: object) -> None:
    run_peer(folder, *words, name="scipy", script=script)


def case(folder: Path, name: str, settings: dict[str, object]) -> Measurement:
    """One of the shared problems. The verdict and the time are from a second run, which is not told the solution."""
    config, given, _ = pinnacle.prepared(folder, name, partial(with_scipy, folder))
    told = pinnacle.measured(folder, config, given | settings)
    blind = pinnacle.solved(folder, config, given | settings | {"task.exact": "", "task.reference": ""})
    return told | {key: blind[key] for key in ("error_estimate", "solved", "seconds")}


def trap(folder: Path, name: str) -> Measurement:
    """A problem that must be refused (status 2), not called solved (1), or solved rightly."""
    words = [
        "train",
        shared(f"cases/pde/{name}.toml"),
        "-o",
        folder / "case",
        "--force",
        "--threads",
        2,
        "--json",
        "-q",
    ]
    done = subprocess.run(["palmette", *map(str, words)], capture_output=True, check=False)
    metrics = json.loads(done.stdout)["metrics"] if done.returncode == 0 else {}
    return {"status": done.returncode} | {key: metrics[key] for key in metrics.keys() & {"error"}}


def burgers_functions(folder: Path) -> Path:
    if not (folder / "burgers.npz").exists():
        run_peer(folder, "burgers", folder / "burgers.npz", name="neuraloperator")
    return folder / "burgers.npz"


def neuraloperator(folder: Path, width: int, rate: float, epochs: int) -> Measurement:
    run_peer(
        folder, "train", burgers_functions(folder), width, rate, epochs, folder / "fno.json", name="neuraloperator"
    )
    measured: Measurement = json.loads((folder / "fno.json").read_text())
    return measured


def operator(folder: Path, kind: str, steps: int) -> Measurement:
    """The error is that on the functions that the peer is tested on, which no run has seen."""
    np.save(folder / "nodes.npy", np.arange(256) / 256)
    settings = {"task.kind": "operator", "task.inputs": burgers_functions(folder), "model.kind": kind}
    settings |= {"train.steps": steps} if steps else {}
    places = [] if kind == "fno" else ["--points", folder / "nodes.npy"]
    settings |= {"task.locations": places[1]} if places else {}
    (folder / "empty.toml").touch()
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    done = command("train", folder / "empty.toml", "-o", folder / "case", "--force", "--threads", 2, *flags)
    command(
        "predict", folder / "case", "--inputs", folder / "burgers-test.npz", *places, "-o", folder / "u.npy", "--force"
    )
    true = np.load(folder / "burgers-test.npz")["outputs"].ravel()
    error = np.linalg.norm(np.load(folder / "u.npy")[:, -1] - true) / np.linalg.norm(true)
    return {"error": float(error), "seconds": done["train_seconds"]}


def as_written(folder: Path, name: str) -> Measurement:
    references = {"plate": shared("cases/pde/poisson2d-c.csv")} | {key: reference(folder, key) for key in REFERENCES}
    done = train(folder, name, {"task.reference": references[name]} if name in references else {})
    return {key: done[key] for key in ("error", "error_estimate", "train_seconds", "seconds") if key in done}


def in_ten_seconds(folder: Path, method: str) -> Measurement:
    done = train(folder, "poisson", {"optimizer.name": method, "train.seconds": 10})
    return {name: done[name] for name in ("error", "step", "train_seconds")}


def gradient(folder: Path, dimensions: int, points: int, width: int) -> Measurement:
    """A whole step of SGD, against PyTorch's loss and gradient alone."""
    settings: dict[str, object] = {f"task.domain.{name}": [0, 1] for name in "xyz"[:dimensions]}
    settings |= {"task.kind": "pde", "task.equation": "laplace(u) = 1", "task.points": points, "model.width": width}
    ours = (
        train(folder, "", settings | {"optimizer.name": "sgd", "train.steps": 300, "task.accuracy": 0})["train_seconds"]
        / 0.3
    )
    peer = in_python("pde_peers", "nested_autograd", dimensions, points, width)["ms"]
    return {"ms": ours, "pytorch_ms": peer, "ratio": peer / ours}


def obstacle(folder: Path, size: int, threads: int = 1, **optimizer: object) -> Measurement:
    settings = {"task.size": size} | {f"optimizer.{key}": value for key, value in optimizer.items()}
    done = min((train(folder, "obstacle", settings, threads) for _ in range(3)), key=lambda run: run["train_seconds"])
    return {
        key: done[key]
        for key in ("work", "parallel_work", "admitted", "refused", "residual", "train_seconds")
        if key in done
    }


def cases(folder: Path, arguments: argparse.Namespace) -> Iterator[Case]:
    for name in OTHERS:
        yield f"default/{name}", partial(case, folder, name, {})
    for name in ILL_POSED + MISREAD:
        yield f"trap/{name}", partial(trap, folder, name)
    for name in pinnacle.PUBLISHED:
        yield f"pinnacle/{name}", partial(pinnacle.solve, folder, name, partial(with_scipy, folder))
    for name in OTHERS + SHARED:
        yield f"cut-short/{name}", partial(case, folder, name, {"train.steps": 10})
        yield f"cut-search/{name}", partial(case, folder, name, {"train.steps": 6, "task.search": True})
    for width, rate, epochs in ((32, 0.005, 15), (16, 0.01, 15), (16, 0.02, 15), (12, 0.02, 15)):
        yield f"fourier/neuraloperator/{width}-{rate}-{epochs}", partial(neuraloperator, folder, width, rate, epochs)
    for kind, steps in (("fno", 300), ("fno", 400), ("fno", 600), ("fno", 0), ("mlp", 2000)):
        yield f"fourier/{kind}/{steps or 'default'}", partial(operator, folder, kind, steps)
    for name in ("poisson", "klein-gordon", "allen-cahn", "plate", "inverse", "burgers"):
        yield f"example/{name}", partial(as_written, folder, name)
    for name in ("lorenz", "robertson", "boundary-layer"):
        yield f"scipy/{name}", partial(scipy, folder, name)
    for dimensions, points, width in ((1, 1024, 32), (2, 1024, 32), (3, 1024, 32), (2, 8192, 20), (2, 1024, 128)):
        yield f"gradient/{dimensions}d-{points}x{width}", partial(gradient, folder, dimensions, points, width)
    for size in (127, 255):
        yield f"obstacle/{size}/levels", partial(obstacle, folder, size)
        yield f"obstacle/{size}/fista", partial(in_python, "pde_peers", "fista", size)
    yield "obstacle/127/one-level", partial(obstacle, folder, 127, name="adagb2")
    for threads in (1, 2):
        yield (
            f"obstacle/127/subdomains-on-{threads}",
            partial(obstacle, folder, 127, threads, name="dd-adagb2", subdomains=8),
        )
    yield "obstacle/127/subdomains-and-levels", partial(obstacle, folder, 127, name="dd-adagb2", subdomains=8, levels=0)
    for name in ("levenberg-marquardt", "egn", "ssbroyden", "lbfgs", "spqn", "soap", "adamw"):
        yield f"methods/{name}", partial(in_ten_seconds, folder, name)
    for seed in SEEDS:
        for problem in THRESHOLDS:
            yield f"{problem}/deepxde/{seed}", partial(deepxde, folder, problem, seed)
        for problem, seconds in (("burgers", 180), ("poisson", 40), ("allen-cahn", 40)):
            yield f"{problem}/palmette/{seed}", partial(solve, folder, problem, seed, seconds)


def tables(results: dict[str, Measurement]) -> str:
    return case_table(results)
