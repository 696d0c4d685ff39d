"""What PyTorch users would write, on one thread."""

import itertools
import math
import time

import torch
from torch import Tensor

from .harness import Measurement, serve


def nested_autograd(dimensions: str, points: str, width: str) -> Measurement:
    """The loss and gradient of a Poisson equation's interior, on three tanh layers, in float64."""
    sizes = [int(dimensions), *[int(width)] * 3]
    layers = [m for a, b in itertools.pairwise(sizes) for m in (torch.nn.Linear(a, b), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(sizes[-1], 1)).double()
    x, times = torch.rand(int(points), sizes[0], dtype=torch.float64, requires_grad=True), []
    for _ in range(60):
        start = time.perf_counter()
        (first,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        seconds = [torch.autograd.grad(first[:, i].sum(), x, create_graph=True)[0][:, i] for i in range(sizes[0])]
        torch.autograd.grad((sum(seconds) - 1).square().mean(), list(model.parameters()), allow_unused=True)
        times.append(time.perf_counter() - start)
    return {"ms": 1e3 * sorted(times)[len(times) // 2]}


def fista(size: str) -> Measurement:
    """On the problem of examples/obstacle.toml, with the exact step 1 / 8 and restarts by the gradient."""
    n = int(size)
    line = torch.arange(1, n + 1, dtype=torch.float64) / (n + 1)
    lower, load = -0.35 + 0.1 * torch.outer((3 * math.pi * line).sin(), (math.pi * line).sin()), 8 / (n + 1) ** 2

    def gradient(u: Tensor) -> Tensor:
        g = u.mul(4).add_(load)
        g[1:].sub_(u[:-1]), g[:-1].sub_(u[1:]), g[:, 1:].sub_(u[:, :-1]), g[:, :-1].sub_(u[:, 1:])
        return g

    x = y = torch.zeros_like(lower)
    t, count, start = 1.0, 0, time.perf_counter()
    while count % 10 or (lower - x).maximum(-gradient(x)).norm() > 1e-6 * load * n:
        moved = y.sub(gradient(y), alpha=1 / 8).clamp_(min=lower)
        step = moved - x
        t = 1.0 if torch.vdot((y - moved).view(-1), step.view(-1)) > 0 else t
        later = (1 + math.sqrt(1 + 4 * t * t)) / 2
        x, y, t, count = moved, moved.add(step, alpha=(t - 1) / later), later, count + 1
    return {"work": count, "seconds": time.perf_counter() - start}


if __name__ == "__main__":
    torch.set_num_threads(1)
    serve({"nested_autograd": nested_autograd, "fista": fista})
