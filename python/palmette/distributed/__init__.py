"""Data-parallel and pipelined training on the user's own torch.distributed group."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from .. import _core
from .._progress import warn
from ..optim._solvers import _Solver
from ._cuts import MeasuredCuts, measure_cuts
from ._hook import CodecHook
from ._pipeline import Pipeline
from ._ranks import all_gather, process_group_of, require_fit
from ._sharding import PER_PARAMETER, Passes, blocks_of, costs_of, rate_of, retarget, rows_of

__all__ = ["CodecHook", "DistributedOptimizer", "MeasuredCuts", "Pipeline", "measure_cuts"]

_VERSION = 1


class DistributedOptimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Wraps a plain model's optimizer in a method such as "diloco", or in shards with `shard=1`, 2 or 3.

    The options are those that `palmette methods NAME` lists. `clip` limits the gradient's norm where the method needs
    it, which may be after the exchange. Every rank must call `finish()` after its last batch.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        method: str = "ddp",
        *,
        clip: float = 0,
        seed: int = 0,
        group: "dist.ProcessGroup | None" = None,
        **options: object,
    ) -> None:
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise TypeError("the model is a DistributedDataParallel, which would exchange too. Pass the plain one.")
        members = {p for own in optimizer.param_groups for p in own["params"] if p.requires_grad and p.numel()}
        named = [(name, p) for name, p in model.named_parameters() if p in members]
        if len(named) < len(members) or not named:
            raise ValueError("the optimizer must have parameters to train, and none that are not the model's")
        self.optimizer, self._model = optimizer, model
        self._group = process_group_of(group, options | {"method": method}, named[0][1].device)
        self._options = self._group.options()
        self._names, parameters = [name for name, _ in named], [p for _, p in named]
        stage = self._options.get("shard", 0)
        self._solves = _needs_closure(optimizer)
        if self._solves and (clip or self._options["sync"] not in ("rounds", "gossip", "server")):
            raise ValueError(
                f"{type(optimizer).__name__} evaluates the loss itself, so it takes local steps and no clip"
            )
        self._frozen = [p for own in optimizer.param_groups for p in own["params"] if not p.requires_grad]
        costs = costs_of(optimizer, parameters) if stage > 0 else []
        blocks = blocks_of(model, parameters) if stage == 3 else {}
        name = getattr(optimizer, "_method", type(optimizer).__name__)
        self._sync = _core.Sync(self._group, named, name, costs, list(blocks.values()), clip, seed)
        self._group.make_equal([*model.buffers(), *(p for p in model.parameters() if p not in members)])
        self._shards = self._sync.parameter_shards()
        self._passes = Passes(self._sync, parameters if stage >= 2 else [], optimizer)
        if stage > 0:
            retarget(optimizer, parameters, self._shards)
        if stage == 3:
            self._passes.watch(model, list(blocks))
        self._parameters = parameters
        self._reloaded: list[None] = []
        self._as_wrapped = self._layout()
        if self._options["sync"] in ("rounds", "server", "dadao"):  # These keep a copy of the weights.
            model.register_load_state_dict_post_hook(partial(_note, self._reloaded))

    def __getattr__(self, name: str) -> Any:
        """The groups, defaults, state and hooks are the wrapped optimizer's."""
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        raise RuntimeError("a gradient scaler would skip steps on single ranks. Use bfloat16, or CodecHook.")

    @property
    def bytes_sent(self) -> int:
        """By this rank."""
        return self._group.bytes_sent()

    @property
    def grad_norm(self) -> float:
        """Of the latest step, before clipping."""
        return self._sync.norm()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)
        self._passes.discard()
        if self._options.get("shard"):
            self._model.zero_grad()

    def step(self, closure: Callable[..., Any] | None = None) -> Any:
        """For gradient-coding and dadao, which choose the samples, it takes `meet_every` steps and needs a closure.

        `closure(step, start, stop)` then calls backward on the summed loss of the part of that step's batch between
        two shares of it, and returns how many samples that was.
        """
        if self._reloaded or self._layout() != self._as_wrapped:
            raise RuntimeError(
                "the model was loaded, moved or unfrozen, or the optimizer got a group, after wrapping. Do that first."
            )
        worker, losses = self._worker(), [None]
        if self._options["sync"] in ("coded", "dadao"):
            if closure is None:
                raise TypeError(f"{self._options['method']} needs step(closure), with closure(step, start, stop)")
            first = self._sync.steps()
            worker.evaluate = lambda step, start, stop: int(self._evaluate(closure, first + step, start, stop))
        elif self._solves:
            if closure is None:
                raise TypeError(f"{type(self.optimizer).__name__} needs step(closure)")
            worker.solves, worker.update = True, lambda: losses.append(self.optimizer.step(closure))
        elif closure is not None:
            losses[0] = self._evaluate(closure)
        self._sync.run("step", worker)
        self._passes.whole = self._options.get("shard") != 3
        return losses[-1]

    def finish(self) -> None:
        """Joins the exchanges until no rank has batches left. Then all have the same, whole model."""
        self.zero_grad()
        self._sync.run("finish", self._worker())
        self._group.make_equal(list(self._model.buffers()))
        self._passes.whole = True

    @contextmanager
    def whole_model(self) -> Iterator[None]:
        """With shard=3 the weights can be read, and one rank can run the model, only within this. All must enter."""
        before = self._passes.whole
        self._sync.announce("the whole model")
        self._sync.make_whole(True)
        self._passes.whole = True
        try:
            yield
        finally:
            self._sync.make_whole(before)
            self._passes.whole = before

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it. Each gets the state of all, with the weights, so one can save it."""
        self._sync.run("save", self._worker())
        held = self._held() | self._optimizer_state()
        ranks = all_gather(
            self._group,
            {name: (_copy(value), scope, row) for name, (value, scope, row) in held.items() if scope != "replicated"},
        )
        common = {name: _copy(value) for name, (value, scope, _) in held.items() if scope == "replicated"}
        for name in {name for own in ranks for name, (_, scope, _) in own.items() if scope == "shard"}:
            pieces = {own[name][2]: own[name][0] for own in ranks if name in own}  # By first row: some come twice.
            common[name] = pieces[None] if None in pieces else torch.cat(list(pieces.values()))
        return {
            "version": _VERSION,
            "method": self._options["method"],
            "common": common,
            "ranks": [{name: value for name, (value, scope, _) in own.items() if scope == "private"} for own in ranks],
            "param_groups": [{key: own[key] for key in own.keys() - PER_PARAMETER} for own in self.param_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Every rank must call it. The number of ranks and `shard` may differ from those of the state."""
        found = (state_dict.get("version"), state_dict.get("method"))
        if found != (_VERSION, self._options["method"]):
            raise ValueError(f"this is no state of {self._options['method']}: its version and method are {found}")
        ranks = state_dict["ranks"]
        regroups = len(ranks) != self._group.size()
        if regroups and ranks[0]:
            warn(f"the state is of {len(ranks)} ranks, so each of the {self._group.size()} takes the first one's")
        saved = state_dict["common"] | ranks[0 if regroups else self._group.rank()]
        self._sync.run("load", self._worker())
        self._passes.whole = self._options.get("shard") != 3
        live = self._held()
        own = {name: rows_of(saved.get(name), tensor, row) for name, (tensor, _, row) in live.items()}
        require_fit(own, {name: tensor for name, (tensor, _, _) in live.items()})
        self._load_optimizer(saved, state_dict["param_groups"])
        for name, (tensor, _, _) in live.items():
            tensor.copy_(own[name])
        self._reloaded.clear()

    def _held(self) -> dict[str, tuple[Any, str, int | None]]:
        buffers = {f"buffers/{name}": (x.detach(), "replicated", None) for name, x in self._model.named_buffers()}
        return self._sync.state() | buffers

    def _layout(self) -> list[object]:
        """What the exchange relies on. A sharded weight has no fixed place."""
        fixed = self._options.get("shard") != 3
        places = [(p.dtype, p.device, fixed and p.data_ptr()) for p in self._parameters]
        return [places, [p.requires_grad for p in self._frozen], [len(own["params"]) for own in self.param_groups]]

    def _evaluate(self, closure: Callable[..., Any], *arguments: float) -> Any:
        if arguments:
            self.zero_grad()
        with torch.enable_grad():
            return closure(*arguments)

    def _worker(self) -> _core.Worker:
        worker = _core.Worker()
        worker.rate = rate_of(self.optimizer)
        worker.update = self.optimizer.step
        worker.slots = self._slots
        return worker

    def _slots(self) -> list[dict[str, torch.Tensor]]:
        """The optimizer's state of each shard, with the betas of its moments."""
        betas = {p: own.get("betas", ()) for own in self.param_groups for p in own["params"]}
        return [
            {key: x for key, x in self.optimizer.state.get(p, {}).items() if isinstance(x, torch.Tensor)}
            | {"betas": torch.tensor(betas.get(p, ()), dtype=torch.float64)}
            for _, p, _ in self._shards
        ]

    def _numbers(self) -> dict[torch.Tensor, int]:
        """As the wrapped optimizer's own state_dict has them."""
        return {p: number for number, p in enumerate(p for own in self.param_groups for p in own["params"])}

    def _optimizer_state(self) -> dict[str, tuple[Any, str, int | None]]:
        shared = "shard" if self._options.get("shard") else "replicated"
        scope = shared if self._sync.shares_optimizer() else "private"
        slots, numbers = self.optimizer.state_dict()["state"], self._numbers()
        return {
            f"optimizer/{self._names[origin]}/{key}": (value, scope, row if getattr(value, "ndim", 0) > 0 else None)
            for origin, p, row in self._shards
            for key, value in slots.get(numbers[p], {}).items()
        }

    def _load_optimizer(self, saved: Mapping[str, Any], groups: list[dict[str, Any]]) -> None:
        by_owner: dict[str, dict[str, Any]] = {}
        for name, value in saved.items():
            owner, _, key = name.rpartition("/")
            by_owner.setdefault(owner, {})[key] = value
        numbers = self._numbers()
        state = {
            numbers[p]: {key: _copy(rows_of(value, p, row)) for key, value in slots.items()}
            for origin, p, row in self._shards
            if (slots := by_owner.get(f"optimizer/{self._names[origin]}"))
        }
        present = self.optimizer.state_dict()["param_groups"]
        unrecorded = getattr(self.optimizer, "_unrecorded", {})
        merged = [own | unrecorded | values for own, values in zip(present, groups, strict=True)]
        self.optimizer.load_state_dict({"state": state, "param_groups": merged})


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return isinstance(optimizer, _Solver) or (closure is not None and closure.default is closure.empty)


def _note(loads: list[None], *_: object) -> None:
    loads.append(None)


def _copy(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
