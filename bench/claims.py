"""For each method, a small experiment of the kind that its paper reports, beside its natural baseline."""

import math
import runpy
import statistics
import timeit
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from palmette import optim
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from .harness import Measurement
from .runs import digits, mnist, run

RATES = [10.0**power for power in range(-3, 4)]


def pooled_digits() -> tuple[Tensor, Tensor]:
    """As 7 x 7 means and a constant."""
    images, labels = map(torch.from_numpy, digits())
    features = torch.nn.functional.avg_pool2d(images[:, None].double() / 255, 4).flatten(1)
    return torch.nn.functional.pad(features, (0, 1), value=1), labels


class Logistic:
    """Odd digits against even ones, with a small ridge."""

    def __init__(self) -> None:
        features, labels = pooled_digits()
        self.rows = (features * (1 - 2 * (labels % 2))[:, None])[:8000]
        torch.manual_seed(0)
        x = self.start()
        optim.LBFGS([x], iterations=2000, memory=50).step(partial(self.loss, x))
        self.least = self.loss(x).item()

    def start(self) -> Tensor:
        return torch.zeros(self.rows.shape[1], dtype=torch.float64, requires_grad=True)

    def loss(self, x: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        return softplus(self.rows[rows] @ x).mean() + x.square().sum() / 16000

    def gap(self, x: Tensor) -> float:
        return float(self.loss(x).item() - self.least)

    def gap_after(self, make: Callable[..., Any], steps: int, batch: int = 0) -> float:
        optimizer = make([x := self.start()])
        for _ in range(steps):
            stepped(optimizer, partial(self.loss, x, torch.randint(8000, (batch,)) if batch else slice(None)))
        return self.gap(x)


def stepped(optimizer: Any, loss: Callable[[], Tensor]) -> None:
    if hasattr(optimizer, "routing"):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    else:
        optimizer.step(loss)


def least(values: Iterable[float]) -> float:
    return min(value for value in values if math.isfinite(value))


def bad_first_rate(folder: Path) -> Measurement:
    """Accuracy from a good first rate, and from one that is a hundred times too small."""
    rates = {"sgd": 5e-4, "sgd-hd": 5e-4, "adamw": 5e-5, "adam-hd": 5e-5}
    settings = {**mnist(folder), "train.steps": 1000}
    return {
        f"{name}_{label}": run({**settings, "optimizer.name": name, "optimizer.lr": factor * rate})["accuracy"]
        for name, rate in rates.items()
        for label, factor in (("small", 1), ("good", 100))
    }


def oasis(_: Path) -> Measurement:
    """The gap after 600 whole gradients."""
    f = Logistic()
    descent = least(f.gap_after(partial(optim.SGD, lr=rate), 600) for rate in (1, 2, 4))
    return {"oasis": f.gap_after(optim.OASIS, 197), "tuned_descent": descent}


def ai_sarah(_: Path) -> Measurement:
    """The gap after the work of 60 epochs."""
    f = Logistic()
    optimizer, wholes = optim.AISARAH([x := f.start()]), [0]

    def whole() -> Tensor:
        wholes[0] += 1
        return f.loss(x)

    while wholes[0] + optimizer.counters().get("gradients", 0) / 125 < 60:
        optimizer.step(partial(f.loss, x, torch.randint(8000, (64,))), whole)
    return {
        "ai-sarah": f.gap(x),
        "tuned_sgd": least(f.gap_after(partial(optim.SGD, lr=rate), 7500, 64) for rate in (0.1, 0.3, 1, 3)),
        "tuned_adam": least(
            f.gap_after(partial(optim.AdamW, lr=rate, weight_decay=0), 7500, 64) for rate in (0.003, 0.01, 0.03)
        ),
    }


def newton(_: Path) -> Measurement:
    """Iterations to a gap of 1e-10, from afar."""
    f, measured = Logistic(), {}
    makers: dict[str, Any] = {"newton": optim.Newton, "lbfgs": optim.LBFGS}
    makers["full_steps"] = partial(optim.Newton, schedule="aicn", smoothness=1e-30)
    for name, make in makers.items():
        optimizer, count = make([x := f.start().detach().add(3).requires_grad_()]), 0
        while 1e-10 < f.gap(x) < 1e3 and count < (1000 if name == "lbfgs" else 50):
            optimizer.step(partial(f.loss, x))
            count += 1
        measured[name] = count if f.gap(x) <= 1e-10 else math.inf
        measured[f"{name}_gradients"] = optimizer.counters()["gradients"]
    return measured


def aprox(_: Path) -> Measurement:
    """Of seven rates from 1e-3 to 1e3, those at which phase retrieval is solved to 1e-3 in 600 batches of 8."""
    torch.manual_seed(0)
    a, truth, start = (torch.randn(shape, dtype=torch.float64) for shape in ((400, 20), (20,), (20,)))

    def solves(name: Any, rate: float) -> bool:
        x = start.clone().requires_grad_()
        optimizer = optim.SGD([x], lr=rate) if name == "sgd" else optim.AProx([x], lr=rate, model=name)

        def misfit(rows: Tensor) -> Tensor:
            residuals = (a[rows] @ x).square() - (a[rows] @ truth).square()
            return residuals if name == "prox-linear" else residuals.abs().mean()

        for step in range(600):
            optimizer.param_groups[0]["lr"] = rate / math.sqrt(step + 1)
            if x.isfinite().all() and x.norm() < 1e30:
                stepped(optimizer, partial(misfit, torch.randint(400, (8,))))
        return bool(min((x - truth).norm(), (x + truth).norm()) < 1e-3 * truth.norm())

    return {name: sum(solves(name, rate) for rate in RATES) for name in ("sgd", "truncated", "prox-linear")}


def implicit_ftrl(_: Path) -> Measurement:
    """The best and the worst gap after an epoch, over the rates from 1 to 1000."""
    f = Logistic()
    measured: Measurement = {}
    for name, bound in (("implicit-ftrl", 0), ("dual_averaging", -1e300)):
        gaps = [
            f.gap_after(partial(optim.ImplicitFTRL, lr=rate, power=0.5, lower_bound=bound), 500, 16)
            for rate in RATES[3:]
        ]
        measured |= {f"{name}_best": min(gaps), f"{name}_worst": max(gaps)}
    return measured


def best_of(
    folder: Path, steps: int, metric: str, **runs: tuple[dict[str, object], str, tuple[float, ...]]
) -> Measurement:
    settings, pick = {**mnist(folder), "train.steps": steps}, max if metric == "accuracy" else min
    return {
        name: pick(run({**settings, **own, key: rate})[metric] for rate in rates)
        for name, (own, key, rates) in runs.items()
    }


def opt_amsgrad(folder: Path) -> Measurement:
    """The validation loss after two epochs."""
    rates = (0.001, 0.003, 0.01)
    amsgrad: dict[str, object] = {"optimizer.name": "adamw", "optimizer.amsgrad": True, "optimizer.beta2": 0.99}
    return best_of(
        folder,
        170,
        "validation_loss",
        opt_amsgrad=({"optimizer.name": "opt-amsgrad"}, "optimizer.lr", rates),
        amsgrad=(amsgrad, "optimizer.lr", rates),
    )


def mfac(folder: Path) -> Measurement:
    """Accuracy after six epochs."""
    return best_of(
        folder,
        500,
        "accuracy",
        mfac=({"optimizer.name": "mfac"}, "optimizer.lr", (3e-4, 1e-3, 3e-3)),
        momentum=({"optimizer.name": "sgd"}, "optimizer.lr", (0.03, 0.1, 0.3)),
        adamw=({"optimizer.name": "adamw"}, "optimizer.lr", (0.003, 0.01, 0.03)),
    )


def two_digits(_: Path) -> Measurement:
    """One trunk reads two digits that overlap. Their accuracy, over three seeds, at the best of three rates."""
    images, labels = map(torch.from_numpy, digits())
    small, pad = torch.nn.functional.avg_pool2d(images / 255, 2), torch.nn.functional.pad
    x = pad(small, (0, 3, 0, 3)).maximum(pad(small.roll(1, 0), (3, 0, 3, 0))).flatten(1)
    y = torch.stack([labels, labels.roll(1)], 1)

    def accuracy(name: str, rate: float, seed: int) -> float:
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(289, 48), nn.ReLU(), nn.Linear(48, 20), nn.Unflatten(1, (10, 2)))
        base = {"lr": rate, "beta1": 0 if name == "gcond" else 0.9}
        made = {"pcgrad": optim.PCGrad, "gcond": optim.GCond}
        optimizer = made[name](model, base_options=base) if name in made else optim.AdamW(model, lr=rate)

        def losses(rows: Tensor) -> Any:
            each = cross_entropy(model(x[rows]), y[rows], reduction="none").mean(0)
            return list(each) if name in made else each.sum()

        for _step in range(600):
            stepped(optimizer, partial(losses, torch.randint(8000, (96,))))
        return float((model(x[8001:]).argmax(1) == y[8001:]).double().mean())

    return {
        name: max(statistics.mean(accuracy(name, rate, seed) for seed in range(3)) for rate in (0.003, 0.01, 0.03))
        for name in ("sum", "pcgrad", "gcond")
    }


