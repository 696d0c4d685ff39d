"""Follows the tutorials, and draws docs/images/ from their runs: ./run exec python tools/pictures.py"""

import base64
import io
import json
import math
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import palmette
from PIL import Image

ROOT = Path(__file__).parents[1]
COLOURS = ("#009e73", "#0072b2", "#e69f00", "#cc79a7")  # Okabe-Ito, as in the reports.
WIDTH, HEIGHT = 490, 283  # Of one panel, as in the reports.
STYLE = "text { font: 13px system-ui, sans-serif; fill: #444 } .title { font-weight: 600 } line { stroke: #dfe4e1 }"

Points = list[tuple[float, float]]


def script_of(tutorial: str) -> str:
    """A tutorial as a shell script.

    The script runs the `sh` blocks, and saves each `toml` block under the name in its opening comment. Commands that
    need the network or a cluster are in `bash` blocks, which it leaves out.
    """
    page = (ROOT / "docs" / "tutorials" / f"{tutorial}.md").read_text()
    script = ""
    for language, block in re.findall(r"```(sh|toml)\n(.*?)```", page, re.DOTALL):
        script += block if language == "sh" else f"cat > {block.split()[1]} <<'END'\n{block}END\n"
    return script.replace("./run ", "palmette ")


def run_in(folder: Path, script: str) -> None:
    """Runs a script in an empty folder, after linking the checkout's examples and sources into it."""
    for name in ("examples", "src"):
        (folder / name).symlink_to(ROOT / name)
    subprocess.run(["bash", "-ec", script], cwd=folder, check=True, timeout=600)


@dataclass
class Axis:
    """An axis that runs from its first tick to its last."""

    title: str
    ticks: list[float]
    logarithmic: bool = False

    def share(self, value: float) -> float:
        low, at, high = (math.log(x) if self.logarithmic else x for x in (self.ticks[0], value, self.ticks[-1]))
        return (at - low) / (high - low)


def label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{text}</text>'


def line_chart(across: Axis, up: Axis, lines: dict[str, Points], marked: bool = False) -> tuple[str, str]:
    """The title and the drawing of a panel. Lines are cut off where they leave the axes."""
    left, top, width, height = 52, 34, 410, 208
    drawing = label(left + width / 2, 277, across.title)
    for tick in across.ticks:
        drawing += label(left + width * across.share(tick), 260, f"{tick:g}")
    for tick in up.ticks:
        y = top + height * (1 - up.share(tick))
        drawing += f'<line x1="{left}" x2="{left + width}" y1="{y:.0f}" y2="{y:.0f}"/>'
        drawing += label(left - 6, y + 4, f"{tick:g}", "end")
    curves, x = "", float(left)
    for (name, points), colour in zip(lines.items(), COLOURS, strict=False):
        path = " ".join(f"{width * across.share(a):.1f},{height * (1 - up.share(b)):.1f}" for a, b in points)
        curves += f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2.2"/>'
        for a, b in (place.split(",") for place in path.split() if marked):
            curves += f'<circle cx="{a}" cy="{b}" r="3.5" fill="{colour}"/>'
        drawing += f'<rect x="{x:.0f}" y="6" width="10" height="10" fill="{colour}"/>' + label(
            x + 14, 16, name, "start"
        )
        x += 32 + 7.5 * len(name)
    return up.title, f'{drawing}<svg x="{left}" y="{top}" width="{width}" height="{height}">{curves}</svg>'


def as_png(found: re.Match[str]) -> str:
    smaller = io.BytesIO()
    Image.open(io.BytesIO(base64.b64decode(found[1]))).save(smaller, "PNG", optimize=True)
    return "data:image/png;base64," + base64.b64encode(smaller.getvalue()).decode()


def report_panels(run: Path) -> list[tuple[str, str]]:
    """The titles and drawings of the figures in a run's report."""
    page = re.sub(r"data:image/bmp;base64,([^\"]*)", as_png, (run / "report.html").read_text())
    return re.findall(r"<figcaption><b>(.*?)</b></figcaption><svg [^>]*>(.*?)</svg></figure>", page)


def save(name: str, panels: list[tuple[str, str]]) -> None:
    """Writes the panels side by side, on white so that they can be read on a dark page too."""
    size = f'width="{WIDTH * len(panels)}" height="{HEIGHT + 40}"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH * len(panels)} {HEIGHT + 40}">\n'
    svg += f'<style>{STYLE}</style><rect {size} fill="#fff"/>\n'
    for i, (title, drawing) in enumerate(panels):
        svg += f'<g transform="translate({WIDTH * i + 6} 32)"><text class="title" x="52" y="-8">{title}</text>'
        svg += f"{drawing}</g>\n"
    (ROOT / "docs" / "images" / f"{name}.svg").write_text(svg + "</svg>\n")


