"""Training a small network under DistributedOptimizer, and in one process."""

from functools import partial

import palmette
import torch
from palmette.distributed import DistributedOptimizer
from ranks import assign, descend, flat, group, loss_of, network, own_loss
from torch.testing import assert_close

OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.02),
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), 0.05),
    "our-adamw": lambda model: palmette.optim.AdamW(model, 0.01),
    "muon": lambda model: palmette.optim.Muon(model),
    "shampoo": lambda model: palmette.optim.Shampoo(model, 0.01, frequency=2, eps=1e-6),
    "qh-adam": lambda model: palmette.optim.QHAdam(model, 0.01, betas=(0.9, 0.999)),
    "accum-adam": lambda model: palmette.optim.AccumAdam(model, 0.01),
    "low-rank-adam": lambda model: palmette.optim.LowRankAdam(model, 0.01, rank=2),
    "stalling": lambda model: palmette.optim.LowRankAdam(model, 0.01, rank=2, omega=1),
}
same = partial(assert_close, rtol=1e-9, atol=1e-11)


def wrapped(rank, method, inner, **options):
    model = network(seed=rank)  # The wrapper gives all the first rank's weights.
    return model, DistributedOptimizer(model, OPTIMIZERS[inner](model), method, group=group(), timeout=20, **options)


def trained(rank, size, method="ddp", inner="adamw", steps=6, state=None, save=False, **options):
    model, optimizer = wrapped(rank, method, inner, **options)
    if state:
        optimizer.load_state_dict(state)
    for step in range(steps) if isinstance(steps, int) else steps[rank] if isinstance(steps, list) else steps:
        descend(optimizer, own_loss(model, step, rank, size))
    if save:
        return optimizer.state_dict()
    optimizer.finish()
    return flat(model)


def agreed(results):
    assert all(result.equal(results[0]) for result in results)
    return results[0]


def alone(inner, steps=6, clip=None, change=None):
    model = network()
    optimizer = OPTIMIZERS[inner](model)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        for p in model.parameters() if change else []:
            p.grad = change(p.grad)
        optimizer.step()
    return flat(model)


class Replicas:
    def __init__(self, size, inner="adamw"):
        self.models = [network() for _ in range(size)]
        self.optimizers = [OPTIMIZERS[inner](model) for model in self.models]

    def change(self, rank, start, steps):
        """What these steps take off the weights `start`."""
        assign(self.models[rank], start)
        for step in steps:
            descend(self.optimizers[rank], own_loss(self.models[rank], step, rank, len(self.models)))
        return start - flat(self.models[rank])

    def mean_change(self, start, steps):
        return torch.stack([self.change(rank, start, steps) for rank in range(len(self.models))]).mean(0)