def discover(folder: Path) -> Measurement:
    """The validation loss after 1000 batches of 16 at a constant rate."""
    rates, small = (0.003, 0.01, 0.03, 0.1), {"train.batch": 16, "train.schedule": "constant"}
    return best_of(
        folder,
        1000,
        "validation_loss",
        discover=({**small, "optimizer.name": "discover", "base.momentum": 0}, "base.lr", rates),
        sgd=({**small, "optimizer.name": "sgd", "optimizer.momentum": 0}, "optimizer.lr", rates),
        momentum=({**small, "optimizer.name": "sgd"}, "optimizer.lr", rates),
    )


def adadagrad(folder: Path) -> Measurement:
    """Accuracy after 200 steps from a batch of 16, beside that batch and the last one throughout."""
    settings = {**mnist(folder), "train.steps": 200, "train.batch": 16, "train.log_every": 1}
    grown = run({**settings, "optimizer.name": "adadagrad", "optimizer.threshold": 1, "optimizer.max_batch": 1024})
    fixed = {
        f"batch_{size}": run({**settings, "optimizer.name": "adagrad", "train.batch": size})["accuracy"]
        for size in (16, 1024)
    }
    return {
        "adadagrad": grown["accuracy"],
        "mean_batch": sum(row["batch"] for row in grown["rows"][1:201]) / 200,
        **fixed,
    }


