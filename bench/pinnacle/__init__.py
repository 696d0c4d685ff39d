"""The 22 problems of PINNacle (Hao et al. 2023), with default settings."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..harness import Measurement, command, shared

HERE = Path(__file__).parent
# The lowest error of any method in its tables.
PUBLISHED = {
    "burgers1d-exact": 1.45e-2,
    "burgers2d": 0.260,
    "poisson2d-c": 1.23e-2,
    "poisson2d-cg": 1.43e-2,
    "poisson3d-cg": 9.47e-2,
    "poisson2d-ms": 0.590,
    "heat2d-vc": 0.212,
    "heat2d-ms": 6.21e-2,
    "heat2d-cg": 2.39e-2,
    "heat2d-lt": 0.999,
    "ns2d-lid": 3.60e-2,
    "ns2d-step": 8.24e-2,
    "ns2d-lt": 0.970,
    "wave1d": 9.79e-2,
    "wave2d-cg": 0.794,
    "wave2d-ms": 0.982,
    "gray-scott": 7.99e-2,
    "ks": 0.957,
    "poisson5d": 4.67e-4,
    "heat5d": 1.19e-4,
    "poisson-inv": 2.45e-2,
    "heat-inv": 5.26e-2,
}
# The original lacks a condition at the outlet. Its reference has v = 0 there.
STEP_BOUNDARY = ["u = 4*y*(1 - y) on x = 0", "u = 0 on 0 < x < 4", "v = 0", "p = 0 on x = 4"]


def prepared(folder: Path, name: str, run_peer: Callable[..., None]) -> tuple[Path, dict[str, object], Measurement]:
    """A problem's config, the settings that complete it, and the time and check of a reference that is made here."""
    record = folder / "pinnacle" / f"{name}.json"
    if not record.exists():
        record.parent.mkdir(exist_ok=True)
        run_peer(HERE / "references.py", name, record.parent)
    made = json.loads(record.read_text())
    config = HERE / f"{name}.toml" if (HERE / f"{name}.toml").exists() else shared(f"cases/pde/{name}.toml")
    if name == "ns2d-lid":  # The pressure is infinite at the lid's two ends, of which the reference has one.
        rows = shared("cases/pde/ns2d-lid.csv").read_text().splitlines(keepends=True)
        (folder / "lid.csv").write_text("".join(row for row in rows if not re.match(r"1(\.0*)?,1(\.0*)?,", row)))
        made["settings"]["task.reference"] = str(folder / "lid.csv")
    return config, made.pop("settings"), {f"reference_{key}": value for key, value in made.items()}


def solved(folder: Path, config: Path, settings: dict[str, object]) -> dict[str, Any]:
    """The command's result, on two threads."""
    flags = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    return command("train", config, "-o", folder / "case", "--force", "--threads", 2, *flags)


def measured(folder: Path, config: Path, settings: dict[str, object]) -> Measurement:
    """`error` is over all fields, as in PINNacle, and `worst` is that of the worst field."""
    done = solved(folder, config, settings)
    errors = {key: value for key, value in done["metrics"].items() if key.split(".")[0] == "error"}
    found = {"error": errors["error.a" if config.stem.endswith("-inv") else "error"], "worst": max(errors.values())}
    return found | {key: done[key] for key in ("error_estimate", "solved", "seconds", "peak_bytes")}


def solve(folder: Path, name: str, run_peer: Callable[..., None]) -> Measurement:
    config, settings, reference = prepared(folder, name, run_peer)
    if name == "ns2d-step":
        settings["task.boundary"] = STEP_BOUNDARY
    return measured(folder, config, settings) | {"published": PUBLISHED[name]} | reference