def validation_losses(run: Path, against: str, unit: float = 1) -> Points:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(row[against] / unit, row["validation_loss"]) for row in rows if "validation_loss" in row and row["step"]]


def draw_training(runs: Path) -> None:
    losses = [1.2, 1.6, 2.0, 2.4, 2.8]
    by_step = {name: validation_losses(runs / name, "step") for name in ("normuon", "adamw")}
    names = {"ddp": "ddp", "sparseloco": "sparseloco", "sparseloco, period 4": "often"}
    by_bytes = {name: validation_losses(runs / run, "bytes_sent", 1e6) for name, run in names.items()}
    steps = Axis("steps", [0, 100, 200, 300, 400])
    megabytes = Axis("megabytes sent", [0.01, 0.1, 1, 10, 100, 1000], logarithmic=True)
    save(
        "training",
        [
            line_chart(steps, Axis("Validation loss, by optimizer", losses), by_step),
            line_chart(megabytes, Axis("Validation loss on two ranks, by method", losses), by_bytes),
        ],
    )


def draw_pruning(runs: Path) -> None:
    dense, pruned, packed = runs / "dense", runs / "swept", runs / "swept-packed"
    text, test = runs / "train.txt", runs / "test.txt"
    methods = {"magnitude": "magnitude", "wanda": "wanda", "sparsegpt": "sparsegpt", "default": None}
    start = palmette.evaluate(dense, test)["perplexity"]
    perplexities: dict[str, Points] = {name: [(0, start)] for name in reversed(methods)}
    sizes: dict[str, Points] = {"float32": [], "bfloat16": [], "int8": []}

    def measure_sizes(model: Path, percent: int) -> None:
        for weights, points in sizes.items():
            points.append((percent, palmette.pack_model(model, packed, weights=weights, force=True)["bytes"] / 1e6))

    measure_sizes(dense, 0)
    for percent in (20, 40, 50, 60, 70, 80, 90):
        for name, method in methods.items():
            record = palmette.prune_model(
                dense, pruned, sparsity=percent / 100, method=method, calibration=text, eval=test, force=True
            )
            perplexities[name].append((percent, record["perplexity"]))
        measure_sizes(pruned, percent)
    zeros = Axis("zeros, in percent", [0, 10, 20, 30, 40, 50, 60, 70, 80, 90])
    save(
        "pruning",
        [
            line_chart(zeros, Axis("Perplexity, by method", [3, 4, 5, 6, 7, 8]), perplexities),
            line_chart(zeros, Axis("Megabytes after packing, by type", [0, 0.5, 1, 1.5, 2]), sizes),
        ],
    )


def draw_pde(runs: Path) -> None:
    for name in ("poisson", "plate"):
        save(name, report_panels(runs / name)[:2])


def draw_compression() -> None:
    """Draws the rows of SmolLM2-135M in the benchmark's table."""
    page = (ROOT / "docs" / "benchmarks" / "compression.md").read_text()
    lines: dict[str, Points] = {"packed": [], "llama.cpp": [], "Palmette, GGUF": [], "pruned": []}
    model = ""
    for name, maker, size, kl in re.findall(r"^\|(.*?)\| (.*?) \| ([\d.]+) \| ([\d.]+) \|", page, re.MULTILINE):
        if (model := name.strip() or model) == "SmolLM2-135M":
            next(points for kind, points in lines.items() if kind in maker).append((float(size), float(kl)))
    across = Axis("megabytes", [50, 60, 70, 80, 90, 100, 110])
    up = Axis("KL divergence from SmolLM2-135M", [0.01, 0.03, 0.1, 0.3, 1, 3], logarithmic=True)
    save("compression", [line_chart(across, up, {kind: sorted(points) for kind, points in lines.items()}, marked=True)])


def main() -> None:
    draw_compression()
    for tutorial, draw in (("training", draw_training), ("pruning", draw_pruning), ("pde", draw_pde)):
        with tempfile.TemporaryDirectory() as folder:
            run_in(Path(folder), script_of(tutorial))
            draw(Path(folder) / "runs")


if __name__ == "__main__":
    main()