def dual_ascent(_: Path) -> Measurement:
    """A linear classifier whose loss on the eights must stay below 0.2."""
    features, labels = pooled_digits()
    measured: Measurement = {}
    for name, dual_lr, penalty in (
        ("unconstrained", 0, 0),
        ("penalty_1", 0, 1),
        ("penalty_100", 0, 100),
        ("dual-ascent", 0.01, 1),
    ):
        x = torch.zeros(50, 10, dtype=torch.float64, requires_grad=True)
        optimizer = optim.DualAscent(
            [x],
            constraints="eights",
            limits=0.2,
            dual_lr=dual_lr,
            penalty=penalty,
            base_options={"lr": 0.1, "weight_decay": 0},
        )

        def losses(x: Tensor = x) -> dict[str, Tensor]:
            each = cross_entropy(features @ x, labels, reduction="none")
            return {"all": each.mean(), "eights": each[labels == 8].mean()}

        for _step in range(500):
            optimizer.step(losses)
        measured |= {f"{name}_violation": optimizer.counters()["violation"], f"{name}_loss": losses()["all"].item()}
    return measured


def proxy_prox(_: Path) -> Measurement:
    """The gap after 15 whole gradients, with a tenth of the samples as the proxy."""
    f = Logistic()
    optimizer = optim.ProxyProx([x := f.start()], reach=1000, inner_steps=30, iterations=15)
    optimizer.step(partial(f.loss, x), partial(f.loss, x, slice(0, None, 10)))
    optim.LBFGS([y := f.start()], iterations=500).step(partial(f.loss, y, slice(0, None, 10)))
    descent = least(f.gap_after(partial(optim.SGD, lr=rate), 15) for rate in (1, 2, 4))
    return {
        "proxy-prox": f.gap(x),
        "lbfgs": f.gap_after(optim.LBFGS, 15),
        "tuned_descent": descent,
        "proxy_alone": f.gap(y),
    }


def scion(folder: Path) -> Measurement:
    """The best of rates a factor of two apart, for MLPs of three widths on MNIST."""
    settings = {**mnist(folder), "train.steps": 250, "model.layers": 3}
    measured: Measurement = {}
    for name, powers in (("scion", range(-15, -8)), ("adamw", range(-11, -4))):
        for width in (32, 128, 512):
            own = settings | {"optimizer.name": name, "model.width": width}
            losses = {power: run(own | {"optimizer.lr": 2.0**power})["validation_loss"] for power in powers}
            measured[f"{name}_{width}_log2_rate"] = min(losses, key=losses.__getitem__)
            measured[f"{name}_{width}_loss"] = min(losses.values())
    return measured


def linear_scaling(folder: Path) -> Measurement:
    """Accuracy after 20 epochs of momentum SGD, whose rate suits a batch of 32."""

    def accuracy(batch: int, **more: object) -> float:
        own = {"optimizer.name": "sgd", "optimizer.lr": 0.02, "train.batch": batch, "train.steps": 160000 // batch}
        own |= {f"train.{key}": value for key, value in {"warmup": 0, **more}.items()}
        try:
            return statistics.fmean(run({**mnist(folder), **own, "train.seed": seed})["accuracy"] for seed in range(3))
        except RuntimeError:  # It has diverged.
            return math.nan

    measured = {"batch_32": accuracy(32)}
    for batch in (512, 1024):
        measured[f"{batch}_unscaled"] = accuracy(batch)
        measured[f"{batch}_scaled"] = accuracy(batch, base_batch=32)
        measured[f"{batch}_warmed_up"] = accuracy(batch, base_batch=32, warmup=40000 // batch)
    return measured


def matrix_kan(_: Path) -> Measurement:
    """Milliseconds for a gradient of a KAN 2-16-16-3 on 240 points, beside Cox and de Boor's recursion in PyTorch."""

    def recursive(degree: int) -> float:
        knots = torch.arange(-degree, 6 + degree) * 0.4 - 1
        weights = [torch.randn(m * (5 + degree), n, requires_grad=True) for m, n in ((2, 16), (16, 16), (16, 3))]

        def gradient() -> None:
            x = torch.rand(240, 2)
            for weight in weights:
                x = x.tanh()[..., None]
                basis = ((knots[:-1] <= x) & (x < knots[1:])).float()
                for k in range(1, degree + 1):
                    basis = ((x - knots[: -k - 1]) * basis[..., :-1] + (knots[k + 1 :] - x) * basis[..., 1:]) / (
                        0.4 * k
                    )
                x = basis.flatten(1) @ weight
            x.sum().backward()

        return 1e3 * min(timeit.repeat(gradient, number=1, repeat=50))

    settings = {"task.kind": "classify", "task.inputs": Path(__file__).parents[1] / "examples/spirals.csv"}
    settings |= {"model.kind": "kan", "model.width": 16, "model.layers": 2, "train.batch": 0, "train.steps": 1000}
    measured = {}
    for degree in (2, 4, 7):
        measured[f"matrix_{degree}"] = run(settings | {"model.degree": degree})["train_seconds"]
        measured[f"recursive_{degree}"] = recursive(degree)
    return measured


def tree(_: Path) -> Measurement:
    distortion = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "tree.py"))["distortion"]
    return {name: distortion(name) for name in ("poincare", "euclidean")}


CLAIMS: dict[str, Callable[[Path], Measurement]] = {
    "hypergradient": bad_first_rate,
    "oasis": oasis,
    "ai-sarah": ai_sarah,
    "aprox": aprox,
    "implicit-ftrl": implicit_ftrl,
    "opt-amsgrad": opt_amsgrad,
    "newton": newton,
    "mfac": mfac,
    "conflicts": two_digits,
    "discover": discover,
    "adadagrad": adadagrad,
    "riemannian-adam": tree,
    "dual-ascent": dual_ascent,
    "proxy-prox": proxy_prox,
    "scion": scion,
    "linear-scaling": linear_scaling,
    "matrix-kan": matrix_kan,
}
